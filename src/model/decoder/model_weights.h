#pragma once

#include "model/layers/layer.h"

namespace shoal {

// What the MTP layer has beyond an ordinary layer's weights.
struct MtpWeights {
  Vector embedding_gain;
  Vector hidden_gain;
  // [hidden, 2 * hidden]: the embedding's half comes first. With streams it is [hidden, hidden] and
  // takes each stream, and the embedding has a matrix of its own.
  std::unique_ptr<Matrix> join;
  std::unique_ptr<Matrix> embedding_join;
  ResidualNorm final_norm;
};

// One rank's weights.
struct ModelWeights {
  std::shared_ptr<Matrix> embedding;
  std::vector<Layer> layers;  // The MTP layer is the last, if it is loaded.
  ResidualNorm final_norm;
  std::shared_ptr<Matrix> head;
  MtpWeights mtp;
};

// The one list of a model's weights.
ModelWeights declare_weights(const ModelConfig& model, const Layout& layout, bool with_mtp,
                             WeightSupplier& supplier);

}  // namespace shoal
