#pragma once

// Which stage has each layer, and which rank its pages.

#include "model/parallel/layout.h"

namespace shoal {

// See Layout. Throws an Error, with a remedy, if the model cannot be cut as the options ask.
std::vector<int64_t> stage_starts(const ModelConfig& model, const LayoutOptions& options);
// For each of the model's layers, or -1 if it reads no full pages. The stages must be known.
std::vector<int64_t> kv_homes(const ModelConfig& model, const Layout& layout);

}  // namespace shoal
