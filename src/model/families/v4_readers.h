#pragma once

// The parts of a config.json that DeepSeek-V4 and V4.1 spell alike.

#include "model/families/readers.h"

namespace shoal {

// The streams, the experts and the names, with a plain window in every layer.
ModelConfig read_windowed_decoder(const ModelKeys& keys, bool is_v4);
// Only layers that pool scale their RoPE. This gives theirs, and leaves the model's plain.
RopeConfig take_scaled_rope(const ModelKeys& keys, ModelConfig& model);
// If the config has dspark_* keys, the tensors under `mtp` are that drafter's and not an MTP
// layer's. It names the layers that it reads by their outputs, or by their inputs.
void read_bundled_dspark(const ModelKeys& keys, bool lists_outputs, ModelConfig& model);

}  // namespace shoal
