#include "compute/cuda/gemm/tile_scales.h"

#include <algorithm>
#include <cmath>

namespace shoal::cuda {
namespace {

constexpr int kMostHalvings = 19;  // After so many, every code is 0.

const std::array<std::byte, 256>& halved_codes(int halvings) {
  static const auto kTables = [] {
    std::array<std::array<std::byte, 256>, kMostHalvings + 1> tables{};
    for (int times = 0; times <= kMostHalvings; ++times) {
      for (int code = 0; code < 256; ++code) {
        tables[times][code] =
            static_cast<std::byte>(to_fp8(std::ldexp(to_float(static_cast<Fp8>(code)), -times)));
      }
    }
    return tables;
  }();
  return kTables[std::clamp(halvings, 0, kMostHalvings)];
}

}  // namespace

float block_scale(const MatrixSource& source, const MatrixLayout& layout, int64_t row,
                  int64_t column) {
  if (!has_tile_scales(source.format)) return source.group_scale(row, column);
  const int64_t top = row - row % layout.scale_rows;
  const int64_t bottom = std::min(top + layout.scale_rows, source.rows);
  const int64_t left = column - column % kFp8Block;
  float largest = 0;
  for (int64_t y = top; y < bottom; y += source.group.rows) {
    for (int64_t x = left; x < std::min(left + kFp8Block, source.columns);
         x += source.group.columns)
      largest = std::max(largest, source.group_scale(y, x));
  }
  return largest;
}

void pack_tile_row(const MatrixSource& source, const MatrixLayout& layout, int64_t row,
                   std::byte* out) {
  const std::byte* codes = source.data + row * source.row_stride;
  const int64_t tile = source.group.columns;
  int exponent = 0;
  for (int64_t first = 0; first < source.columns; first += tile) {
    if (first % kFp8Block == 0) exponent = std::ilogb(block_scale(source, layout, row, first));
    const auto& halved = halved_codes(exponent - std::ilogb(source.group_scale(row, first)));
    for (int64_t i = first; i < std::min(first + tile, source.columns); ++i)
      out[i] = halved[static_cast<size_t>(codes[i])];
  }
}

}  // namespace shoal::cuda
