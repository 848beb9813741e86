#pragma once

#include "model/decoder/adapter_sites.h"
#include "model/decoder/drafter.h"

namespace shoal {

// One rank's weights. What only other stages use is null.
struct ModelWeights {
  std::shared_ptr<Matrix> embedding;
  std::vector<Layer> layers;  // The drafter's come last.
  ResidualNorm final_norm;
  std::shared_ptr<Matrix> head;
  std::vector<float> rope_factors;   // For the model's own layers. See rope_table().
  std::unique_ptr<Drafter> drafter;  // Null unless it is asked for.
  std::vector<AdapterSite> sites;    // A drafter has none: it drafts as for the base model.

  std::vector<Sublayer*> sublayers() const;  // Those that it has, and the drafter.
};

// The one list of a model's weights.
ModelWeights declare_weights(const ModelConfig& model, const Layout& layout, bool with_mtp,
                             WeightSupplier& supplier);

}  // namespace shoal
