#include "engine/engine.h"

namespace shoal {
namespace {

// Waits for the queue's first item. Gives nothing once a stop is requested.
template <class T>
std::optional<T> pop(std::deque<T>& queue, std::condition_variable_any& filled, std::mutex& mutex,
                     const std::stop_token& stop) {
  std::unique_lock lock(mutex);
  filled.wait(lock, stop, [&] { return !queue.empty(); });
  if (stop.stop_requested()) return std::nullopt;
  T item = std::move(queue.front());
  queue.pop_front();
  return item;
}

}  // namespace

Engine::Engine(const EngineOptions& options, Executor& executor, spdlog::logger& log)
    : options_(options),
      executor_(executor),
      scheduler_(options.scheduler),
      meter_(log, options.steps_per_log_line, options.scheduler.pages),
      launcher_([this](const std::stop_token& stop) { run_guarded(&Engine::launch_steps, stop); }),
      collector_(
          [this](const std::stop_token& stop) { run_guarded(&Engine::collect_steps, stop); }) {}

Engine::~Engine() { launcher_.request_stop(); }

std::vector<RequestId> Engine::submit(std::vector<Submission> submissions) {
  for (const Submission& submission : submissions) {
    SHOAL_CHECK(submission.request.fits(options_.vocab, options_.longest_request));
  }
  const std::scoped_lock lock(mutex_);
  if (fault_) throw Error(ErrorKind::kUnavailable, fault_->what(), fault_->remedy());
  const SchedulerLoad load = scheduler_.load();
  const int64_t unseated =
      std::ssize(submissions) - (options_.scheduler.max_running - load.running);
  if (load.waiting + std::max<int64_t>(unseated, 1) > options_.max_waiting) {
    throw Error(
        ErrorKind::kUnavailable,
        fmt::format("the request queue is full: {} are waiting, {} more came, and the limit is {}",
                    load.waiting, submissions.size(), options_.max_waiting),
        "try again later, or raise --max-queued-requests");
  }
  std::vector<RequestId> ids;
  for (Submission& submission : submissions) {
    const RequestId id = ids.emplace_back(RequestId{next_id_++});
    const int64_t min_new_tokens = submission.request.sampling.min_new_tokens;
    apply(Submit{id, std::make_shared<const Request>(std::move(submission.request))});
    listeners_.emplace(id, Listener{std::move(submission), min_new_tokens});
  }
  plan_ahead();
  return ids;
}

void Engine::cancel(std::span<const RequestId> ids) {
  const std::scoped_lock lock(mutex_);
  for (const RequestId id : ids) {
    if (listeners_.erase(id) > 0) apply(Cancel{id});
  }
  plan_ahead();
}

void Engine::abort(const std::optional<std::string>& name, const std::string& reason) {
  const std::scoped_lock lock(mutex_);
  end_requests(name, {.reason = Finish::Reason::kAborted, .text = reason});
  plan_ahead();
}

void Engine::fail(const Error& error) {
  const std::scoped_lock lock(mutex_);
  if (!fault_) fault_ = error;
  end_requests(std::nullopt, {.reason = Finish::Reason::kFailed, .text = fault_->one_line()});
}

bool Engine::flush_cache() {
  const std::scoped_lock lock(mutex_);
  if (!listeners_.empty()) return false;
  apply(FlushCache{});
  return true;
}

EngineStatus Engine::status() const {
  const std::scoped_lock lock(mutex_);
  const SchedulerLoad load = scheduler_.load();
  return {.load = load,
          .generated_per_second = meter_.generated_per_second(),
          .step_age = load.steps_in_flight > 0 ? Clock::now() - step_started_ : Clock::duration{},
          .fault = fault_};
}

void Engine::run_guarded(void (Engine::*loop)(const std::stop_token&),
                         const std::stop_token& stop) {
  try {
    (this->*loop)(stop);
  } catch (const Error& error) {
    fail(error);
  } catch (const std::exception& error) {
    fail(failure(fmt::format("a step failed: {}", error.what())));
  }
}

void Engine::launch_steps(const std::stop_token& stop) {
  while (std::optional<StepPlan> step = pop(to_launch_, step_planned_, mutex_, stop)) {
    StepCounts counts;
    for (const StepRow& row : step->rows) {
      counts.computed += std::ssize(row.tokens);
      counts.sampled += row.samples ? 1 : 0;
    }
    PendingStep pending = executor_.launch(std::move(*step));
    const std::scoped_lock lock(mutex_);
    to_collect_.push_back({std::move(pending), counts});
    step_launched_.notify_one();
  }
}

void Engine::collect_steps(const std::stop_token& stop) {
  while (const std::optional<Launched> step = pop(to_collect_, step_launched_, mutex_, stop)) {
    StepResult result = step->collect();
    const std::scoped_lock lock(mutex_);
    const Clock::time_point now = Clock::now();
    meter_.record(step->counts, now - step_started_, scheduler_.load());
    step_started_ = now;
    apply(std::move(result));
    plan_ahead();
  }
}

void Engine::plan_ahead() {
  while (options_.overlap || scheduler_.load().steps_in_flight == 0) {
    std::optional<StepPlan> step = scheduler_.plan();
    if (!step) return;
    if (scheduler_.load().steps_in_flight == 1) step_started_ = Clock::now();
    to_launch_.push_back(std::move(*step));
    step_planned_.notify_one();
  }
}

void Engine::apply(Event event) {
  Effects effects;
  scheduler_.apply(std::move(event), effects);
  for (auto& [id, output] : effects) deliver(id, std::move(output));
}

void Engine::end_requests(const std::optional<std::string>& name, const Finish& finish) {
  for (auto next = listeners_.begin(); next != listeners_.end();) {
    const auto& [id, listener] = *next++;
    if (name && listener.submission.name != *name) continue;
    deliver(id, {.cached_tokens = listener.cached_tokens,
                 .preemptions = listener.preemptions,
                 .finish = finish});
  }
}

void Engine::deliver(RequestId id, Output output) {
  Listener& listener = listeners_.at(id);
  listener.cached_tokens = output.cached_tokens;
  listener.preemptions = output.preemptions;
  if (listener.submission.text) add_text(listener, output);
  const bool finished = output.finish.has_value();
  listener.submission.sink(std::move(output));
  if (!finished) return;
  listeners_.erase(id);
  apply(Cancel{id});
}

void Engine::add_text(Listener& listener, Output& output) {
  Submission& submission = listener.submission;
  OutputText& text = *submission.text;
  const bool ends_on_stop_token =
      output.finish && output.finish->reason == Finish::Reason::kStopToken;
  const size_t shown =
      output.tokens.size() - (ends_on_stop_token && !submission.keep_stop_token_text ? 1 : 0);
  try {
    for (size_t i = 0; i < shown && !text.matched_stop(); ++i) {
      output.text += text.push(output.tokens[i], ++listener.generated >= listener.min_new_tokens);
    }
    if (output.finish) output.text += text.finish();
  } catch (const Error& error) {
    output.finish = {
        .reason = Finish::Reason::kFailed, .text = error.one_line(), .field = error.field()};
  }
  if (text.matched_stop()) {
    output.finish = {.reason = Finish::Reason::kStopText, .text = *text.matched_stop()};
  }
}

}  // namespace shoal
