#include "model/layers/key_pooler.h"

#include <numeric>

#include "model/layers/indexer.h"

namespace shoal {

KeyPooler::KeyPooler(const PoolWorkload& shape, const std::string& module,
                     const WeightDeclarer& weights)
    : shape_(shape), layer_(weights.layer()), epsilon_(weights.model().norm_epsilon) {
  const TensorNames::PoolParts& parts = weights.model().names.pools.parts;
  const std::string at = module + ".";
  const int64_t channels = shape.series * shape.width;
  projections_ = {{at + parts.values, channels}, {at + parts.gates, channels}};
  bias_ = weights.floats(at + parts.bias, shape.ratio, channels);
  gain_ = weights.gain(at + parts.norm, shape.width);
  if (!shape.in_slots) return;
  norm_bias_ = weights.biases({{at + parts.norm, shape.width}});
  epsilon_ = Indexer::kNormEpsilon;
}

void KeyPooler::add_needs(int64_t ratio, CacheNeeds& needs) {
  needs.page_multiple = std::lcm(needs.page_multiple, ratio);
  // The state before a step must outlast it, in case the step is done again.
  needs.most_draft_tokens = std::min(needs.most_draft_tokens, kKeptStates - 1);
}

void KeyPooler::declare_calls(const StepLimits& limits, Workload& workload) const {
  PoolWorkload call = shape_;
  call.max_tokens = limits.absorbed_tokens;
  add_call(workload.pools, call);
}

CacheArray KeyPooler::state_array() const {
  return {.name = "unfinished group",
          .width = projected_width(),
          .kind = shape_.in_slots ? PageKind::kSlot : PageKind::kWindow,
          .states = kKeptStates};
}

void KeyPooler::pool(const Pass& pass, View<const float, 2> projected, const Activations<3>& states,
                     const KvLayer& cache, const IndexCache& index) const {
  const int64_t channels = bias_.shape[1];
  for (const AttentionRun& run : pass.runs) {
    const auto rows = run.of(projected);
    pass.ops.run(PoolKeys{rows.slice(1, 0, channels), rows.slice(1, channels, channels), bias_,
                          gain_, epsilon_, pass.tables.rope[layer_], run.sequences,
                          states.as<float>(), cache, index, norm_bias_});
  }
}

}  // namespace shoal
