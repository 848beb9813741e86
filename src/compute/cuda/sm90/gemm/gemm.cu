// Every GEMM: dense, per head and per expert, with BF16, FP8 or 4-bit weights.
//
// Blocks are persistent and take the output's tiles in turn. A block's first warpgroup loads
// (loader.cuh) and runs ahead, into the next tile too. One or two more multiply with wgmma and
// store (epilogue.cuh). In FP8 a stage is exactly one scale block, so its GEMM is summed apart
// and then added with its scales, while the tensor cores serve the SM's other multiplier.
//
// With few rows the operands swap places, since wgmma's A has 64 rows and its B may have 16. They
// also swap to widen weights in registers, which only A may come from.
//
// The largest tile asks more of L2 than it gives. So two blocks with the same columns may form a
// cluster, in which each loads half of the weights for both, and a stage is free when both are
// done.
//
// A span (tiling.h) is summed from its first column to its last, 32 bytes at a time, so its bits do
// not depend on the tile, the batch or the row's place in it. Spans give the same bits whether one
// block takes them in turn or each has its own.

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/error.h"
#include "compute/cuda/rows/rows.h"
#include "compute/cuda/sm90/gemm/choice.h"
#include "compute/cuda/sm90/gemm/epilogue.cuh"
#include "compute/cuda/sm90/gemm/loader.cuh"
#include "compute/cuda/sm90/gemm/widen.cuh"

namespace shoal::cuda {
namespace {

template <class Shape>
struct GemmKernel {
  static constexpr int kThreads = (1 + Shape::kMultipliers) * kWarpgroupSize;
  static constexpr int kBlocksPerSm = Shape::kBlocksPerSm;
  static constexpr bool kTradesRegisters = Shape::kRows > kWarpgroupRows;

  using Shared = Shape::Shared;
  using Stage = Shape::Stage;
  using Sums = Shape::Sums;
  using Turn = Shape::Turn;

  GemmWork work;

  SHOAL_DEVICE void prepare(Shared& shared) const {
    if (thread_index() != 0) return;
    shared.ring.init(GemmLoader<Shape>::kArrivals, work.team<Shape>() * Shape::kMultipliers);
    GemmLoader<Shape>::start(work, shared);
  }

  SHOAL_DEVICE void run(Shared& shared) const {
    work.team<Shape>() > 1 ? sync_cluster() : sync_block();
    const int multiplier = warpgroup_index() - 1;
    if (multiplier < 0) {
      if constexpr (kTradesRegisters) shrink_registers<56>();
      GemmLoader<Shape>::run(work, shared);
    } else {
      if constexpr (kTradesRegisters) grow_registers<224>();
      if constexpr (Shape::kIsSmall) copy_through();
      Turn turn;
      work.for_each_tile<Shape>([&](const OutputTile& tile) {
        const int32_t out_row = GemmEpilogue<Shape, false>::find_own_row(work, tile, multiplier);
        Sums sums = {};
        if constexpr (Shape::kSpans == Spans::kInTurn) {
          multiply_in_spans(shared, turn, multiplier, sums);
        } else {
          multiply(shared, turn, multiplier, tile.steps, sums);
        }
        if constexpr (Shape::kSpans == Spans::kApart) {
          if (work.spans > 1 && !join_spans(tile, sums[0])) return;
        }
        if (tile.is_idle) return;
        if constexpr (Shape::kTypes == Operands::kFp8 || Shape::kHasNibbles) {
          if (work.factor_rows > 0) apply_factors(tile, multiplier, sums);
        }
        if (work.gemm.gated) {
          return GemmEpilogue<Shape, true>{work, shared, tile, multiplier, out_row}.store(sums);
        }
        GemmEpilogue<Shape, false>{work, shared, tile, multiplier, out_row}.store(sums);
      });
    }
  }

  SHOAL_DEVICE void apply_factors(const OutputTile& tile, int multiplier, Sums& sums) const {
    constexpr int kFactorRows = Shape::kHasNibbles ? 8 : 1;
    SHOAL_UNROLL
    for (int i = 0; i < Shape::kParts * Shape::kSumColumns / 2; ++i) {
      const int part = i / (Shape::kSumColumns / 2);
      const int index = i % (Shape::kSumColumns / 2);
      const int32_t row = work.weight_row(tile, Shape::place(multiplier, part, index).column);
      sums[part][index] *= work.gemm.weights.factors[row / kFactorRows];
    }
  }

  // By the multipliers, while their first stage is on its way.
  SHOAL_DEVICE void copy_through() const {
    const View<BF16, 3>& to = work.gemm.copied_to;
    const auto heads = static_cast<int32_t>(to.shape[1]);
    const auto vectors = static_cast<int32_t>(to.shape[2]) / kVector;
    const int32_t all = static_cast<int32_t>(to.shape[0]) * heads * vectors;
    for (int32_t i = static_cast<int32_t>(block_index().x) * kWarpgroupSize + thread_in_warpgroup();
         i < all; i += work.blocks * kWarpgroupSize) {
      const int32_t row = i / vectors / heads;
      const int32_t head = i / vectors % heads;
      const int32_t column = i % vectors * kVector;
      copy_vector(&to[row][head][column], &work.gemm.copied_from[row][head][column]);
    }
  }

  SHOAL_DEVICE void multiply_in_spans(Shared& shared, Turn& turn, int multiplier,
                                      Sums& total) const {
    SHOAL_UNROLL_BY(1)
    for (int first = 0; first < work.steps; first += work.gemm.cut.span_steps) {
      Sums sums = {};
      multiply(shared, turn, multiplier, work.span_from(first), sums);
      SHOAL_UNROLL
      for (int i = 0; i < Shape::kSumColumns / 2; ++i) total[0][i] += sums[0][i];
    }
  }

  // Collective. Each span's warp leaves its sums in memory, and the last to do so gets their total.
  SHOAL_DEVICE bool join_spans(const OutputTile& tile, Shape::Sum& sum) const {
    struct alignas(16) Four {
      float at[4];
    };
    constexpr int kSumThreads = Shape::kMultipliers * kWarpgroupSize;
    constexpr int kFours = Shape::kSumColumns / 8;
    const int thread = thread_index() - kWarpgroupSize;
    const int32_t number = tile.row_tile * work.column_tiles + tile.first_column / Shape::kColumns;
    auto* partials =
        reinterpret_cast<Four(*)[kFours][kSumThreads]>(work.partials) + number * work.spans;
    // A swapped sum's later registers hold later rows.
    const auto is_live = [&](int four) { return 8 * four < tile.rows; };
    SHOAL_UNROLL
    for (int i = 0; i < kFours; ++i) {
      if (!is_live(i)) continue;
      partials[tile.first_step / work.gemm.cut.span_steps][i][thread] = {
          {sum[4 * i], sum[4 * i + 1], sum[4 * i + 2], sum[4 * i + 3]}};
    }
    const int32_t warp = (number * kSumThreads + thread) / kWarpSize;
    if (!warp_arrives_last(work.span_counters + warp, work.spans)) return false;

    constexpr int kAtOnce = 16 / kFours;  // Spans in flight.
    SHOAL_UNROLL
    for (float& value : sum) value = 0;
    SHOAL_UNROLL_BY(1)
    for (int first = 0; first < work.spans; first += kAtOnce) {
      Four parts[kAtOnce * kFours] = {};
      SHOAL_UNROLL
      for (int i = 0; i < kAtOnce * kFours; ++i) {
        const int span = first + i / kFours;
        if (span < work.spans && is_live(i % kFours)) parts[i] = partials[span][i % kFours][thread];
      }
      SHOAL_UNROLL
      for (int i = 0; i < 4 * kAtOnce * kFours; ++i)
        sum[i % (4 * kFours)] += parts[i / 4].at[i % 4];
    }
    return true;
  }

  SHOAL_DEVICE void multiply(Shared& shared, Turn& turn, int multiplier, int steps,
                             Sums& sums) const {
    Turn last = turn;
    SHOAL_UNROLL_BY(1)
    for (int step = 0; step < steps; ++step, last = turn, turn.advance()) {
      shared.ring.wait_until_filled(turn);
      if (work.gemm.in_rows != nullptr) fence_async_proxy();
      Stage& stage = shared.stages[turn.stage];
      if constexpr (Shape::kTypes == Operands::kBF16) {
        start_bf16(stage, multiplier, sums);
        wait_for_wgmmas<1>();
        if (step > 0) release(shared, last);
      } else {
        add_scaled_block(stage, shared.scales[turn.stage], multiplier, sums);
        release(shared, turn);
      }
    }
    if constexpr (Shape::kTypes == Operands::kBF16) {
      wait_for_wgmmas<0>();
      pin(sums);
      release(shared, last);
    }
  }

  SHOAL_DEVICE void release(Shared& shared, Turn turn) const {
    if constexpr (Shape::kCanPair) return shared.ring.release_in_cluster(turn, work.team<Shape>());
    shared.ring.release(turn);
  }

  static SHOAL_DEVICE Descriptor operand_a(Stage& stage, int multiplier) {
    const int row = multiplier * kWarpgroupRows;
    return Shape::kSwapped ? stage.weights.operand(row) : stage.in[0].operand(row);
  }
  static SHOAL_DEVICE Descriptor operand_b(Stage& stage, int part) {
    return Shape::kSwapped ? stage.in[0].operand()
                           : stage.weights.operand(part * Shape::kSumColumns);
  }

  static SHOAL_DEVICE void start_bf16(Stage& stage, int multiplier, Sums& sums) {
    pin(sums);
    begin_wgmmas();
    SHOAL_UNROLL
    for (int byte = 0; byte < kPanelBytes; byte += kStepBytes) {
      SHOAL_UNROLL
      for (int part = 0; part < Shape::kParts; ++part) {
        wgmma_bf16(sums[part], operand_a(stage, multiplier) + byte, operand_b(stage, part) + byte,
                   true);
      }
    }
    commit_wgmmas();
  }

  static SHOAL_DEVICE void add_scaled_block(Stage& stage, const Shape::Scales& scales,
                                            int multiplier, Sums& sums)
    requires(Shape::kTypes == Operands::kFp8)
  {
    SHOAL_UNROLL
    for (int part = 0; part < Shape::kParts; ++part) {
      typename Shape::Sum unscaled;
      begin_wgmmas();
      SHOAL_UNROLL
      for (int byte = 0; byte < kPanelBytes; byte += kStepBytes) {
        wgmma_fp8(unscaled, operand_a(stage, multiplier) + byte, operand_b(stage, part) + byte,
                  byte > 0);
      }
      commit_wgmmas();
      // Read while the tensor cores work. Few of them differ, and the compiler keeps one of each.
      typename Shape::Sum in_scales;
      float weight_scales[2];
      SHOAL_UNROLL
      for (int i = 0; i < Shape::kSumColumns / 2; ++i) {
        in_scales[i] = scales.in[Shape::place(multiplier, part, i).row];
      }
      // Swapped, a thread has two columns. Otherwise they lie in one scale block, or in a gate's
      // and an up's by turns.
      const int eighth = Shape::place(multiplier, part, 0).column / 8;
      weight_scales[0] = scales.weights[eighth];
      weight_scales[1] = scales.weights[eighth + 1];
      wait_for_wgmmas<0>();
      pin(unscaled);
      SHOAL_UNROLL
      for (int i = 0; i < Shape::kSumColumns / 2; ++i) {
        const float scale = in_scales[i] * weight_scales[i / (Shape::kSwapped ? 2 : 4) % 2];
        sums[part][i] = fmaf(scale, unscaled[i], sums[part][i]);
      }
      pin(sums[part]);
    }
  }

  SHOAL_DEVICE void add_scaled_block(Stage& stage, const Shape::Scales& scales, int multiplier,
                                     Sums& sums) const
    requires(Shape::kInPanels == 2)
  {
    const int first_row = multiplier * kWarpgroupRows + thread_in_warpgroup() / kWarpSize * 16;
    WideWeights wide;
    if constexpr (!Shape::kHasNibbles) {
      widen_fp8(stage.weights, scales.weights, first_row, wide);
    } else if (work.nibbles == NibbleType::kInt4) {
      widen_nibbles<NibbleType::kInt4>(stage.weights, scales.weights, first_row, wide);
    } else if (work.nibbles == NibbleType::kMxfp4) {
      widen_nibbles<NibbleType::kMxfp4>(stage.weights, scales.weights, first_row, wide);
    } else {
      widen_nibbles<NibbleType::kNvfp4>(stage.weights, scales.weights, first_row, wide);
    }
    pin(wide);
    pin(sums);
    begin_wgmmas();
    SHOAL_UNROLL
    for (int step = 0; step < kWideSteps; ++step) {
      wgmma_bf16(sums[0], wide[step],
                 stage.in[step / kPanelSteps].operand() + step % kPanelSteps * kStepBytes, true);
    }
    commit_wgmmas();
    wait_for_wgmmas<0>();
    pin(sums);
  }
};

// A gated box takes eight rows of gate and the same eight of up by turns.
BoxedArray weight_boxes(const Gemm& gemm, int32_t columns) {
  const MatrixLayout& layout = gemm.weights.layout;
  const auto line_rows = static_cast<int32_t>(layout.line_rows());
  const int64_t bytes = layout.line_bytes();
  if (!gemm.gated) {
    return {gemm.weights.values,
            bytes,
            {{{ceil_div(layout.rows, line_rows), bytes, columns / line_rows}, {}, {}}}};
  }
  const int64_t width = gemm.out.shape[2];
  const int32_t lines = 8 / line_rows;
  return {gemm.weights.values,
          bytes,
          {{{lines, bytes, lines},
            {2, width / line_rows * bytes, 2},
            {(layout.rows - width) / 8, lines * bytes, columns / 16}}}};
}

BoxedArray input_boxes(const ConstActivations<3>& in, int32_t rows) {
  const int64_t row_bytes = in.shape[2] * size_of(in.type);
  const auto axis = [&](int index, int32_t box) {
    // A lone row or head may have any stride.
    const int64_t stride = in.shape[index] > 1 ? in.stride[index] * size_of(in.type) : row_bytes;
    return BoxedArray::Axis{in.shape[index], stride, box};
  };
  return {in.data, row_bytes, {axis(1, 1), axis(0, rows), {}}};
}

// Those that the device lists may be fewer.
int64_t most_row_tiles(const Gemm& gemm) {
  if (gemm.row_tiles.data != nullptr) return gemm.row_tiles.shape[0];
  return ceil_div(gemm.out.shape[0], gemm.lone.slots != nullptr ? 1 : gemm.cut.tile.rows);
}

template <Operands Types, const GemmTile& Tile, bool Swapped, Spans Split = Spans::kOne>
void launch_tiled(Queue& queue, Gemm gemm) {
  using Shape = GemmShape<Types, Tile.rows, Tile.columns, Swapped, Split>;
  const Activations<3>& out = gemm.out;
  const MatrixLayout& layout = gemm.weights.layout;
  const int64_t steps = steps_of(layout);
  const int64_t spans = Split == Spans::kApart ? gemm.cut.spans(steps) : 1;
  const int64_t row_tiles = most_row_tiles(gemm);
  const int64_t column_tiles = ceil_div(out.shape[2] * (gemm.gated ? 2 : 1), Tile.columns);
  gemm.cut.paired &= Shape::kCanPair;
  const int32_t team = gemm.cut.paired ? 2 : 1;
  const int64_t tiles = round_up(row_tiles, team) * column_tiles * out.shape[1] * spans;
  SHOAL_CHECK(spans == 1 || tiles * Tile.rows * Tile.columns <= GemmScratch::kPartialSums);
  const int64_t teams = std::max(Shape::kBlocksPerSm * queue.usable_multiprocessors() / team, 1);
  const int64_t blocks = std::min(tiles, teams * team);
  constexpr int64_t kMost = std::numeric_limits<int32_t>::max();
  SHOAL_CHECK(tiles + blocks <= kMost && gemm.weights.layout.rows <= kMost,
              "a GEMM has {} tiles and {} weight rows", tiles, gemm.weights.layout.rows);
  const int64_t first = reinterpret_cast<intptr_t>(out.data) / size_of(out.type);
  GemmWork work{
      .weight_map = queue.map(weight_boxes(gemm, Shape::kBoxColumns)),
      .in_map = gemm.in_rows != nullptr ? TensorMap{} : queue.map(input_boxes(gemm.in, Tile.rows)),
      .gemm = gemm,
      .glu = GluFunction(gemm.glu),
      .row_tiles = static_cast<int32_t>(row_tiles),
      .column_tiles = static_cast<int32_t>(column_tiles),
      .steps = static_cast<int32_t>(steps),
      .spans = static_cast<int32_t>(spans),
      .blocks = static_cast<int32_t>(blocks),
      .stores_runs = out.type == DType::kBF16 && gemm.bias == nullptr &&
                     (first | out.stride[0] | out.stride[1] | out.shape[2]) % 8 == 0,
      .power_of_two_scales = queue.power_of_two_scales,
      .nibbles = is_integer(layout.format)   ? NibbleType::kInt4
                 : has_factor(layout.format) ? NibbleType::kNvfp4
                                             : NibbleType::kMxfp4,
      .block_scale_bytes = static_cast<int32_t>(layout.block_scale_bytes()),
      .factor_rows = static_cast<int32_t>(layout.factor_rows())};
  if (spans > 1 || gemm.rounded.exist()) {
    const GemmScratch layout;
    work.partials = region<float>(queue.gemm_scratch(), layout.partials);
    work.span_counters = region<uint32_t>(queue.gemm_scratch(), layout.span_counters);
    work.run_counters = region<uint32_t>(queue.gemm_scratch(), layout.run_counters);
  }
  launch(queue, {.x = blocks, .cluster = team}, GemmKernel<Shape>{work});
}

template <Operands Types>
void launch_typed(Queue& queue, const Gemm& gemm) {
  const GemmTile& tile = gemm.cut.tile;
  constexpr Spans kSplit = Types == Operands::kWidenedFp8 ? Spans::kOne : Spans::kApart;
  constexpr bool kWidens = Types == Operands::kWidenedFp8 || Types == Operands::kWidenedNibbles;
  if constexpr (!kWidens) {
    if (gemm.cut.in_turn) {
      if (tile == kMediumTile)
        return launch_tiled<Types, kMediumTile, true, Spans::kInTurn>(queue, gemm);
      return launch_tiled<Types, kLargeTile, false, Spans::kInTurn>(queue, gemm);
    }
  }
  if (tile == kSmallTile) return launch_tiled<Types, kSmallTile, true, kSplit>(queue, gemm);
  if (tile == kMediumTile) return launch_tiled<Types, kMediumTile, true, kSplit>(queue, gemm);
  if (tile == kBroadTile) return launch_tiled<Types, kBroadTile, true, kSplit>(queue, gemm);
  if constexpr (!kWidens) {
    if (Types == Operands::kBF16 || gemm.weights.layout.scale_rows == kFp8Block) {
      if (tile == kHugeTile) return launch_tiled<Types, kHugeTile, false>(queue, gemm);
      return launch_tiled<Types, kLargeTile, false>(queue, gemm);
    }
  }
  // Only a swapped tile widens weights, or takes scales that change within 128 columns.
  if constexpr (Types != Operands::kBF16) launch_tiled<Types, kLargeTile, true>(queue, gemm);
}

// In the widest gated tile four lanes hold a run of 128 outputs. Small ones have a counter for
// each.
bool rounds_own_output(const Gemm& gemm) {
  const MatrixLayout& layout = gemm.weights.layout;
  if (gemm.cut.tile == kHugeTile)
    return gemm.gated && layout.is_fp8() && layout.scale_rows == kFp8Block;
  const int64_t runs = gemm.out.shape[1] * ceil_div(gemm.out.shape[2], kFp8Block);
  return gemm.cut.tile == kSmallTile && most_row_tiles(gemm) * runs <= GemmScratch::kRuns;
}

void launch_kernel(Queue& queue, const Gemm& gemm) {
  if (gemm.in.type == DType::kFp8) return launch_typed<Operands::kFp8>(queue, gemm);
  if (gemm.weights.layout.is_fp8()) return launch_typed<Operands::kWidenedFp8>(queue, gemm);
  if (gemm.weights.layout.is_4_bits()) return launch_typed<Operands::kWidenedNibbles>(queue, gemm);
  launch_typed<Operands::kBF16>(queue, gemm);
}

}  // namespace

void launch_gemm(Queue& queue, const Gemm& gemm) {
  Gemm fused = gemm;
  if (!rounds_own_output(gemm)) fused.rounded = {};
  launch_kernel(queue, fused);
  if (gemm.rounded.exist() && !fused.rounded.exist()) {
    const Extents<2> rows{gemm.rounded.codes.shape, {gemm.out.stride[0], 1}};
    launch_quantize(queue, {gemm.out.as<BF16>().data, rows}, gemm.live_rows, gemm.rounded);
  }
  if (gemm.copied_to.elements() > 0 && gemm.cut.tile != kSmallTile) {
    launch_copy_rows(queue, gemm.copied_from, nullptr, gemm.copied_to);
  }
}

}  // namespace shoal::cuda
