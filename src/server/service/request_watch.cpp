#include "server/service/request_watch.h"

#include "server/service/metrics.h"
#include "server/service/request_log.h"
#include "server/service/service.h"

namespace shoal::api {
namespace {

bool completed(const std::optional<Finish>& finish) {
  return finish && finish->reason != Finish::Reason::kAborted &&
         finish->reason != Finish::Reason::kFailed;
}

}  // namespace

// The log is written here, and not as each sequence ends, to keep it off its group's output thread.
RequestWatch::~RequestWatch() {  // NOLINT(bugprone-exception-escape): only a failed allocation.
  for (const Sequence& sequence : sequences_) {
    const bool ended = sequence.total.finish.has_value();
    if (service_.metrics && !ended) service_.metrics->count_abort();
    if (service_.request_log) {
      service_.request_log->ended(sequence.id, request_id_, sequence.total,
                                  ended ? sequence.ended : age());
    }
  }
}

std::vector<RequestId> RequestWatch::submit(std::vector<EngineRequest> submissions) {
  if (service_.metrics || service_.request_log) sequences_.resize(submissions.size());
  for (size_t i = 0; i < sequences_.size(); ++i) follow(submissions[i], sequences_[i]);
  try {
    return service_.engine.submit(std::move(submissions));
  } catch (const Error& error) {
    const Output refusal{.finish =
                             Finish{.reason = Finish::Reason::kAborted, .text = error.what()}};
    for (Sequence& sequence : sequences_) see(sequence, refusal);
    throw;
  }
}

void RequestWatch::follow(EngineRequest& submission, Sequence& sequence) {
  sequence.id = submission.name;
  sequence.prompt_tokens = std::ssize(submission.request.prompt);
  for (const Output& output : submission.earlier) sequence.replayed += std::ssize(output.tokens);
  if (service_.request_log)
    service_.request_log->received(sequence.id, request_id_, submission.request, stream_);
  if (service_.metrics) {
    submission.on_start = [this](int64_t group) { service_.metrics->count_start(group, age()); };
  }
  submission.sink = [this, &sequence, sink = std::move(submission.sink)](Output output) {
    see(sequence, output);
    sink(std::move(output));
  };
}

void RequestWatch::see(Sequence& sequence, const Output& output) {
  const double now = age();
  const int64_t replayed = std::min(std::ssize(output.tokens), sequence.replayed);
  const int64_t tokens = std::ssize(output.tokens) - replayed;
  sequence.replayed -= replayed;
  Output& total = sequence.total;
  if (service_.request_log) {
    total.tokens.insert(total.tokens.end(), output.tokens.begin(), output.tokens.end());
  }
  total.cached_tokens = output.cached_tokens;
  total.preemptions = output.preemptions;
  total.finish = output.finish;
  sequence.generated += tokens;
  sequence.ended = now;
  if (!service_.metrics) return;

  Metrics& metrics = *service_.metrics;
  if (tokens > 0 || completed(output.finish)) {
    const std::optional<double> last = std::exchange(sequence.last_output, now);
    if (!last) metrics.count_first_output(stream_, sequence.prompt_tokens, output, now);
    metrics.count_tokens(stream_, tokens, last ? std::optional(now - *last) : std::nullopt);
  }
  if (completed(output.finish)) {
    metrics.count_finish(stream_, sequence.prompt_tokens, sequence.generated, now);
  } else if (output.finish) {
    metrics.count_abort();
  }
}

}  // namespace shoal::api
