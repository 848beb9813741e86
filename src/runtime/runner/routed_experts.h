#pragma once

#include <array>

#include "compute/ops/device.h"
#include "model/layers/cache.h"
#include "model/plan/plan.h"
#include "runtime/step/page_tables.h"

namespace shoal {

// Reads the experts that requests ask for out of the cache, and so also those of a cached prefix.
class RoutedExperts {
 public:
  // All of the arguments must outlive it.
  RoutedExperts(const MemoryPlan& plan, Device& device, const KvPools& kv);

  // Queues the copies, behind the step's forward pass. Once the device has made them, the result
  // gives the step's rows their experts, with zeros for other stages' layers.
  std::function<void(StepResult&)> launch(const StepPlan& step, const PageTables& pages,
                                          int64_t turn);

 private:
  void download(Range positions, std::span<const PageId> pages, int32_t* into);

  const MemoryPlan& plan_;
  Device& device_;
  const View<int32_t, 3> record_;
  const int64_t staged_rows_;  // Enough for a decode step. Longer copies make a GPU's launch wait.
  std::array<Buffer, kMaxStepsInFlight> staging_;
};

}  // namespace shoal
