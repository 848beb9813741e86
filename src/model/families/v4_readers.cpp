#include "model/families/v4_readers.h"

#include <utility>

#include "model/families/draft_models.h"
#include "model/families/rope_settings.h"

namespace shoal {
namespace {

WindowSpec read_window(const ModelKeys& keys, bool norms_query) {
  keys.refuse_flag("attention_bias", false);
  keys.refuse_flag("q_head_norm", norms_query);
  if (keys.size("num_key_value_heads", 1) != 1)
    throw keys.wrong("num_key_value_heads", "only 1 is supported");
  WindowSpec window{.heads = keys.size("num_attention_heads"),
                    .query_rank = keys.size("q_lora_rank"),
                    .width = keys.size("head_dim"),
                    .window_tokens = keys.size("sliding_window", 128),
                    .out_groups = keys.size("o_groups"),
                    .out_rank = keys.size("o_lora_rank"),
                    .norms_query = norms_query};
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

void read_v4_experts(const ModelKeys& keys, int64_t usual_hashed, ModelConfig& model) {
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
  const int64_t first_scored = keys.size("num_hash_layers", usual_hashed, 0);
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

ModelConfig read_windowed_decoder(const ModelKeys& keys, bool is_v4) {
  ModelConfig model =
      read_decoder(keys, {.epsilon = is_v4 ? 1e-6 : 1e-20,
                          .yarn_enlarges = false,
                          .partial_rope = true,
                          .has_dense_ffn = false,
                          .own_keys = {"layer_types", "num_hash_layers", "swiglu_limit"}});
  set_attention(model, read_window(keys, /*norms_query=*/is_v4));
  read_v4_experts(keys, is_v4 ? 3 : 0, model);
  model.glu.limit = read_swiglu_limit(keys);
  model.streams = read_streams(keys);
  model.names = v4_names();
  return model;
}

RopeConfig take_scaled_rope(const ModelKeys& keys, ModelConfig& model) {
  RopeConfig scaled = std::exchange(model.rope, {.theta = model.rope.theta});
  scaled.theta = keys.positive("compress_rope_theta", 160000);
  return scaled;
}

void read_bundled_dspark(const ModelKeys& keys, bool lists_outputs, ModelConfig& model) {
  constexpr const char* kRead = "dspark_target_layer_ids";
  if (keys.size("dspark_block_size", 0, 0) == 0 || !model.mtp) return;
  LayerSpec stage = *std::exchange(model.mtp, {});
  // A model that was cut to its first layers has none.
  const std::vector<int64_t> listed = keys.integers(kRead);
  if (!listed.empty() && listed.back() >= model.layer_count()) return;

  DraftModelConfig draft{.method = DraftMethod::kDSpark,
                         .is_bundled = true,
                         .read_layers = listed_layers(keys, kRead, lists_outputs ? 1 : 0, model),
                         .names = model.names};
  read_dspark_block(keys, "dspark_", "dspark_noise_token_id", model, draft);
  auto& window = std::get<WindowSpec>(stage.attention);
  window.window_tokens += draft.block;
  window.in_block = true;
  const int64_t experts = keys.size("dspark_n_routed_experts", model.moe->experts);
  const int64_t top_k = keys.size("dspark_num_experts_per_tok", model.moe->top_k);
  if (top_k > experts)
    throw keys.wrong("dspark_num_experts_per_tok", fmt::format("only {} can be chosen", experts));
  keys.check_limit("the number of the drafter's experts", experts, 1 << 12);
  if (experts != model.moe->experts || top_k != model.moe->top_k) {
    std::get<MoeSpec>(stage.ffn).own_experts = experts;
    std::get<MoeSpec>(stage.ffn).own_top_k = top_k;
  }
  const int64_t stages = std::ssize(draft.read_layers);  // As SGLang counts them.
  draft.layers.assign(stages, stage);

  const std::string last = fmt::format("mtp.{}.", stages - 1);
  draft.names.layers = "mtp";
  draft.names.mtp = {};
  draft.names.connections.last.insert(0, last);
  draft.names.dspark = {.reduce = "mtp.0.main_proj",
                        .context_norm = "mtp.0.main_norm",
                        .final_norm = last + "norm",
                        .markov_down = last + "markov_head.embed",
                        .markov_up = last + "markov_head.head"};
  model.names.aliases.push_back(
      {"markov_head.embed.", "markov_head.markov_w1.", /*anywhere=*/true});
  model.names.aliases.push_back({"markov_head.head.", "markov_head.markov_w2.", /*anywhere=*/true});
  model.bundled_draft = std::move(draft);
}

}  // namespace shoal
