#pragma once

#include <deque>

#include "model/decoder/decoder.h"
#include "model/decoder/loader.h"
#include "model/plan/adapter_memory.h"
#include "runtime/runner/peers.h"
#include "runtime/step/step.h"

namespace shoal {

// Keeps a rank's experts and routing tables as ordered, and reports their load.
class ExpertTables {
 public:
  // Fills the routing tables. All of the arguments must outlive it. While an expert is on its way
  // to a slot, `held` has kUnknownExpert there.
  ExpertTables(const MemoryPlan& plan, Device& device, const Peers& peers, const Decoder& decoder,
               const Tables& tables, const AdapterMemory& adapters, HeldExperts& held);

  // Queues the work, with every other rank of the replica. Once the device has done it, the result
  // completes the step's. Until then it holds memory that the device reads and writes.
  std::function<void(StepResult&)> launch(const ExpertOrders& orders);

 private:
  using HostCopies = std::deque<std::vector<int32_t>>;

  void report(HostCopies& host);
  void clear_counts(HostCopies& host);
  void check(const LayerPlacement& move) const;
  void copy_experts(int64_t layer, const balance::Placement& next);
  void swap_experts(int64_t layer, const balance::Placement& own);
  void upload_tables(int64_t layer, HostCopies& host);

  const MemoryPlan& plan_;
  Device& device_;
  const Peers& peers_;
  const Decoder& decoder_;
  const Tables& tables_;
  const AdapterMemory& adapters_;
  HeldExperts& held_;
  std::vector<balance::Placement> placements_;
};

// What the layout's placements give its rank.
HeldExperts experts_of_rank(const MemoryPlan& plan, const Tables& tables);

}  // namespace shoal
