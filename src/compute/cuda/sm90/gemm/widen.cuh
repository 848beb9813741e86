#pragma once

// Widens a multiplier's share of a stage's weights to BF16, with their scales, as wgmma's A.

#include "compute/cuda/gemm/nibbles.h"
#include "compute/cuda/sm90/gemm/work.cuh"

namespace shoal::cuda {

inline constexpr int kWideSteps = 2 * kPanelSteps;
using WideWeights = uint32_t[kWideSteps][4];

// The warp has the 16 rows from `first_row`.
template <int Rows>
SHOAL_DEVICE void widen_fp8(Panel<Rows>& codes, const float* scales, int first_row,
                            WideWeights& wide) {
  SHOAL_UNROLL
  for (int step = 0; step < kWideSteps; ++step) {
    SHOAL_UNROLL
    for (int i = 0; i < 4; ++i) {
      const Place place = place_in_a(lane_index(), i);
      const int row = first_row + place.row;
      float low = 0;
      float high = 0;
      unpack_fp8(reinterpret_cast<const uint16_t*>(&codes.at(row, step))[place.column], low, high);
      wide[step][i] = pack_bf16(low * scales[row / 8], high * scales[row / 8]);
    }
  }
}

// Twice the BF16 with this exponent.
constexpr uint32_t power_of_two_pair(int exponent) { return (127U + exponent) * 0x00800080; }

// The scale of a step's 16 columns, twice. `words` has all of the row's.
template <NibbleType Type>
SHOAL_DEVICE uint32_t scale_pair(const uint32_t (&words)[2], int step) {
  if constexpr (Type == NibbleType::kInt4) {
    return pick_bytes(words[step / 4], step / 2 % 2 == 0 ? 0x1010 : 0x3232);
  } else if constexpr (Type == NibbleType::kMxfp4) {
    return pick_bytes(words[0], 0x4040 + 0x0101 * (step / 2)) << 7;
  } else {
    const uint32_t tiny = pick_bytes(words[step / 4], 0x4040 + 0x0101 * (step % 4)) << 4;
    return multiply_pairs(tiny, power_of_two_pair(120));
  }
}

// Floats times their scales are exact. Integers' products are rounded, as their libraries do.
template <NibbleType Type, int Lines>
SHOAL_DEVICE void widen_nibbles(Panel<Lines>& codes, const Chunk* scales, int first_row,
                                WideWeights& wide) {
  constexpr int kScaleWords = Type == NibbleType::kMxfp4 ? 1 : 2;
  constexpr uint32_t kMinus136 = 0xC308C308;
  SHOAL_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + place_in_a(lane_index(), half).row;
    const Chunk words = codes.at(row / 2, row % 2 * 4 + lane_index() % 4);
    const uint32_t* own = reinterpret_cast<const uint32_t*>(scales) + int64_t{row} * kScaleWords;
    const uint32_t row_scales[2] = {own[0], own[kScaleWords - 1]};
    SHOAL_UNROLL
    for (int pair = 0; pair < 2 * kWideSteps; ++pair) {
      const uint32_t word = words.words[pair / 4];
      const uint32_t values =
          Type == NibbleType::kInt4
              ? add_pairs(biased_integer_pair(word, pair % 4), kMinus136)
              : multiply_pairs(tiny_float_pair(word, pair % 4), power_of_two_pair(126));
      wide[pair / 2][pair % 2 * 2 + half] =
          multiply_pairs(values, scale_pair<Type>(row_scales, pair / 2));
    }
  }
}

}  // namespace shoal::cuda
