#pragma once

#include "model/decoder/drafting.h"
#include "model/decoder/model_weights.h"

namespace shoal {

// The one decoder, for every family. It only queues ops: it cannot allocate or wait.
class Decoder {
 public:
  // Both must outlive it.
  Decoder(const ModelConfig& model, const ModelWeights& weights)
      : model_(model), weights_(weights) {}

  // Runs every layer, and leaves the final hidden states in space.normed. Only `wanted`, which is
  // the pass or its last rows, gets them: the others stop after the last layer's attention.
  void forward(const Pass& pass, const Pass& wanted) const;
  // All of a step's two halves, of equal size. One computes while the other exchanges.
  void forward_halves(const Pass& first, const Pass& second) const;
  // Puts the logits of the given token rows, if any, in the first rows of space.logits. Attention
  // group g is asking for group_rows[g].
  void logits(Ops& ops, Comm& comm, const Workspace& space, View<const int32_t, 1> token_rows,
              std::span<const int64_t> group_rows) const;

  // The MTP layer reads a position's hidden state, from space.normed, or its streams, with the
  // token after that position, which is what pass.tokens holds. This writes its cache entries and
  // nothing more.
  void store_mtp_entries(const Pass& step, const DraftSpace& draft) const;
  // This runs all of it on the given rows of those, and leaves its own in their place.
  void forward_mtp(const Pass& step, const DraftSpace& draft, View<const int32_t, 1> rows) const;

  const Ffns* experts_of(int64_t layer) const { return weights_.layers[layer].ffn->experts(); }

 private:
  void embed(const Pass& pass) const;
  // From space.residual to space.normed.
  LayerCoroutine run_layers(Range layers, const ResidualNorm& final_norm, const Pass& pass,
                            const Pass& wanted, Addends first = {}) const;
  Workspace mtp_space(Workspace space) const;
  Addends join_mtp_input(const Pass& pass, const DraftSpace& draft,
                         View<const int32_t, 1> rows) const;
  Addends join_mtp_streams(const Pass& pass, const DraftSpace& draft,
                           View<const int32_t, 1> rows) const;
  void embed_for_mtp(const Pass& pass, const Activations<2>& out,
                     const RoundedRows& rounded = {}) const;
  void keep_streams(const Pass& pass, const DraftSpace& draft) const;

  const ModelConfig& model_;
  const ModelWeights& weights_;
};

}  // namespace shoal
