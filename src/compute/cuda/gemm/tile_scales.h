#pragma once

// FP8 whose tiles of 32 x 32 each have a power of two as their scale, as block FP8. A block takes
// its largest tile's scale, and the other tiles' codes are halved to match. That is exact but for
// values that become subnormal, which move by at most 2^-10 of the block's scale.

#include "compute/cuda/cuda_sizing.h"

namespace shoal::cuda {

constexpr bool has_tile_scales(WeightFormat format) {
  return has_fp8_codes(format) && scale_type(format) == ScaleType::kE8M0;
}

// Of the block that has this place in `source`. Sources in block FP8 give their own.
float block_scale(const MatrixSource& source, const MatrixLayout& layout, int64_t row,
                  int64_t column);

void pack_tile_row(const MatrixSource& source, const MatrixLayout& layout, int64_t row,
                   std::byte* out);

}  // namespace shoal::cuda
