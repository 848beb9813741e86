#pragma once

// Eight values a thread, to and from FP8.

#include "compute/cuda/kernel/reduce.cuh"
#include "compute/cuda/kernel/vectors.cuh"
#include "compute/ops/dense_ops.h"
#include "compute/ops/fp8_cache.h"

namespace shoal::cuda {

// Collective: the power of two that serves the values of each `Lanes` lanes.
template <int Lanes, int Count>
SHOAL_DEVICE float power_of_two_scale_of(const float (&values)[Count]) {
  int32_t largest = 0;  // As integers, magnitudes keep their order and NaN is above them all.
  SHOAL_UNROLL
  for (const float value : values) {
    largest = Max()(largest, static_cast<int32_t>(bits_of(value) & 0x7FFFFFFF));
  }
  return float_of(power_of_two_scale(warp_reduce<Lanes>(largest, Max())));
}

// This many neighbouring lanes share a run of 128 activations, and its scale.
inline constexpr int kRunLanes = kFp8Block / kVector;

// Collective: the scale of a run, of which neighbouring lanes hold `Count` values each.
template <int Count>
SHOAL_DEVICE float run_scale_of(const float (&values)[Count], bool power_of_two) {
  constexpr int kLanes = kFp8Block / Count;
  if (power_of_two) return power_of_two_scale_of<kLanes>(values);
  constexpr float kSmallestRange = 1e-4F;
  float range = kSmallestRange;
  SHOAL_UNROLL
  for (const float value : values) range = fmaxf(range, fabsf(value));
  return warp_reduce<kLanes>(range, Max()) * (1 / kFp8Max);
}

SHOAL_DEVICE uint16_t codes_of(float low, float high, float scale) {
  const float inverse = fast_reciprocal(scale);  // Exact for a power of two.
  return pack_fp8(low * inverse, high * inverse);
}

SHOAL_DEVICE void store_codes(void* to, const Vector& values, float scale) {
  Fp8Vector codes;
  SHOAL_UNROLL
  for (int i = 0; i < kVector; i += 2) {
    codes.pairs[i / 2] = codes_of(values.at[i], values.at[i + 1], scale);
  }
  *static_cast<Fp8Vector*>(to) = codes;
}

// Collective. Lanes hold neighbouring columns, and those that are not `live` hold zeros.
SHOAL_DEVICE void store_rounded(const RoundedRows& to, int64_t row, int64_t column,
                                const Vector& values, bool live, bool power_of_two) {
  const float scale = run_scale_of(values.at, power_of_two);
  if (!live) return;
  store_codes(&to.codes[row][column], values, scale);
  if (column % kFp8Block == 0) to.scales[row][column / kFp8Block] = scale;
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
