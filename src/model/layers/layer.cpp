#include "model/layers/layer.h"

#include <algorithm>

#include "model/layers/kinds.h"
#include "model/layers/layer_places.h"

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
      check.span_group(false);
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
  const Layout& layout = weights.layout();
  Layer layer;
  if (layout.stage_of(weights.layer() - 1) == layout.stage) {
    if (spec.ngrams) layer.ngrams = declare(*spec.ngrams);
    layer.attention_norm = {weights, names.attention_norm, ResidualNorm::Before::kAttention};
  }
  if (layout.stage_of(weights.layer()) == layout.stage) {
    layer.attention = std::visit(declare, spec.attention);
    layer.ffn_norm = {weights, names.ffn_norm, ResidualNorm::Before::kFfn};
    layer.ffn = std::visit(declare, spec.ffn);
  }
  return layer;
}

CacheNeeds cache_needs(const ModelConfig& model) {
  CacheNeeds needs;
  for (int64_t index = 0; index < model.layer_count() + model.drafter_layers(); ++index) {
    std::visit([&](const auto& kind) { add_needs(kind, needs); }, model.layer(index).attention);
  }
  return needs;
}

Layout make_layout(const ModelConfig& model, const LayoutOptions& asked) {
  LayoutOptions options = asked;
  if (options.cp == 1 && options.kv_ways > 1 && cache_needs(model).homes_need_heads)
    options.cp = options.kv_ways;
  require_split(model, {0, model.layer_count() + (model.mtp ? 1 : 0)}, options);
  if (model.draft_model)
    require_split(model.as_draft_model(), {model.layer_count(), model.drafter_layers()}, options);
  Layout layout = derive_layout(model, options);
  if (layout.stages > 1 || !options.stage_layers.empty())
    layout.stage_starts = stage_starts(model, options);
  if (layout.kv_ways > 1) layout.kv_homes = kv_homes(model, layout);
  return layout;
}

}  // namespace shoal
