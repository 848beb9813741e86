#pragma once

#include "compute/cuda/cuda_sizing.h"

namespace shoal::cuda {

inline constexpr int64_t kFa3GqaWidth = 128;

// Both are planned whichever kernels serve, since ours may have to take over at start-up. They are
// empty in deterministic mode.

// For GqaAttention. A pair is one token and one head.
struct Fa3PagedScratch : ScratchLayout {
  static constexpr int64_t kLists = 9;

  explicit Fa3PagedScratch(const Workload& workload);
  int64_t max_sequences = 0;
  int64_t list_stride = 0;
  int64_t max_pairs = 0;
  int64_t lists = 0;  // int32 [kLists, list_stride]
  int64_t sums = 0;   // float [max_pairs]
};

// For MlaPrefill. It lies after the AttentionScratch, which holds the expanded values.
struct Fa3PrefillScratch : ScratchLayout {
  explicit Fa3PrefillScratch(const Workload& workload);
  int64_t key_rows = 0;  // (key, head) pairs of one pass
  int64_t keys = 0;      // BF16 [key_rows, nope + rope]
  int64_t sums = 0;      // float [key_rows]
  int64_t counter = 0;   // int32
};

}  // namespace shoal::cuda
