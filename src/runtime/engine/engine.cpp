#include "runtime/engine/engine.h"

#include <algorithm>
#include <ranges>

#include "base/machine.h"
#include "runtime/engine/replica.h"

namespace shoal {
namespace {

constexpr int kPacedMaskNiceness = 10;

int worker_count() { return std::clamp(available_cores() / 8, 2, 8); }

// A submission, made ready with no lock held.
struct Arrival {
  GroupRequest request;  // It has no Request if its earlier Outputs end it.
  std::optional<int64_t> group;
  std::vector<Output> earlier;
};

// The choices that are submitted together share their queues.
Arrival arrival_of(EngineRequest submission, const FairWorkers::QueuePtr& outputs,
                   const FairWorkers::QueuePtr& masks, DisaggregationRole role) {
  const auto delivery = std::make_shared<Delivery>();
  delivery->name = std::move(submission.name);
  delivery->sink = std::move(submission.sink);
  delivery->queue = outputs;
  delivery->adapter = std::move(submission.adapter);
  Request request = std::move(submission.request);
  if (delivery->adapter) request.adapter = static_cast<int32_t>(delivery->adapter->slot + 1);
  if (submission.text) {
    delivery->stage.emplace(
        std::move(*submission.text), submission.keep_stop_token_text,
        request.sampling.min_new_tokens,
        submission.grammar ? submission.grammar->check() : GrammarMatcher::Check());
  }
  Arrival arrival;
  arrival.request.delivery = delivery;
  arrival.request.grammar = std::move(submission.grammar);
  arrival.request.mask_queue = masks;
  arrival.request.bootstrap = std::move(submission.bootstrap);
  arrival.request.on_start = std::move(submission.on_start);
  arrival.group = submission.group;
  arrival.earlier = std::move(submission.earlier);

  if (!arrival.earlier.empty()) {
    replay(request, delivery->stage, arrival.earlier);
    const Output& last = arrival.earlier.back();
    delivery->totals.cached_tokens = last.cached_tokens;
    delivery->totals.preemptions = last.preemptions;
    delivery->totals.drafts = last.drafts;
    if (last.finish) return arrival;
    std::vector<TokenId> drawn;
    for (const Output& output : arrival.earlier)
      drawn.insert(drawn.end(), output.tokens.begin(), output.tokens.end());
    const std::optional<int64_t> experts_from = request.experts_from;
    request = request.after(drawn);
    request.experts_from = experts_from;  // Those Outputs came with none.
  }
  if (role == DisaggregationRole::kSends) {  // The decode server draws the rest.
    SamplingParams& sampling = request.sampling;
    sampling.max_new_tokens = std::min<int64_t>(sampling.max_new_tokens, 1);
    sampling.min_new_tokens = std::min<int64_t>(sampling.min_new_tokens, 1);
  }
  arrival.request.request = std::make_shared<const Request>(std::move(request));
  return arrival;
}

}  // namespace

Engine::Engine(EngineOptions options, const std::vector<Executor*>& executors, spdlog::logger& log)
    : options_(std::move(options)),
      output_workers_("output worker", worker_count(), 0),
      mask_workers_("mask worker", worker_count(), kPacedMaskNiceness),
      is_lost_(executors.size()),
      weight_version_(options_.weight_version) {
  if (options_.make_transfer) transfer_ = options_.make_transfer(*this);
  const Group::Context context{options_, log, mask_workers_, transfer_.get(),
                               [this](int64_t group) { return next_id(group); }};
  const OutputThread::Events events{[this](RequestId id, const Finish& why) { stop(id, why); },
                                    [this](RequestId id) {
                                      const std::scoped_lock lock(mutex_);
                                      deliveries_.erase(id);
                                    }};
  std::vector<Group*> groups;
  for (int64_t index = 0; index < std::ssize(executors); ++index) {
    outputs_.push_back(std::make_unique<OutputThread>(index, output_workers_, events));
    groups_.push_back(std::make_unique<Group>(
        context, index, executors.size() > 1 ? fmt::format("DP{}: ", index) : "", *outputs_.back(),
        [this, index] { resume_paced(index); }));
    groups.push_back(groups_.back().get());
  }
  const int64_t count = options_.replica_groups;
  for (int64_t first = 0; first < std::ssize(groups); first += count) {
    replicas_.push_back(
        std::make_unique<Replica>(options_, first, std::span(groups).subspan(first, count),
                                  std::span(executors).subspan(first, count),
                                  Replica::Events{[this](const Error& error) { fail(error); },
                                                  [this] { answer_load_readers(); }}));
  }
}

// Every thread ends before anything that another may call is gone.
Engine::~Engine() {  // NOLINT(bugprone-exception-escape): only a failed allocation.
  if (transfer_) transfer_->stop();
  for (const auto& replica : replicas_) replica->pause();
  for (const auto& outputs : outputs_) outputs->stop();
  mask_workers_.stop();
  output_workers_.stop();
  for (const auto& replica : replicas_) replica->stop();
}

// Requests

// Ids rise with time, and tell the group that the request came to first.
RequestId Engine::next_id(int64_t group) {
  return RequestId{ids_given_++ * std::ssize(groups_) + group};
}

int64_t Engine::first_group_of(RequestId id) const {
  return static_cast<int64_t>(id) % std::ssize(groups_);
}

std::vector<RequestId> Engine::submit(std::vector<EngineRequest> submissions) {
  const auto outputs = std::make_shared<FairWorkers::Queue>();
  const auto masks = std::make_shared<FairWorkers::Queue>();
  std::vector<Arrival> arrivals;
  for (EngineRequest& submission : submissions) {
    SHOAL_CHECK(submission.group.value_or(0) < std::ssize(groups_));
    const auto& request =
        arrivals.emplace_back(arrival_of(std::move(submission), outputs, masks, options_.role))
            .request.request;
    SHOAL_CHECK(!request || request->fits(options_.vocab, options_.longest_request));
  }

  std::vector<RequestId> ids;
  std::vector<int64_t> groups;
  std::unique_lock lock(mutex_);
  check_room(std::ssize(arrivals));
  for (const Arrival& arrival : arrivals) {
    const auto& adapter = arrival.request.delivery->adapter;
    if (adapter && adapter->revoked) throw Error(*adapter->revoked);
  }
  for (auto& [request, named, earlier] : arrivals) {
    Delivery& delivery = *request.delivery;
    delivery.group = groups.emplace_back(*choose_group(named, request.bootstrap));
    delivery.id = request.id = ids.emplace_back(next_id(delivery.group));
    delivery.thread = outputs_[delivery.group].get();
    deliveries_[delivery.id] = request.delivery;
    std::vector<PostedOutput> replayed;
    replayed.reserve(earlier.size());
    for (Output& output : earlier)
      replayed.push_back({request.delivery, std::move(output), PostedOutput::Kind::kReplayed});
    if (!replayed.empty()) delivery.thread->post(std::move(replayed));
    if (request.request) admit(std::move(request));
  }
  lock.unlock();
  plan_ahead(std::move(groups));
  return ids;
}

// To the group that its delivery names.
void Engine::admit(GroupRequest request) {
  Delivery& delivery = *request.delivery;
  delivery.new_weight_version = weight_version_;
  if (holds_arrivals_) {
    held_[delivery.id] = std::make_unique<GroupRequest>(std::move(request));
    return;
  }
  delivery.awaits_peer = request.bootstrap && options_.role == DisaggregationRole::kSends;
  groups_[delivery.group]->admit(std::move(request));
}

void Engine::check_room(int64_t requests) const {
  if (const std::optional<Error>& error = fault_ ? fault_ : refusal_)
    throw Error(ErrorKind::kUnavailable, error->what(), error->remedy());
  if (std::ranges::count(is_lost_, false) == 0)
    throw Error(ErrorKind::kUnavailable, "every rank has been lost", "try again later");
  int64_t waiting = std::ssize(held_);
  int64_t free_indices = 0;
  for (size_t i = 0; i < groups_.size(); ++i) {
    waiting += groups_[i]->gauges().waiting;
    if (!is_lost_[i]) free_indices += options_.scheduler.max_running - groups_[i]->gauges().running;
  }
  if (waiting + std::max<int64_t>(requests - free_indices, 1) <= options_.max_waiting) return;
  throw Error(
      ErrorKind::kUnavailable,
      fmt::format("the request queue is full: {} are waiting, {} more came, and the limit is {}",
                  waiting, requests, options_.max_waiting),
      "try again later, or raise --max-queued-requests");
}

// The least loaded, with ties taken in turn. Round robin counts every load as equal.
std::optional<int64_t> Engine::choose_group(std::optional<int64_t> named,
                                            const std::optional<BootstrapInfo>& bootstrap) {
  const int64_t count = std::ssize(groups_);
  if (!named && options_.balance == GroupPolicy::kByRoom && bootstrap)
    named = bootstrap->room.number % count;
  if (named && !is_lost_[*named]) return named;
  const auto load_of = [&](int64_t turn) -> int64_t {
    if (is_lost_[turn % count]) return INT64_MAX;
    const Group::Gauges& gauges = groups_[turn % count]->gauges();
    if (options_.balance == GroupPolicy::kFewestTokens) return gauges.tokens;
    return options_.balance == GroupPolicy::kFewestRequests ? gauges.waiting + gauges.running : 0;
  };
  turn_ = std::ranges::min(std::views::iota(turn_, turn_ + count), {}, load_of);
  const int64_t chosen = turn_++ % count;
  return is_lost_[chosen] ? std::nullopt : std::optional(chosen);
}

void Engine::cancel(std::span<const RequestId> ids) {
  std::vector<std::shared_ptr<Delivery>> cancelled;
  std::vector<int64_t> groups;
  {
    const std::scoped_lock lock(mutex_);
    const Finish why{.reason = Finish::Reason::kAborted, .text = "its client hung up"};
    for (const RequestId id : ids) {
      auto node = deliveries_.extract(id);
      if (!node) continue;
      held_.erase(id);
      groups_[groups.emplace_back(node.mapped()->group)]->cancel(id, why);
      cancelled.push_back(std::move(node.mapped()));
    }
  }
  for (const auto& delivery : cancelled) delivery->silence();
  plan_ahead(std::move(groups));
}

void Engine::stop(RequestId id, const Finish& why) {
  std::unique_lock lock(mutex_);
  const auto found = deliveries_.find(id);
  if (found == deliveries_.end()) return;
  const int64_t group = found->second->group;
  held_.erase(id);
  groups_[group]->cancel(id, why);
  lock.unlock();
  plan_ahead({group});
}

void Engine::abort(const std::optional<std::string>& name, const std::string& reason) {
  std::unique_lock lock(mutex_);
  std::vector<int64_t> groups =
      end_requests(name, {.reason = Finish::Reason::kAborted, .text = reason});
  lock.unlock();
  plan_ahead(std::move(groups));
}

void Engine::revoke(AdapterLease& adapter, const Error& error) {
  const std::scoped_lock lock(mutex_);
  adapter.revoked = error;
  for (const auto& [id, delivery] : deliveries_) {
    if (delivery->adapter.get() != &adapter) continue;
    held_.erase(id);
    groups_[delivery->group]->end(delivery, failed(error));
  }
}

void Engine::fail(const Error& error) {
  const std::scoped_lock lock(mutex_);
  if (fault_) return;
  fault_ = error;
  end_requests(std::nullopt, {.reason = Finish::Reason::kFailed, .text = fault_->one_line()});
}

// Gives their groups.
std::vector<int64_t> Engine::end_requests(const std::optional<std::string>& name,
                                          const Finish& finish) {
  std::vector<int64_t> groups;
  for (const auto& [id, delivery] : deliveries_) {
    if (name && delivery->name != *name) continue;
    held_.erase(id);
    groups_[groups.emplace_back(delivery->group)]->end(delivery, finish);
  }
  return groups;
}

bool Engine::flush_cache() {
  const std::scoped_lock lock(mutex_);
  if (std::ranges::any_of(groups_, &Group::has_requests)) return false;
  for (const auto& group : groups_) group->flush_cache();
  return true;
}

// Steps

// In the replicas of these groups.
void Engine::plan_ahead(std::vector<int64_t> groups) {
  for (int64_t& group : groups) group /= options_.replica_groups;
  std::ranges::sort(groups);
  groups.erase(std::ranges::unique(groups).begin(), groups.end());
  for (const int64_t replica : groups) replicas_[replica]->plan_ahead();
}

// A mask worker has a low priority, so it leaves the group's lock to another thread.
void Engine::resume_paced(int64_t group) {
  output_workers_.post(std::make_shared<FairWorkers::Queue>(), [this, group] {
    groups_[group]->end_failed_grammars();
    plan_ahead({group});
  });
}

// A request that is in transfer never leaves its first group.

void Engine::start(RequestId id) {
  {
    const std::scoped_lock lock(mutex_);
    if (const auto found = deliveries_.find(id); found != deliveries_.end())
      found->second->awaits_peer = false;
  }
  groups_[first_group_of(id)]->start(id);
  plan_ahead({first_group_of(id)});
}

void Engine::hand_over(RequestId id, Output first) {
  groups_[first_group_of(id)]->hand_over(id, std::move(first));
  plan_ahead({first_group_of(id)});
}

void Engine::drop(RequestId id, const Finish& why) {
  groups_[first_group_of(id)]->drop(id, why);
  plan_ahead({first_group_of(id)});
}

void Engine::give_back(RequestId id) {
  groups_[first_group_of(id)]->give_back(id);
  plan_ahead({first_group_of(id)});
}

// Lost ranks

bool Engine::pause(int64_t replica, const std::stop_token& stop) {
  replicas_[replica]->pause();
  answer_load_readers();
  return replicas_[replica]->await_rest(stop);
}

void Engine::evacuate(std::span<const int64_t> groups, const std::string& cause) {
  std::vector<int64_t> hosts;
  {
    const std::scoped_lock lock(mutex_);
    for (const int64_t group : groups) is_lost_[group] = true;
    for (const int64_t group : groups) {
      for (GroupRequest& request : groups_[group]->evacuate(cause)) {
        const std::optional<int64_t> host = choose_group(std::nullopt, std::nullopt);
        if (!host) {
          groups_[group]->end(request.delivery, failed(failure(cause)));
          continue;
        }
        request.delivery->group = hosts.emplace_back(*host);
        groups_[*host]->admit(std::move(request));
        ++moved_requests_;
      }
    }
  }
  plan_ahead(std::move(hosts));
}

void Engine::resume(int64_t replica, std::span<const int64_t> groups,
                    const balance::Topology& topology, std::vector<balance::Placement> placements) {
  std::vector<int64_t> serving;
  {
    const std::scoped_lock lock(mutex_);
    for (const int64_t group : groups) {
      is_lost_[group] = false;
      serving.push_back(group - replica * options_.replica_groups);
    }
  }
  replicas_[replica]->resume(std::move(serving), topology, std::move(placements));
}

// Reports

EngineStatus Engine::status() const {
  EngineStatus status;
  std::vector<int64_t> held(groups_.size());
  {
    const std::scoped_lock lock(mutex_);
    status.fault = fault_;
    status.moved_requests = moved_requests_;
    status.holds_steps = holds_steps_;
    for (const auto& [id, request] : held_) ++held[request->delivery->group];
  }
  for (const auto& group : groups_) {
    SchedulerLoad& load = status.groups.emplace_back(group->status()).load;
    load.waiting += held[status.groups.size() - 1];
    status.load.waiting += load.waiting;
    status.load.running += load.running;
    status.load.steps_in_flight += load.steps_in_flight;
  }
  if (transfer_) status.kv_transfer = transfer_->status();
  for (int64_t i = 0; i < std::ssize(replicas_); ++i) {
    const auto [step_age, balance] = replicas_[i]->status();
    if (balance) status.balance.push_back(*balance);
    if (!step_age || *step_age < status.step_age) continue;
    status.step_age = *step_age;
    status.oldest_step_replica = i;
  }
  return status;
}

std::optional<Error> Engine::check_health() {
  std::unique_lock lock(mutex_);
  if (fault_ || refusal_) return fault_ ? fault_ : refusal_;
  const std::vector<bool> is_lost = is_lost_;
  lock.unlock();
  for (int64_t group = 0; group < std::ssize(groups_); ++group) {
    std::optional<Error> trouble = groups_[group]->trouble();
    if (!trouble || is_lost[group]) continue;
    plan_ahead({group});
    return trouble;
  }
  return std::nullopt;
}

void Engine::count_expert_load(std::function<void(balance::Record)> sink) {
  {
    const std::scoped_lock lock(readers_mutex_);
    LoadReader& reader = load_readers_.emplace_back();
    reader.sink = std::move(sink);
    for (const auto& replica : replicas_) reader.reports.push_back(replica->count_soon());
  }
  for (const auto& replica : replicas_) replica->plan_ahead();
  answer_load_readers();
}

void Engine::answer_load_readers() {
  const std::scoped_lock lock(readers_mutex_);
  for (; !load_readers_.empty(); load_readers_.pop_front()) {
    const LoadReader& reader = load_readers_.front();
    std::optional<balance::Record> all;
    for (size_t i = 0; i < replicas_.size(); ++i) {
      std::optional<balance::Record> totals = replicas_[i]->totals_once_counted(reader.reports[i]);
      if (!totals) return;
      if (all) {
        all->add(*totals, 1);
      } else {
        all = std::move(totals);
      }
    }
    reader.sink(std::move(*all));
  }
}

}  // namespace shoal
