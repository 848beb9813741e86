#pragma once

// The instances of DeepGEMM's templates, and the sizes that they and their launches must agree on.

#include <algorithm>
#include <vector>

#include "bench/gpu/peers/product.h"

namespace shoal::bench::deep {

inline constexpr int kSms = 132;        // Compiled into the kernels, whose grid must equal it.
inline constexpr int kStepBytes = 128;  // Of a row, in one stage. The inputs' swizzle is as wide.
inline constexpr int kLoadThreads = 128;

// Which operand a cluster of two blocks loads once for both.
enum class Multicast { kNone, kInput, kWeights };

struct Tile {
  int m = 0;
  int n = 0;
  Multicast multicast = Multicast::kNone;

  constexpr int cluster() const { return multicast == Multicast::kNone ? 1 : 2; }
  constexpr int math_threads() const { return m <= 64 ? 128 : 256; }
  // The widest swizzle that divides a row of the tile's output.
  constexpr int out_swizzle() const { return std::min(128, 2 * (n & -n)); }
};

struct Pipeline {
  int stages = 0;
  int shared_bytes = 0;
};

// As many stages as fit beside the output's tile, the barriers and the weights' scales.
constexpr Pipeline pipeline_of(const ProductShape& shape, const Tile& tile) {
  constexpr int64_t kSharedBytes = 227 * kKiB;
  constexpr int64_t kMostStages = 16;
  const int64_t m = tile.m;
  int64_t fixed = round_up(2 * m * tile.n, kKiB) + 16 * kMostStages;
  int64_t stage = (m + tile.n) * kStepBytes;
  if (shape.fp8()) {
    const int64_t scale_rows = kFp8Block % tile.n == 0 ? 1 : 2;
    fixed += round_up(4 * scale_rows * (shape.k / kFp8Block), 8);
    stage += round_up(4 * m, 128);
  }
  const int64_t stages = std::min(kMostStages, (kSharedBytes - fixed) / stage);
  return {static_cast<int>(stages), static_cast<int>(fixed + stages * stage)};
}

struct GemmKernel {
  ProductShape shape;  // N, K and the groups are compiled in. The tile was picked for these rows.
  Tile tile;
  const void* entry = nullptr;
};

// For each shape, DeepGEMM's own pick comes first.
std::vector<GemmKernel> gemm_kernels();

// The paged index scores. Each of a block's four groups of math threads takes a page at a time.
inline constexpr int kIndexHeads = 64;
inline constexpr int kIndexWidth = 128;
inline constexpr int kIndexPage = 64;
inline constexpr int kIndexGroups = 4;
inline constexpr int kIndexSpan = kIndexGroups * kIndexPage;
inline constexpr int kIndexStages = 3;
inline constexpr int kMostIndexSequences = 128;

const void* index_schedule_kernel();
const void* index_scores_kernel();

}  // namespace shoal::bench::deep
