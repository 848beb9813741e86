#pragma once

#include "model/layers/layer.h"

namespace shoal {

class Decoder;

// What proposes tokens from the model's hidden states: its MTP layer, or a draft model. Its layers
// follow the model's, and this has the rest of its weights. Between steps it keeps only their
// cache.
//
// A chained drafter pairs a position's state with the token after it, and makes one draft a pass.
// A block drafter makes the states of all its drafts in one pass.
class Drafter : public Sublayer {
 public:
  // Writes its cache entries for a step that the model has just run. `pass` only stores, and for a
  // chained drafter it has the tokens that follow the step's. `every_row` is 0, 1, 2 and so on.
  virtual void store(const Decoder& decoder, const Pass& pass,
                     View<const int32_t, 1> every_row) const = 0;
  // Leaves the pass's final states in space.normed. A chained drafter goes on from these rows of
  // the last call, to this or to store().
  virtual void forward(const Decoder& decoder, const Pass& pass,
                       View<const int32_t, 1> rows) const = 0;
  // From those states to space.logits. Attention group g has group_rows[g] of them.
  virtual void logits(const Decoder& decoder, const Pass& pass, View<const int32_t, 1> every_row,
                      std::span<const int64_t> group_rows) const;
  // For a block drafter: makes one place's logits depend on pass.tokens, which were drawn in the
  // place before. `spare` is as large.
  virtual void condition(const Pass& /*pass*/, View<float, 2> /*logits*/,
                         View<float, 2> /*spare*/) const {}

 protected:
  // The pass's memory, with none for features, and unless told so with a residual of one stream.
  static Workspace own_space(const Pass& pass, bool has_streams = false) {
    Workspace space = pass.space;
    space.features = {};
    if (!has_streams) space.residual = {space.residual.data, space.normed.shape};
    return space;
  }
};

// `weights` is for the MTP layer.
std::unique_ptr<Drafter> declare_mtp(const WeightDeclarer& weights);
// These are for no layer, and from ModelConfig::as_draft_model().
std::unique_ptr<Drafter> declare_eagle3(const WeightDeclarer& weights);
std::unique_ptr<Drafter> declare_dspark(const WeightDeclarer& weights);

// The calls that fill space.features.
void declare_feature_calls(int64_t hidden, Workload& workload);

}  // namespace shoal
