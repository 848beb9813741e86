#pragma once

#include "model/layers/weight_declarer.h"

namespace shoal {

// One rank's share of a module that an adapter could change.
struct AdapterSite {
  const void* weight = nullptr;  // The Matrix, Ffns or MlaUp that it is a part of.
  int64_t layer = 0;
  std::string module;  // See PeftPair.
  int64_t rows = 0;    // These two are the whole module's.
  int64_t columns = 0;
  Range own_rows;
  Range own_columns;
  int64_t first_row = 0;  // Among the outputs that are stacked with its own.
  std::optional<FfnPart> part;
  int64_t expert_slots = 0;  // Above 0 for routed experts.
};

// Passes one layer's weights on to another supplier, and lists their sites.
class SiteFinder final : public WeightSupplier {
 public:
  SiteFinder(const ModelConfig& model, int64_t layer, WeightSupplier& supplier,
             std::vector<AdapterSite>& sites)
      : layer_(layer),
        prefix_(model.layer_module(layer) + "."),
        supplier_(supplier),
        sites_(sites) {}

  Vector vector(const std::vector<TensorName>& parts, int64_t size, const Adjust& adjust) override {
    return supplier_.vector(parts, size, adjust);
  }
  View<const int32_t, 1> ids(const std::optional<TensorName>& name, int64_t size,
                             const Adjust& adjust) override {
    return supplier_.ids(name, size, adjust);
  }
  NgramTable table(const TensorName& name, int64_t vocab) override {
    return supplier_.table(name, vocab);
  }
  std::unique_ptr<Matrix> matrix(const std::vector<TensorName>& parts,
                                 const MatrixShape& shape) override;
  std::unique_ptr<Ffns> ffns(const FfnName& name, const FfnShape& shape) override;
  std::unique_ptr<MlaUp> mla_up(const TensorName& name, const MlaUpShape& shape) override;

 private:
  AdapterSite& add(const void* weight, const TensorName& name);

  int64_t layer_;
  std::string prefix_;
  WeightSupplier& supplier_;
  std::vector<AdapterSite>& sites_;
};

}  // namespace shoal
