#pragma once

#include <cstdint>
#include <string_view>

namespace shoal {

// How a fast back end stores a matrix. F32 and F16 sources are rounded to BF16.
enum class WeightFormat { kBF16, kBlockFp8, kInt8, kInt4 };

constexpr std::string_view format_name(WeightFormat format) {
  constexpr std::string_view kNames[] = {"BF16", "FP8", "INT8", "INT4"};
  return kNames[static_cast<int>(format)];
}

constexpr int64_t bits_of(WeightFormat format) {
  constexpr int64_t kBits[] = {16, 8, 8, 4};
  return kBits[static_cast<int>(format)];
}

// An integer weight is a signed code times a scale, which a group of columns in its row shares.
constexpr bool is_integer(WeightFormat format) { return format >= WeightFormat::kInt8; }
constexpr int64_t group_columns(WeightFormat format) {
  return format == WeightFormat::kInt4 ? 32 : 64;
}
inline constexpr int64_t kLargestGroup = 64;

}  // namespace shoal
