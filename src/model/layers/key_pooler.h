#pragma once

#include "model/layers/layer.h"

namespace shoal {

// Pools groups of tokens into cache entries. See PoolKeys. It is whole on every rank.
class KeyPooler {
 public:
  static constexpr int64_t kKernels = 3;  // At most, in a decode graph.

  // `shape` needs no max_tokens. Its weights are within `module`.
  KeyPooler(const PoolWorkload& shape, const std::string& module, const WeightDeclarer& weights);

  // Does not pool, but stores each group's last value as its entry. It has no projections.
  static KeyPooler of_last_values(const PoolWorkload& shape, const std::string& norm,
                                  const WeightDeclarer& weights);
  static void add_needs(int64_t ratio, CacheNeeds& needs);

  // Its values, then any gates. Its owner stacks them with others' for one GEMM.
  const std::vector<Projection>& projections() const { return projections_; }
  int64_t projected_width() const { return (has_gates() ? 2 : 1) * channels(); }

  void declare_calls(const StepLimits& limits, Workload& workload) const;
  // Holds the groups that are unfinished.
  CacheArray state_array() const;

  // `projected` is [tokens, projected_width()]. One of `cache` and `index` is null.
  void pool(const Pass& pass, View<const float, 2> projected, const Activations<3>& states,
            const KvLayer& cache, const IndexCache& index,
            const Activations<2>& unrotated = {}) const;

 private:
  KeyPooler(const PoolWorkload& shape, const WeightDeclarer& weights)
      : shape_(shape), layer_(weights.layer()), epsilon_(weights.model().norm_epsilon) {}

  int64_t channels() const { return shape_.series * shape_.width; }
  bool has_gates() const { return projections_.size() > 1; }

  PoolWorkload shape_;
  int64_t layer_;
  float epsilon_;
  std::vector<Projection> projections_;
  View<const float, 2> bias_;
  Vector gain_;
  Vector norm_bias_;
};

}  // namespace shoal
