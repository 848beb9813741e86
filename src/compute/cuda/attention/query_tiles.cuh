#pragma once

// How a block finds its queries among ragged sequences, which only the device knows.

#include "compute/cuda/kernel/reduce.cuh"
#include "compute/cuda/sm90/attention/tiling.h"

namespace shoal::cuda {

// Consecutive rows of one sequence.
struct QueryTile {
  Sequence sequence;
  int32_t first_row = 0;  // Among the sequence's.
  int32_t rows = 0;       // 0 if there is no such tile.

  // Those up to the row's own. At most 0 for padding.
  constexpr int32_t positions(int row, int32_t group) const {
    return sequence.length - sequence.tokens + (first_row + row) / group + 1;
  }
};

// Collective: the last sequence that `owns`, or -1.
template <class Owns>
SHOAL_DEVICE int32_t find_owner(const TokenPass& pass, const Owns& owns) {
  int32_t owner = -1;
  for (int32_t index = lane_index(); index < pass.sequences.shape[0]; index += kWarpSize) {
    if (owns(pass.sequence(index), index)) owner = index;
  }
  return warp_reduce(owner, Max());
}

SHOAL_DEVICE QueryTile tile_of(const Sequence& sequence, int64_t tile, int32_t group,
                               int32_t tile_rows) {
  const int32_t first_row = static_cast<int32_t>(tile) * tile_rows;
  const int32_t rows_left = sequence.tokens * group - first_row;
  if (rows_left <= 0) return {};
  return {sequence, first_row, rows_left < tile_rows ? rows_left : tile_rows};
}

// Collective: the tile with this number, as first_query_tile() counts.
SHOAL_DEVICE QueryTile find_tile(const TokenPass& pass, int64_t tile, int32_t group,
                                 int32_t tile_rows) {
  const int32_t owner = find_owner(pass, [&](const Sequence& sequence, int32_t index) {
    const int64_t within = tile - first_query_tile(sequence, index, group, tile_rows);
    return within >= 0 && within < query_tiles(sequence, group, tile_rows);
  });
  if (owner < 0) return {};
  const Sequence sequence = pass.sequence(owner);
  return tile_of(sequence, tile - first_query_tile(sequence, owner, group, tile_rows), group,
                 tile_rows);
}

// One token as a sequence of its own.
SHOAL_DEVICE Sequence token_of(const Sequence& sequence, int32_t token) {
  Sequence alone = clip(sequence, token, 1);
  alone.first_token = token;
  return alone;
}

// Collective: the same, of whichever sequence has it.
SHOAL_DEVICE Sequence find_token(const TokenPass& pass, int32_t token) {
  const int32_t owner = find_owner(pass, [&](const Sequence& sequence, int32_t /*index*/) {
    return token >= sequence.first_token && token < sequence.first_token + sequence.tokens;
  });
  return owner < 0 ? Sequence{} : token_of(pass.sequence(owner), token);
}

}  // namespace shoal::cuda
