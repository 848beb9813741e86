#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "base/arithmetic.h"
#include "base/ids.h"
#include "model/checkpoint/quantization.h"
#include "model/spec/layer_spec.h"
#include "model/spec/tensor_names.h"

namespace shoal {

// What all layers with experts share, since placement and the exchange serve them all.
struct MoeConfig {
  int64_t experts = 0;
  int64_t top_k = 0;
  int64_t groups = 1;  // Of consecutive experts, which placement keeps on one node.
};

// A residual of several streams. See HyperConnection.
struct StreamsConfig {
  int64_t count = 0;
  int32_t rounds = 0;
  float epsilon = 0;
  // They end in their mean, and the MTP layer has one. Or else in a connection, and it has all.
  bool end_in_mean = false;
};

// A config.json, checked, with its family's spellings and defaults resolved. Ranks compare it field
// by field, so it is plain data.
struct ModelConfig {
  std::string model_type;
  std::vector<std::string> architectures;
  std::string prompt_encoder;  // Built in, for a family that is published with no chat template.
  int64_t vocab = 0;
  int64_t hidden = 0;
  int64_t max_positions = 0;
  float norm_epsilon = 0;
  bool gains_add_one = false;  // Its RMS norms, but for gated ones, multiply by 1 + weight.
  Glu glu;
  bool tied_embeddings = false;
  RopeConfig rope;
  std::vector<LayerSpec> layers;
  std::optional<LayerSpec> mtp;  // The first multi-token prediction layer.
  std::optional<MoeConfig> moe;  // Set if any layer has experts.
  std::optional<StreamsConfig> streams;
  int64_t snapshot_period = 0;  // In layers. Above 0, it has attention residuals: see MixSnapshots.
  Quantization quantization;
  TensorNames names;
  std::vector<TokenId> eos_tokens;

  int64_t layer_count() const { return std::ssize(layers); }
  int64_t residual_width() const { return (streams ? streams->count : 1) * hidden; }
  bool mtp_has_streams() const { return streams && !streams->end_in_mean; }
  // Those that are set aside before a layer starts.
  int64_t snapshots_before(int64_t index) const {
    return snapshot_period == 0 ? 0 : ceil_div(index, snapshot_period);
  }
  // The MTP layer's index is layer_count().
  const LayerSpec& layer(int64_t index) const {
    return index < layer_count() ? layers[index] : mtp.value();
  }
  const RopeConfig& rope_of(int64_t index) const {
    const std::optional<RopeConfig>& own = layer(index).rope;
    return own ? *own : rope;
  }
  bool has_dense_layers() const {
    return !std::ranges::all_of(layers, &LayerSpec::has_experts) || (mtp && !mtp->has_experts());
  }
};

}  // namespace shoal
