#pragma once

#include "model/plan/plan.h"

namespace shoal {

// What a rank leaves unallocated: on a GPU for CUDA and NCCL, and on a CPU for the server's heap.
// `plan` has its layout and limits.
int64_t reserve_bytes(const MemoryPlan& plan, const Hardware& hardware);
// The part of that which is for CUDA graphs.
int64_t graph_bytes(const MemoryPlan& plan);

}  // namespace shoal
