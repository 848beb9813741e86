#include "backend/cuda/gemm/gemm.h"
#include "backend/cuda/kernel/fp8.cuh"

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
  bool power_of_two;

  static SHOAL_DEVICE float exact_scale_of(const Vector& wide) {
    float range = kSmallestRange;
    SHOAL_UNROLL
    for (const float value : wide.at) range = fmaxf(range, fabsf(value));
    return warp_reduce<kLanes>(range, Max()) / kFp8Max;
  }

  SHOAL_DEVICE void run() const {
    const int64_t columns = in.shape[1];
    const int64_t blocks = ceil_div(columns, kFp8Block);
    const int64_t block = item_index<kThreads>() / kLanes;
    const int64_t row = block / blocks;
    const int64_t column = block % blocks * kFp8Block + int64_t{thread_index() % kLanes} * kVector;
    const bool live = row < (live_rows != nullptr ? *live_rows : in.shape[0]) && column < columns;

    const Vector wide = live ? load_vector(&in[row][column]) : Vector{};
    const float scale = power_of_two ? power_of_two_scale_of<kLanes>(wide) : exact_scale_of(wide);
    if (!live) return;
    store_codes(values + row * columns + column, wide, scale);
    if (thread_index() % kLanes == 0) scales[block] = scale;
  }
};

}  // namespace

void launch_quantize(Queue& queue, View<const BF16, 2> in, const int32_t* live_rows, Fp8* values,
                     float* scales) {
  launch_threads(queue, in.shape[0] * ceil_div(in.shape[1], kFp8Block) * QuantizeKernel::kLanes,
                 QuantizeKernel{in, live_rows, values, scales, queue.power_of_two_scales});
}

}  // namespace shoal::cuda
