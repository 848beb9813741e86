#include "cluster/control/step_line.h"

namespace shoal::cluster {

void StepLine::send(const Message& message) {
  if (const auto* step = std::get_if<StepPlan>(&message)) {
    tokens_ += step->size().tokens;
    unanswered_ += std::ssize(results_);
  }
  const std::string bytes = encode_message(message);
  const std::scoped_lock lock(mutex_);
  for (const ControlLinks::Link rank : ranks_) links_.send(rank, bytes);
}

// The last stage has the rows, and each has its own layers' load.
StepResult StepLine::next_result() {
  StepResult whole;
  for (Channel<StepResult>& stage : results_) {
    std::optional<StepResult> result = stage.pop();
    if (!result) throw StepLost();
    result->slot_tokens.resize(std::max(result->slot_tokens.size(), whole.slot_tokens.size()));
    for (size_t i = 0; i < whole.slot_tokens.size(); ++i)
      result->slot_tokens[i] += whole.slot_tokens[i];
    result->disk.insert(result->disk.end(), whole.disk.begin(), whole.disk.end());
    whole = std::move(*result);
  }
  return whole;
}

void StepLine::add_result(int64_t stage, StepResult result) {
  --unanswered_;
  results_[stage].push(std::move(result));
}

void StepLine::add_disk_reports(const std::vector<DiskReport>& reports) {
  for (const DiskReport& report : reports) disk_reports_.push(report);
}

void StepLine::take_disk_reports(StepResult& result) {
  while (const std::optional<DiskReport> report = disk_reports_.try_pop())
    result.disk.push_back(*report);
}

void StepLine::close() {
  const std::scoped_lock lock(mutex_);
  ranks_.clear();
  for (Channel<StepResult>& stage : results_) stage.close();
}

}  // namespace shoal::cluster
