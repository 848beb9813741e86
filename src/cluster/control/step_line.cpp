#include "cluster/control/step_line.h"

namespace shoal::cluster {

void StepLine::send(const Message& message) {
  if (const auto* step = std::get_if<StepPlan>(&message)) {
    tokens_ += step->size().tokens;
    ++unanswered_;
  }
  const std::string bytes = encode_message(message);
  const std::scoped_lock lock(mutex_);
  for (const ControlLinks::Link rank : ranks_) links_.send(rank, bytes);
}

StepResult StepLine::next_result() {
  std::optional<StepResult> result = results_.pop();
  if (!result) throw StepLost();
  return std::move(*result);
}

void StepLine::add_result(StepResult result) {
  --unanswered_;
  results_.push(std::move(result));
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
  results_.close();
}

}  // namespace shoal::cluster
