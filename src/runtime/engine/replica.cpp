#include "runtime/engine/replica.h"

#include <algorithm>
#include <latch>

#include "base/thread_name.h"

namespace shoal {

Replica::Replica(const EngineOptions& options, int64_t first, std::span<Group* const> groups,
                 std::span<Executor* const> executors, Events events)
    : options_(options), events_(std::move(events)) {
  if (options.balancer) balancer_.emplace(*options.balancer);
  for (int64_t i = 0; i < std::ssize(groups); ++i) {
    serving_.push_back(i);
    Lane& lane = lanes_.emplace_back(*groups[i], *executors[i]);
    lane.launcher = std::jthread([&lane, number = first + i] {
      name_thread(fmt::format("launcher {}", number));
      while (const std::optional<std::function<void()>> task = lane.to_launcher.pop()) (*task)();
    });
    lane.collector = std::jthread([this, &lane, number = first + i] {
      name_thread(fmt::format("collector {}", number));
      guarded([&] { collect_steps(lane); });
    });
  }
}

void Replica::stop() {
  for (Lane& lane : lanes_) {
    lane.to_launcher.close();
    lane.to_collector.close();
    lane.group.start_masks();
  }
  for (Lane& lane : lanes_) {
    lane.launcher.join();
    lane.collector.join();
  }
}

bool Replica::guarded(const std::function<void()>& work) const {
  try {
    work();
    return true;
  } catch (const Error& error) {
    events_.fault(error);
  } catch (const std::exception& error) {
    events_.fault(failure(fmt::format("a step failed: {}", error.what())));
  }
  return false;
}

// Planning

// Each step that finishes meanwhile brings a caller of its own, so none is kept here for long.
void Replica::plan_ahead() {
  if (!may_plan()) return;
  const std::scoped_lock planning(planning_mutex_);
  for (int64_t steps = 0; steps < options_.steps_in_flight() && may_plan() && plan_step();
       ++steps) {
  }
}

bool Replica::may_plan() const {
  const std::scoped_lock lock(mutex_);
  return !is_paused_ && !is_held_ && awaited_step_ != steps_finished_ &&
         steps_planned_ - steps_finished_ < options_.steps_in_flight();
}

// While any group has work, the idle ones get an empty step.
bool Replica::plan_step() {
  std::unique_lock lock(mutex_);
  const DraftBudget terms = options_.adaptive_drafts ? cost_model_.terms() : DraftBudget{};
  const int64_t oldest = steps_finished_;
  const bool may_await = options_.scheduler.drafts.most > 0 && steps_planned_ > oldest;
  lock.unlock();

  std::atomic<bool> awaits = false;
  if (may_await) {
    for_each_serving([&](Lane& lane, size_t) {
      if (lane.group.awaits_results(terms)) awaits = true;
    });
  }
  if (awaits) {
    lock.lock();
    awaited_step_ = oldest;
    return false;
  }
  const auto step = std::make_shared<Step>();
  step->sizes.resize(serving_.size());
  std::atomic<bool> idle = true;
  for_each_serving([&](Lane& lane, size_t place) {
    lane.planned = lane.group.plan(terms);
    step->sizes[place] = lane.planned.size();
    if (!lane.planned.is_idle()) idle = false;
  });

  lock.lock();
  if (idle && !(balancer_ && balancer_->has_orders())) return false;
  if (balancer_) step->orders = balancer_->orders_for_next_step();
  step->unfinished = std::ssize(serving_);
  step->planned_at = Clock::now();
  if (steps_planned_++ == steps_finished_) step_started_ = step->planned_at;
  lock.unlock();
  for (const int64_t index : serving_) {
    Lane& lane = lanes_[index];
    lane.to_launcher.push([this, &lane, step, plan = std::move(lane.planned)]() mutable {
      if (!lane.has_failed)
        lane.has_failed = !guarded([&] { launch(lane, std::move(plan), step); });
    });
  }
  return true;
}

// A lone group's launcher may be computing a step.
void Replica::for_each_serving(const std::function<void(Lane&, size_t place)>& work) {
  if (lanes_.size() == 1) return work(lanes_[0], 0);
  const auto done = std::make_shared<std::latch>(std::ssize(serving_));
  for (size_t place = 0; place < serving_.size(); ++place) {
    Lane& lane = lanes_[serving_[place]];
    lane.to_launcher.push([&work, &lane, place, done] {
      work(lane, place);
      done->count_down();
    });
  }
  done->wait();
}

// Running

void Replica::launch(Lane& lane, StepPlan plan, const std::shared_ptr<Step>& step) {
  plan.experts = step->orders;
  if (step->sizes.size() > 1) plan.groups = step->sizes;
  const StepSize size = plan.size();
  StepCounts counts{size.tokens - size.drafts,
                    std::ranges::count(plan.rows, true, &StepRow::samples)};
  if (size.loads > 0 && std::ranges::max(step->sizes, {}, &StepSize::tokens).tokens == 0)
    counts.copied = std::ssize(plan.tiers.loads.full) + std::ssize(plan.tiers.stores.full);
  const bool is_idle = plan.is_idle();
  PendingStep collect = lane.executor.launch(std::move(plan));
  lane.to_collector.push({step, std::move(collect), counts, is_idle});
}

void Replica::collect_steps(Lane& lane) {
  Clock::time_point last_done;
  while (const std::optional<Launched> launched = lane.to_collector.pop()) {
    StepResult result;
    try {
      result = launched->collect();
    } catch (const StepLost&) {
      pause();
      lane.group.lose_steps();
      finish(*launched->step, std::nullopt);
      continue;
    }
    const Clock::time_point began = std::max(last_done, launched->step->planned_at);
    last_done = Clock::now();
    std::vector<int32_t> slot_tokens = std::move(result.slot_tokens);
    // The scheduler never planned an idle step.
    if (!launched->is_idle)
      lane.group.take_result(std::move(result), launched->counts, last_done - began);
    finish(*launched->step, std::move(slot_tokens));
  }
}

// For one group. It has no tokens to give if its step is lost.
void Replica::finish(Step& step, std::optional<std::vector<int32_t>> slot_tokens) {
  std::unique_lock lock(mutex_);
  step.is_lost |= !slot_tokens;
  if (slot_tokens && !slot_tokens->empty()) step.slot_tokens = std::move(*slot_tokens);
  if (--step.unfinished > 0) return;
  const Clock::time_point now = Clock::now();
  const bool counted = balancer_ && !step.is_lost && step.orders.report_load;
  if (counted) balancer_->take(step.slot_tokens);
  if (options_.scheduler.drafts.most > 0 && !step.is_lost &&
      std::ranges::max(step.sizes, {}, &StepSize::tokens).tokens > 0) {
    cost_model_.record(step.sizes, std::chrono::duration<double>(now - step_started_).count());
  }
  step_started_ = now;
  ++steps_finished_;
  if (is_paused_ || is_held_) step_finished_.notify_all();
  lock.unlock();
  plan_ahead();
  if (counted) events_.counted();
}

// Regrouping

void Replica::pause() {
  {
    const std::scoped_lock lock(mutex_);
    is_paused_ = true;
  }
  const std::scoped_lock planning(planning_mutex_);  // A step may be half planned.
}

void Replica::hold(bool is_held) {
  {
    const std::scoped_lock planning(planning_mutex_);
    const std::scoped_lock lock(mutex_);
    is_held_ = is_held;
  }
  plan_ahead();
}

bool Replica::await_rest(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  return step_finished_.wait(lock, stop, [&] { return steps_finished_ == steps_planned_; });
}

void Replica::resume(std::vector<int64_t> serving, const balance::Topology& topology,
                     std::vector<balance::Placement> placements) {
  // No step is in flight, but reports on disk orders may have been.
  for (const int64_t index : serving) lanes_[index].group.lose_steps();
  {
    const std::scoped_lock planning(planning_mutex_);
    const std::scoped_lock lock(mutex_);
    SHOAL_CHECK(is_paused_ && steps_finished_ == steps_planned_ && !serving.empty());
    serving_ = std::move(serving);
    if (balancer_) balancer_->restart(topology, std::move(placements));
    is_paused_ = false;
  }
  plan_ahead();
}

// Reports

Replica::Status Replica::status() const {
  const std::scoped_lock lock(mutex_);
  Status status;
  if (steps_planned_ > steps_finished_) status.step_age = Clock::now() - step_started_;
  if (balancer_) status.balance = balancer_->status();
  return status;
}

int64_t Replica::count_soon() {
  const std::scoped_lock lock(mutex_);
  return balancer_->count_soon();
}

std::optional<balance::Record> Replica::totals_once_counted(int64_t number) const {
  const std::scoped_lock lock(mutex_);
  if (!is_paused_ && !is_held_ && !balancer_->has_counted(number)) return std::nullopt;
  return balancer_->totals();
}

}  // namespace shoal
