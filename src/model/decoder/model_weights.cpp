#include "model/decoder/model_weights.h"

namespace shoal {
namespace {

TensorName vocabulary_rows(const ModelConfig& model, Range own, TensorRole role) {
  const std::string& module = role == TensorRole::kHead ? model.names.head : model.names.embedding;
  return {module + ".weight", model.vocab, model.hidden, own, {0, model.hidden}, role};
}

std::shared_ptr<Matrix> declare_head(const ModelConfig& model, const Layout& layout,
                                     const std::shared_ptr<Matrix>& embedding,
                                     WeightSupplier& supplier) {
  const bool tied = model.tied_embeddings;
  // A tied head has no codes of its own.
  const WeightFormat format = tied ? model.quantization.at_load.value_or(WeightFormat::kBF16)
                                   : model.quantization.format_for_fp32(model.names.head);
  if (tied && layout.head_tp == 1 && !is_integer(format)) return embedding;
  const int64_t rows = head_rows(model.vocab, layout.head_tp);
  const Range own{first_of_part(layout.rank % layout.head_tp, rows, model.vocab), rows};
  return supplier.matrix(
      {vocabulary_rows(model, own, tied ? TensorRole::kEmbedding : TensorRole::kHead)},
      {{rows}, model.hidden, format});
}

// Its embedding table and output head are copies of the model's, and are not read.
MtpWeights declare_mtp(const WeightDeclarer& weights) {
  const ModelConfig& model = weights.model();
  const TensorNames::Mtp& names = model.names.mtp;
  const int64_t hidden = model.hidden;
  MtpWeights mtp{weights.gain(names.embedding_norm, hidden),
                 weights.gain(names.hidden_norm, hidden)};
  if (model.mtp_has_streams()) {
    mtp.join = weights.into_fp32(names.hidden_join, hidden, hidden);
    mtp.embedding_join = weights.matrix({{names.embedding_join, hidden}}, hidden);
  } else {
    mtp.join = weights.into_fp32(names.join, hidden, 2 * hidden);
  }
  mtp.final_norm = {weights, names.final_norm, ResidualNorm::Before::kHead};
  return mtp;
}

}  // namespace

ModelWeights declare_weights(const ModelConfig& model, const Layout& layout, bool with_mtp,
                             WeightSupplier& supplier) {
  ModelWeights weights;
  weights.embedding =
      supplier.matrix({vocabulary_rows(model, {0, model.vocab}, TensorRole::kEmbedding)},
                      {{model.vocab}, model.hidden});
  for (int64_t index = 0; index < model.layer_count(); ++index) {
    weights.layers.push_back(declare_layer({model, layout, index, supplier}));
  }
  weights.final_norm = {
      {model, layout, supplier}, model.names.final_norm, ResidualNorm::Before::kHead};
  weights.head = declare_head(model, layout, weights.embedding, supplier);
  if (with_mtp) {
    supplier.begin_drafter();
    const WeightDeclarer mtp(model, layout, model.layer_count(), supplier);
    const std::string& module = model.names.mtp.module;
    weights.mtp = declare_mtp(module.empty() ? mtp : mtp.within(module));
    weights.layers.push_back(declare_layer(mtp));
  }
  return weights;
}

}  // namespace shoal
