#pragma once

#include "compute/cuda/queue.h"
#include "compute/cuda/sm90/gemm/tiling.h"
#include "compute/ops/moe_ops.h"

namespace shoal::cuda {

// The pairs (token * top_k + k) that this rank holds, by expert, with each expert's run cut into
// tiles. The order within a run is arbitrary: no result depends on a row's place.
struct SortedPairs {
  int32_t* tokens = nullptr;  // Their rows, if the op has `in_rows`.
  int32_t* pairs = nullptr;
  View<RowTile, 1> tiles;  // With room for any routing.
  int32_t* live_pairs = nullptr;
  int32_t* live_tiles = nullptr;
};

void launch_route(Queue& queue, const Route& op);
// `scratch` is a SortScratch.
SortedPairs launch_sort_pairs(Queue& queue, const RunExperts& op, int32_t tile_rows,
                              std::byte* scratch);
void launch_combine(Queue& queue, const Combine& op);
// Both ops, where the norm's delta is the first one's output.
void launch_combine_and_norm(Queue& queue, const Combine& op, const AddNorm& norm);

}  // namespace shoal::cuda
