#include "model/layers/layer.h"

#include <algorithm>

#include "model/layers/kinds.h"

namespace shoal {
namespace {

void require_split(const ModelConfig& model, Range layers, const LayoutOptions& options) {
  // The search for a remedy tries many layouts, and most layers are alike.
  std::vector<LayerSpec> distinct;
  for (int64_t index = layers.first; layers.holds(index); ++index) {
    const LayerSpec& spec = model.layer(index);
    if (std::ranges::count(distinct, spec) == 0) distinct.push_back(spec);
  }
  require_no_flaws(model, options, [&](SplitCheck& check) {
    const auto check_kind = [&](const auto& kind) { check_split(kind, check); };
    for (const LayerSpec& spec : distinct) {
      std::visit(check_kind, spec.attention);
      std::visit(check_kind, spec.ffn);
    }
  });
}

}  // namespace

Layer declare_layer(const WeightDeclarer& weights) {
  const ModelConfig& model = weights.model();
  const LayerSpec& spec = model.layer(weights.layer());
  const auto declare = [&](const auto& kind) { return declare_sublayer(kind, weights); };
  const TensorNames& names = model.names;
  return {spec.ngrams ? declare(*spec.ngrams) : nullptr,
          {weights, names.attention_norm, ResidualNorm::Before::kAttention},
          std::visit(declare, spec.attention),
          {weights, names.ffn_norm, ResidualNorm::Before::kFfn},
          std::visit(declare, spec.ffn)};
}

CacheNeeds cache_needs(const ModelConfig& model) {
  CacheNeeds needs;
  for (int64_t index = 0; index < model.layer_count() + model.drafter_layers(); ++index) {
    std::visit([&](const auto& kind) { add_needs(kind, needs); }, model.layer(index).attention);
  }
  return needs;
}

Layout make_layout(const ModelConfig& model, const LayoutOptions& options) {
  require_split(model, {0, model.layer_count() + (model.mtp ? 1 : 0)}, options);
  if (model.draft_model)
    require_split(model.as_draft_model(), {model.layer_count(), model.drafter_layers()}, options);
  return derive_layout(model, options);
}

}  // namespace shoal
