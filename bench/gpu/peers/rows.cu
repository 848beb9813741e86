#include <cuda_bf16.h>
#include <cuda_fp8.h>

#include <stdexcept>

#include "bench/gpu/peers/rows.h"
#include "bench/gpu/peers/stream.h"

namespace shoal::bench {
namespace {

constexpr int kThreads = 256;
constexpr int kRoundedByThread = 16;
constexpr int kBlockLanes = kFp8Block / kRoundedByThread;

// In 16-byte vectors.
constexpr uint32_t kNopeVectors = 16;
constexpr uint32_t kRopeVectors = 8;
constexpr uint32_t kKeyVectors = kNopeVectors + kRopeVectors;

__device__ void follow_last_kernel() {
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
}

__device__ float unit_random(uint64_t index) {
  return static_cast<float>(mix_bits(index) >> 40) * 0x1p-24F;
}

template <class T>
__global__ void fill_kernel(T* array, int64_t count, Spread spread, uint64_t seed) {
  cudaGridDependencySynchronize();
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < count; i += gridDim.x * kThreads) {
    float value = spread.least + (spread.most - spread.least) * unit_random(seed + i);
    if (spread.uneven) value *= 0.5F + unit_random(~seed + i / kFp8Block);
    array[i] = T(value);
  }
}

struct RoundSizes {
  uint32_t rows, row_threads, slab_rows, scale_stride;
};

__device__ void load_values(const uint4* from, float (&values)[kRoundedByThread]) {
  const uint4 low = from[0];
  const uint4 high = from[1];
  const uint32_t pairs[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < kRoundedByThread / 2; ++i) {
    values[2 * i] = __uint_as_float(pairs[i] << 16);
    values[2 * i + 1] = __uint_as_float(pairs[i] & 0xFFFF0000);
  }
}

// A warp lies within one row.
template <bool kSwiglu>
__global__ void __launch_bounds__(kThreads)
    round_kernel(const uint4* in, uint4* codes, float* scales, RoundSizes sizes) {
  const uint32_t thread = blockIdx.x * kThreads + threadIdx.x;
  const uint32_t row = thread / sizes.row_threads;
  const uint32_t place = thread % sizes.row_threads;
  const uint32_t scale_row =
      row / sizes.slab_rows * (sizes.row_threads / kBlockLanes) + place / kBlockLanes;
  float* scale = scales + scale_row * sizes.scale_stride + row % sizes.slab_rows;
  follow_last_kernel();
  if (row >= sizes.rows) return;

  float values[kRoundedByThread];
  const uint4* from = in + 2 * (row * sizes.row_threads * (kSwiglu ? 2 : 1) + place);
  load_values(from, values);
  if constexpr (kSwiglu) {
    float ups[kRoundedByThread];
    load_values(from + 2 * sizes.row_threads, ups);
#pragma unroll
    for (int i = 0; i < kRoundedByThread; ++i) {
      values[i] = __fdividef(values[i], 1 + __expf(-values[i])) * ups[i];
    }
  }
  float most = 1e-10F;
#pragma unroll
  for (const float value : values) most = fmaxf(most, fabsf(value));
#pragma unroll
  for (int lanes = 1; lanes < kBlockLanes; lanes *= 2) {
    most = fmaxf(most, __shfl_xor_sync(0xFFFFFFFF, most, lanes));
  }
  const float factor = __fdividef(kFp8Max, most);
  const auto four = [&](int i) {
    return __nv_fp8x4_e4m3(make_float4(values[i] * factor, values[i + 1] * factor,
                                       values[i + 2] * factor, values[i + 3] * factor))
        .__x;
  };
  codes[thread] = make_uint4(four(0), four(4), four(8), four(12));
  if (place % kBlockLanes == 0) *scale = most * (1 / kFp8Max);
}

__global__ void __launch_bounds__(kThreads)
    join_kernel(const uint4* expanded, const uint4* rope, uint32_t vectors, uint32_t heads,
                uint4* keys) {
  const uint32_t vector = blockIdx.x * kThreads + threadIdx.x;
  const uint32_t key = vector / kKeyVectors;
  const uint32_t place = vector % kKeyVectors;
  const uint4* from = place < kNopeVectors
                          ? expanded + (key * 2 * kNopeVectors + place)
                          : rope + (key / heads * kRopeVectors + place - kNopeVectors);
  follow_last_kernel();
  if (vector < vectors) keys[vector] = *from;
}

template <class Kernel>
const void* entry_of(Kernel* kernel) {
  return reinterpret_cast<const void*>(kernel);
}

void launch_round(cudaStream_t stream, const void* kernel, const BF16* in,
                  const RoundedInput& out) {
  if (out.columns % (32 * kRoundedByThread) != 0) {
    throw std::runtime_error("rounding takes rows of a multiple of 512 values");
  }
  const int64_t row_threads = out.columns / kRoundedByThread;
  const RoundSizes sizes{static_cast<uint32_t>(out.rows), static_cast<uint32_t>(row_threads),
                         static_cast<uint32_t>(out.slab_rows),
                         static_cast<uint32_t>(out.scale_stride())};
  launch(stream, kernel, {ceil_div(out.rows * row_threads, kThreads), kThreads}, in, out.codes,
         out.scales, sizes);
}

}  // namespace

void fill_randomly(cudaStream_t stream, void* array, DType type, int64_t count, Spread spread) {
  static uint64_t calls = 0;
  const uint64_t seed = mix_bits(calls++);
  const void* kernel = type == DType::kFp8    ? entry_of(fill_kernel<__nv_fp8_e4m3>)
                       : type == DType::kBF16 ? entry_of(fill_kernel<__nv_bfloat16>)
                                              : entry_of(fill_kernel<float>);
  launch(stream, kernel, {std::min<int64_t>(ceil_div(count, kThreads), 4096), kThreads}, array,
         count, spread, seed);
}

void round_rows(cudaStream_t stream, const BF16* in, const RoundedInput& out) {
  launch_round(stream, entry_of(round_kernel<false>), in, out);
}

void round_swiglu(cudaStream_t stream, const BF16* in, const RoundedInput& out) {
  launch_round(stream, entry_of(round_kernel<true>), in, out);
}

void join_keys(cudaStream_t stream, const BF16* expanded, const BF16* rope, int64_t tokens,
               int64_t heads, BF16* keys) {
  const auto vectors = static_cast<uint32_t>(tokens * heads * kKeyVectors);
  const auto head_count = static_cast<uint32_t>(heads);
  launch(stream, entry_of(join_kernel), {ceil_div(vectors, kThreads), kThreads}, expanded, rope,
         vectors, head_count, keys);
}

}  // namespace shoal::bench
