#include "model/layers/key_pooler.h"

#include <numeric>

#include "model/layers/indexer.h"

namespace shoal {

KeyPooler::KeyPooler(const PoolWorkload& shape, const std::string& module,
                     const WeightDeclarer& weights)
    : KeyPooler(shape, weights) {
  const TensorNames::PoolParts& parts = weights.model().names.pools.parts;
  const std::string at = module + ".";
  projections_ = {{at + parts.values, channels()}};
  if (shape.ratio > 1) projections_.push_back({at + parts.gates, channels()});
  if (parts.bias.empty()) {
    bias_ = {weights.constant(0, shape.ratio * channels()).data, {shape.ratio, channels()}};
  } else {
    bias_ = weights.floats(at + parts.bias, shape.ratio, channels());
  }
  gain_ = weights.gain(at + parts.norm, shape.width);
  if (!shape.in_slots) return;
  norm_bias_ = weights.biases({{at + parts.norm, shape.width}});
  epsilon_ = Indexer::kNormEpsilon;
}

KeyPooler KeyPooler::of_last_values(const PoolWorkload& shape, const std::string& norm,
                                    const WeightDeclarer& weights) {
  constexpr float kNoWeight = -1e6F;  // Far below any gate, and the values serve as those.
  std::vector bias((shape.ratio - 1) * shape.width, kNoWeight);
  bias.resize(shape.ratio * shape.width);
  KeyPooler pooler(shape, weights);
  pooler.bias_ = {weights.constant(bias).data, {shape.ratio, shape.width}};
  pooler.gain_ = weights.gain(norm, shape.width);
  return pooler;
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
          .width = 2 * channels(),
          .kind = shape_.in_slots ? PageKind::kSlot : PageKind::kWindow,
          .states = kKeptStates};
}

void KeyPooler::pool(const Pass& pass, View<const float, 2> projected, const Activations<3>& states,
                     const KvLayer& cache, const IndexCache& index,
                     const Activations<2>& unrotated) const {
  for (const AttentionRun& run : pass.runs) {
    const auto rows = run.of(projected);
    pass.ops.run(PoolKeys{
        rows.slice(1, 0, channels()), rows.slice(1, projected_width() - channels(), channels()),
        bias_, gain_, epsilon_, pass.tables.rope[layer_], run.sequences, states.as<float>(), cache,
        index, norm_bias_, unrotated.data != nullptr ? run.of(unrotated) : unrotated});
  }
}

}  // namespace shoal
