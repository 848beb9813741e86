#include "model/families/hybrid_readers.h"

#include <algorithm>

#include "compute/ops/recurrent_ops.h"
#include "model/families/rope_settings.h"

namespace shoal {
namespace {

constexpr const char* kKdaSection = "linear_attn_config";
constexpr int64_t kMostStateWidth = 1 << 10;

void require_taps(const ConfigKeys& keys, const char* key) {
  if (keys.size(key, kConvTaps) != kConvTaps)
    throw keys.wrong(key, fmt::format("only {} is supported", kConvTaps));
}

void check_sizes(const ModelKeys& keys, const DeltaSpec& delta) {
  const int64_t widest = std::max(delta.key_width, delta.value_width);
  keys.check_limit("the width of a linear attention head", widest, kMostStateWidth);
  keys.check_limit("the width of all linear attention heads", delta.heads * widest,
                   kMostHeadsWidth);
}

DeltaSpec read_gated_delta_net(const ModelKeys& keys) {
  require_taps(keys, "linear_conv_kernel_dim");
  const std::string gate = keys.text("output_gate_type", "silu");
  if (gate != "silu" && gate != "swish" && gate != "sigmoid")
    throw keys.wrong("output_gate_type", "must be silu, swish or sigmoid");
  const DeltaSpec delta{
      .heads = keys.size("linear_num_value_heads", 32),
      .key_heads = keys.size("linear_num_key_heads", 16),
      .key_width = keys.size("linear_key_head_dim", 128),
      .value_width = keys.size("linear_value_head_dim", 128),
      .gate_function = gate == "sigmoid" ? GateFunction::kSigmoid : GateFunction::kSilu};
  if (delta.heads % delta.key_heads != 0) {
    throw keys.wrong("linear_num_key_heads",
                     fmt::format("must divide the {} value heads", delta.heads));
  }
  check_sizes(keys, delta);
  return delta;
}

void name_qwen_hybrid(TensorNames& names) {
  names.delta = {.query = "linear_attn.in_proj_qkv",
                 .key = "linear_attn.in_proj_qkv",
                 .value = "linear_attn.in_proj_qkv",
                 .query_conv = "linear_attn.conv1d",
                 .key_conv = "linear_attn.conv1d",
                 .value_conv = "linear_attn.conv1d",
                 .gate = "linear_attn.in_proj_z",
                 .decay = "linear_attn.in_proj_a",
                 .strength = "linear_attn.in_proj_b",
                 .norm = "linear_attn.norm",
                 .out = "linear_attn.out_proj",
                 .log_rates = "linear_attn.A_log",
                 .decay_bias = "linear_attn.dt_bias"};
  names.moe.shared = "mlp.shared_expert";
  names.moe.shared_gate = "mlp.shared_expert_gate";
  names.mtp = {.embedding_norm = "pre_fc_norm_embedding",
               .hidden_norm = "pre_fc_norm_hidden",
               .join = "fc",
               .final_norm = "norm",
               .layer = "mtp.layers.0",
               .module = "mtp"};
  name_as_language_model(names);
}

std::vector<bool> read_linear_layers(const ModelKeys& keys, int64_t first_number, int64_t layers) {
  std::vector<bool> linear;
  for (const std::string& type : keys.texts("layer_types")) {
    linear.push_back(type == "linear_attention");
    if (linear.back() || is_full_attention(type)) continue;
    throw keys.wrong("layer_types", fmt::format("{:?} layers are not supported", type),
                     "serve a checkpoint that has none");
  }
  if (keys.has("layer_types") && std::ssize(linear) < layers)
    throw keys.wrong("layer_types", fmt::format("it must cover {} layers", layers));
  const auto kda = keys.section(kKdaSection);
  const bool is_listed = kda && kda->has("kda_layers");
  const std::vector<int64_t> listed =
      is_listed ? kda->integers("kda_layers") : std::vector<int64_t>{};
  const int64_t period = keys.size("full_attention_interval", 4);
  for (int64_t layer = std::ssize(linear); layer < layers; ++layer) {
    linear.push_back(is_listed ? std::ranges::count(listed, layer + first_number) > 0
                               : (layer + 1) % period != 0);
  }
  return linear;
}

}  // namespace

ModelConfig read_qwen_hybrid(const ModelKeys& keys, bool has_experts) {
  keys.refuse_flag("mtp_use_dedicated_embeddings", false);
  ModelConfig model = read_decoder(keys, {.partial_rope = true,
                                          .has_dense_ffn = !has_experts,
                                          .mtp_key = "mtp_num_hidden_layers",
                                          .own_keys = {"layer_types"}});
  model.gains_add_one = true;
  GqaSpec gqa = read_gqa(keys, /*usual_head_dim=*/256);
  gqa.unrotated =
      gqa.head_dim - read_rotated_width(keys, gqa.head_dim, "rotary_dim", gqa.head_dim / 8 * 2);
  gqa.qk_norm = QkNormSpan::kEachHead;
  gqa.gated = keys.flag("attn_output_gate", true);
  set_attention(model, gqa);
  set_linear_attention(keys, read_gated_delta_net(keys), 0, model);
  name_qwen_hybrid(model.names);
  return model;
}

DeltaSpec read_kda(const ModelKeys& keys, TensorNames& names) {
  // As in transformers, the section's keys come before those at the top.
  const auto section = keys.section(kKdaSection);
  const auto source = [&](const char* inner, const char* outer) {
    return section && section->has(inner)
               ? std::pair<const ConfigKeys&, const char*>{*section, inner}
               : std::pair<const ConfigKeys&, const char*>{keys, outer};
  };
  const auto size = [&](const char* inner, const char* outer) {
    const auto [from, key] = source(inner, outer);
    return from.size(key);
  };
  std::apply(require_taps, source("short_conv_kernel_size", "linear_conv_kernel_dim"));
  const auto [bounds, bound_key] = source("gate_lower_bound", "linear_lower_bound");
  const double bound = bounds.number(bound_key).value_or(0);
  if (bound < kLeastLogDecay || bound >= 0) {
    throw bounds.wrong(bound_key,
                       fmt::format("KDA's decay needs a bound from {} to below 0", kLeastLogDecay),
                       "serve a checkpoint that was trained with one");
  }
  const int64_t heads = size("num_heads", "linear_num_heads");
  const int64_t width = size("head_dim", "linear_head_dim");
  const bool has_full_gate = section && section->flag("use_full_rank_gate", false);
  const DeltaSpec delta{heads,
                        heads,
                        width,
                        width,
                        static_cast<float>(bound),
                        has_full_gate ? 0 : width,
                        GateFunction::kSigmoid};
  check_sizes(keys, delta);

  names.delta = {.query = "self_attn.q_proj",
                 .key = "self_attn.k_proj",
                 .value = "self_attn.v_proj",
                 .query_conv = "self_attn.q_conv1d",
                 .key_conv = "self_attn.k_conv1d",
                 .value_conv = "self_attn.v_conv1d",
                 .gate_down = "self_attn.g_a_proj",
                 .gate = has_full_gate ? "self_attn.g_proj" : "self_attn.g_b_proj",
                 .decay_down = "self_attn.f_a_proj",
                 .decay = "self_attn.f_b_proj",
                 .strength = "self_attn.b_proj",
                 .norm = "self_attn.o_norm",
                 .out = "self_attn.o_proj",
                 .log_rates = "self_attn.A_log",
                 .decay_bias = "self_attn.dt_bias"};
  return delta;
}

void set_linear_attention(const ModelKeys& keys, const DeltaSpec& delta, int64_t first_number,
                          ModelConfig& model) {
  const std::vector<bool> linear = read_linear_layers(keys, first_number, model.layer_count());
  for (int64_t layer = 0; layer < model.layer_count(); ++layer) {
    if (linear[layer]) model.layers[layer].attention = delta;
  }
}

void name_as_language_model(TensorNames& names) {
  const std::string plain = "model.";
  const std::string wrapped = "model.language_model.";
  for (std::string* name : {&names.embedding, &names.layers, &names.final_norm})
    name->replace(0, plain.size(), wrapped);
  names.aliases = {
      {wrapped, plain}, {wrapped, "language_model.model."}, {"lm_head", "language_model.lm_head"}};
}

}  // namespace shoal
