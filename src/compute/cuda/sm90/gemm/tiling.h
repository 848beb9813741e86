#pragma once

// How a GEMM is cut into blocks. A "row" is a token; a "column" is a row of the weights.

#include <algorithm>
#include <cstdint>

#include "base/arithmetic.h"
#include "compute/cuda/cuda_sizing.h"
#include "compute/cuda/kernel/fragments.h"

namespace shoal::cuda {

struct GemmTile {
  int rows = 0;
  int columns = 0;

  bool operator==(const GemmTile&) const = default;
};

// Few rows are bound by reading weights, which wants many blocks and many loads in flight.
// Many rows are bound by reading L2, which wants the largest tile that registers hold.
inline constexpr GemmTile kSmallTile{kSmallestTileRows, 64};
inline constexpr GemmTile kMediumTile{64, 64};
inline constexpr GemmTile kBroadTile{64, 128};
inline constexpr GemmTile kLargeTile{128, 128};
inline constexpr GemmTile kHugeTile{128, 256};

// The largest tile that the rows fill and that leaves the GPU enough blocks. `groups` GEMMs,
// of `rows` rows each, share the launch.
constexpr GemmTile choose_gemm_tile(int64_t rows, int64_t columns, int64_t groups,
                                    int multiprocessors) {
  const auto blocks = [&](const GemmTile& tile) {
    return groups * ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns);
  };
  const auto fills_gpu = [&](const GemmTile& tile) {
    return 4 * blocks(tile) >= int64_t{3} * multiprocessors;
  };
  const auto waves = [&](const GemmTile& tile) { return ceil_div(blocks(tile), multiprocessors); };
  if (rows > kBroadTile.rows && fills_gpu(kLargeTile)) {
    // A huge tile is two large ones, with three quarters of their loads.
    return 7 * waves(kHugeTile) <= 4 * waves(kLargeTile) ? kHugeTile : kLargeTile;
  }
  if (rows <= kSmallTile.rows) return kSmallTile;
  if (fills_gpu(kBroadTile)) return kBroadTile;
  return 3 * blocks(kMediumTile) >= multiprocessors ? kMediumTile : kSmallTile;
}

// A narrow matrix gives few blocks, so its inner dimension is cut into spans of this many steps of
// 128 bytes. 0 if it is not cut. Each span is summed from zero and the spans are added in order, so
// this changes bits, and must depend on nothing but the weights' shape.
inline constexpr int kMostSplitRows = 128;  // With more, one block takes a tile's spans in turn.
constexpr int32_t choose_span_steps(const MatrixLayout& weights) {
  constexpr int64_t kFewestSteps = 8;  // About what a block has in flight.
  constexpr int64_t kMostSpans = 16;
  constexpr int64_t kMostBlocks = GemmScratch::kPartialTiles / (kMostSplitRows / kSmallTile.rows);
  const int64_t steps = ceil_div(weights.row_bytes(), kPanelBytes);
  const int64_t spans = std::min(kMostSpans, kMostBlocks / ceil_div(weights.rows, 64));
  if (spans < 8 || steps < 2 * kFewestSteps || (weights.fp8 && weights.scale_rows != kFp8Block)) {
    return 0;
  }
  return static_cast<int32_t>(std::max(kFewestSteps, ceil_div(steps, spans)));
}

// Taking spans in turn needs a second set of sums, for which the widest tile has no registers.
constexpr GemmTile choose_split_tile(int64_t rows, int64_t columns, int multiprocessors) {
  if (rows <= kMostSplitRows) return kSmallTile;
  const GemmTile whole = choose_gemm_tile(rows, columns, 1, multiprocessors);
  return whole.rows == kLargeTile.rows ? kLargeTile : kMediumTile;
}

// For a rank's `experts`, when `tokens` tokens each choose `top_k` of `routed` experts evenly.
// However much room there is for rows, only these are expected.
constexpr GemmTile choose_expert_tile(const FfnShape& experts, int64_t tokens, int64_t top_k,
                                      int64_t routed, int multiprocessors) {
  const int64_t busy = std::min(experts.count, ceil_div(tokens * top_k * experts.count, routed));
  return choose_gemm_tile(ceil_div(tokens * top_k, routed), 2 * experts.width, busy,
                          multiprocessors);
}

// Consecutive rows that share one group's weights.
struct RowTile {
  int32_t group = 0;
  int32_t first_row = 0;
  int32_t rows = 0;
};
static_assert(sizeof(RowTile) == FfnScratch::kTileBytes);

struct TileIndex {
  int32_t row = 0;
  int32_t column = 0;
};

// Blocks sweep the weights one band of row tiles at a time, so that those running together share
// both operands in L2.
constexpr TileIndex tile_of_block(int32_t block, int32_t row_tiles, int32_t column_tiles) {
  constexpr int32_t kBand = 16;
  const int32_t first = block / (kBand * column_tiles) * kBand;
  const int32_t height = row_tiles - first < kBand ? row_tiles - first : kBand;
  const int32_t within = block - first * column_tiles;
  return {first + within % height, within / height};
}

// A gated GEMM alternates eight columns of gate and eight of up, which leaves both factors of
// an output in one thread. These map a column of that order to its output, and say which it is.
constexpr int32_t gated_output(int32_t column) { return column / 16 * 8 + column % 8; }
constexpr bool is_up_column(int32_t column) { return column / 8 % 2 == 1; }

}  // namespace shoal::cuda
