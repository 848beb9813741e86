#pragma once

// The parts of a config.json that families with linear attention spell alike.

#include "model/families/readers.h"

namespace shoal {

// Qwen3.5's layers, MTP layer and names. With experts, its FFNs are yet to be set.
ModelConfig read_qwen_hybrid(const ModelKeys& keys, bool has_experts);

// KDA, from linear_attn_config or from transformers' keys, and the names of its tensors.
DeltaSpec read_kda(const ModelKeys& keys, TensorNames& names);
// Gives `delta` to the layers that layer_types marks. Failing that, to those that
// linear_attn_config lists, counting from `first_number`, or else to all but the last of every few.
void set_linear_attention(const ModelKeys& keys, const DeltaSpec& delta, int64_t first_number,
                          ModelConfig& model);

// For a text model under model.language_model, which other tools keep under model.
void name_as_language_model(TensorNames& names);

}  // namespace shoal
