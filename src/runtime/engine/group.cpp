#include "runtime/engine/group.h"

#include <spdlog/logger.h>

#include <algorithm>
#include <ranges>

namespace shoal {
namespace {

// Past this, the request itself may be what ends ranks.
constexpr int64_t kMostLosses = 2;

Output ending(const Delivery& delivery, const Finish& finish) {
  Output output = delivery.totals;
  output.finish = finish;
  return output;
}

}  // namespace

class Group::Change {
 public:
  explicit Change(Group& group) : group_(group), lock_(group.mutex_) {}
  Change(const Change&) = delete;
  Change& operator=(const Change&) = delete;

  ~Change() {  // NOLINT(bugprone-exception-escape): only a failed allocation.
    const SchedulerLoad load = group_.load();
    group_.gauges_.waiting = load.waiting;
    group_.gauges_.running = load.running;
    group_.gauges_.tokens = group_.tokens_;
    if (!group_.unposted_.empty()) group_.outputs_.post(std::exchange(group_.unposted_, {}));
  }

 private:
  Group& group_;
  const std::scoped_lock<std::mutex> lock_;
};

Group::Group(Context context, int64_t index, const std::string& log_prefix, OutputThread& outputs,
             std::function<void()> on_paced_mask)
    : context_(std::move(context)),
      index_(index),
      outputs_(outputs),
      scheduler_(context_.options.scheduler),
      meter_(context_.log, log_prefix, context_.options.steps_per_log_line,
             context_.options.scheduler.pages),
      load_costs_(context_.options.scheduler.page_size),
      health_(context_.log, log_prefix, context_.options.vocab,
              std::min(context_.options.longest_request,
                       context_.options.scheduler.pages * context_.options.scheduler.page_size)),
      masks_(context_.options.vocab, context_.mask_workers, std::move(on_paced_mask)) {}

// Requests

void Group::admit(GroupRequest request) {
  const Change change(*this);
  enter(std::move(request));
}

void Group::enter(GroupRequest request) {
  const RequestId id = request.id;
  Member& member = members_.emplace(id, Member{std::move(request)}).first->second;
  const Request& asked = *member.request;
  if (member.delivery) member.totals_before = member.delivery->totals;
  tokens_ += std::ssize(asked.prompt);
  if (member.grammar)
    masks_.add(id, member.grammar, member.mask_queue, std::span(asked.prompt).last(asked.resumed));
  if (member.bootstrap) context_.transfer->open(id, *member.bootstrap, asked);
  if (member.bootstrap && context_.options.role == DisaggregationRole::kSends) {
    member.is_held = true;
    ++held_;
  } else {
    submit(member);
  }
}

void Group::submit(Member& member) {
  apply(Submit{member.id, member.request,
               member.bootstrap ? context_.options.role : DisaggregationRole::kNone});
}

void Group::cancel(RequestId id, const Finish& why) {
  const Change change(*this);
  release(id, why);
}

void Group::end(const std::shared_ptr<Delivery>& delivery, const Finish& finish) {
  const Change change(*this);
  cut_short(delivery, finish);
}

void Group::cut_short(const std::shared_ptr<Delivery>& delivery, const Finish& finish) {
  post(delivery, ending(*delivery, finish), PostedOutput::Kind::kCutShort);
  release(delivery->id, finish);
}

void Group::end_failed_grammars() {
  const Change change(*this);
  fail_grammars();
}

// After any queued Outputs, one of which may end the request first.
void Group::fail_grammars() {
  for (const auto& [id, error] : masks_.take_failures()) {
    const auto found = members_.find(id);
    if (found == members_.end()) continue;
    const std::shared_ptr<Delivery>& delivery = found->second.delivery;
    post(delivery, ending(*delivery, failed(error)), PostedOutput::Kind::kDrawn);
    release(id, failed(error));
  }
}

bool Group::has_requests() const {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(members_, [](const auto& entry) { return !!entry.second.delivery; });
}

void Group::flush_cache() {
  const Change change(*this);
  end_probes();
  apply(FlushCache{});
}

std::vector<GroupRequest> Group::evacuate(const std::optional<std::string>& cause) {
  const Change change(*this);
  end_probes();
  std::vector<GroupRequest> moving;
  while (!members_.empty()) {
    const Member& member = members_.begin()->second;
    GroupRequest rest = member;
    if (member.has_started) ++(cause ? rest.losses : rest.delivery->totals.preemptions);
    if (rest.bootstrap) {
      cut_short(rest.delivery, failed({ErrorKind::kUnavailable,
                                       cause ? "its pages were on a lost rank: " + *cause
                                             : "it was retracted during its KV transfer",
                                       "send the request again"}));
    } else if (cause && rest.losses > kMostLosses) {
      cut_short(rest.delivery, failed(failure(fmt::format(
                                   "{} ranks in turn were lost while they ran it; the last was {}",
                                   rest.losses, *cause))));
    } else {
      rest.request = std::make_shared<const Request>(member.request->after(member.drawn));
      if (rest.grammar) rest.grammar = rest.grammar->afresh();
      release(rest.id, {});
      moving.push_back(std::move(rest));
    }
  }
  apply(FlushCache{});
  std::ranges::sort(moving, {}, &GroupRequest::id);
  return moving;
}

void Group::release(RequestId id, const Finish& why) {
  const auto node = members_.extract(id);
  if (!node) return;
  const Member& member = node.mapped();
  tokens_ -= std::ssize(member.request->prompt) + std::ssize(member.drawn);
  held_ -= member.is_held ? 1 : 0;
  masks_.remove(id);
  apply(Cancel{id});
  if (member.bootstrap) context_.transfer->close(id, why);
  if (!member.delivery) health_.end_probe(why);
}

// Steps

void Group::prepare() {
  probe_if_due();
  for (const LimitOutput& limit : masks_.take_limits()) apply(limit);
}

bool Group::awaits_results(const DraftBudget& terms) {
  const Change change(*this);
  prepare();
  return scheduler_.awaits_results(terms);
}

StepPlan Group::plan(const DraftBudget& terms) {
  const Change change(*this);
  prepare();
  StepPlan step = scheduler_.plan(terms).value_or(StepPlan{});
  for (const RequestId id : step.started) note_start(members_.at(id));
  pass_on_pinned();
  masks_.order(step);
  masks_.start(scheduler_.oldest_step());
  return step;
}

void Group::note_start(Member& member) const {
  member.has_started = true;
  if (const auto on_start = std::exchange(member.on_start, nullptr)) on_start(index_);
}

void Group::take_result(StepResult result, StepCounts counts, Clock::duration took) {
  const Change change(*this);
  halved_steps_ += result.was_halved ? 1 : 0;
  if (!result.rows.empty()) meter_.record(counts, took, scheduler_.load());
  if (context_.options.scheduler.host.pages > 0) price_loads(result, counts, took);
  fail_grammars();
  for (const DiscardDraws& late : masks_.take_late()) apply(late);
  masks_.cut_at_dead_ends(result);
  unposted_.reserve(result.rows.size());
  apply(std::move(result));
  masks_.start(scheduler_.oldest_step());
  probe_if_due();
}

void Group::price_loads(const StepResult& result, StepCounts counts, Clock::duration took) {
  const double seconds = std::chrono::duration<double>(took).count();
  const LoadPrices before = load_costs_.prices();
  if (counts.computed > 2 * counts.sampled) load_costs_.record_prefill(counts.computed, seconds);
  if (counts.copied > 0) load_costs_.record_copies(counts.copied, seconds);
  for (const DiskReport& report : result.disk) {
    if (report.read_seconds > 0) load_costs_.record_read(report.pages, report.read_seconds);
  }
  const LoadPrices prices = load_costs_.prices();
  if (before.host + before.disk < 1 && prices.host + prices.disk >= 1) {
    context_.log.warn(
        "a page from the {} tier has taken {:.1f} times as long as computing it, so that tier is "
        "not read for some minutes",
        prices.host >= 1 ? "host" : "disk",
        prices.host >= 1 ? prices.host : prices.host + prices.disk);
  }
  apply(prices);
}

void Group::lose_steps() {
  const Change change(*this);
  apply(LoseSteps{});
  masks_.forget_steps();
}

void Group::start_masks() {
  const std::scoped_lock lock(mutex_);
  masks_.start();
}

void Group::apply(Event event) {
  Effects effects;
  const bool is_step = std::holds_alternative<StepResult>(event);
  scheduler_.apply(std::move(event), effects);
  if (is_step) note_health(effects);
  pass_on_pinned();
  for (auto& [id, output] : effects) {
    if (context_.options.role == DisaggregationRole::kSends && members_.at(id).bootstrap &&
        output.finish->reason != Finish::Reason::kFailed) {
      context_.transfer->computed(id, output);
    } else {
      deliver(id, std::move(output));
    }
  }
}

void Group::deliver(RequestId id, Output output) {
  Member& member = members_.at(id);
  member.drawn.insert(member.drawn.end(), output.tokens.begin(), output.tokens.end());
  tokens_ += std::ssize(output.tokens);
  if (!output.finish && member.grammar) masks_.take_tokens(id, output.tokens);
  const std::optional<Finish> finish = output.finish;
  if (member.delivery) {
    const Output& before = member.totals_before;
    Output& totals = member.delivery->totals;
    if (member.request->resumed > 0) {
      output.cached_tokens = before.cached_tokens;
      output.tier_tokens = before.tier_tokens;
    }
    totals.tier_tokens = output.tier_tokens;
    totals.cached_tokens = output.cached_tokens;
    totals.preemptions = output.preemptions += before.preemptions;
    totals.drafts = output.drafts = output.drafts + before.drafts;
    post(member.delivery, std::move(output), PostedOutput::Kind::kDrawn);
  }
  if (finish) release(id, *finish);
}

// A request that has moved here keeps its thread, and so the order of its Outputs.
void Group::post(const std::shared_ptr<Delivery>& delivery, Output output,
                 PostedOutput::Kind kind) {
  PostedOutput posted{delivery, std::move(output), kind};
  if (delivery->thread == &outputs_) {
    unposted_.push_back(std::move(posted));
  } else {
    delivery->thread->post({std::move(posted)});
  }
}

// Health

void Group::probe_if_due() {
  std::optional<Request> probe = health_.probe_if_due(Clock::now());
  if (!probe) return;
  GroupRequest request;
  request.id = context_.next_id(index_);
  request.request = std::make_shared<const Request>(std::move(*probe));
  enter(std::move(request));
}

void Group::end_probes() {
  const auto probe =
      std::ranges::find_if(members_, [](const auto& entry) { return !entry.second.delivery; });
  if (probe != members_.end()) release(probe->first, {.reason = Finish::Reason::kAborted});
}

// Takes a step's effects, where the only failure is that of the logits.
void Group::note_health(const Effects& effects) {
  const Clock::time_point now = Clock::now();
  health_.note_recoveries(scheduler_.load().recovered, now);
  for (const auto& [id, output] : effects) {
    if (!output.finish || !members_.at(id).delivery) continue;
    if (output.finish->reason == Finish::Reason::kFailed) {
      health_.note_failure(members_.at(id).delivery->name, now);
    } else if (!output.tokens.empty()) {
      health_.note_success();
    }
  }
}

std::optional<Error> Group::trouble() const {
  const std::scoped_lock lock(mutex_);
  return health_.trouble();
}

SchedulerLoad Group::load() const {
  SchedulerLoad load = scheduler_.load();
  load.waiting += held_;
  return load;
}

GroupStatus Group::status() const {
  const std::scoped_lock lock(mutex_);
  return {load(), meter_.recent(), halved_steps_};
}

// Disaggregation

void Group::pass_on_pinned() {
  for (PinnedPages& pinned : scheduler_.take_pinned()) {
    note_start(members_.at(pinned.id));
    context_.transfer->pin(pinned.id, index_, std::move(pinned.pages));
  }
}

void Group::start(RequestId id) {
  const Change change(*this);
  const auto found = members_.find(id);
  if (found == members_.end()) return;
  found->second.is_held = false;
  --held_;
  submit(found->second);
}

void Group::hand_over(RequestId id, Output first) {
  const Change change(*this);
  const auto found = members_.find(id);
  if (found == members_.end()) return;
  found->second.bootstrap.reset();
  if (context_.options.role == DisaggregationRole::kSends) {
    first.finish = Finish{.reason = Finish::Reason::kLength};
    deliver(id, std::move(first));
  } else {
    apply(Received{id, std::move(first)});
  }
}

void Group::drop(RequestId id, const Finish& why) {
  const Change change(*this);
  if (const auto found = members_.find(id); found != members_.end())
    cut_short(std::shared_ptr(found->second.delivery), why);
}

void Group::give_back(RequestId id) {
  const Change change(*this);
  apply(Unpinned{id});
}

}  // namespace shoal
