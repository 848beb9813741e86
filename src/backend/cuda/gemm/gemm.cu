// Every matrix product: dense, per head and per expert, in BF16 and in block-scaled FP8.
//
// A block computes one tile of the output. It streams both operands through a ring of shared-memory
// stages, 128 bytes of the inner dimension at a time, with all but one stage in flight. In FP8 a
// stage is exactly one scale block, so its product is summed apart and then added with its scales.
// An output is summed by one thread from the first column to the last, so its bits do not depend
// on the tile, the batch or the row's place in it.

#include <cmath>

#include "backend/cuda/gemm/gemm.h"
#include "backend/cuda/kernel/fp8.cuh"
#include "backend/cuda/kernel/panel.cuh"

namespace shoal::cuda {
namespace {

enum class Operands { kBF16, kFp8, kWidenedWeights };

template <Operands Types, int Rows, int Columns, int RowWarps, int ColumnWarps, int Stages>
struct GemmKernel {
  static constexpr bool kFp8 = Types == Operands::kFp8;
  static constexpr int kThreads = RowWarps * ColumnWarps * kWarpSize;
  static constexpr int kBlocksPerSm = Types == Operands::kBF16 ? 2 : 1;
  static constexpr int kWarpRows = Rows / RowWarps;
  static constexpr int kWarpColumns = Columns / ColumnWarps;
  static constexpr int kRowFragments = kWarpRows / 16;
  static constexpr int kColumnFragments = kWarpColumns / 8;
  static constexpr int kInBytes = kFp8 ? 1 : 2;
  static constexpr int kScales = Rows + Columns / 8;  // One a row, then one a column fragment.
  static_assert(kScales <= kThreads && kColumnFragments % 2 == 0);

  using InFill = PanelFill<Rows, kThreads>;
  using WeightFill = PanelFill<Columns, kThreads>;
  using Sums = float[kRowFragments][kColumnFragments][4];

  struct Stage {
    Panel<Rows> in;
    Panel<Columns> weights;
    float scales[kFp8 ? kScales : 1];
  };
  struct Shared {
    Stage stages[Stages];
  };

  // The rows that this thread copies from. Those past an edge repeat the last one.
  struct Sources {
    const std::byte* in[InFill::kRounds];
    const std::byte* weights[WeightFill::kRounds];
    const float* scales;
  };

  Gemm gemm;
  int32_t row_tiles;
  int32_t column_tiles;
  bool stores_pairs;  // Whether every even column of the output is aligned for two values.

  SHOAL_DEVICE void run(Shared& shared) const {
    const TileIndex index =
        tile_of_block(static_cast<int32_t>(block_index().x), row_tiles, column_tiles);
    const RowTile tile = row_tile(index.row);
    if (tile.rows == 0) return;
    const int32_t first_column = index.column * Columns;
    const Sources sources = find_sources(tile, first_column);
    const auto steps = static_cast<int>(ceil_div(inner_bytes(), kPanelBytes));

    for (int step = 0; step < Stages - 1; ++step) {
      if (step < steps) fill(shared.stages[step], sources, tile.rows, step);
      commit_copies();
    }
    Sums sums = {};
    for (int step = 0; step < steps; ++step) {
      wait_for_copies<Stages - 2>();
      sync_block();  // This step's stage is whole, and the last step's is free.
      const int ahead = step + Stages - 1;
      if (ahead < steps) fill(shared.stages[ahead % Stages], sources, tile.rows, ahead);
      commit_copies();
      accumulate(shared.stages[step % Stages], sums);
    }
    store(sums, tile, first_column);
  }

  static SHOAL_DEVICE int warp_row() { return warp_index() / ColumnWarps * kWarpRows; }
  static SHOAL_DEVICE int warp_column() { return warp_index() % ColumnWarps * kWarpColumns; }
  SHOAL_DEVICE int inner_bytes() const { return static_cast<int>(gemm.in.shape[2]) * kInBytes; }
  SHOAL_DEVICE int32_t width() const { return static_cast<int32_t>(gemm.out.shape[2]); }

  SHOAL_DEVICE RowTile row_tile(int32_t index) const {
    if (gemm.row_tiles.data != nullptr) return gemm.row_tiles[index];
    const int32_t left = static_cast<int32_t>(gemm.out.shape[0]) - index * Rows;
    return {static_cast<int32_t>(block_index().y), index * Rows, left < Rows ? left : Rows};
  }

  SHOAL_DEVICE int64_t in_row(const RowTile& tile, int row) const {
    const int32_t live = tile.first_row + (row < tile.rows ? row : tile.rows - 1);
    return gemm.in_rows != nullptr ? gemm.in_rows[live] : live;
  }

  SHOAL_DEVICE int64_t weight_row(const RowTile& tile, int32_t column) const {
    const int32_t output = gemm.gated ? gated_output(column) : column;
    const int32_t half = gemm.gated && is_up_column(column) ? width() : 0;
    return gemm.first_row + tile.group * gemm.group_rows + half +
           (output < width() ? output : width() - 1);
  }

  SHOAL_DEVICE const float* weight_scales(int64_t row) const {
    const MatrixLayout& layout = gemm.weights.layout;
    return gemm.weights.scales + row / layout.scale_rows * layout.column_blocks();
  }

  SHOAL_DEVICE Sources find_sources(const RowTile& tile, int32_t first_column) const {
    const MatrixLayout& layout = gemm.weights.layout;
    Sources sources{};
    SHOAL_UNROLL
    for (int round = 0; round < InFill::kRounds; ++round) {
      const int64_t offset = in_row(tile, InFill::row(round)) * gemm.in.stride[0] +
                             block_index().y * gemm.in.stride[1];
      sources.in[round] = gemm.in.data + offset * kInBytes;
    }
    SHOAL_UNROLL
    for (int round = 0; round < WeightFill::kRounds; ++round) {
      const int64_t row = weight_row(tile, first_column + WeightFill::row(round));
      sources.weights[round] = gemm.weights.values + row * layout.row_bytes();
    }
    if constexpr (kFp8) {
      const int scale = thread_index();
      sources.scales = scale < Rows
                           ? gemm.in_scales + in_row(tile, scale) * layout.column_blocks()
                           : weight_scales(weight_row(tile, first_column + (scale - Rows) * 8));
    } else if constexpr (Types == Operands::kWidenedWeights) {
      sources.scales = weight_scales(weight_row(tile, first_column));
    }
    return sources;
  }

  // Starts the copies of one step. What lies past the last row or the inner edge becomes zero.
  SHOAL_DEVICE void fill(Stage& stage, const Sources& sources, int rows, int step) const {
    const int chunk = InFill::chunk();
    const bool inside = step * kPanelBytes + chunk * kChunkBytes < inner_bytes();
    const int offset = inside ? step * kPanelBytes + chunk * kChunkBytes : 0;
    SHOAL_UNROLL
    for (int round = 0; round < InFill::kRounds; ++round) {
      const int row = InFill::row(round);
      copy_async<kChunkBytes>(&stage.in.at(row, chunk), sources.in[round] + offset,
                              inside && row < rows);
    }
    SHOAL_UNROLL
    for (int round = 0; round < WeightFill::kRounds; ++round) {
      Chunk& to = stage.weights.at(WeightFill::row(round), chunk);
      if constexpr (Types == Operands::kWidenedWeights) {
        const int column = offset / 2;
        to = widen_codes(sources.weights[round] + column,
                         inside ? sources.scales[column / kFp8Block] : 0);
      } else {
        copy_async<kChunkBytes>(&to, sources.weights[round] + offset, inside);
      }
    }
    if (kFp8 && thread_index() < kScales) {
      copy_async<4>(&stage.scales[thread_index()], sources.scales + step, true);
    }
  }

  static SHOAL_DEVICE void multiply(Stage& stage, Sums& sums) {
    SHOAL_UNROLL
    for (int step = 0; step < kPanelSteps; ++step) {
      uint32_t b[kColumnFragments / 2][4];
      SHOAL_UNROLL
      for (int n = 0; n < kColumnFragments / 2; ++n) {
        stage.weights.load_two_b(b[n], warp_column() + n * 16, step);
      }
      SHOAL_UNROLL
      for (int m = 0; m < kRowFragments; ++m) {
        uint32_t a[4];
        stage.in.load_a(a, warp_row() + m * 16, step);
        SHOAL_UNROLL
        for (int n = 0; n < kColumnFragments; ++n) {
          const int first = n % 2 * 2;
          if constexpr (kFp8) {
            mma_fp8(sums[m][n], a, b[n / 2][first], b[n / 2][first + 1]);
          } else {
            mma_bf16(sums[m][n], a, b[n / 2][first], b[n / 2][first + 1]);
          }
        }
      }
    }
  }

  static SHOAL_DEVICE void accumulate(Stage& stage, Sums& sums) {
    if constexpr (kFp8) {
      Sums unscaled = {};
      multiply(stage, unscaled);
      SHOAL_UNROLL
      for (int m = 0; m < kRowFragments; ++m) {
        SHOAL_UNROLL
        for (int n = 0; n < kColumnFragments; ++n) {
          SHOAL_UNROLL
          for (int i = 0; i < 4; ++i) {
            const int row = warp_row() + m * 16 + place_in_sum(lane_index(), i).row;
            const float scale = stage.scales[row] * stage.scales[Rows + warp_column() / 8 + n];
            sums[m][n][i] = fmaf(scale, unscaled[m][n][i], sums[m][n][i]);
          }
        }
      }
    } else {
      multiply(stage, sums);
    }
  }

  static SHOAL_DEVICE float swiglu(float gate, float up) { return gate / (1 + expf(-gate)) * up; }

  SHOAL_DEVICE void store(const Sums& sums, const RowTile& tile, int32_t first_column) const {
    SHOAL_UNROLL
    for (int m = 0; m < kRowFragments; ++m) {
      SHOAL_UNROLL
      for (int i = 0; i < 4; i += 2) {
        const Place place = place_in_sum(lane_index(), i);
        const int row = warp_row() + m * 16 + place.row;
        if (row >= tile.rows) continue;
        const int64_t out_row =
            gemm.out_rows != nullptr ? gemm.out_rows[tile.first_row + row] : tile.first_row + row;
        const int64_t start = out_row * gemm.out.stride[0] + block_index().y * gemm.out.stride[1];
        SHOAL_UNROLL
        for (int n = 0; n < kColumnFragments; n += 2) {
          const int32_t column = first_column + warp_column() + n * 8 + place.column;
          const float (&left)[4] = sums[m][n];
          const float (&right)[4] = sums[m][n + 1];
          if (gemm.gated) {
            store_two(start, gated_output(column), swiglu(left[i], right[i]),
                      swiglu(left[i + 1], right[i + 1]));
          } else {
            store_two(start, column, left[i], left[i + 1]);
            store_two(start, column + 8, right[i], right[i + 1]);
          }
        }
      }
    }
  }

  SHOAL_DEVICE void store_two(int64_t start, int32_t column, float low, float high) const {
    if (column >= width()) return;
    const bool both = column + 1 < width();
    if (gemm.bias != nullptr) {
      low += gemm.bias[column];
      if (both) high += gemm.bias[column + 1];
    }
    if (gemm.out.type == DType::kF32) {
      float* to = reinterpret_cast<float*>(gemm.out.data) + start + column;
      if (stores_pairs) return store_pair(to, low, high);
      to[0] = low;
      if (both) to[1] = high;
    } else {
      BF16* to = reinterpret_cast<BF16*>(gemm.out.data) + start + column;
      if (stores_pairs) return store_pair(to, low, high);
      const uint32_t pair = pack_bf16(low, high);
      to[0] = static_cast<BF16>(pair & 0xFFFF);
      if (both) to[1] = static_cast<BF16>(pair >> 16);
    }
  }
};

template <Operands Types, const GemmTile& Tile>
void launch_tiled(Queue& queue, const Gemm& gemm) {
  // Widening loads are not asynchronous, so more blocks an SM hide them better than more stages.
  constexpr int kStages = Types == Operands::kWidenedWeights ? 2 : Tile.stages;
  using Kernel =
      GemmKernel<Types, Tile.rows, Tile.columns, Tile.row_warps, Tile.column_warps, kStages>;
  const Activations<3>& out = gemm.out;
  const int64_t row_tiles =
      gemm.row_tiles.data != nullptr ? gemm.row_tiles.shape[0] : ceil_div(out.shape[0], Tile.rows);
  const int64_t column_tiles = ceil_div(out.shape[2] * (gemm.gated ? 2 : 1), Tile.columns);
  const int64_t first = reinterpret_cast<intptr_t>(out.data) / size_of(out.type);
  const bool stores_pairs = (first | out.stride[0] | out.stride[1] | out.shape[2]) % 2 == 0;
  launch(queue, {row_tiles * column_tiles, out.shape[1]},
         Kernel{gemm, static_cast<int32_t>(row_tiles), static_cast<int32_t>(column_tiles),
                stores_pairs});
}

template <Operands Types>
void launch_typed(Queue& queue, const Gemm& gemm) {
  if (gemm.tile == kLargeTile) return launch_tiled<Types, kLargeTile>(queue, gemm);
  if (gemm.tile == kMediumTile) return launch_tiled<Types, kMediumTile>(queue, gemm);
  launch_tiled<Types, kSmallTile>(queue, gemm);
}

}  // namespace

void launch_gemm(Queue& queue, const Gemm& gemm) {
  if (gemm.in.type == DType::kFp8) return launch_typed<Operands::kFp8>(queue, gemm);
  if (gemm.weights.layout.is_fp8()) return launch_typed<Operands::kWidenedWeights>(queue, gemm);
  launch_typed<Operands::kBF16>(queue, gemm);
}

}  // namespace shoal::cuda
