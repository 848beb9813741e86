#pragma once

#include "compute/ops/fabric.h"
#include "runtime/runner/page_arrays.h"
#include "runtime/step/step.h"

namespace shoal {

// Ends a step's copies among an attention group's ranks. A page that one rank has loaded from a
// copy that several share goes from its device to theirs.
class PageRelay {
 public:
  struct Load {
    const PageArrays* arrays = nullptr;
    PageId page = kReservedPage;
    int64_t keeper = 0;  // Among the sharers.
  };

  // `memory` is the plan's relay_bytes on the device. All three must outlive this.
  PageRelay(const MemoryPlan& plan, Device& device, std::byte* memory);

  // Whether a step with these sizes in its groups needs run(), on every rank of the replica.
  bool is_needed(std::span<const StepSize> sizes) const;
  // Once this rank's own copies have been awaited.
  void run(Fabric& fabric, std::span<const StepSize> sizes, std::span<const Load> loads) const;

 private:
  int64_t rounds(std::span<const StepSize> sizes) const;
  void pass_on(Fabric& fabric, std::span<const Load> loads) const;
  void meet(Fabric& fabric) const;

  const MemoryPlan& plan_;
  Device& device_;
  std::byte* memory_;
};

}  // namespace shoal
