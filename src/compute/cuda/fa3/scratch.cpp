#include "compute/cuda/fa3/scratch.h"

#include <algorithm>

namespace shoal::cuda {
namespace {

constexpr int64_t kMaxKeyRows = 256 * kKiB;

}  // namespace

Fa3PagedScratch::Fa3PagedScratch(const Workload& workload) {
  if (workload.deterministic || workload.fp8_cache) return;
  for (const GqaWorkload& gqa : workload.gqa) {
    if (gqa.head_dim != kFa3GqaWidth) continue;
    max_sequences = workload.max_tokens;
    max_pairs = std::max(max_pairs, workload.max_tokens * gqa.heads);
  }
  if (max_pairs == 0) return;
  list_stride = round_up(max_sequences + 1, int64_t{4});  // The library wants 16-byte alignment.
  lists = add_region(4 * kLists * list_stride);
  sums = add_region(4 * max_pairs);
}

Fa3PrefillScratch::Fa3PrefillScratch(const Workload& workload) {
  const AttentionScratch ours(workload);
  if (workload.deterministic || ours.expanded_rows == 0) return;
  add_region(ours.bytes());
  key_rows = std::max(workload.max_length, std::min(ours.expanded_rows, kMaxKeyRows));
  keys = add_region(2 * key_rows * (kMlaNope + kMlaRope));
  sums = add_region(4 * key_rows);
  counter = add_region(4);
}

}  // namespace shoal::cuda
