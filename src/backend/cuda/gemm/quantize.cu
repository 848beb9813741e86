#include "backend/cuda/gemm/gemm.h"
#include "backend/cuda/kernel/reduce.cuh"
#include "backend/cuda/kernel/vectors.cuh"

namespace shoal::cuda {
namespace {

// Sixteen lanes share a run of 128 values. A NaN or an infinity comes out as NaN.
struct QuantizeKernel {
  static constexpr int kThreads = 256;
  static constexpr int kLanes = kFp8Block / kVector;
  static constexpr float kSmallestRange = 1e-4F;

  View<const BF16, 2> in;
  const int32_t* live_rows;
  Fp8* values;
  float* scales;

  SHOAL_DEVICE void run() const {
    const int64_t columns = in.shape[1];
    const int64_t blocks = ceil_div(columns, kFp8Block);
    const int64_t block = item_index<kThreads>() / kLanes;
    const int64_t row = block / blocks;
    const int64_t column = block % blocks * kFp8Block + int64_t{thread_index() % kLanes} * kVector;
    const bool live = row < (live_rows != nullptr ? *live_rows : in.shape[0]) && column < columns;

    const Vector wide = live ? load_vector(&in[row][column]) : Vector{};
    float range = kSmallestRange;
    SHOAL_UNROLL
    for (const float value : wide.at) range = fmaxf(range, fabsf(value));
    const float scale = warp_reduce<kLanes>(range, Max()) / kFp8Max;
    if (!live) return;

    Fp8Vector narrow;
    SHOAL_UNROLL
    for (int i = 0; i < kVector; i += 2) {
      narrow.pairs[i / 2] = pack_fp8(wide.at[i] / scale, wide.at[i + 1] / scale);
    }
    *reinterpret_cast<Fp8Vector*>(values + row * columns + column) = narrow;
    if (thread_index() % kLanes == 0) scales[block] = scale;
  }
};

}  // namespace

void launch_quantize(Queue& queue, View<const BF16, 2> in, const int32_t* live_rows, Fp8* values,
                     float* scales) {
  launch_threads(queue, in.shape[0] * ceil_div(in.shape[1], kFp8Block) * QuantizeKernel::kLanes,
                 QuantizeKernel{in, live_rows, values, scales});
}

}  // namespace shoal::cuda
