#pragma once

#include "compute/ops/weights.h"

namespace shoal {

// MatrixSource::read_group() for a format of 4-bit integers, with the codes two to a byte.
inline float read_int4_group(const MatrixSource& source, int64_t row, int64_t first,
                             WeightFormat format, std::byte* bytes) {
  std::array<int8_t, kLargestGroup> codes{};
  const float scale = source.read_group(row, first, format, codes.data());
  for (int64_t i = 0; i < group_columns(format); i += 2) {
    bytes[i / 2] = static_cast<std::byte>((codes[i] + 8) | (codes[i + 1] + 8) << 4);
  }
  return scale;
}

}  // namespace shoal
