#pragma once

#include <functional>
#include <string>

#include "base/arithmetic.h"
#include "base/number_formats.h"
#include "compute/cuda/deep_gemm/tiling.h"

namespace shoal::bench {

// Rows of FP8 codes with a scale for each 128. The scales are transposed within each slab of rows:
// [slabs, columns / 128, slab_rows rounded up to 4].
struct RoundedInput {
  Fp8* codes = nullptr;
  float* scales = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t slab_rows = 0;

  int64_t blocks() const { return columns / kFp8Block; }
  int64_t scale_stride() const { return cuda::deep::scale_stride(slab_rows); }
  int64_t scale_rows() const { return rows / slab_rows * blocks(); }
};

using cuda::deep::Form;

struct ProductShape {
  Form form = Form::kFp8;
  int64_t groups = 1;
  int64_t rows = 0;  // Of each group.
  int64_t n = 0;
  int64_t k = 0;

  bool operator==(const ProductShape&) const = default;
  constexpr bool fp8() const { return form != Form::kBf16; }
  constexpr int64_t value_bytes() const { return fp8() ? 1 : 2; }
  constexpr int64_t all_rows() const { return groups * rows; }
  constexpr int64_t slab_rows() const { return form == Form::kMasked ? rows : all_rows(); }
  constexpr int64_t weight_bytes() const { return groups * n * k * value_bytes(); }
};

// out[group, row, :] = weights[group] * in[group, row, :]. Every array is dense.
struct Product {
  ProductShape shape;
  const BF16* in = nullptr;  // For kBf16. The other forms read `rounded`.
  RoundedInput rounded;
  const std::byte* weights = nullptr;    // [groups, n, k]
  const float* weight_scales = nullptr;  // [groups, n / 128, k / 128]
  const int32_t* layout = nullptr;  // kContiguous: each row's group. kMasked: each group's rows.
  BF16* out = nullptr;

  const void* input() const { return shape.fp8() ? static_cast<const void*>(rounded.codes) : in; }
};

// One of a library's kernels for products of one shape.
struct Way {
  std::string setting;
  std::function<void(const Product&)> launch;
};

}  // namespace shoal::bench
