#pragma once

// The parts of a config.json that several families spell alike.

#include "model/families/model_keys.h"
#include "model/spec/model_config.h"

namespace shoal {

inline constexpr int64_t kMostHeadsWidth = 1 << 20;

struct DecoderDefaults {
  double epsilon = 1e-6;
  double theta = 10000;
  bool yarn_enlarges = true;  // See read_rope().
  bool partial_rope = false;  // The family applies read_rotated_width(). Others refuse its factor.
  // It has no dense FFN, and itself reads layer_types, num_hash_layers and swiglu_limit.
  bool own_layers = false;
};

// The sizes, RoPE and tensor names that transformers' decoders share. Every layer, the MTP layer
// too, has a dense FFN, and its attention is yet to be set.
ModelConfig read_decoder(const ModelKeys& keys, const DecoderDefaults& usual = {});

// `rope` of each head's values turn.
IndexerSpec read_indexer(const ModelKeys& keys, int64_t rope, bool interleaved);
MlaSpec read_mla(const ModelKeys& keys);
// Unless the family has a usual head_dim, the heads divide the hidden size.
GqaSpec read_gqa(const ModelKeys& keys, std::optional<int64_t> usual_head_dim = {});
void set_attention(ModelConfig& model, const AttentionSpec& attention);
// MLA with an indexer in the layers that the config names, and in the MTP layer.
void read_sparse_attention(const ModelKeys& keys, bool usually_interleaved, ModelConfig& model);

// Reads num_experts_per_tok, and gives experts to each layer that `in_layer` marks. The MTP layer
// gets them if any layer does.
void set_experts(const ModelKeys& keys, int64_t experts, const MoeSpec& moe,
                 const std::vector<bool>& in_layer, ModelConfig& model);

// What DeepSeek's keys mean when they are absent. These are V3's.
struct DeepSeekDefaults {
  int64_t dense_layers = 3;
  const char* scoring = "sigmoid";
  const char* method = "noaux_tc";
  bool normalize = true;
  double scale = 2.5;
};

void read_deepseek_experts(const ModelKeys& keys, const DeepSeekDefaults& usual,
                           ModelConfig& model);

}  // namespace shoal
