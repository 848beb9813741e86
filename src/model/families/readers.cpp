#include "model/families/readers.h"

#include <algorithm>
#include <bit>

#include "compute/ops/stream_ops.h"
#include "model/families/rope_settings.h"

namespace shoal {
namespace {

TensorNames usual_names() {
  return {.embedding = "model.embed_tokens",
          .final_norm = "model.norm",
          .head = "lm_head",
          .layers = "model.layers",
          .attention_norm = "input_layernorm",
          .ffn_norm = "post_attention_layernorm",
          .dense_ffn = "mlp",
          .ffn_parts = {.gate = "gate_proj", .up = "up_proj", .down = "down_proj"},
          .mla = {.query = "self_attn.q_proj",
                  .query_down = "self_attn.q_a_proj",
                  .query_norm = "self_attn.q_a_layernorm",
                  .query_up = "self_attn.q_b_proj",
                  .kv_down = "self_attn.kv_a_proj_with_mqa",
                  .kv_norm = "self_attn.kv_a_layernorm",
                  .kv_up = "self_attn.kv_b_proj",
                  .out = "self_attn.o_proj"},
          .gqa = {.query = "self_attn.q_proj",
                  .key = "self_attn.k_proj",
                  .value = "self_attn.v_proj",
                  .out = "self_attn.o_proj",
                  .query_norm = "self_attn.q_norm",
                  .key_norm = "self_attn.k_norm"},
          .indexer = {.query = "self_attn.indexer.wq_b",
                      .key = "self_attn.indexer.wk",
                      .key_norm = "self_attn.indexer.k_norm",
                      .head_weights = "self_attn.indexer.weights_proj"},
          .moe = {.router = "mlp.gate",
                  .experts = "mlp.experts",
                  .shared = "mlp.shared_experts",
                  .router_bias = "mlp.gate.e_score_correction_bias"},
          .mtp = {.embedding_norm = "enorm",
                  .hidden_norm = "hnorm",
                  .join = "eh_proj",
                  .final_norm = "shared_head.norm"}};
}

// Keys that would change the arithmetic of these families in transformers or in SGLang.
void refuse_variants(const ModelKeys& keys, const DecoderDefaults& usual) {
  const auto is_own = [&](const char* key) { return std::ranges::count(usual.own_keys, key) > 0; };
  if (!is_own("hidden_act") && keys.text("hidden_act", "silu") != "silu") {
    throw keys.wrong("hidden_act", "only silu is supported");
  }
  for (const char* key : {"mlp_bias", "bias", "mla_nope", "rope_interleaved"})
    keys.refuse_flag(key, false);
  if (!is_own("is_causal")) keys.refuse_flag("is_causal", true);
  const auto unsupported = [&](const char* key) {
    return keys.wrong(key, "that is not supported",
                      "to serve without it, set it to null with --json-model-override-args");
  };
  const auto refuse_number = [&](const char* key) {
    if (!is_own(key) && keys.number(key).value_or(0) != 0) throw unsupported(key);
  };
  for (const char* key : {"final_logit_softcapping", "swiglu_limit", "num_hash_layers"})
    refuse_number(key);
  for (const char* key : {"llama_4_scaling", "dual_chunk_attention_config", "per_layer_config"}) {
    if (const auto section = keys.section(key); section && !section->names().empty())
      throw unsupported(key);
  }
  if (is_own("layer_types")) return;
  for (const std::string& type : keys.texts("layer_types")) {
    if (!is_full_attention(type)) {
      throw keys.wrong("layer_types", fmt::format("{:?} layers are not supported", type),
                       "serve a checkpoint that has none");
    }
  }
}

// GLM's configs say which layers have an indexer in one of three ways.
std::vector<bool> read_indexer_layers(const ConfigKeys& keys, int64_t layers) {
  std::vector<bool> own;
  const std::string key = keys.has("indexer_types") ? "indexer_types" : "index_topk_pattern";
  for (const std::string& word : keys.texts(key)) {
    const std::string letters = word == "full" ? "F" : word == "shared" ? "S" : word;
    if (letters.find_first_not_of("FS") != std::string::npos) {
      throw keys.wrong(key, "each layer must be full (F) or shared (S)");
    }
    for (const char letter : letters) own.push_back(letter == 'F');
  }
  if (!keys.has(key)) {
    const int64_t period = std::max<int64_t>(keys.size("index_topk_freq", 1, 0), 1);
    const int64_t offset = keys.size("index_skip_topk_offset", 2, 0);
    for (int64_t layer = 0; layer < layers; ++layer) {
      own.push_back(std::max<int64_t>(layer - offset + 1, 0) % period == 0);
    }
  }
  if (std::ssize(own) < layers || !own[0]) {
    throw keys.wrong(keys.has(key) ? key : "index_skip_topk_offset",
                     fmt::format("it must cover {} layers and give the first an indexer", layers));
  }
  return own;
}

void read_groups(const ConfigKeys& keys, int64_t experts, RoutingRule& rule) {
  const int64_t groups = keys.size("n_group", 1);
  const int64_t kept = keys.size("topk_group", groups);
  const int64_t least = rule.group_score == GroupScore::kTopTwoSum && groups > 1 ? 2 : 1;
  if (experts % groups != 0 || experts / groups < least) {
    throw keys.wrong(
        "n_group",
        fmt::format("must split the {} experts into equal groups of {} or more", experts, least));
  }
  if (kept > groups)
    throw keys.wrong("topk_group", fmt::format("there are only {} groups", groups));
  rule.groups = static_cast<int32_t>(groups);
  rule.kept_groups = static_cast<int32_t>(kept);
}

}  // namespace

ModelConfig read_decoder(const ModelKeys& keys, const DecoderDefaults& usual) {
  refuse_variants(keys, usual);
  ModelConfig model{
      .vocab = keys.size("vocab_size"), .hidden = keys.size("hidden_size"), .names = usual_names()};
  const int64_t layers = keys.size("num_hidden_layers");
  keys.check_limit("the number of layers", layers, 1 << 10);
  keys.check_limit("the hidden size", model.hidden, 1 << 17);
  const LayerSpec dense{.ffn =
                            DenseFfnSpec{usual.has_dense_ffn ? keys.size("intermediate_size") : 0}};
  model.layers.assign(layers, dense);
  if (keys.size(usual.mtp_key, 0, 0) > 0) model.mtp = dense;

  model.max_positions = keys.size("max_position_embeddings");
  model.norm_epsilon = static_cast<float>(keys.positive("rms_norm_eps", usual.epsilon));
  model.tied_embeddings = keys.flag("tie_word_embeddings", false);
  model.rope = read_rope(keys, model.max_positions, usual.theta, usual.yarn_enlarges);
  if (!usual.partial_rope) refuse_partial_rope(keys);
  if (model.rope.scaling != RopeConfig::Scaling::kLlama3) {
    const double stretched = model.rope.factor * static_cast<double>(model.rope.original_length);
    model.max_positions =
        std::max(model.max_positions, static_cast<int64_t>(std::min(stretched, 0x1p24)));
  }
  return model;
}

bool is_full_attention(std::string_view type) {
  return type == "full_attention" || type == "deepseek_sparse_attention" ||
         type == "indexed_attention";
}

float read_swiglu_limit(const ModelKeys& keys) {
  constexpr const char* kKey = "swiglu_limit";
  const bool is_null = !keys.has(kKey) && std::ranges::count(keys.names(), kKey) > 0;
  return is_null ? 0 : static_cast<float>(keys.positive(kKey, 10));
}

StreamsConfig read_streams(const ModelKeys& keys) {
  const int64_t count = keys.size("hc_mult", 4);
  const int64_t rounds = keys.size("hc_sinkhorn_iters", 20);
  keys.check_limit("the number of residual streams", count, kMaxStreams);
  keys.check_limit("the number of Sinkhorn rounds", rounds, 1 << 10);
  return {count, static_cast<int32_t>(rounds), static_cast<float>(keys.positive("hc_eps", 1e-6))};
}

IndexerSpec read_indexer(const ModelKeys& keys, int64_t rope, bool interleaved) {
  const IndexerSpec indexer{keys.size("index_n_heads"), keys.size("index_head_dim"), interleaved};
  if (!std::has_single_bit(static_cast<uint64_t>(indexer.head_dim)) || indexer.head_dim < rope) {
    throw keys.wrong("index_head_dim", "must be a power of two, and at least qk_rope_head_dim");
  }
  keys.check_limit("the width of all index heads", indexer.heads * indexer.head_dim,
                   kMostHeadsWidth);
  return indexer;
}

MlaSpec read_mla(const ModelKeys& keys, bool has_rope) {
  if (!has_rope && keys.size("qk_rope_head_dim", 0, 0) != 0)
    throw keys.wrong("qk_rope_head_dim", "this family has no RoPE, so only 0 is supported");
  keys.refuse_flag("attention_bias", false);
  keys.refuse_flag("rope_interleave", true);
  const MlaSpec mla{.heads = keys.size("num_attention_heads"),
                    .query_rank = keys.size("q_lora_rank", 0, 0),
                    .latent = keys.size("kv_lora_rank"),
                    .nope = keys.size("qk_nope_head_dim"),
                    .rope = has_rope ? keys.rotated_size("qk_rope_head_dim") : 0,
                    .value = keys.size("v_head_dim")};
  keys.check_limit("the width of all attention heads",
                   mla.heads * (mla.latent + mla.nope + mla.rope + mla.value), kMostHeadsWidth);
  return mla;
}

GqaSpec read_gqa(const ModelKeys& keys, std::optional<int64_t> usual_head_dim) {
  keys.refuse_flag("use_sliding_window", false);
  keys.refuse_flag("rope_is_neox_style", true);
  const int64_t heads = keys.size("num_attention_heads");
  const bool bias = keys.flag("attention_bias", false);
  const GqaSpec gqa{.heads = heads,
                    .kv_heads = keys.size("num_key_value_heads", heads),
                    .head_dim = keys.rotated_size(
                        "head_dim", usual_head_dim.value_or(keys.size("hidden_size") / heads)),
                    .qkv_bias = bias,
                    .out_bias = bias};
  if (heads % gqa.kv_heads != 0) {
    throw keys.wrong("num_key_value_heads", fmt::format("must divide the {} heads", heads));
  }
  keys.check_limit("the width of all attention heads", heads * gqa.head_dim, kMostHeadsWidth);
  return gqa;
}

void set_attention(ModelConfig& model, const AttentionSpec& attention) {
  for (LayerSpec& layer : model.layers) layer.attention = attention;
  if (model.mtp) model.mtp->attention = attention;
}

void read_sparse_attention(const ModelKeys& keys, MlaSpec mla, bool usually_interleaved,
                           ModelConfig& model) {
  mla.indexer =
      read_indexer(keys, mla.rope, keys.flag("indexer_rope_interleave", usually_interleaved));
  mla.top_k = keys.size("index_topk");
  mla.query_rank = keys.size("q_lora_rank");
  set_attention(model, mla);

  mla.indexer.reset();
  const std::vector<bool> has_own = read_indexer_layers(keys, model.layer_count());
  for (int64_t layer = 0; layer < model.layer_count(); ++layer) {
    if (!has_own[layer]) model.layers[layer].attention = mla;
  }
}

void set_experts(const ModelKeys& keys, int64_t experts, const MoeSpec& moe,
                 const std::vector<bool>& in_layer, ModelConfig& model, const char* top_k_key) {
  const int64_t top_k = keys.size(top_k_key);
  const int64_t reachable = experts / moe.routing.groups * moe.routing.kept_groups;
  if (top_k > reachable) {
    throw keys.wrong(top_k_key, fmt::format("only {} can be chosen", reachable));
  }
  if (std::ranges::count(in_layer, true) == 0) return;
  keys.check_limit("the number of experts a token", top_k, 1 << 8);
  keys.check_limit("the width of all experts", experts * moe.width + moe.shared_width, 1 << 26);

  model.moe = {experts, top_k, moe.routing.groups};
  for (int64_t layer = 0; layer < model.layer_count(); ++layer) {
    if (in_layer[layer]) model.layers[layer].ffn = moe;
  }
  if (model.mtp) model.mtp->ffn = moe;
}

std::vector<bool> read_expert_layers(const ConfigKeys& keys, int64_t usual_first, int64_t layers) {
  const int64_t first = keys.size("first_k_dense_replace", usual_first, 0);
  const int64_t period = keys.size("moe_layer_freq", 1);
  const std::vector<std::string> types = keys.texts("mlp_layer_types");
  std::vector<bool> sparse;
  for (int64_t layer = 0; layer < layers; ++layer) {
    if (types.empty()) {
      sparse.push_back(layer >= first && layer % period == 0);
    } else if (layer < std::ssize(types) && (types[layer] == "dense" || types[layer] == "sparse")) {
      sparse.push_back(types[layer] == "sparse");
    } else {
      throw keys.wrong("mlp_layer_types",
                       fmt::format("it must say dense or sparse for {} layers", layers));
    }
  }
  return sparse;
}

void read_qwen_experts(const ModelKeys& keys, const MoeSpec& moe, ModelConfig& model) {
  const bool newer = keys.has("num_local_experts") && !keys.has("num_experts");
  const int64_t period = keys.size("decoder_sparse_step", 1);
  const std::vector<int64_t> dense = keys.integers("mlp_only_layers");
  std::vector<bool> in_layer(model.layers.size());
  for (int64_t layer = 0; layer < model.layer_count(); ++layer) {
    in_layer[layer] = (layer + 1) % period == 0 && std::ranges::count(dense, layer) == 0;
  }
  set_experts(keys, keys.size(newer ? "num_local_experts" : "num_experts"), moe, in_layer, model);
}

void read_deepseek_experts(const ModelKeys& keys, const DeepSeekDefaults& usual,
                           ModelConfig& model) {
  const int64_t experts = keys.size("n_routed_experts");
  MoeSpec moe{.width = keys.size("moe_intermediate_size")};
  moe.shared_width = keys.size("n_shared_experts", 0, 0) * moe.width;
  RoutingRule& rule = moe.routing;
  rule.normalize = keys.flag("norm_topk_prob", usual.normalize);
  rule.scale = static_cast<float>(keys.positive("routed_scaling_factor", usual.scale));

  const std::string scoring = keys.text("scoring_func", usual.scoring);
  if (scoring != "softmax" && scoring != "sigmoid") {
    throw keys.wrong("scoring_func", "must be softmax or sigmoid");
  }
  if (scoring == "sigmoid") rule.scoring = Scoring::kSigmoid;

  const std::string method = keys.text("topk_method", usual.method);
  if (method == "noaux_tc") {
    rule.group_score = GroupScore::kTopTwoSum;
    moe.router_bias = true;
  } else if (method != "greedy" && method != "group_limited_greedy") {
    throw keys.wrong("topk_method", "must be greedy, group_limited_greedy or noaux_tc");
  }
  if (method != "greedy") read_groups(keys, experts, rule);

  set_experts(keys, experts, moe, read_expert_layers(keys, usual.dense_layers, model.layer_count()),
              model);
}

}  // namespace shoal
