#include "ops/weights.h"

#include <numeric>

namespace shoal {

void MatrixSource::read_row(int64_t row, float* out) const {
  for (int64_t column = 0; column < columns; ++column) {
    out[column] = load_as_float(type, data, row * row_stride + column);
  }
  if (type != DType::kFp8) return;
  const float* row_scales = scales + row / kFp8Block * scale_stride;
  for (int64_t column = 0; column < columns; ++column) {
    out[column] *= row_scales[column / kFp8Block];
  }
}

int64_t MatrixShape::rows() const { return std::reduce(part_rows.begin(), part_rows.end()); }

}  // namespace shoal
