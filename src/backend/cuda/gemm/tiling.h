#pragma once

// How a matrix product is cut into blocks. A "row" is a token; a "column" is a row of the weights.

#include <cstdint>

#include "base/arithmetic.h"
#include "ops/cuda_sizing.h"

namespace shoal::cuda {

struct GemmTile {
  int rows = 0;
  int columns = 0;
  int row_warps = 0;
  int column_warps = 0;
  int stages = 0;  // Of 128 bytes along the inner dimension, in shared memory at once.

  bool operator==(const GemmTile&) const = default;
};

// Few rows are bound by reading weights, which wants many blocks and many loads in flight.
inline constexpr GemmTile kSmallTile{kSmallestTileRows, 64, 1, 4, 8};
inline constexpr GemmTile kMediumTile{64, 64, 2, 2, 6};
inline constexpr GemmTile kLargeTile{128, 128, 2, 4, 3};

// The largest tile that the rows fill and that leaves the GPU enough blocks. `groups` products,
// of `rows` rows each, share the launch.
constexpr GemmTile choose_gemm_tile(int64_t rows, int64_t columns, int64_t groups,
                                    int multiprocessors) {
  const auto blocks = [&](const GemmTile& tile) {
    return groups * ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns);
  };
  if (rows > kMediumTile.rows && blocks(kLargeTile) >= multiprocessors) return kLargeTile;
  if (rows > kSmallTile.rows && 2 * blocks(kMediumTile) >= multiprocessors) return kMediumTile;
  return kSmallTile;
}

// Consecutive rows that share one group's weights. With no rows it is unused.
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

// A gated product alternates eight columns of gate and eight of up, which leaves both factors of
// an output in one thread. These map a column of that order to its output, and say which it is.
constexpr int32_t gated_output(int32_t column) { return column / 16 * 8 + column % 8; }
constexpr bool is_up_column(int32_t column) { return column / 8 % 2 == 1; }

}  // namespace shoal::cuda
