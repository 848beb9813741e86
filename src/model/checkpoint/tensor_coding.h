#pragma once

#include <string_view>
#include <vector>

#include "model/checkpoint/quantization.h"

namespace shoal {

// The tensors in which one method stores a matrix that has scales. Names follow the module's.
struct TensorCoding {
  std::string_view method;
  WeightFormat format;
  const char* codes = ".weight";
  std::string_view element_type;  // Of the codes, as safetensors spells it.
  const char* scales = ".weight_scale";
  const char* factor = nullptr;
  bool factor_divides = false;
  bool twos_complement = false;  // For INT4, in place of the value + 8.

  bool replaces_weight() const { return std::string_view(codes) != ".weight"; }
  int64_t codes_per_element() const { return (element_type == "I32" ? 32 : 8) / bits_of(format); }
};

// Those that such a checkpoint may use. A matrix has the first that its tensors fit.
std::vector<const TensorCoding*> codings_of(const Quantization& quantization);

}  // namespace shoal
