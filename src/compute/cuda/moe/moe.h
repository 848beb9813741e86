#pragma once

#include "compute/cuda/queue.h"
#include "compute/cuda/sm90/gemm/tiling.h"
#include "compute/ops/moe_ops.h"

namespace shoal::cuda {

// Sorts by expert the pairs (token * top_k + k) that this rank holds, and cuts each expert's run
// into tiles. The order within a run is arbitrary: no result depends on a row's place.
struct GroupPairs {
  View<const int32_t, 2> slots;  // [tokens, top_k], dense
  int32_t first_slot = 0;
  int32_t experts = 0;
  int32_t tile_rows = 0;
  const int32_t* in_rows = nullptr;  // As in RunExperts.
  int32_t* sorted_tokens = nullptr;  // Their rows, if `in_rows` is given.
  int32_t* sorted_pairs = nullptr;
  View<RowTile, 1> tiles;  // With room for any routing.
  int32_t* live_pairs = nullptr;
  int32_t* live_tiles = nullptr;
};

void launch_route(Queue& queue, const Route& op);
void launch_group_pairs(Queue& queue, const GroupPairs& groups);
void launch_combine(Queue& queue, const Combine& op);
// Both ops, where the norm's delta is the first one's output.
void launch_combine_and_norm(Queue& queue, const Combine& op, const AddNorm& norm);

}  // namespace shoal::cuda
