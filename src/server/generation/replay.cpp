#include "server/generation/replay.h"

#include <iterator>

namespace shoal::api {
namespace {

template <class T>
void append(std::vector<T>& to, std::vector<T>& from) {
  to.insert(to.end(), std::make_move_iterator(from.begin()), std::make_move_iterator(from.end()));
}

Finish abort_on_request() {
  return {.reason = Finish::Reason::kAborted, .text = std::string(kAbortedOnRequest)};
}

// The sink of a sequence that has begun elsewhere.
class Replay {
 public:
  Replay(const Output& sent, bool is_aborted, ChoiceSink sink)
      : tokens_(sent.tokens.size()),
        earlier_{.cached_tokens = sent.cached_tokens,
                 .preemptions = sent.preemptions,
                 .drafts = sent.drafts,
                 .finish = sent.finish},
        is_aborted_(is_aborted),
        sink_(std::move(sink)) {}

  // Whether it draws no more tokens.
  bool ends() const { return earlier_.finish || is_aborted_; }

  void operator()(Output output) {
    if (is_over_) return pass_on(std::move(output), false);
    merge(replayed_, std::move(output));
    if (!replayed_.finish && (replayed_.tokens.size() < tokens_ || ends())) return;
    is_over_ = true;
    if (replayed_.tokens.size() != tokens_ || replayed_.finish.has_value() != ends() ||
        (replayed_.finish && replayed_.finish->reason == Finish::Reason::kFailed)) {
      return pass_on({.finish = flaw()}, false);
    }
    if (!earlier_.finish) {
      replayed_.finish.reset();
    } else if (earlier_.finish->reason == Finish::Reason::kAborted) {
      replayed_.finish = abort_on_request();
    }
    pass_on(std::move(replayed_), true);
    if (is_aborted_ && !earlier_.finish) pass_on({.finish = abort_on_request()}, false);
  }

 private:
  Finish flaw() const {
    Finish finish = replayed_.finish.value_or(Finish());
    if (finish.reason == Finish::Reason::kFailed) return finish;
    if (finish.reason == Finish::Reason::kAborted)  // The router passes an abort on if it retries.
      return failed(Error(ErrorKind::kUnavailable, finish.text));
    return failed(
        invalid_field("journal", "has tokens after which this server would have stopped"));
  }

  void pass_on(Output output, bool was_sent) const {
    output.cached_tokens = earlier_.cached_tokens;  // The client may have been told already.
    output.tier_tokens = {};                        // A journal does not tell tiers apart.
    output.preemptions += earlier_.preemptions;
    output.drafts = output.drafts + earlier_.drafts;
    sink_(std::move(output), was_sent);
  }

  size_t tokens_;
  Output earlier_;  // Only its counts and its finish.
  bool is_aborted_;
  ChoiceSink sink_;
  Output replayed_;
  bool is_over_ = false;
};

}  // namespace

void merge(Output& total, Output more) {
  append(total.tokens, more.tokens);
  append(total.scores, more.scores);
  append(total.prompt_scores, more.prompt_scores);
  append(total.experts, more.experts);
  total.text += more.text;
  total.cached_tokens = more.cached_tokens;
  total.tier_tokens = more.tier_tokens;
  total.preemptions = more.preemptions;
  total.drafts = more.drafts;
  total.finish = std::move(more.finish);
}

bool resume_sequence(EngineRequest& submission, std::optional<Output> sent, bool is_aborted,
                     ChoiceSink sink) {
  if (!sent) {
    if (is_aborted) sink({.finish = abort_on_request()}, false);
    return !is_aborted;
  }
  Replay replay(*sent, is_aborted, std::move(sink));
  Request& request = submission.request;
  if (request.logprobs) request.logprobs->prompt_start.reset();
  if (replay.ends()) {  // The engine then gives only its text.
    SamplingParams& sampling = request.sampling;
    sampling.max_new_tokens = std::ssize(sent->tokens);
    sampling.min_new_tokens = std::min(sampling.min_new_tokens, sampling.max_new_tokens);
    submission.bootstrap.reset();
  }
  Output earlier{std::move(sent->tokens), std::move(sent->scores), std::move(sent->prompt_scores)};
  if (earlier.tokens.empty()) {
    if (replay.ends()) earlier.finish.emplace();
    replay(std::move(earlier));
    if (replay.ends()) return false;
  } else {
    submission.earlier.push_back(std::move(earlier));
  }
  submission.sink = std::move(replay);
  return true;
}

}  // namespace shoal::api
