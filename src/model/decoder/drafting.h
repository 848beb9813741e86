#pragma once

#include "compute/ops/draft_ops.h"
#include "model/layers/allocate.h"
#include "model/spec/step_limits.h"

namespace shoal {

// Which rows a drafter's pass goes on from.
struct DraftSpace {
  View<int32_t, 1> every_row;  // [tokens]: 0, 1, 2, ...
  View<int32_t, 1> last_kept;  // [drafting_rows]
};

// What the host tells the drafter, and what comes back. They are kept as StepArrays are.
struct DraftArrays {
  // The step's token rows, each with the token that follows it. For a block drafter, each drafting
  // row's latest draft.
  View<StepToken, 1> shifted;
  View<DraftedRow, 1> rows;
  // Each is used as a dense [passes, rows].
  View<StepToken, 1> tokens;
  View<Sequence, 1> sequences;
  View<SamplingRow, 1> sampling;
  View<TokenId, 1> drafts;
};

// Both are empty unless there is a drafter.
DraftSpace declare_draft_space(const StepLimits& limits, const Allocate& allocate);
DraftArrays declare_draft_arrays(const StepLimits& limits, const Allocate& allocate);

}  // namespace shoal
