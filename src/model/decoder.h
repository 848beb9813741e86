#pragma once

#include "model/pass.h"
#include "plan/model_weights.h"

namespace shoal {

// The one decoder, for every family. It only queues ops: it cannot allocate or wait.
class Decoder {
 public:
  Decoder(ModelConfig model, ModelWeights weights);

  // Runs every layer, and leaves the final hidden states in space.normed.
  void forward(const Pass& pass) const;
  // Puts the logits of the given token rows in the first rows of space.logits.
  void logits(Ops& ops, const Workspace& space, View<const int32_t, 1> token_rows) const;

 private:
  // A layer with experts is three stages, cut where it waits for other ranks, so that a second
  // half-batch can compute meanwhile.
  void route(const MoeWeights& weights, const Pass& pass) const;
  static void run_experts(const MoeWeights& weights, const Pass& pass);
  static void combine(const MoeWeights& weights, const Pass& pass);

  ModelConfig model_;
  ModelWeights weights_;
  RoutingRule routing_;
};

}  // namespace shoal
