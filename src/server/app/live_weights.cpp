#include "server/app/live_weights.h"

#include <spdlog/logger.h>

#include "base/thread_name.h"

namespace shoal {
namespace {

constexpr int64_t kMostPostedChanges = 64;
constexpr const char* kAbortedForPause = "aborted through /pause_generation";
constexpr const char* kAbortedForUpdate = "aborted through /update_weights_from_disk";

}  // namespace

LiveWeights::LiveWeights(const Invocation& call, const ModelConfig& model, Engine& engine,
                         WeightRanks& ranks, transfer::TransferEndpoint* endpoint)
    : call_(call),
      holds_draft_model_(model.draft_model && model.draft_model->is_bundled),
      engine_(engine),
      ranks_(ranks),
      endpoint_(endpoint),
      path_(call.options.model.path),
      thread_([this] {
        name_thread("live weights");
        for (; const std::optional<std::function<void()>> work = work_.pop(); --posted_) (*work)();
        hold_ = {};
      }) {}

LiveWeights::~LiveWeights() {
  stop_.request_stop();
  work_.close();
}

void LiveWeights::post(std::function<void()> work) {
  if (++posted_ <= kMostPostedChanges) return work_.push(std::move(work));
  --posted_;
  throw Error(ErrorKind::kUnavailable,
              fmt::format("{} updates, pauses and releases are waiting", kMostPostedChanges),
              "send one at a time");
}

std::string LiveWeights::model_path() const {
  const std::scoped_lock lock(path_mutex_);
  return path_;
}

// Updates

int64_t LiveWeights::update(const api::WeightUpdate& update) {
  const Clock::time_point began = Clock::now();
  WeightSet weights;
  Fingerprint fingerprint;
  try {
    weights = locate(update);
    fingerprint = check(weights);
    weights.checksums = fingerprint.checksums;
  } catch (const Error& error) {
    throw invalid(error.one_line(), "nothing has changed");
  }
  const Clock::time_point checked = Clock::now();

  engine_.hold_arrivals();
  if (update.aborts_requests) engine_.abort(std::nullopt, kAbortedForUpdate);
  if (!engine_.status().holds_steps && !engine_.drain(stop_.get_token()))
    throw stopped_by_shutdown();
  const int64_t held = empty_engine();
  const Clock::time_point emptied = Clock::now();
  if (const std::optional<std::string> problem = load(weights)) {
    const bool were_whole = is_loaded_;
    if (!kept_.weights) keep(kept_);
    const std::optional<Error> trouble = were_whole || !kept_.weights ? std::nullopt : read_again();
    if (!trouble) settle();
    throw failure(*problem, trouble      ? trouble->one_line()
                            : were_whole ? "the weights have not changed"
                            : is_loaded_ ? "the old weights have been read again"
                                         : "the weights are still released");
  }

  kept_.weights = true;
  ranks_.serve(served_ = weights);
  if (endpoint_ != nullptr) endpoint_->replace_weights(std::move(fingerprint));
  if (update.version) engine_.name_weights(*update.version);
  {
    const std::scoped_lock lock(path_mutex_);
    path_ = update.path;
  }
  is_paused_ |= update.keeps_pause;
  call_.log.info("the weights are now {:?}, from {:?}: checked in {:.3f} s and loaded in {:.3f} s",
                 engine_.weight_version(), update.path, cluster::Seconds(checked - began).count(),
                 cluster::Seconds(Clock::now() - emptied).count());
  settle();
  return held;
}

WeightSet LiveWeights::locate(const api::WeightUpdate& update) {
  const ModelOptions& first = call_.options.model;
  WeightSet weights{.number = ++updates_tried_,
                    .path = update.path,
                    .load_format = update.load_format.value_or(
                        first.load_format == "dummy" ? "auto" : first.load_format),
                    .holds_draft_model = holds_draft_model_};
  try {
    weights.commit = ModelFiles(options_for(weights, first), call_.environment).commit();
  } catch (const std::filesystem::filesystem_error& error) {
    throw invalid(error.what());
  }
  return weights;
}

Fingerprint LiveWeights::check(const WeightSet& weights) {
  const std::vector<WeightAnswer> answers =
      ranks_.ask(CheckWeights{weights, served_.number}, stop_.get_token());
  if (const std::optional<std::string> problem = first_problem(answers)) throw invalid(*problem);
  Fingerprint first = std::ranges::max(answers, {}, [](const WeightAnswer& answer) {
                        return answer.fingerprint.tensors.size();
                      }).fingerprint;
  first.tensors.resize(first.checksums.size(), "a tensor");  // The rank with names may be lost.
  for (const WeightAnswer& answer : answers) {
    const std::string found =
        differing_tensors(first, answer.fingerprint.checksums, "another rank");
    if (!found.empty()) throw invalid(found, "give every node the same checkpoint");
  }
  return first;
}

// Afterwards the ranks are idle and stay as they are.
void LiveWeights::hold_ranks() {
  engine_.hold_arrivals();
  if (!engine_.hold_steps(stop_.get_token())) throw stopped_by_shutdown();
  if (!hold_) hold_ = ranks_.hold_once_settled(stop_.get_token());
  if (!hold_) throw stopped_by_shutdown();
}

// Then no request has a page, and nothing is cached.
int64_t LiveWeights::empty_engine() {
  hold_ranks();
  return engine_.retract();
}

// Gives what went wrong, if anything did.
std::optional<std::string> LiveWeights::load(const WeightSet& weights) {
  const bool was_loaded = std::exchange(is_loaded_, false);
  const std::vector<WeightAnswer> answers = ranks_.ask(LoadWeights{weights}, stop_.get_token());
  std::optional<std::string> problem = first_problem(answers);
  is_loaded_ =
      !problem || (was_loaded && std::ranges::none_of(answers, &WeightAnswer::has_written));
  return problem;
}

// The weights that were last served. If that fails, it gives the error that requests now get.
std::optional<Error> LiveWeights::read_again() {
  const std::optional<std::string> problem = load(served_);
  if (!problem) return std::nullopt;
  Error refusal(
      ErrorKind::kUnavailable,
      fmt::format("the server has no whole weights, and cannot read its last ones again ({})",
                  *problem),
      "it serves nothing until /update_weights_from_disk succeeds");
  call_.log.error("{}", refusal.one_line());
  engine_.refuse(refusal);
  return refusal;
}

// Lets the engine and recovery go on if they can. Released weights are read again only once they
// are needed, since an update often comes first.
std::optional<Error> LiveWeights::settle() {
  if (is_loaded_) engine_.refuse(std::nullopt);
  if (!kept_.weights || !kept_.caches || (!is_loaded_ && is_paused_)) return std::nullopt;
  if (!is_loaded_) {
    if (std::optional<Error> trouble = read_again()) return trouble;
    engine_.refuse(std::nullopt);
  }
  hold_ = {};
  if (!is_paused_) engine_.go_on();
  return std::nullopt;
}

// Pauses

void LiveWeights::pause(api::PauseMode mode) {
  is_paused_ = true;
  engine_.hold_arrivals();
  if (mode == api::PauseMode::kAbort) engine_.abort(std::nullopt, kAbortedForPause);
  if (!engine_.hold_steps(stop_.get_token())) throw stopped_by_shutdown();
  if (mode == api::PauseMode::kRetract) engine_.retract();
}

void LiveWeights::go_on() {
  is_paused_ = false;
  if (const std::optional<Error> trouble = settle()) throw Error(*trouble);
}

// Memory

void LiveWeights::release(api::MemoryTags tags) {
  if (!call_.options.plan.memory_saver) {
    throw invalid("this server's memory cannot be released", "start it with --enable-memory-saver");
  }
  if (tags.caches && endpoint_ != nullptr) {
    throw invalid(
        "a prefill or decode server cannot release the KV cache, which others have mapped",
        R"(send "tags": ["weights"])");
  }
  if (!tags.weights && !tags.caches) return;
  if (!engine_.status().holds_steps && engine_.has_requests()) {
    throw invalid("requests are running or waiting",
                  "wait for them, or call /pause_generation first");
  }
  empty_engine();
  is_loaded_ &= !tags.weights;
  keep(kept_ = {kept_.weights && !tags.weights, kept_.caches && !tags.caches});
}

// If the weights are gone, a trainer's next call brings new ones. So only requests are told.
void LiveWeights::resume(api::MemoryTags tags) {
  if (kept_.weights && kept_.caches) return;
  const KeepMemory wanted{kept_.weights || tags.weights, kept_.caches || tags.caches};
  keep(wanted);
  kept_ = wanted;
  settle();
}

void LiveWeights::keep(KeepMemory memory) {
  if (const auto problem = first_problem(ranks_.ask(memory, stop_.get_token())))
    throw failure(*problem);
}

}  // namespace shoal
