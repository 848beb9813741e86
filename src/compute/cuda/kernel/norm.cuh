#pragma once

// The two halves of an RMS norm, with a reduction between them.

#include <cmath>

#include "compute/cuda/kernel/vectors.cuh"

namespace shoal::cuda {

SHOAL_DEVICE float sum_of_squares(const Vector& values) {
  float sum = 0;
  SHOAL_UNROLL
  for (const float value : values.at) sum += value * value;
  return sum;
}

SHOAL_DEVICE float inverse_rms(float squares, int64_t width, float epsilon) {
  return 1 / sqrtf(squares / static_cast<float>(width) + epsilon);
}

SHOAL_DEVICE Vector normalized(Vector values, float scale, const Vector& gains) {
  SHOAL_UNROLL
  for (int i = 0; i < kVector; ++i) values.at[i] = gains.at[i] * (values.at[i] * scale);
  return values;
}

inline constexpr int kLineFloats = 32;  // In a line of L2.

// For a kernel's prefetch(): gains come from memory, where the row comes from L2.
template <int Threads>
SHOAL_DEVICE void prefetch_gains(const float* gain, int64_t width) {
  if ((block_index().x | block_index().y) != 0) return;
  for (int i = thread_index() * kLineFloats; i < width; i += Threads * kLineFloats) {
    prefetch_line(gain + i);
  }
}

}  // namespace shoal::cuda
