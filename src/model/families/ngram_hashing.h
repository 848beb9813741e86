#pragma once

#include "model/families/model_keys.h"
#include "model/spec/model_config.h"

namespace shoal {

// Gives each layer of engram_layer_ids its table and its hashes, which no checkpoint stores.
void read_ngrams(const ModelKeys& keys, ModelConfig& model);

}  // namespace shoal
