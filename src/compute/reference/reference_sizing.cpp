#include "compute/reference/reference_sizing.h"

#include "base/arithmetic.h"

namespace shoal {

int64_t ReferenceSizing::matrix_bytes(int64_t rows, int64_t columns, WeightFormat format) {
  if (!keeps_stored_codes(format)) return round_up(rows * columns * 4, kAllocationAlignment);
  const GroupShape& group = format_row(format).group;
  const int64_t scales = ceil_div(rows, group.rows) * ceil_div(columns, group.columns);
  return round_up(round_up(rows * code_row_bytes(columns, format), 4) + scales * 4,
                  kAllocationAlignment);
}

int64_t ReferenceSizing::code_row_bytes(int64_t columns, WeightFormat format) {
  return ceil_div(columns * bits_of(format), 8);
}

int64_t ReferenceSizing::packed_bytes(const MatrixShape& shape) const {
  int64_t bytes = 0;
  for (const int64_t rows : shape.part_rows) {
    bytes += matrix_bytes(rows, shape.columns, shape.format);
  }
  return bytes;
}

int64_t ReferenceSizing::packed_bytes(const FfnShape& shape) const {
  return shape.count * (2 * matrix_bytes(shape.width, shape.hidden, shape.format) +
                        matrix_bytes(shape.hidden, shape.width, shape.format));
}

int64_t ReferenceSizing::packed_bytes(const MlaUpShape& shape) const {
  return matrix_bytes(shape.heads * (shape.nope + shape.value), shape.latent, shape.format);
}

}  // namespace shoal
