#pragma once

// The instances that the module holds. The emulator has stand-ins for them.

#include <array>

#include "compute/cuda/deep_gemm/tiling.h"

namespace shoal::cuda::deep {

inline constexpr std::array kSmCounts{132, 114, 78};
inline constexpr std::array kHeadCounts{64, 32};

inline constexpr int kMostK = 1 << 16;
inline constexpr int kMostGroups = 512;
inline constexpr Tile kGroupTile{128, 128, Multicast::kInput};

// A block of the grouped form walks over every group that is compiled in, used or not.
inline constexpr auto kGemmBuilds = [] {
  std::array<GemmBuild, 5 * kSmCounts.size()> builds;
  size_t count = 0;
  for (const int sms : kSmCounts) {
    builds[count++] = {Form::kFp8, {256, 128, Multicast::kInput}, sms, 1, kMostK};
    builds[count++] = {Form::kFp8, {128, 128, Multicast::kInput}, sms, 1, kMostK};
    builds[count++] = {Form::kFp8, {64, 64}, sms, 1, kMostK};
    builds[count++] = {Form::kPrefixSums, kGroupTile, sms, 64, kMostK};
    builds[count++] = {Form::kPrefixSums, kGroupTile, sms, kMostGroups, kMostK};
  }
  return builds;
}();

// In the order of the lists above.
struct Entries {
  std::array<const void*, kGemmBuilds.size()> gemms;
  std::array<const void*, kSmCounts.size()> schedules;
  std::array<const void*, kHeadCounts.size()> scores;
};

Entries entries();

}  // namespace shoal::cuda::deep
