#pragma once

// What a GEMM's loading and multiplying warpgroups agree on: its tiles and its stages.

#include "compute/cuda/gemm/gemm.h"
#include "compute/cuda/kernel/panel.cuh"
#include "compute/cuda/kernel/ring.cuh"

namespace shoal::cuda {

enum class Operands { kBF16, kFp8, kWidenedWeights };
// Who sums the spans of a tile's inner dimension: a block each, or one block for all.
enum class Spans { kOne, kApart, kInTurn };

// `Swapped` makes the weights wgmma's A operand, so that tokens need not come 64 at a time.
template <Operands Types, int Rows, int Columns, bool Swapped, Spans Split>
struct GemmShape {
  static constexpr Operands kTypes = Types;
  static constexpr int kRows = Rows;
  static constexpr int kColumns = Columns;
  static constexpr bool kSwapped = Swapped;
  static constexpr Spans kSpans = Split;
  static constexpr bool kIsSmall = Rows == kSmallTile.rows;

  static constexpr int kMultipliers = (Swapped ? Columns : Rows) / kWarpgroupRows;
  static constexpr int kBlocksPerSm = kMultipliers == 1 && Split != Spans::kInTurn ? 2 : 1;
  // A multiplier's share of the tile is kParts sums side by side.
  static constexpr int kSumColumns = Swapped ? Rows : kFp8Block;
  static constexpr int kParts = Swapped ? 1 : Columns / kSumColumns;
  using Sum = float[kSumColumns / 2];
  using Sums = Sum[kParts];

  // A stage has 128 bytes of each weight row, which for FP8 weights is one scale block.
  static constexpr int kInPanels = Types == Operands::kWidenedWeights ? 2 : 1;
  struct Stage {
    Panel<Columns> weights;
    Panel<Rows> in[kInPanels];
  };
  struct alignas(16) Scales {
    float in[Rows];
    float weights[Columns / 8];
  };
  static_assert(sizeof(Stage) % kSwizzleBytes == 0);

  static constexpr int kStages =
      (kMaxSharedBytes / kBlocksPerSm - kSwizzleBytes) / (sizeof(Stage) + sizeof(Scales));
  using Turn = Ring<kStages>::Turn;
  struct Shared {
    Stage stages[kStages];
    Scales scales[kStages];
    Ring<kStages> ring;
  };

  // The token and the column of the tile in register `index` of this thread's sum `part`.
  static SHOAL_DEVICE Place place(int multiplier, int part, int index) {
    const Place place = place_in_wide_sum(thread_in_warpgroup(), index);
    const int of_a = multiplier * kWarpgroupRows + place.row;
    const int of_b = part * kSumColumns + place.column;
    return Swapped ? Place{of_b, of_a} : Place{of_a, of_b};
  }
};

struct OutputTile : RowTile {
  int32_t head = 0;
  int32_t first_column = 0;
  int32_t first_in_row = 0;
  int32_t row_tile = 0;  // Its number among all heads' tiles of rows.
  int32_t first_step = 0;
  int32_t steps = 0;
};

struct GemmWork {
  TensorMap weight_map;
  TensorMap in_map;  // Unused if rows are gathered.
  Gemm gemm;
  int32_t row_tiles;  // Unless the device lists them.
  int32_t column_tiles;
  int32_t steps;
  int32_t spans;  // Blocks that share a tile.
  int32_t blocks;
  bool stores_fours;  // Whether the output is BF16 with no bias, in aligned runs of four values.
  bool power_of_two_scales;
  float* partials;  // These three are GemmScratch's.
  uint32_t* span_counters;
  uint32_t* run_counters;

  SHOAL_DEVICE int32_t width() const { return static_cast<int32_t>(gemm.out.shape[2]); }

  template <class Shape>
  SHOAL_DEVICE bool has_lone_token() const {
    return Shape::kIsSmall && gemm.lone.slots != nullptr;
  }

  // Of a lone token's choices, those that this rank holds, as bits.
  SHOAL_DEVICE uint32_t held_choices() const {
    uint32_t held = 0;
    for (int32_t row = 0; row < row_tiles; ++row) {
      const int32_t expert = gemm.lone.slots[row] - gemm.lone.first_slot;
      if (expert >= 0 && expert < gemm.lone.experts) held |= 1U << row;
    }
    return held;
  }

  // `live` row tiles are in use.
  template <class Shape>
  SHOAL_DEVICE OutputTile tile(int32_t number, int32_t live, uint32_t held = 0) const {
    OutputTile tile;
    tile.steps = steps;
    if constexpr (Shape::kSpans == Spans::kApart) {
      tile.first_step = number % spans * gemm.span_steps;
      tile.steps = span_from(tile.first_step);
      number /= spans;
    }
    const int32_t of_head = live * column_tiles;
    const TileIndex index = tile_of_block(number % of_head, live, column_tiles);
    tile.head = number / of_head;
    tile.first_column = index.column * Shape::kColumns;
    tile.row_tile = tile.head * live + index.row;
    RowTile& rows = tile;
    if (has_lone_token<Shape>()) {
      for (int32_t passed = 0; passed < index.row; ++passed) held &= held - 1;
      const int32_t row = count_ones(~held & (held - 1));
      rows = {gemm.lone.slots[row] - gemm.lone.first_slot, row, 1};
    } else if (gemm.row_tiles.data != nullptr) {
      rows = gemm.row_tiles[index.row];
    } else {
      const int32_t first_row = index.row * Shape::kRows;
      const int32_t left = static_cast<int32_t>(gemm.out.shape[0]) - first_row;
      rows = {tile.head, first_row, left < Shape::kRows ? left : Shape::kRows};
    }
    tile.first_in_row = has_lone_token<Shape>() && gemm.lone.shares_input ? 0 : rows.first_row;
    return tile;
  }

  // The steps of the span that starts there.
  SHOAL_DEVICE int32_t span_from(int32_t step) const {
    return steps - step < gemm.span_steps ? steps - step : gemm.span_steps;
  }

  // Calls visit(tile) on this block's share.
  template <class Shape>
  SHOAL_DEVICE void for_each_tile(const auto& visit) const {
    const uint32_t held = has_lone_token<Shape>() ? held_choices() : 0;
    int32_t live = gemm.row_tiles.data != nullptr ? *gemm.live_tiles : row_tiles;
    if (has_lone_token<Shape>()) live = count_ones(held);
    const int32_t all = live * column_tiles * static_cast<int32_t>(gemm.out.shape[1]) * spans;
    for (auto number = static_cast<int32_t>(block_index().x); number < all; number += blocks) {
      visit(tile<Shape>(number, live, held));
    }
  }
};

}  // namespace shoal::cuda
