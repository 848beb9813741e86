#include "runtime/engine/delivery.h"

#include <algorithm>

#include "base/thread_name.h"

namespace shoal {

void Delivery::silence() {
  if (stage) stage->abandon();
  const std::scoped_lock lock(mutex);
  sink = nullptr;
}

OutputThread::OutputThread(int64_t group, FairWorkers& slow_workers, Events events)
    : slow_workers_(slow_workers), events_(std::move(events)), thread_([this, group] {
        name_thread(fmt::format("output {}", group));
        while (std::optional<std::vector<PostedOutput>> outputs = inbox_.pop()) {
          for (PostedOutput& posted : *outputs) take(std::move(posted));
        }
      }) {}

void OutputThread::post(std::vector<PostedOutput> outputs) {
  for (PostedOutput& posted : outputs)
    posted.output.weight_version = std::exchange(posted.delivery->new_weight_version, std::nullopt);
  inbox_.push(std::move(outputs));
}

// The request goes on meanwhile, and whatever it draws past a stop is dropped.
void OutputThread::take(PostedOutput posted) {
  Delivery& delivery = *posted.delivery;
  const bool is_behind = delivery.queued > 0;
  if (!delivery.stage || posted.kind == PostedOutput::Kind::kReplayed ||
      (posted.kind == PostedOutput::Kind::kCutShort && is_behind)) {
    emit(delivery, std::move(posted.output));
  } else if (is_behind || delivery.stage->may_be_slow(posted.output)) {
    ++delivery.queued;
    slow_workers_.post(delivery.queue, [this, posted = std::move(posted)]() mutable {
      process(*posted.delivery, std::move(posted.output));
      --posted.delivery->queued;
    });
  } else {
    process(delivery, std::move(posted.output));
  }
}

void OutputThread::process(Delivery& delivery, Output output) const {
  const bool was_running = !output.finish;
  if (!delivery.stage->process(output)) return;
  if (was_running && output.finish) events_.stopped(delivery.id, *output.finish);
  emit(delivery, std::move(output));
}

void OutputThread::emit(Delivery& delivery, Output output) const {
  const bool is_last = output.finish.has_value();
  {
    const std::scoped_lock lock(delivery.mutex);
    if (!delivery.sink) return;
    delivery.sink(std::move(output));
    if (!is_last) return;
    delivery.sink = nullptr;
  }
  if (delivery.stage) delivery.stage->abandon();
  events_.delivered(delivery.id);
}

void replay(const Request& request, std::optional<OutputStage>& stage,
            std::vector<Output>& earlier) {
  const SamplingParams& sampling = request.sampling;
  int64_t left = sampling.max_new_tokens;
  for (size_t i = 0; i < earlier.size(); ++i) {
    Output& output = earlier[i];
    std::vector<TokenId>& tokens = output.tokens;
    tokens.resize(std::min(std::ssize(tokens), left));
    left -= std::ssize(tokens);
    if (const auto stop = std::ranges::find_first_of(tokens, sampling.stop_tokens);
        stop != tokens.end()) {
      output.finish = {.reason = Finish::Reason::kStopToken, .token = *stop};
      tokens.erase(stop + 1, tokens.end());
    } else if (left == 0) {
      output.finish = {.reason = Finish::Reason::kLength};
    }
    output.scores.resize(std::min(output.scores.size(), tokens.size()));
    if (stage) stage->process(output);
    if (output.finish) earlier.resize(i + 1);
  }
}

}  // namespace shoal
