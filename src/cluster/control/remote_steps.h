#pragma once

// Both ends of a step's journey from the leader's engine to an attention group's ranks.

#include <thread>

#include "cluster/control/leader.h"
#include "cluster/control/member.h"

namespace shoal::cluster {

// Runs a group's steps on its ranks. All get every step, and each stage's first answers. Never
// blocks.
class RemoteGroup final : public Executor {
 public:
  RemoteGroup(Leader& leader, int64_t first_rank, int64_t ranks);
  ~RemoteGroup() override { masks_.close(); }

  PendingStep launch(StepPlan plan) override;

 private:
  void forward_masks();

  struct OwedMasks {
    std::shared_ptr<StepLine> line;
    std::shared_future<std::vector<MaskWord>> masks;
  };

  Leader& leader_;
  Range ranks_;
  std::shared_ptr<StepLine> line_;
  std::map<int32_t, std::weak_ptr<const Request>> sent_;  // On that line, by request index.
  Channel<OwedMasks> masks_;
  std::jthread mask_sender_;
};

struct StepBounds {
  int64_t vocab = 0;
  int64_t longest_request = 0;
  int64_t request_indices = 0;
  int64_t tokens = 0;  // In one group's step.
  int64_t drafts = 0;  // In one row.
};

// Gives a received step's rows their requests, and checks what would otherwise reach a kernel.
class StepReceiver {
 public:
  explicit StepReceiver(const StepBounds& bounds)
      : bounds_(bounds), requests_(bounds.request_indices) {}
  // Throws an Error if the step is out of bounds.
  void complete(StepPlan& step);

 private:
  void complete(StepRow& row);

  StepBounds bounds_;
  std::vector<std::shared_ptr<const Request>> requests_;  // By request index.
};

// Runs the leader's steps. Gives its next Halt, Regroup or call after steps once they have ended,
// or nothing if the server stops. `guard` runs all work, and must report what it throws.
std::optional<Message> run_steps(Member& member, Executor& executor, StepReceiver& receiver,
                                 bool answers,
                                 const std::function<void(const RankCall&)>& start_call,
                                 const std::function<void(const std::function<void()>&)>& guard);

}  // namespace shoal::cluster
