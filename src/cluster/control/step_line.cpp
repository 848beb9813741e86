#include "cluster/control/step_line.h"

namespace shoal::cluster {
namespace {

// Each stage has zeros for the others' layers.
void add_stage(std::vector<int32_t>& sums, const std::vector<int32_t>& earlier) {
  sums.resize(std::max(sums.size(), earlier.size()));
  for (size_t i = 0; i < earlier.size(); ++i) sums[i] += earlier[i];
}

}  // namespace

void StepLine::send(const Message& message) {
  if (const auto* step = std::get_if<StepPlan>(&message)) {
    tokens_ += step->size().tokens;
    unanswered_ += std::ssize(results_);
  }
  const std::string bytes = encode_message(message);
  const std::scoped_lock lock(mutex_);
  for (const ControlLinks::Link rank : ranks_) links_.send(rank, bytes);
}

// The last stage has the rows, and each has its own layers' load and routed experts.
StepResult StepLine::next_result() {
  StepResult whole;
  for (Channel<StepResult>& stage : results_) {
    std::optional<StepResult> result = stage.pop();
    if (!result) throw StepLost();
    add_stage(result->slot_tokens, whole.slot_tokens);
    for (size_t i = 0; i < std::min(result->rows.size(), whole.rows.size()); ++i)
      add_stage(result->rows[i].experts, whole.rows[i].experts);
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
