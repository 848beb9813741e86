#pragma once

#include "model/decoder/model_weights.h"

namespace shoal {

// The one decoder, for every family. It only queues ops: it cannot allocate or wait.
class Decoder {
 public:
  // Both must outlive it.
  Decoder(const ModelConfig& model, const ModelWeights& weights)
      : model_(model), weights_(weights) {}

  // Runs this stage's layers. The last leaves the final hidden states in space.normed. Only
  // `wanted`, which is the pass or its last rows, gets them: the others stop after the last layer's
  // attention.
  void forward(const Pass& pass, const Pass& wanted) const;
  // All of a step's two halves, of equal size. One computes while the other exchanges.
  void forward_halves(const Pass& first, const Pass& second) const;
  // Puts the logits of the given token rows, if any, in the first rows of space.logits. Attention
  // group g is asking for group_rows[g]. Any `head` stands in for the model's.
  void logits(Ops& ops, Comm& comm, const Workspace& space, View<const int32_t, 1> token_rows,
              std::span<const int64_t> group_rows, const Matrix* head = nullptr) const;

  const Ffns* experts_of(int64_t layer) const { return weights_.layers[layer].ffn->experts(); }
  const Drafter& drafter() const { return *weights_.drafter; }

  // The rest is for drafters too.

  // How the first of some layers starts.
  struct Entry {
    Addends addends;
    // If set, that layer's first norm has run, and its attention reads this pass's space.normed.
    const Pass* attending = nullptr;
  };

  const Layer& layer(int64_t index) const { return weights_.layers[index]; }
  // Looks up the pass's tokens. With a pool, also records them there.
  void embed(const Pass& pass, View<float, 2> out, View<TokenId, 2> token_pool = {}) const;
  // With an RMS norm. space.residual serves as scratch.
  void embed_normed(const Pass& pass, Vector gain, float epsilon, const Activations<2>& out,
                    const RoundedRows& rounded = {}) const;
  // From space.residual to space.normed.
  LayerCoroutine run_layers(Range layers, const ResidualNorm& final_norm, const Pass& pass,
                            const Pass& wanted, Entry entry) const;

 private:
  LayerCoroutine run_model(const Pass& pass, const Pass& wanted) const;
  // What one stage hands on to the next, whose first layer is this one.
  std::vector<Activations<2>> handed_rows(const Pass& pass, int64_t layer) const;
  // Where a draft model wants this layer's input, if it does.
  Activations<2> feature(const Pass& pass, int64_t layer) const;

  const ModelConfig& model_;
  const ModelWeights& weights_;
};

}  // namespace shoal
