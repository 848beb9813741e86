#pragma once

// Eight values a thread, to and from FP8.

#include "backend/cuda/kernel/reduce.cuh"
#include "backend/cuda/kernel/vectors.cuh"
#include "ops/fp8_cache.h"

namespace shoal::cuda {

// Collective: the power of two that serves each run of `Lanes` lanes.
template <int Lanes>
SHOAL_DEVICE float power_of_two_scale_of(const Vector& values) {
  int32_t largest = 0;  // As integers, magnitudes keep their order and NaN is above them all.
  SHOAL_UNROLL
  for (const float value : values.at) {
    largest = Max()(largest, static_cast<int32_t>(bits_of(value) & 0x7FFFFFFF));
  }
  return float_of(power_of_two_scale(warp_reduce<Lanes>(largest, Max())));
}

// This many neighbouring lanes share a run of 128 activations, and its scale.
inline constexpr int kRunLanes = kFp8Block / kVector;

// Collective: the scale of this lane's run.
SHOAL_DEVICE float run_scale_of(const Vector& values, bool power_of_two) {
  if (power_of_two) return power_of_two_scale_of<kRunLanes>(values);
  constexpr float kSmallestRange = 1e-4F;
  float range = kSmallestRange;
  SHOAL_UNROLL
  for (const float value : values.at) range = fmaxf(range, fabsf(value));
  return warp_reduce<kRunLanes>(range, Max()) / kFp8Max;
}

SHOAL_DEVICE void store_codes(void* to, const Vector& values, float scale) {
  Fp8Vector codes;
  SHOAL_UNROLL
  for (int i = 0; i < kVector; i += 2) {
    codes.pairs[i / 2] = pack_fp8(values.at[i] / scale, values.at[i + 1] / scale);
  }
  *static_cast<Fp8Vector*>(to) = codes;
}

// As BF16.
SHOAL_DEVICE Chunk widen_codes(const void* from, float scale) {
  const Fp8Vector codes = *static_cast<const Fp8Vector*>(from);
  Chunk wide;
  SHOAL_UNROLL
  for (int i = 0; i < kVector / 2; ++i) {
    float low = 0;
    float high = 0;
    unpack_fp8(codes.pairs[i], low, high);
    wide.words[i] = pack_bf16(low * scale, high * scale);
  }
  return wide;
}

}  // namespace shoal::cuda
