#include "runtime/runner/group_rows.h"

#include <algorithm>

#include "base/error.h"

namespace shoal {
namespace {

bool worth_halving(const StepLimits& limits, int64_t most_tokens) {
  return limits.lanes > 1 && most_tokens >= limits.overlap_tokens;
}

// A rank's blocks need this many rows to repay their exchanges.
constexpr int64_t kLeastBlockRows = 8;
// Lending a position's entries takes about as long as a home takes for 1/128 of a row's attention.
// From the second number of rows on, reading a position for them all takes longer than lending it.
constexpr int64_t kLentPositionsPerRow = 128;
constexpr int64_t kRowsThatAlwaysBorrow = 1024;

void choose_context_work(const MemoryPlan& plan, std::span<const StepSize> sizes,
                         GroupRows& groups) {
  const Layout& layout = plan.layout;
  const int64_t rows = std::ranges::max(groups.tokens);
  const int64_t context = std::ranges::max(sizes, {}, &StepSize::context).context;
  if (groups.decodes || rows < 2 * layout.attention_cp * kLeastBlockRows) return;
  groups.borrows = context + rows <= plan.limits.borrowed_positions &&
                   rows >= std::min(context / kLentPositionsPerRow, +kRowsThatAlwaysBorrow);
  groups.shares_rows = layout.attention_cp > 1 && (layout.kv_ways == 1 || groups.borrows);
}

}  // namespace

GroupRows padded_to(const MemoryPlan& plan, Bucket bucket) {
  const std::vector<int64_t> rows(plan.layout.attention_groups, bucket.rows);
  return {.tokens = rows,
          .logits = rows,
          .bucket = bucket,
          .halved = bucket.rows % 2 == 0 && worth_halving(plan.limits, bucket.rows)};
}

GroupRows group_rows(const MemoryPlan& plan, const StepPlan& step) {
  const std::vector<StepSize> sizes = step.sizes();
  SHOAL_CHECK(std::ssize(sizes) == plan.layout.attention_groups &&
              sizes[plan.layout.attention_group()].tokens == step.size().tokens);
  GroupRows groups;
  bool verifies = false;
  for (const StepSize& size : sizes) {
    groups.tokens.push_back(std::max<int64_t>(size.tokens, 1));
    groups.logits.push_back(size.tokens > 0 ? size.logit_rows : 1);
    groups.decodes &= size.decodes;
    verifies |= size.drafts > 0;
  }
  const int64_t most = std::ranges::max(groups.tokens);
  const auto& batches = verifies ? plan.limits.verify_batches : plan.limits.graph_batches;
  const auto graph = std::ranges::lower_bound(batches, most);
  if (groups.decodes && graph != batches.end()) return padded_to(plan, {verifies, *graph});
  groups.halved = worth_halving(plan.limits, most);
  for (int64_t& tokens : groups.tokens) tokens = round_up(tokens, groups.halved ? 2 : 1);
  choose_context_work(plan, sizes, groups);
  return groups;
}

RunCuts run_cuts(const MemoryPlan& plan, const GroupRows& groups) {
  const Layout& layout = plan.layout;
  const int64_t rows = groups.tokens[layout.attention_group()];
  RunCuts cuts{.half = groups.halved ? rows / 2 : 0, .borrows = groups.borrows};
  for (int64_t rank = 0; groups.shares_rows && rank < layout.attention_cp; ++rank) {
    for (const Range block : context_blocks(rows, rank, layout.attention_cp)) {
      cuts.rows.push_back(block.first);
      if (rank == layout.context_rank()) cuts.own.push_back(block);
    }
  }
  std::ranges::sort(cuts.rows);
  // A home takes other ranks' queries in tiles, and has none of their weights to expand keys with.
  if (layout.kv_ways > layout.attention_cp && !groups.borrows) {
    cuts.allows_long = false;
    for (int64_t row = 0; row < rows; row += plan.limits.absorbed_tokens) cuts.rows.push_back(row);
  }
  return cuts;
}

// Drafting and the next stage read every hidden state, and the experts' load and record count every
// token. A graph has fixed rows, and one attention group does not know which rows another wants.
int64_t first_wanted_row(const MemoryPlan& plan, const StagedStep& step, const GroupRows& groups) {
  const bool wants_all = plan.limits.mtp || plan.layout.counts_load ||
                         plan.limits.records_experts || groups.bucket.rows > 0 ||
                         plan.layout.attention_groups > 1 || !plan.layout.is_last_stage();
  return wants_all ? 0 : step.first_row_with_logits();
}

}  // namespace shoal
