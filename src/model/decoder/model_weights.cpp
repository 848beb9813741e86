#include "model/decoder/model_weights.h"

namespace shoal {
namespace {

std::shared_ptr<Matrix> declare_head(const WeightDeclarer& weights,
                                     const std::shared_ptr<Matrix>& embedding) {
  const ModelConfig& model = weights.model();
  if (!model.tied_embeddings) {
    return weights.head(model.names.head, TensorRole::kHead,
                        model.quantization.format_for_fp32(model.names.head));
  }
  // A tied head has no codes of its own, and is a copy only in 8 bits or when it is split.
  const WeightFormat stored = model.quantization.plain_format(model.names.embedding);
  const WeightFormat format =
      has_scales(stored) ? stored : model.quantization.at_load.value_or(stored);
  if (weights.layout().head_tp == 1 && (format == stored || bits_of(format) == 4)) return embedding;
  return weights.head(model.names.embedding, TensorRole::kEmbedding, format);
}

void declare_drafter(const ModelConfig& model, const Layout& layout, WeightSupplier& supplier,
                     ModelWeights& weights) {
  supplier.begin_drafter();
  const int64_t first = model.layer_count();
  if (!model.draft_model) {
    weights.drafter = declare_mtp({model, layout, first, supplier});
  } else if (model.draft_model->method == DraftMethod::kEagle3) {
    weights.drafter = declare_eagle3({model, layout, supplier});
  } else {
    weights.drafter = declare_dspark({model, layout, supplier});
  }
  for (int64_t index = first; index < first + model.drafter_layers(); ++index)
    weights.layers.push_back(declare_layer({model, layout, index, supplier}));
}

}  // namespace

std::vector<Sublayer*> ModelWeights::sublayers() const {
  std::vector<Sublayer*> all{drafter.get()};
  for (const Layer& layer : layers)
    all.insert(all.end(), {layer.ngrams.get(), layer.attention.get(), layer.ffn.get()});
  std::erase(all, nullptr);
  return all;
}

ModelWeights declare_weights(const ModelConfig& model, const Layout& layout, bool with_mtp,
                             WeightSupplier& supplier) {
  const WeightDeclarer outer(model, layout, supplier);
  ModelWeights weights;
  const bool is_last = layout.is_last_stage();
  if (layout.is_first_stage() || (is_last && (with_mtp || model.tied_embeddings)))
    weights.embedding = outer.embedding(model.names.embedding, model.hidden);
  for (int64_t index = 0; index < model.layer_count(); ++index) {
    SiteFinder finder(model, index, supplier, weights.sites);
    weights.layers.push_back(declare_layer({model, layout, index, finder}));
  }
  if (is_last) {
    weights.final_norm = {outer, model.names.final_norm, ResidualNorm::Before::kHead};
    weights.head = declare_head(outer, weights.embedding);
  }
  if (!model.names.rope_factors.empty()) {
    const Layer& first = weights.layers[layout.layers_of(layout.stage, model).first];
    weights.rope_factors =
        outer.host_vector(model.names.rope_factors, first.attention->traits().rope_width / 2);
  }
  if (with_mtp && is_last)
    declare_drafter(model.draft_model ? model.as_draft_model() : model, layout, supplier, weights);
  return weights;
}

}  // namespace shoal
