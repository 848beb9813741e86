#pragma once

#include "compute/ops/batch.h"
#include "compute/ops/dense_ops.h"
#include "compute/ops/view.h"
#include "compute/ops/weights.h"

namespace shoal {

// Routing picks logical experts. A slot is a physical place that holds a copy of one.
inline constexpr int32_t kNoSlot = -1;

enum class Scoring { kSoftmax, kSigmoid, kSqrtSoftplus };

// A group of experts scores its best member, or the sum of its best two.
enum class GroupScore { kMax, kTopTwoSum };

struct RoutingRule {
  Scoring scoring = Scoring::kSoftmax;
  int32_t groups = 1;  // Of consecutive experts. Only the best `kept_groups` can be chosen from.
  int32_t kept_groups = 1;
  GroupScore group_score = GroupScore::kMax;
  bool normalize = false;  // weights /= sum + 1e-20
  float scale = 1;         // Applied after that.

  bool operator==(const RoutingRule&) const = default;
};

// Picks each token's experts by falling score + bias; ties go to the lowest index, for groups too.
// Padding gets kNoSlot and weight 0. A token with a non-finite logit gets experts 0 to top_k - 1
// with NaN weights, so that the fault reaches the sampler.
struct Route {
  View<const StepToken, 1> tokens;
  View<const float, 2> logits;  // [tokens, experts]
  View<const float, 1> bias;    // [experts] or null. Steers the choice, never the weights.
  RoutingRule rule;
  View<const int32_t, 1> slot_of_expert;  // [tables * experts]; tokens take turns over the tables
  View<int32_t, 2> slots;                 // [tokens, top_k], dense
  View<float, 2> weights;                 // [tokens, top_k], dense
  // [vocab, top_k], dense, or null. With it a token's id, which must be known, gives its experts,
  // and the scores only weight them. An expert that a row repeats gets the sum of its weights at
  // its first place, and kNoSlot with weight 0 at the others.
  View<const int32_t, 2> experts_of_token;
  // [tokens, top_k], dense, or null: the experts themselves, in the order of their slots. The rows
  // of padding, and of a token with a non-finite logit, are left as they were.
  View<int32_t, 2> experts;

  constexpr const int32_t* table_of(int64_t token) const {
    return slot_of_expert.data + token * logits.shape[1] % slot_of_expert.shape[0];
  }
};

// out[t, k] = FFN[slots[t, k] - first_slot](in[row_of(t)]), unweighted. Where this rank does not
// hold that slot, or it is kNoSlot, the row is left as it was.
struct RunExperts {
  ConstActivations<2> in;        // [tokens, hidden]
  View<const int32_t, 2> slots;  // [tokens, top_k], dense
  const Ffns* weights = nullptr;
  int32_t first_slot = 0;
  Activations<3> out;   // [tokens, top_k, hidden], dense
  RoundedRows rounded;  // Rows that were dispatched in FP8 come as these alone, and `in` is null.
  View<const int32_t, 1> in_rows;  // [tokens] or null: each one's row of `in`, if they share rows
  // With `in_rows`, about how many tokens of all ranks made these choices. It only steers tiles. 0:
  // the list has room for every choice that each token could have on this rank.
  int64_t routed_tokens = 0;
  FfnTaps taps;

  constexpr int64_t row_of(int64_t token) const {
    return in_rows.data != nullptr ? in_rows[token] : token;
  }
};

// Sums each token's weighted rows in top-k order, in FP32, then adds the shared expert's.
// Rows of kNoSlot are never read.
struct Combine {
  ConstActivations<3> rows;       // [tokens, top_k, hidden], dense
  View<const int32_t, 2> slots;   // [tokens, top_k], dense
  View<const float, 2> weights;   // [tokens, top_k], dense, or null for ones
  ConstActivations<2> shared;     // [tokens, hidden] or null; may be `out` itself
  Activations<2> out;             // [tokens, hidden]
  View<const int32_t, 2> places;  // [tokens, top_k] or null: the rows' order, if it is another

  constexpr float weight_of(int64_t token, int64_t k) const {
    return weights.data != nullptr ? weights[token][k] : 1;
  }
  // Counting all of `rows` as one list.
  constexpr int64_t row_of(int64_t token, int64_t k) const {
    return places.data != nullptr ? places[token][k] : token * slots.shape[1] + k;
  }
};

}  // namespace shoal
