#pragma once

#include "compute/ops/draft_ops.h"
#include "model/layers/allocate.h"
#include "model/spec/model_config.h"
#include "model/spec/step_limits.h"

namespace shoal {

// The MTP layer's own working memory. Nothing in it outlives a step but `every_row`.
struct DraftSpace {
  // [tokens, 2 * hidden]: a token's embedding, then a hidden state. Or else rows of `streams`.
  Activations<2> joined;
  Activations<2> streams;      // [tokens, streams * hidden], if the residual has several
  View<int32_t, 1> every_row;  // [tokens]: 0, 1, 2, ...
  View<int32_t, 1> last_kept;  // [drafting_rows]
};

// What the host tells the MTP layer, and what comes back. They are kept as StepArrays are.
struct DraftArrays {
  View<StepToken, 1> shifted;  // The step's token rows, each with the token that follows it.
  View<DraftedRow, 1> rows;
  // Each is used as a dense [passes, rows].
  View<StepToken, 1> tokens;
  View<Sequence, 1> sequences;
  View<SamplingRow, 1> sampling;
  View<TokenId, 1> drafts;
};

// Both are empty unless the MTP layer drafts.
DraftSpace declare_draft_space(const ModelConfig& model, const StepLimits& limits, DType type,
                               const Allocate& allocate);
DraftArrays declare_draft_arrays(const StepLimits& limits, const Allocate& allocate);

}  // namespace shoal
