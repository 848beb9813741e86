#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "base/error.h"
#include "engine/step_meter.h"
#include "scheduler/scheduler.h"
#include "text/output_text.h"

namespace shoal {

struct EngineOptions {
  SchedulerOptions scheduler;
  int64_t vocab = 0;
  int64_t longest_request = 0;
  int64_t max_waiting = 0;
  bool overlap = true;  // Plan the next step while this one runs.
  int64_t steps_per_log_line = 40;
};

struct Submission {
  std::string name;  // What abort() knows it by.
  Request request;
  std::optional<OutputText> text;  // Without it, Outputs carry ids alone.
  bool keep_stop_token_text = false;
  // Gets every Output, the last with a Finish, unless the request is cancelled. It is called with
  // the engine's lock held, so it must be quick and must not call the engine.
  std::function<void(Output)> sink;
};

struct EngineStatus {
  SchedulerLoad load;
  double generated_per_second = 0;
  Clock::duration step_age{};  // How long the running step has taken so far.
  std::optional<Error> fault;  // After one, every request has failed and no more are taken.
};

// Gives the scheduler a clock and threads, and turns its tokens into text. Thread-safe.
//
// Whichever thread brings an event plans the steps that it makes possible. One thread launches
// them and another waits for their results, so the device never waits for either.
class Engine {
 public:
  Engine(const EngineOptions& options, Executor& executor, spdlog::logger& log);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();  // Waits for the running step.

  // Takes all or none. Throws kUnavailable if the queue is full or the engine has faulted.
  std::vector<RequestId> submit(std::vector<Submission> submissions);
  // Their sinks are not called again once this returns. Finished requests are ignored.
  void cancel(std::span<const RequestId> ids);
  // Ends the requests with exactly this name, or all, and tells their sinks.
  void abort(const std::optional<std::string>& name, const std::string& reason);
  // Ends every request with the error, and refuses later ones.
  void fail(const Error& error);
  // False, and nothing is done, if any request is waiting or running.
  bool flush_cache();
  EngineStatus status() const;

 private:
  struct Listener {
    Submission submission;  // Its request has moved to the scheduler.
    int64_t min_new_tokens = 0;
    int64_t generated = 0;
    int64_t cached_tokens = 0;
    int64_t preemptions = 0;
  };

  struct Launched {
    PendingStep collect;
    StepCounts counts;
  };

  void launch_steps(const std::stop_token& stop);
  void collect_steps(const std::stop_token& stop);
  void run_guarded(void (Engine::*loop)(const std::stop_token&), const std::stop_token& stop);

  // These need the lock.
  void apply(Event event);
  void deliver(RequestId id, Output output);
  static void add_text(Listener& listener, Output& output);
  void end_requests(const std::optional<std::string>& name, const Finish& finish);
  void plan_ahead();

  EngineOptions options_;
  Executor& executor_;
  mutable std::mutex mutex_;
  Scheduler scheduler_;
  std::map<RequestId, Listener> listeners_;
  int64_t next_id_ = 0;
  std::optional<Error> fault_;
  StepMeter meter_;
  Clock::time_point step_started_;
  std::deque<StepPlan> to_launch_;
  std::deque<Launched> to_collect_;
  std::condition_variable_any step_planned_;
  std::condition_variable_any step_launched_;
  std::jthread launcher_;
  std::jthread collector_;
};

}  // namespace shoal
