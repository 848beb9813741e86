// Gate and MergeRows.

#include "compute/cuda/kernel/activations.cuh"
#include "compute/cuda/kernel/fp8.cuh"
#include "compute/cuda/kernel/norm.cuh"
#include "compute/cuda/rows/rows.h"

namespace shoal::cuda {
namespace {

// Sixteen lanes take a span of a group, 128 values at a time. With a norm the span is all of it.
// Those past the last span repeat it, since their warp needs them, and write nothing.
struct GateKernel {
  static constexpr int kThreads = 128;
  [[maybe_unused]] static constexpr int kBlocksPerSm = 8;
  static constexpr int kRun = kFp8Block;

  Gate op;
  View<BF16, 3> values;
  RoundedRows rounded;
  bool power_of_two_scales;
  int32_t span;
  int32_t spans;  // Of a group.

  SHOAL_DEVICE void prefetch() const {
    if (op.gain.data != nullptr) prefetch_gains<kThreads>(op.gain.data, values.shape[2]);
  }

  SHOAL_DEVICE void run() const {
    const auto groups = static_cast<uint32_t>(values.shape[1]);
    const auto width = static_cast<int>(values.shape[2]);
    const int64_t items = values.shape[0] * groups * spans;
    const bool exists = item_index<kThreads>() / kRunLanes < items;
    const auto item = static_cast<uint32_t>(exists ? item_index<kThreads>() / kRunLanes : 0);
    const int64_t token = item / spans / groups;
    const int64_t group = item / spans % groups;
    const int first = static_cast<int>(item % spans) * span + lane_index() % kRunLanes * kVector;
    BF16* row = values[token][group].data;
    const auto read = [&](int column) {
      return exists && column < width ? load_vector(row + column) : Vector{};
    };
    Vector gates = gates_at(token, group, first);
    Vector own = read(first);
    float scale = 1;
    if (op.gain.data != nullptr) {
      float squares = sum_of_squares(own);
      for (int at = kRun; at < span; at += kRun) squares += sum_of_squares(read(first + at));
      scale = inverse_rms(warp_reduce<kRunLanes>(squares, Sum()), width, op.epsilon);
    }
    SHOAL_UNROLL_BY(1)
    for (int at = 0; at < span; at += kRun) {
      const int column = first + at;
      const bool live = exists && column < width;
      if (at > 0) {
        gates = gates_at(token, group, column);
        own = read(column);
      }
      if (live && op.gain.data != nullptr)
        own = normalized(own, scale, load_vector(&op.gain[column]));
      SHOAL_UNROLL
      for (int i = 0; i < kVector; ++i) {
        own.at[i] *= op.function == GateFunction::kSilu ? silu(gates.at[i]) : sigmoid(gates.at[i]);
      }
      const Chunk result = to_chunk(own);
      if (live) *reinterpret_cast<Chunk*>(row + column) = result;
      if (!rounded.exist()) continue;
      store_rounded(rounded, token, group * width + column, to_vector(result), live,
                    power_of_two_scales);
    }
  }

  SHOAL_DEVICE Vector gates_at(int64_t token, int64_t group, int column) const {
    const int64_t offset = token * op.gates.stride[0] + group * op.gates.stride[1];
    if (op.gates.type == DType::kF32) {
      return filled(reinterpret_cast<const float*>(op.gates.data)[offset]);
    }
    if (column >= values.shape[2]) return {};
    return load_vector(reinterpret_cast<const BF16*>(op.gates.data) + offset + column);
  }
};

// A thread for eight values of one token.
template <class Out>
struct MergeRowsKernel {
  static constexpr int kThreads = 128;

  View<const float, 2> in;
  View<Out, 2> out;
  bool adds;

  SHOAL_DEVICE void run() const {
    const int64_t row = block_index().x;
    const int64_t column = (block_index().y * kThreads + thread_index()) * kVector;
    if (column >= out.shape[1]) return;
    Vector result = adds ? load_vector(&out[row][column]) : Vector{};
    Vector sum{};
    float parts = 0;
    SHOAL_UNROLL_BY(4)
    for (int64_t at = column; at < in.shape[1]; at += out.shape[1], ++parts) {
      add_scaled(sum, 1, load_vector(&in[row][at]));
    }
    add_scaled(result, 1 / parts, sum);
    store_vector(&out[row][column], result);
  }
};

// A thread for one value, since FP32 rows may be logits, of any width.
template <>
struct MergeRowsKernel<float> {
  static constexpr int kThreads = 256;

  View<const float, 2> in;
  View<float, 2> out;
  bool adds;

  SHOAL_DEVICE void run() const {
    const int64_t row = block_index().x;
    const int64_t column = block_index().y * kThreads + thread_index();
    if (column >= out.shape[1]) return;
    float sum = 0;
    float parts = 0;
    for (int64_t at = column; at < in.shape[1]; at += out.shape[1], ++parts) sum += in[row][at];
    out[row][column] = (adds ? out[row][column] : 0) + sum / parts;
  }
};

template <class Out>
void launch_merge_into(Queue& queue, const MergeRows& op) {
  using Kernel = MergeRowsKernel<Out>;
  const int64_t threads = op.out.shape[1] / (std::is_same_v<Out, float> ? 1 : kVector);
  launch(queue, {op.out.shape[0], ceil_div(threads, Kernel::kThreads)},
         Kernel{op.in, op.out.as<Out>(), op.adds});
}

}  // namespace

void launch_gate(Queue& queue, const Gate& op, const RoundedRows& rounded) {
  const auto [tokens, groups, width] = op.values.shape;
  const int64_t span = op.gain.data != nullptr ? width : GateKernel::kRun;
  const int64_t spans = ceil_div(width, span);
  launch_threads(queue, tokens * groups * spans * kRunLanes,
                 GateKernel{op, op.values.as<BF16>(), rounded, queue.power_of_two_scales,
                            static_cast<int32_t>(span), static_cast<int32_t>(spans)});
}

void launch_merge_rows(Queue& queue, const MergeRows& op) {
  op.out.type == DType::kF32 ? launch_merge_into<float>(queue, op)
                             : launch_merge_into<BF16>(queue, op);
}

}  // namespace shoal::cuda
