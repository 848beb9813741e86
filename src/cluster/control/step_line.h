#pragma once

#include <atomic>

#include "base/channel.h"
#include "cluster/control/control_links.h"
#include "cluster/control/messages.h"

namespace shoal::cluster {

// Carries one attention group's steps to its ranks, and their results back, until its replica's
// ranks change. Thread-safe, and it shares no lock with another group's.
class StepLine {
 public:
  StepLine(ControlLinks& links, std::vector<ControlLinks::Link> ranks, int64_t stages)
      : links_(links), ranks_(std::move(ranks)), results_(stages) {}

  // A StepPlan or Masks. Nothing leaves once close() has returned.
  void send(const Message& message);
  // Blocks until every stage has given one, or throws StepLost once it is closed.
  StepResult next_result();

  void add_result(int64_t stage, StepResult result);
  void close();

  void add_disk_reports(const std::vector<DiskReport>& reports);
  void take_disk_reports(StepResult& result);

  int64_t tokens() const { return tokens_; }  // In all of its steps.
  bool awaits_result() const { return unanswered_ > 0; }

 private:
  ControlLinks& links_;
  std::mutex mutex_;
  std::vector<ControlLinks::Link> ranks_;
  std::vector<Channel<StepResult>> results_;  // By stage.
  Channel<DiskReport> disk_reports_;
  std::atomic<int64_t> tokens_ = 0;
  std::atomic<int64_t> unanswered_ = 0;
};

}  // namespace shoal::cluster
