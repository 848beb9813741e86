// DeepSeek-V4, Flash and Pro. Transformers saves several of its keys and names in other forms.

#include "model/families/readers.h"
#include "model/families/rope_settings.h"

namespace shoal {
namespace {

struct V4LayerKind {
  int64_t listed_ratio;  // Its name in compress_ratios, and its usual ratio.
  const char* type;      // Its name in layer_types and compress_rates.
  const char* rate_key;
  bool indexed;
};

constexpr V4LayerKind kV4LayerKinds[] = {
    {0, "sliding_attention", nullptr, false},
    {4, "compressed_sparse_attention", "compress_rate_csa", true},
    {128, "heavily_compressed_attention", "compress_rate_hca", false}};

const V4LayerKind& read_layer_kind(const ModelKeys& keys, int64_t layer, int64_t layers) {
  const std::vector<std::string> types = keys.texts("layer_types");
  const std::vector<int64_t> ratios = keys.integers("compress_ratios");
  for (const V4LayerKind& kind : kV4LayerKinds) {
    if (types.empty() ? layer < std::ssize(ratios) && ratios[layer] == kind.listed_ratio
                      : layer < std::ssize(types) && types[layer] == kind.type) {
      return kind;
    }
  }
  if (types.empty())
    throw keys.wrong("compress_ratios",
                     fmt::format("it must say 0, 4 or 128 for {} layers", layers));
  throw keys.wrong("layer_types",
                   fmt::format("it must say {}, {} or {} for {} layers", kV4LayerKinds[0].type,
                               kV4LayerKinds[1].type, kV4LayerKinds[2].type, layers));
}

int64_t read_ratio(const ModelKeys& keys, const V4LayerKind& kind) {
  const auto rates = keys.section("compress_rates");
  const int64_t ratio = keys.size(
      kind.rate_key, rates ? rates->size(kind.type, kind.listed_ratio, 2) : kind.listed_ratio, 2);
  keys.check_limit("the tokens in a pooled group", ratio, 1 << 8);
  return ratio;
}

WindowSpec read_window(const ModelKeys& keys) {
  keys.refuse_flag("attention_bias", false);
  keys.refuse_flag("q_head_norm", true);
  if (keys.size("num_key_value_heads", 1) != 1)
    throw keys.wrong("num_key_value_heads", "only 1 is supported");
  WindowSpec window{.heads = keys.size("num_attention_heads"),
                    .query_rank = keys.size("q_lora_rank"),
                    .width = keys.size("head_dim"),
                    .window_tokens = keys.size("sliding_window", 128),
                    .out_groups = keys.size("o_groups"),
                    .out_rank = keys.size("o_lora_rank")};
  window.rope = read_rotated_width(keys, window.width, "qk_rope_head_dim", window.width / 8);
  if (window.heads % window.out_groups != 0)
    throw keys.wrong("o_groups", fmt::format("must divide the {} heads", window.heads));
  keys.check_limit("the width of all attention heads", window.heads * window.width,
                   kMostHeadsWidth);
  keys.check_limit("the width of the grouped output", window.out_groups * window.out_rank,
                   kMostHeadsWidth);
  keys.check_limit("the sliding window", window.window_tokens, 1 << 16);
  return window;
}

// Only layers that pool scale their RoPE.
void read_v4_attention(const ModelKeys& keys, ModelConfig& model) {
  const WindowSpec plain = read_window(keys);
  set_attention(model, plain);
  RopeConfig scaled = std::exchange(model.rope, {.theta = model.rope.theta});
  scaled.theta = keys.positive("compress_rope_theta", 160000);
  for (int64_t layer = 0; layer < model.layer_count(); ++layer) {
    const V4LayerKind& kind = read_layer_kind(keys, layer, model.layer_count());
    if (kind.listed_ratio == 0) continue;
    WindowSpec pooling = plain;
    pooling.ratio = read_ratio(keys, kind);
    if (kind.indexed) {
      pooling.indexer = read_indexer(keys, plain.rope, /*interleaved=*/true);
      pooling.top_k = keys.size("index_topk");
    }
    model.layers[layer].attention = pooling;
    model.layers[layer].rope = scaled;
  }
}

void read_v4_experts(const ModelKeys& keys, ModelConfig& model) {
  // Transformers ignores these keys, and SGLang would compute something else.
  keys.refuse_flag("norm_topk_prob", true);
  if (keys.text("topk_method", "noaux_tc") != "noaux_tc")
    throw keys.wrong("topk_method", "only noaux_tc is supported");
  if (keys.size("n_shared_experts", 1, 0) != 1)
    throw keys.wrong("n_shared_experts", "only 1 is supported");
  const std::string scoring = keys.text("scoring_func", "sqrtsoftplus");
  if (scoring != "sqrtsoftplus" && scoring != "sigmoid")
    throw keys.wrong("scoring_func", "must be sqrtsoftplus or sigmoid");

  const int64_t width = keys.size("moe_intermediate_size");
  const MoeSpec scored{
      .width = width,
      .shared_width = width,
      .routing = {.scoring = scoring == "sigmoid" ? Scoring::kSigmoid : Scoring::kSqrtSoftplus,
                  .normalize = true,
                  .scale = static_cast<float>(keys.positive("routed_scaling_factor", 1.5))},
      .router_bias = true};
  set_experts(keys, keys.size("n_routed_experts"), scored, std::vector(model.layers.size(), true),
              model);

  MoeSpec hashed = scored;
  hashed.router_bias = false;
  hashed.routes_by_token = true;
  const int64_t first_scored = keys.size("num_hash_layers", 3, 0);
  const std::vector<std::string> types = keys.texts("mlp_layer_types");
  for (int64_t layer = 0; layer < model.layer_count(); ++layer) {
    if (!types.empty() &&
        (layer >= std::ssize(types) || (types[layer] != "moe" && types[layer] != "hash_moe"))) {
      throw keys.wrong("mlp_layer_types", fmt::format("it must say moe or hash_moe for {} layers",
                                                      model.layer_count()));
    }
    if (types.empty() ? layer < first_scored : types[layer] == "hash_moe")
      model.layers[layer].ffn = hashed;
  }
}

TensorNames v4_names() {
  return {.embedding = "embed",
          .final_norm = "norm",
          .head = "head",
          .layers = "layers",
          .attention_norm = "attn_norm",
          .ffn_norm = "ffn_norm",
          .ffn_parts = {.gate = "w1", .up = "w3", .down = "w2"},
          .window = {.query_down = "attn.wq_a",
                     .query_norm = "attn.q_norm",
                     .query_up = "attn.wq_b",
                     .key = "attn.wkv",
                     .key_norm = "attn.kv_norm",
                     .out_down = "attn.wo_a",
                     .out_up = "attn.wo_b",
                     .sinks = "attn.attn_sink"},
          .pools = {.keys = "attn.compressor",
                    .index_keys = "attn.indexer.compressor",
                    .parts = {.values = "wkv", .gates = "wgate", .norm = "norm", .bias = "ape"}},
          .connections = {.attention = "hc_attn_", .ffn = "hc_ffn_", .last = "hc_head_"},
          .indexer = {.query = "attn.indexer.wq_b", .head_weights = "attn.indexer.weights_proj"},
          .moe = {.router = "ffn.gate",
                  .experts = "ffn.experts",
                  .shared = "ffn.shared_experts",
                  .router_bias = "ffn.gate.bias",
                  .experts_of_token = "ffn.gate.tid2eid"},
          .mtp = {.embedding_norm = "enorm",
                  .hidden_norm = "hnorm",
                  .final_norm = "norm",
                  .embedding_join = "e_proj",
                  .hidden_join = "h_proj",
                  .layer = "mtp.0"},
          // All but the first are save_pretrained's.
          .aliases = {{"head", "lm_head"},
                      {"embed.", "model.embed_tokens."},
                      {"hc_head_", "model.hc_head.hc_"},
                      {"", "model."},
                      {".attn.kv_norm.", ".attn.norm.", /*anywhere=*/true}}};
}

}  // namespace

ModelConfig read_deepseek_v4(const ModelKeys& keys) {
  ModelConfig model =
      read_decoder(keys, {.yarn_enlarges = false,
                          .partial_rope = true,
                          .has_dense_ffn = false,
                          .own_keys = {"layer_types", "num_hash_layers", "swiglu_limit"}});
  read_v4_attention(keys, model);
  read_v4_experts(keys, model);
  model.glu.limit = read_swiglu_limit(keys);
  model.streams = read_streams(keys);
  model.names = v4_names();
  model.prompt_encoder = "deepseek_v4";
  return model;
}

}  // namespace shoal
