// AddLowRank, and the middle of a tapped FFN.

#include <algorithm>

#include "compute/cuda/kernel/activations.cuh"
#include "compute/cuda/kernel/fp8.cuh"
#include "compute/cuda/kernel/reduce.cuh"
#include "compute/cuda/rows/rows.h"

namespace shoal::cuda {
namespace {

template <class Byte, int Rank>
SHOAL_DEVICE auto in_bf16(const UntypedView<Byte, Rank>& view) {
  using Element = std::conditional_t<std::is_const_v<Byte>, const BF16, BF16>;
  return View<Element, Rank>(reinterpret_cast<Element*>(view.data), view);
}

// A block takes one part of one row. Its warps share the ranks of the first product, and its
// threads the outputs of the second. With few rows, several blocks each repeat the first and share
// the second.
struct LowRankKernel {
  static constexpr int kThreads = 512;

  struct Shared {
    float narrow[kMaxLowRank];
  };

  AddLowRank op;
  int32_t spans;

  SHOAL_DEVICE void run(Shared& shared) const {
    const int64_t token = block_index().x / op.out.shape[1];
    const int64_t group = block_index().x % op.out.shape[1];
    const int64_t matrix = op.matrix_of(token, group);
    if (matrix < 0) return;
    const LowRank& part = op.parts[block_index().y];
    const int32_t adapter = op.adapters[token][0];
    const int rank = part.rank_of(adapter);
    if (rank == 0 && !op.replaces) return;

    const int64_t row = op.row_of(token);
    for (int r = warp_index(); r < rank; r += kThreads / kWarpSize) {
      const BF16* down = in_bf16(part.down)[matrix][adapter - 1][r].data;
      float sum = 0;
      SHOAL_UNROLL_BY(4)
      for (int column = lane_index() * kVector; column < part.down.shape[3];
           column += kWarpSize * kVector) {
        const Vector in = read(row, group, column);
        const Vector weights = load_vector(down + column);
        SHOAL_UNROLL
        for (int i = 0; i < kVector; ++i) sum = fmaf(in.at[i], weights.at[i], sum);
      }
      sum = warp_reduce(sum, Sum());
      if (lane_index() == 0) shared.narrow[r] = sum;
    }
    sync_block();

    const int64_t start = token * op.out.stride[0] + group * op.out.stride[1] + part.first_row;
    for (int64_t i = block_index().z * kThreads + thread_index(); i < part.up.shape[3];
         i += int64_t{spans} * kThreads) {
      float sum = 0;
      SHOAL_UNROLL_BY(8)
      for (int r = 0; r < rank; ++r)
        sum = fmaf(shared.narrow[r], widened(in_bf16(part.up)[matrix][adapter - 1][r][i]), sum);
      add(start + i, sum);
    }
  }

  static SHOAL_DEVICE float widened(BF16 value) {
    return float_of(static_cast<uint32_t>(value) << 16);
  }

  SHOAL_DEVICE Vector read(int64_t row, int64_t group, int column) const {
    if (!op.rounded.exist()) return load_vector(&in_bf16(op.in)[row][group][column]);
    return to_vector(
        widen_codes(&op.rounded.codes[row][column], op.rounded.scales[row][column / kFp8Block]));
  }

  SHOAL_DEVICE void add(int64_t at, float sum) const {
    if (op.out.type == DType::kF32) {
      float& out = reinterpret_cast<float*>(op.out.data)[at];
      out = op.replaces ? sum : out + sum;
      return;
    }
    BF16& out = reinterpret_cast<BF16*>(op.out.data)[at];
    out = static_cast<BF16>(pack_bf16(op.replaces ? sum : widened(out) + sum, 0) & 0xFFFF);
  }
};

// A thread for eight outputs of one row.
struct TappedGluKernel {
  static constexpr int kThreads = 128;

  TappedGlu op;
  GluFunction glu;

  SHOAL_DEVICE void run() const {
    const int64_t width = op.out.shape[1];
    const int64_t row = block_index().x;
    const int64_t column = (block_index().y * kThreads + thread_index()) * kVector;
    if (column >= width || (op.live_rows != nullptr && row >= *op.live_rows)) return;
    const int64_t place = op.places != nullptr ? op.places[row] : row;
    const bool is_tapped = op.taps.adapters[place / op.rows_each][0] != 0;
    const BF16* before = &in_bf16(op.taps.spare)[row][column];
    Vector gate = load_vector(before);
    Vector up = load_vector(before + width);
    if (is_tapped) {
      const BF16* addends = &in_bf16(op.taps.addends)[place][column];
      add_scaled(gate, 1, load_vector(addends));
      add_scaled(up, 1, load_vector(addends + width));
    }
    glu.with([&](const auto& join) {
      SHOAL_UNROLL
      for (int i = 0; i < kVector; ++i) gate.at[i] = join(gate.at[i], up.at[i]);
    });
    store_vector(&op.out[row][column], gate);
    if (is_tapped) store_vector(&in_bf16(op.taps.activated)[place][column], gate);
  }
};

}  // namespace

void launch_add_low_rank(Queue& queue, const AddLowRank& op) {
  const auto [tokens, groups, width] = op.out.shape;
  const int64_t spans =
      std::clamp<int64_t>(queue.usable_multiprocessors() / (tokens * groups * op.part_count), 1,
                          ceil_div(width, LowRankKernel::kThreads));
  launch(queue, {tokens * groups, op.part_count, spans},
         LowRankKernel{op, static_cast<int32_t>(spans)});
}

void launch_tapped_glu(Queue& queue, const TappedGlu& op, const Glu& glu) {
  launch(queue,
         {op.out.shape[0], ceil_div(op.out.shape[1], int64_t{TappedGluKernel::kThreads} * kVector)},
         TappedGluKernel{op, GluFunction(glu)});
}

}  // namespace shoal::cuda
