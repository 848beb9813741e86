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
  // Puts the logits of the given token rows, if any, in the first rows of space.logits. Attention
  // group g is asking for group_rows[g].
  void logits(Ops& ops, Comm& comm, const Workspace& space, View<const int32_t, 1> token_rows,
              std::span<const int64_t> group_rows) const;

 private:
  // From space.normed to space.delta.
  void feed_forward(const LayerWeights& layer, const Pass& pass) const;

  // A tile's trip through the experts is three stages, cut where it waits for other ranks, so that
  // a second half-batch can compute meanwhile. `shared` is null if it is not part of the trip.
  void route(const MoeWeights& weights, const Ffns* shared, const FfnTile& tile,
             const Pass& pass) const;
  static void run_experts(const MoeWeights& weights, const Pass& pass);
  static void combine(const Ffns* shared, const FfnTile& tile, const Pass& pass);

  ModelConfig model_;
  ModelWeights weights_;
  RoutingRule routing_;
};

}  // namespace shoal
