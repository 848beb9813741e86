#pragma once

#include "compute/ops/batch.h"
#include "compute/ops/low_rank.h"
#include "compute/ops/view.h"
#include "compute/ops/weights.h"

namespace shoal {

// Rows in FP8, with a scale for each run of 128 values: what a back end that quantises activations
// makes of the input to FP8 weights. A norm can write them beside its output, and GEMMs then
// read them in place of `in`, with the same result. Null on other back ends.
struct RoundedRows {
  View<Fp8, 2> codes;     // [tokens, columns]
  View<float, 2> scales;  // [tokens, runs], dense

  constexpr bool exist() const { return codes.data != nullptr; }
  constexpr RoundedRows rows(int64_t first, int64_t count) const {
    return exist() ? RoundedRows{codes.rows(first, count), scales.rows(first, count)} : *this;
  }
};

// Starts the residual stream, and records each token beside its cache entry for the penalties.
// With a null table it only records, and leaves `residual` alone.
struct Embed {
  View<const StepToken, 1> tokens;
  View<const TokenId, 1> last_sampled_tokens;  // Resolves TokenRef.
  const Matrix* table = nullptr;               // [vocab, hidden], one part, never FP8
  View<TokenId, 2> token_pool;  // [pages, page_size], dense; null data records nothing
  View<float, 2> residual;      // [tokens, streams * hidden]: each stream gets the same row
  View<StepToken, 1> resolved;  // [tokens] or null: `tokens`, each with a known id
};

// residual += delta, then out = gain * residual / sqrt(mean(residual^2) + epsilon).
struct AddNorm {
  View<float, 2> residual;    // [tokens, hidden]
  ConstActivations<2> delta;  // [tokens, hidden]; null data adds nothing
  View<const float, 1> gain;
  float epsilon = 0;
  Activations<2> out;  // [tokens, hidden]
  RoundedRows rounded;
};

// The same norm, in place, over the last axis.
struct RmsNorm {
  Activations<3> values;  // [tokens, groups, width]
  View<const float, 1> gain;
  float epsilon = 0;
  RoundedRows rounded;  // Only with one group.
};

enum class GateFunction { kSigmoid, kSilu };

// values *= function(gates), in place. With a gain, each group first gets RmsNorm.
struct Gate {
  Activations<3> values;      // [tokens, groups, width]
  ConstActivations<3> gates;  // The same shape; or FP32, with one for each group.
  GateFunction function{};
  View<const float, 1> gain;  // [width] or null
  float epsilon = 0;
};

// out = in * transpose(weight) + bias.
struct Linear {
  ConstActivations<2> in;  // [tokens, columns]
  const Matrix* weight = nullptr;
  View<const float, 1> bias;  // [rows]; null data adds nothing
  Activations<2> out;         // [tokens, rows]; may be FP32 on any back end if weight is BF16
  RoundedRows rounded;
};

// One gated FFN over every row.
struct FeedForward {
  ConstActivations<2> in;         // [tokens, hidden]
  const Ffns* weights = nullptr;  // count is 1
  Activations<2> out;             // [tokens, hidden]
  RoundedRows rounded;
  FfnTaps taps;
};

// out[t, g] += transpose(up) * (down * in[t, g]), in FP32, for each part and with token t's
// adapter. Group g takes matrix g, or its expert's. A row with no adapter, or whose expert is not
// among the matrices, is left as it was. No sum depends on another row.
struct AddLowRank {
  static constexpr int kMostParts = 5;

  ConstActivations<3> in;  // [tokens, groups, columns]; groups may share a row by a stride of 0
  RowAdapters adapters;
  std::array<LowRank, kMostParts> parts;
  int32_t part_count = 0;
  Activations<3> out;     // [tokens, groups, the parts' rows]; may be FP32
  bool replaces = false;  // What was in the parts' rows.
  // These are as in RunExperts, or null. With `rounded`, the data of `in` is not read.
  View<const int32_t, 2> slots;
  int32_t first_slot = 0;
  View<const int32_t, 1> in_rows;
  RoundedRows rounded;

  constexpr int64_t row_of(int64_t token) const {
    return in_rows.data != nullptr ? in_rows[token] : token;
  }
  // Negative if the row is to be left.
  constexpr int64_t matrix_of(int64_t token, int64_t group) const {
    const int64_t matrix = slots.data != nullptr ? slots[token][group] - first_slot : group;
    const bool is_held = matrix >= 0 && matrix < parts[0].up.shape[0];
    return is_held && adapters[token][0] != 0 ? matrix : -1;
  }
};

// The mean of the n parts of each row, which replaces `out` or is added to it.
struct MergeRows {
  View<const float, 2> in;  // [tokens, n * width]
  Activations<2> out;       // [tokens, width]; FP32 if it adds
  bool adds = false;
};

// out[i] = in[indices[i]].
struct GatherRows {
  ConstActivations<2> in;
  View<const int32_t, 1> indices;
  Activations<2> out;
};

}  // namespace shoal
