#pragma once

#include "runtime/engine/draft_cost_model.h"
#include "runtime/engine/group.h"

namespace shoal {

// Keeps the groups that share experts in step. Thread-safe.
//
// Each group has a thread that launches its steps and one that waits for their results, so the
// device never waits for either. Where there are several, they plan on their launchers, all at
// once, and meet here only to trade the sizes of their steps.
class Replica {
 public:
  struct Events {
    std::function<void(const Error&)> fault;
    std::function<void()> counted;  // The balancer has taken a report.
  };

  struct Status {
    std::optional<Clock::duration> step_age;
    std::optional<BalanceStatus> balance;
  };

  // `first` is the number of its first group, for the threads' names.
  Replica(const EngineOptions& options, int64_t first, std::span<Group* const> groups,
          std::span<Executor* const> executors, Events events);
  // It must be called before the end, and after a pause. It waits for the running step.
  void stop();

  // Plans the steps that have become possible. Call it after an event, with no group locked.
  void plan_ahead();
  // Plans no more, as it does by itself once a step is lost.
  void pause();
  // The same for as long as it is held, whatever its ranks do.
  void hold(bool is_held);
  // After either, waits until no step is in flight. False if a stop came first.
  bool await_rest(const std::stop_token& stop);
  // At rest. From now on these of its groups step together.
  void resume(std::vector<int64_t> serving, const balance::Topology& topology,
              std::vector<balance::Placement> placements);

  Status status() const;
  // See ExpertBalancer. While it is paused or held, what it has counted will do.
  int64_t count_soon();
  std::optional<balance::Record> totals_once_counted(int64_t number) const;

 private:
  // One step of every serving group. Each fills its own place in `sizes`.
  struct Step {
    std::vector<StepSize> sizes;
    ExpertOrders orders;
    Clock::time_point planned_at;
    // Under the lock:
    int64_t unfinished = 0;
    std::vector<int32_t> slot_tokens;
    bool is_lost = false;
  };

  struct Launched {
    std::shared_ptr<Step> step;
    PendingStep collect;
    StepCounts counts;
    bool is_idle = false;
  };

  struct Lane {
    Group& group;
    Executor& executor;
    StepPlan planned;
    bool has_failed = false;  // Only its launcher uses it.
    Channel<std::function<void()>> to_launcher;
    Channel<Launched> to_collector;
    std::jthread launcher;
    std::jthread collector;
  };

  bool may_plan() const;
  bool plan_step();
  void for_each_serving(const std::function<void(Lane&, size_t place)>& work);
  void launch(Lane& lane, StepPlan plan, const std::shared_ptr<Step>& step);
  void collect_steps(Lane& lane);
  void finish(Step& step, std::optional<std::vector<int32_t>> slot_tokens);
  bool guarded(const std::function<void()>& work) const;

  const EngineOptions& options_;
  const Events events_;

  std::mutex planning_mutex_;     // It is taken before the other.
  std::vector<int64_t> serving_;  // Under that one.

  mutable std::mutex mutex_;
  std::condition_variable_any step_finished_;
  bool is_paused_ = false;
  bool is_held_ = false;
  int64_t steps_planned_ = 0;
  int64_t steps_finished_ = 0;
  std::optional<int64_t> awaited_step_;  // A group needs its results before it can plan.
  Clock::time_point step_started_;
  DraftCostModel cost_model_;
  std::optional<ExpertBalancer> balancer_;

  std::deque<Lane> lanes_;
};

}  // namespace shoal
