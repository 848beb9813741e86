#pragma once

#include "model/decoder/decoder.h"
#include "model/decoder/drafting.h"
#include "model/parallel/exchange_buffers.h"
#include "runtime/runner/group_rows.h"
#include "runtime/speed/link_timer.h"
#include "runtime/speed/op_timer.h"

namespace shoal::speed {

// Some positions of a prompt.
struct Chunk {
  int64_t first_position = 0;
  int64_t tokens = 0;
  bool samples = false;  // They are its last.
};

// A step that is the same in `groups` attention groups of a replica. Its other groups are idle.
struct StepShape {
  int64_t groups = 1;
  int64_t decodes = 0;
  int64_t context = 1;  // Of each request that decodes, with its new token.
  int64_t drafts = 0;   // That each of those checks, and that a drafter makes for the next step.
  std::vector<Chunk> chunks;
};

// A step of that shape, on made-up pages. It must be within the plan's limits.
StepPlan plan_step(const MemoryPlan& plan, const StepShape& shape);

// Times steps by running the decoder itself, as a replica's first rank would, over weights and
// buffers that have only shapes. It takes every stage's layers in turn, and is every layer's home.
class StepTimer {
 public:
  // `sizing` and `rates` must outlive it.
  StepTimer(const MemoryPlan& plan, const Sizing& sizing, const Rates& rates,
            double balancedness = 1);
  StepTimer(const StepTimer&) = delete;
  StepTimer& operator=(const StepTimer&) = delete;

  Cost time(const StepShape& shape);

 private:
  Comm comm(std::vector<int64_t> group_tokens, bool decodes, std::optional<int> half = {},
            bool shares_rows = false);
  void count_rows(int64_t live, int64_t groups, const std::vector<int64_t>& padded);
  void forward(const StagedStep& step, const GroupRows& groups);
  void sample(const GroupRows& groups);
  void store_for_drafts(const StagedStep& step);
  void draft(const StepShape& shape);

  const MemoryPlan plan_;
  Timeline timeline_;
  OpTimer ops_{timeline_};
  FabricTimer fabric_{timeline_};
  std::array<ExpertLinkTimer, 2> normal_links_;  // One for each half of a step.
  std::array<ExpertLinkTimer, 2> low_latency_links_;

  ModelWeights weights_;
  Decoder decoder_{plan_.model, weights_};
  Workspace space_;
  Tables tables_;
  KvPools kv_;
  ExchangeBuffers buffers_;
  DraftSpace draft_space_;
  std::vector<std::unique_ptr<std::byte[]>> staging_;
  StepArrays arrays_;  // The only memory that is real.
};

}  // namespace shoal::speed
