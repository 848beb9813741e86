#pragma once

// A running softmax over tiles of keys. A thread holds parts of two rows: register i of a sum
// belongs to its row i / 2 % 2.

#include "compute/cuda/attention/partials.cuh"

namespace shoal::cuda {

inline constexpr int kKeySteps = kTileKeys / 16;
using Scores = float[kTileKeys / 2];

// What a tile of keys adds to a thread's rows.
struct TileWeights {
  uint32_t terms[kKeySteps][4];  // A operands, in BF16
  float shrink[2];               // Brings earlier sums to the new maxima.
};

// Scales the scores, and hides from each row the tile's keys from `ends` on.
SHOAL_DEVICE void scale_and_mask(Scores& scores, float scale, const int32_t (&ends)[2]) {
  SHOAL_UNROLL
  for (float& score : scores) score *= scale;
  if (ends[0] >= kTileKeys && ends[1] >= kTileKeys) return;
  SHOAL_UNROLL
  for (int i = 0; i < kTileKeys / 2; ++i) {
    if (place_in_wide_sum(lane_index(), i).column >= ends[i / 2 % 2]) scores[i] = -kInfinity;
  }
}

// Gives the factor that brings earlier sums to the new maximum.
SHOAL_DEVICE float raise_maximum(float& maximum, float largest) {
  const float shrink = fast_exp2(maximum - base_of(largest));
  maximum = largest;
  return shrink;
}

// Collective. Scores and maxima are logarithms in base 2.
SHOAL_DEVICE void weigh(const Scores& scores, float (&maximum)[2], TileWeights& weights) {
  SHOAL_UNROLL
  for (int half = 0; half < 2; ++half) {
    float largest = maximum[half];
    SHOAL_UNROLL
    for (int i = 2 * half; i < kTileKeys / 2; i += 4) {
      largest = fmaxf(largest, fmaxf(scores[i], scores[i + 1]));
    }
    largest = warp_reduce<4>(largest, Max());
    weights.shrink[half] = raise_maximum(maximum[half], largest);
    const float base = base_of(largest);
    SHOAL_UNROLL
    for (int n = 0; n < kTileKeys / 8; ++n) {
      const int i = 4 * n + 2 * half;
      // Two runs of eight keys side by side lie as one A operand.
      weights.terms[n / 2][n % 2 * 2 + half] =
          pack_bf16(fast_exp2(scores[i] - base), fast_exp2(scores[i + 1] - base));
    }
  }
}

// Sums this thread's terms as they were rounded.
SHOAL_DEVICE void add_to_totals(const TileWeights& weights, float (&total)[2]) {
  total[0] *= weights.shrink[0];
  total[1] *= weights.shrink[1];
  SHOAL_UNROLL
  for (const auto& pairs : weights.terms) {
    SHOAL_UNROLL
    for (int i = 0; i < 4; ++i) {
      total[i % 2] += float_of(pairs[i] << 16) + float_of(pairs[i] & 0xFFFF0000);
    }
  }
}

}  // namespace shoal::cuda
