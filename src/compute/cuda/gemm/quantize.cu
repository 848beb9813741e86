#include "compute/cuda/gemm/gemm.h"
#include "compute/cuda/kernel/fp8.cuh"

namespace shoal::cuda {
namespace {

// Blocks (x, y) take row x, and each thread has several vectors in flight.
struct QuantizeKernel {
  static constexpr int kThreads = 128;
  static constexpr int kTurns = 2;
  static constexpr int kColumns = kTurns * kThreads * kVector;

  View<const BF16, 2> in;
  const int32_t* live_rows;
  RoundedRows out;
  bool power_of_two;

  SHOAL_DEVICE void run() const {
    const int64_t row = block_index().x;
    if (live_rows != nullptr && row >= *live_rows) return;
    const auto column = [](int turn) {
      return static_cast<int>(block_index().y) * kColumns +
             (turn * kThreads + thread_index()) * kVector;
    };
    Chunk chunks[kTurns] = {};
    SHOAL_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      if (column(turn) < in.shape[1]) chunks[turn] = load_chunk(&in[row][column(turn)]);
    }
    SHOAL_UNROLL
    for (int turn = 0; turn < kTurns; ++turn) {
      store_rounded(out, row, column(turn), to_vector(chunks[turn]), column(turn) < in.shape[1],
                    power_of_two);
    }
  }
};

}  // namespace

void launch_quantize(Queue& queue, View<const BF16, 2> in, const int32_t* live_rows,
                     const RoundedRows& out) {
  launch(queue, {in.shape[0], ceil_div(in.shape[1], QuantizeKernel::kColumns)},
         QuantizeKernel{in, live_rows, out, queue.power_of_two_scales});
}

}  // namespace shoal::cuda
