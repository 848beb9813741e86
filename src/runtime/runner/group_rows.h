#pragma once

#include "runtime/runner/staged_step.h"

namespace shoal {

// The rows that each attention group computes in a step, padding included.
struct GroupRows {
  std::vector<int64_t> tokens;
  std::vector<int64_t> logits;
  bool decodes = true;
  Bucket bucket;  // If it has rows, all are padded to them.
  bool halved = false;
  bool shares_rows = false;  // See Comm::Wiring.
  bool borrows = false;      // See Borrowing.
};

// Every rank of the replica comes to the same answer. An idle group computes one row of padding.
GroupRows group_rows(const MemoryPlan& plan, const StepPlan& step);
GroupRows padded_to(const MemoryPlan& plan, Bucket bucket);
RunCuts run_cuts(const MemoryPlan& plan, const GroupRows& groups);

// Token rows before this one skip the last layer's FFN.
int64_t first_wanted_row(const MemoryPlan& plan, const StagedStep& step, const GroupRows& groups);

}  // namespace shoal
