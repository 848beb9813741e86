#include "conformance/random_data.h"

#include <cmath>
#include <cstring>
#include <numeric>

namespace shoal::conformance {
namespace {

// Truncates, since only test inputs are made this way. `value` must be in range, or NaN.
F16 to_f16(float value) {
  if (std::isnan(value)) return F16{0x7FFF};
  const auto bits = std::bit_cast<uint32_t>(value * 0x1p-112F);
  return static_cast<F16>((bits >> 16 & 0x8000) | (bits >> 13 & 0x7FFF));
}

}  // namespace

float Random::normal() {
  const uint64_t bits = mix_bits(counter_++);
  const uint64_t sum =
      (bits & 0xFFFF) + (bits >> 16 & 0xFFFF) + (bits >> 32 & 0xFFFF) + (bits >> 48);
  constexpr float kMean = 2 * 65535;
  constexpr float kDeviation = 37837.2F;  // 65536 / sqrt(3)
  return (static_cast<float>(sum) - kMean) / kDeviation;
}

std::vector<float> Random::normals(int64_t count, float spread, float mean) {
  std::vector<float> values(count);
  for (float& value : values) value = normal() * spread + mean;
  return values;
}

std::vector<int32_t> Random::permutation(int64_t count) {
  std::vector<int32_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int64_t i = count - 1; i > 0; --i) std::swap(order[i], order[below(i + 1)]);
  return order;
}

void store_as(DType type, float value, std::byte* array, int64_t index) {
  const auto store = [&](auto element) {
    std::memcpy(array + index * size_of(type), &element, sizeof element);
  };
  switch (type) {
    case DType::kF32:
      return store(value);
    case DType::kF16:
      return store(to_f16(value));
    case DType::kBF16:
      return store(to_bf16(value));
    case DType::kFp8:
      return store(to_fp8(value));
  }
}

HostMatrix::HostMatrix(Random& random, int64_t rows, int64_t columns, DType type)
    : layout_{.type = type, .rows = rows, .columns = columns, .row_stride = columns + 16},
      data_(rows * layout_.row_stride * size_of(type), std::byte{0xFF}) {
  float spread = 1 / std::sqrt(static_cast<float>(columns));
  if (type == DType::kFp8) {
    constexpr float kCodeSpread = 100;
    layout_.scale_stride = ceil_div(columns, kFp8Block) + 1;
    scales_.resize(ceil_div(rows, kFp8Block) * layout_.scale_stride, kNan);
    for (int64_t i = 0; i < std::ssize(scales_); ++i) {
      if ((i + 1) % layout_.scale_stride == 0) continue;
      scales_[i] = (0.7F + static_cast<float>(random.below(600)) / 1000) * spread / kCodeSpread;
    }
    spread = kCodeSpread;
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) set(row, column, random.normal() * spread);
  }
}

void HostMatrix::set(int64_t row, int64_t column, float value) {
  store_as(layout_.type, value, data_.data(), row * layout_.row_stride + column);
}

MatrixSource HostMatrix::source() const {
  MatrixSource source = layout_;
  source.data = data_.data();
  source.scales = scales_.data();
  return source;
}

}  // namespace shoal::conformance
