#pragma once

#include <spdlog/fwd.h>

#include <chrono>

#include "runtime/scheduler/scheduler.h"

namespace shoal {

using Clock = std::chrono::steady_clock;

// Drafts are in neither.
struct StepCounts {
  int64_t computed = 0;  // Positions.
  int64_t sampled = 0;
  int64_t copied = 0;  // Full pages, if the step loads some and no group has a row in it.
};

// The last whole run of steps.
struct RecentWork {
  double generated_per_second = 0;
  double cache_hit_rate = 0;  // Of the last run that started a request.
  int64_t preemptions = 0;
  DraftCounts drafts;
};

// Measures throughput over runs of steps, and logs a line after each run.
class StepMeter {
 public:
  StepMeter(spdlog::logger& log, std::string prefix, int64_t steps_per_line, int64_t pages);

  // Time spent idle is not counted. A run ends early when its steps are slow.
  void record(StepCounts counts, Clock::duration took, const SchedulerLoad& load);
  const RecentWork& recent() const { return recent_; }

 private:
  spdlog::logger& log_;
  std::string prefix_;
  int64_t steps_per_line_;
  int64_t pages_;
  int64_t steps_ = 0;
  StepCounts counts_;
  std::chrono::duration<double> busy_{};
  SchedulerLoad load_before_;
  RecentWork recent_;
};

}  // namespace shoal
