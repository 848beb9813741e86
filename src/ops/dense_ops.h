#pragma once

#include "ops/batch.h"
#include "ops/view.h"
#include "ops/weights.h"

namespace shoal {

// Starts the residual stream, and records each token beside its cache entry for the penalties.
struct Embed {
  View<const StepToken, 1> tokens;
  View<const TokenId, 1> sampled_by_seat;  // Resolves TokenRef.
  const Matrix* table = nullptr;           // [vocab, hidden], one part, never FP8
  View<TokenId, 2> token_pool;             // [pages, page_size], dense; null data records nothing
  View<float, 2> residual;                 // [tokens, hidden]
};

// residual += delta, then out = gain * residual / sqrt(mean(residual^2) + epsilon).
struct AddNorm {
  View<float, 2> residual;    // [tokens, hidden]
  ConstActivations<2> delta;  // [tokens, hidden]; null data adds nothing
  View<const float, 1> gain;
  float epsilon = 0;
  Activations<2> out;  // [tokens, hidden]
};

// The same norm, in place, over the last axis.
struct RmsNorm {
  Activations<3> values;  // [tokens, groups, width]
  View<const float, 1> gain;
  float epsilon = 0;
};

// out = in * transpose(weight) + bias.
struct Linear {
  ConstActivations<2> in;  // [tokens, columns]
  const Matrix* weight = nullptr;
  View<const float, 1> bias;  // [rows]; null data adds nothing
  Activations<2> out;         // [tokens, rows]; may be FP32 on any back end if weight is BF16
};

// One gated FFN over every row.
struct FeedForward {
  ConstActivations<2> in;         // [tokens, hidden]
  const Ffns* weights = nullptr;  // count is 1
  Activations<2> out;             // [tokens, hidden]
};

// out[i] = in[indices[i]].
struct GatherRows {
  ConstActivations<2> in;
  View<const int32_t, 1> indices;
  Activations<2> out;
};

}  // namespace shoal
