#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "plan/model_weights.h"

namespace shoal {

// Where weights' values come from. Each call throws an Error that names the file at fault.
class TensorSource {
 public:
  virtual ~TensorSource() = default;
  // Reads no values, so it is quick. The result is valid until the next call.
  virtual MatrixSource matrix(const TensorName& name, WeightFormat format) = 0;
  virtual std::vector<float> vector(const TensorName& name) = 0;
};

std::unique_ptr<TensorSource> checkpoint_source(const std::filesystem::path& folder,
                                                const Quantization& quantization);

// Random weights, the same in every run, under which tokens route to varied experts.
std::unique_ptr<TensorSource> dummy_source();

}  // namespace shoal
