#pragma once

#include "model/layers/layer.h"

namespace shoal {

// Chooses the keys that sparse attention reads. It is whole on every rank, and every rank of an
// attention group does the same sums on the same inputs, so they choose alike.
class Indexer {
 public:
  static constexpr int64_t kKernels = 12;  // At most, in a decode graph.
  static constexpr float kNormEpsilon = 1e-6F;

  // With a ratio above 0, its keys are pooled entries, which some KeyPooler stores.
  Indexer(const IndexerSpec& spec, int64_t query_rank, int64_t rope, int64_t ratio,
          const WeightDeclarer& weights);

  // `arrays` are those of cache_arrays().
  static IndexCache cache_of(std::span<const Activations<3>> arrays);

  void declare_calls(const StepLimits& limits, int64_t top_k, Workload& workload) const;
  void declare_buffers(SharedBuffers& buffers);
  std::vector<CacheArray> cache_arrays(const Workload& workload, const Sizing& sizing) const;

  // Adds the pass's keys to `arrays`, unless they are pooled, and fills `selected` for its
  // own runs. Away from the layer's home it does nothing. `rounded` is of `compressed_query`.
  void select(const Pass& pass, std::span<const Activations<3>> arrays,
              const ConstActivations<2>& compressed_query, const RoundedRows& rounded,
              View<int32_t, 2> selected) const;

 private:
  Pairing pairing() const {
    return spec_.interleaved_rope ? Pairing::kInterleaved : Pairing::kHalfSplit;
  }

  int64_t tokens_per_key() const { return std::max<int64_t>(ratio_, 1); }
  int64_t shortlist_blocks(const StepLimits& limits) const;

  IndexerSpec spec_;
  int64_t layer_;
  int64_t rope_;
  int64_t ratio_;

  std::unique_ptr<Matrix> query_weight_;
  std::unique_ptr<Matrix> key_weight_;  // Null for pooled keys.
  Vector key_gain_;
  Vector key_bias_;
  std::unique_ptr<Matrix> head_weight_;

  Activations<2> query_;  // [tokens, heads * head_dim]
  Activations<2> key_;
  Activations<3> query_codes_;
  View<float, 2> head_weights_;
  View<int32_t, 2> shortlist_;  // Kept for later indexers.
};

}  // namespace shoal
