#pragma once

#include "compute/ops/weights.h"

namespace shoal::cuda {

// These write a source in a 4-bit `format`, as nibbles.h and MatrixLayout have it, with zeros past
// its edges. Any source can be rounded to integers.
void pack_nibble_line(const MatrixSource& source, WeightFormat format, int64_t line,
                      std::byte* out);
void pack_nibble_scales(const MatrixSource& source, WeightFormat format, int64_t eighth,
                        std::byte* out);

}  // namespace shoal::cuda
