#pragma once

// The types of JSON Schema.

#include <array>
#include <string_view>

namespace shoal::grammar {

// A set of these. Every value has exactly one.
using Types = unsigned;
inline constexpr Types kNull = 1, kBoolean = 2, kInteger = 4, kFraction = 8, kString = 16;
inline constexpr Types kArray = 32, kObject = 64, kAnyType = 127;
inline constexpr Types kNumber = kInteger | kFraction;

// JSON's own, which has no integers.
struct JsonType {
  std::string_view name;
  Types types;
};
inline constexpr std::array<JsonType, 6> kJsonTypes{{{"null", kNull},
                                                     {"boolean", kBoolean},
                                                     {"number", kNumber},
                                                     {"string", kString},
                                                     {"array", kArray},
                                                     {"object", kObject}}};

}  // namespace shoal::grammar
