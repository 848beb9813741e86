#pragma once

// The sizes that an instance of DeepGEMM's templates and its launch must agree on.

#include <algorithm>

#include "base/arithmetic.h"
#include "base/number_formats.h"

namespace shoal::cuda::deep {

inline constexpr int kRowBytes = 128;  // Of a row, in one stage. The inputs' swizzle is as wide.
inline constexpr int kLoadThreads = 128;

// The last three are FP8 layouts for groups, whose rows start at multiples of a tile's.
enum class Form {
  kFp8,
  kBf16,
  kContiguous,  // A list has each row's group.
  kMasked,      // Each group has a slab, and a list has its rows.
  kPrefixSums,  // A list has the row at which each group ends.
};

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

// What is compiled into a GEMM's kernel.
struct GemmBuild {
  Form form = Form::kFp8;
  Tile tile;
  int sms = 0;  // The grid must equal it.
  int groups = 1;
  int most_k = 0;

  // As many stages as fit beside the output's tile, the barriers and the weights' scales.
  constexpr Pipeline pipeline() const {
    constexpr int64_t kSharedBytes = 227 * kKiB;
    constexpr int64_t kMostStages = 16;
    const int64_t m = tile.m;
    int64_t fixed = round_up(2 * m * tile.n, kKiB) + 16 * kMostStages;
    int64_t stage = (m + tile.n) * kRowBytes;
    if (form != Form::kBf16) {
      const int64_t scale_rows = kFp8Block % tile.n == 0 ? 1 : 2;
      fixed += round_up(4 * scale_rows * (most_k / kFp8Block), 8);
      stage += round_up(4 * m, 128);
    }
    const int64_t stages = std::min(kMostStages, (kSharedBytes - fixed) / stage);
    return {static_cast<int>(stages), static_cast<int>(fixed + stages * stage)};
  }
};

// The input's scales are transposed, and TMA wants their rows 16 bytes apart.
constexpr int64_t scale_stride(int64_t rows) { return round_up(rows, 4); }

// The paged index scores. Each of a block's four groups of math threads takes a page at a time.
inline constexpr int kKeyWidth = 128;
inline constexpr int kPageKeys = 64;
inline constexpr int kKeyGroups = 4;
inline constexpr int kKeySpan = kKeyGroups * kPageKeys;
inline constexpr int kKeyStages = 3;
inline constexpr int kMostQueries = 256;

}  // namespace shoal::cuda::deep
