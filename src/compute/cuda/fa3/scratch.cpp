#include "compute/cuda/fa3/scratch.h"

#include <algorithm>

namespace shoal::cuda {
namespace {

// Every row has room for as many splits as any. This is 8 splits of 128 tokens with 128 MLA heads.
constexpr int64_t kMaxPartialValues = 64 * kMiB;
constexpr int64_t kMaxKeyRows = 256 * kKiB;

}  // namespace

Fa3PagedScratch::Fa3PagedScratch(const Workload& workload) {
  if (workload.deterministic || workload.fp8_cache) return;
  const int64_t splits = std::min(kFa3MaxSplits, ceil_div(workload.max_length, kFa3SplitKeys));
  const auto fit = [&](int64_t tokens, int64_t heads, int64_t width) {
    max_sequences = std::max(max_sequences, tokens);
    max_pairs = std::max(max_pairs, tokens * heads);
    partial_values = std::clamp(splits * tokens * heads * width, partial_values, kMaxPartialValues);
  };
  for (const MlaWorkload& mla : workload.mla) {
    if (mla.top_k == 0) fit(mla.max_absorbed_tokens, mla.up.heads, kMlaLatent);
  }
  for (const GqaWorkload& gqa : workload.gqa) {
    if (gqa.head_dim == kFa3GqaWidth) fit(workload.max_tokens, gqa.heads, kFa3GqaWidth);
  }
  if (max_pairs == 0) return;
  list_stride = round_up(max_sequences + 1, int64_t{4});  // The library wants 16-byte alignment.
  lists = add_region(4 * kLists * list_stride);
  sums = add_region(4 * max_pairs);
  partials = add_region(4 * partial_values);
  partial_sums = add_region(4 * partial_values / kFa3GqaWidth);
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
