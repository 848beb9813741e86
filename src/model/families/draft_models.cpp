#include "model/families/draft_models.h"

#include <algorithm>
#include <functional>

#include "base/files.h"
#include "model/families/overrides.h"
#include "model/families/readers.h"
#include "model/families/rope_settings.h"

namespace shoal {
namespace {

constexpr const char* kOtherDraftModel = "use a draft model that was trained for this model";
constexpr const char* kPlainDraftModel = "use a draft model that does not need it";
constexpr int64_t kLongestBlock = 15;

// Trainers keep a method's keys at the top or in sections of their own. A later section wins.
void lift_sections(nlohmann::json& object, const std::string& source) {
  for (const char* key : {"eagle_config", "dflash_config", "dspark_config"}) {
    if (ConfigKeys(object, source).section(key)) object.update(nlohmann::json(object[key]));
  }
}

void require_same(const ModelKeys& keys, const char* key, int64_t models) {
  if (keys.size(key, models) == models) return;
  throw keys.wrong(key, fmt::format("the served model's is {}", models), kOtherDraftModel);
}

std::vector<int64_t> eagle3_layers(const ModelKeys& keys, const ModelConfig& model) {
  constexpr const char* kKey = "eagle_aux_hidden_state_layer_ids";
  const int64_t count = model.layer_count();
  if (!keys.has(kKey)) {
    if (count > 6) return {2, count / 2, count - 3};
    throw keys.wrong(kKey, fmt::format("a model of {} layers needs it", count), kOtherDraftModel);
  }
  // SGLang takes a list for DeepSeek's layers as inputs, unless it starts at 1. Others are outputs.
  const std::vector<int64_t> listed = keys.integers(kKey);
  const bool are_inputs = std::holds_alternative<MlaSpec>(model.layers[0].attention) &&
                          !listed.empty() && listed[0] != 1;
  return listed_layers(keys, kKey, are_inputs ? 0 : 1, model);
}

void read_eagle3(const ModelKeys& keys, const ModelConfig& model, ModelConfig& own,
                 DraftModelConfig& draft) {
  keys.refuse_flag("use_aux_hidden_state", true);
  keys.refuse_flag("norm_before_residual", false);
  if (own.layer_count() != 1)
    throw keys.wrong("num_hidden_layers", "EAGLE3 is served with one layer", kPlainDraftModel);
  if (keys.has("kv_lora_rank")) {
    set_attention(own, read_mla(keys));
  } else {
    set_attention(own, read_gqa(keys));
  }
  draft.read_layers = eagle3_layers(keys, model);
  draft.head_rows = own.tied_embeddings ? 0 : keys.size("draft_vocab_size", 0, 0);
  if (draft.head_rows > model.vocab)
    throw keys.wrong("draft_vocab_size", "must be at most vocab_size");
  draft.norms_each = keys.flag("fc_norm", false) || keys.flag("use_aux_norm", false);
  draft.norms_joined = keys.flag("norm_before_fc", false);
  draft.passes_normed = keys.flag("norm_output", false);
  own.names.attention_norm = "hidden_norm";
  own.names.aliases = {{"layers.0.", "midlayer."},
                       {"layers.0.", "model.midlayer."},
                       {"fc_norm.0.", "aux_norm_low."},
                       {"fc_norm.1.", "aux_norm_mid."},
                       {"fc_norm.2.", "aux_norm_high."}};
}

void refuse_dspark_variants(const ModelKeys& keys) {
  for (const char* key : {"kv_lora_rank", "attention_value_scale", "projector_type"}) {
    const bool is_plain =
        key == std::string_view("projector_type") && keys.text(key, "") == "dspark";
    if (keys.has(key) && !is_plain)
      throw keys.wrong(key, "that is not supported", kPlainDraftModel);
  }
  for (const char* key : {"is_causal", "use_hc", "attention_sink_bias", "has_own_lm_head"})
    keys.refuse_flag(key, false);
  keys.refuse_flag("sample_from_anchor", true);
  for (const char* key : {"conv_kernel_size", "selector_rank"}) {
    if (keys.size(key, 0, 0) > 0) throw keys.wrong(key, "that is not supported", kPlainDraftModel);
  }
  if (keys.text("markov_head_type", "vanilla") != "vanilla")
    throw keys.wrong("markov_head_type", "only vanilla is supported", kPlainDraftModel);
}

void read_dspark(const ModelKeys& keys, const ModelConfig& model, ModelConfig& own,
                 DraftModelConfig& draft) {
  refuse_dspark_variants(keys);
  require_same(keys, "draft_vocab_size", model.vocab);
  GqaSpec gqa = read_gqa(keys);
  gqa.unrotated = gqa.head_dim - read_rotated_width(keys, gqa.head_dim, "rotary_dim", gqa.head_dim);
  gqa.qk_norm = QkNormSpan::kEachHead;
  set_attention(own, gqa);
  draft.read_layers = listed_layers(keys, "target_layer_ids", 1, model);
  draft.gains_add_one = keys.flag("use_gemma_norm", false);
  read_dspark_block(keys, "", "mask_token_id", model, draft);
}

// A model of the other method, or of none, would otherwise fail on some tensor's name.
void check_method(const ModelKeys& keys, DraftMethod method) {
  if (keys.has("transformer_layer_config")) {
    throw keys.wrong("transformer_layer_config",
                     "the speculators library's format is not supported",
                     "use a draft model in the format that SGLang's recipes name");
  }
  if (method == DraftMethod::kDSpark) {
    if (keys.has("markov_rank")) return;
    throw keys.wrong("markov_rank", "a DSpark model needs it",
                     "for an EAGLE3 model, use --speculative-algorithm EAGLE3");
  }
  if (keys.has("markov_rank"))
    throw keys.wrong("markov_rank", "EAGLE3 has none", "use --speculative-algorithm DSPARK");
}

}  // namespace

std::vector<int64_t> listed_layers(const ModelKeys& keys, const char* key, int64_t offset,
                                   const ModelConfig& model) {
  std::vector<int64_t> layers = keys.integers(key);
  for (int64_t& layer : layers) layer += offset;
  if (layers.empty() || layers.front() < 0 || layers.back() > model.layer_count() ||
      std::ranges::adjacent_find(layers, std::greater_equal()) != layers.end()) {
    throw keys.wrong(
        key, fmt::format("it must list some of the model's {} layers, rising", model.layer_count()),
        kOtherDraftModel);
  }
  return layers;
}

void read_dspark_block(const ModelKeys& keys, const std::string& prefix, const char* mask_key,
                       const ModelConfig& model, DraftModelConfig& draft) {
  draft.markov_rank = keys.size(prefix + "markov_rank");
  keys.check_limit("the Markov head's rank", draft.markov_rank, model.hidden);
  draft.block = std::min(keys.size(prefix + "block_size"), kLongestBlock);
  const int64_t mask = keys.size(mask_key, {}, 0);
  if (mask >= model.vocab) throw keys.wrong(mask_key, "must be below vocab_size");
  draft.mask_token = static_cast<TokenId>(mask);
}

void attach_bundled_draft(ModelConfig& model) {
  if (!model.bundled_draft) {
    throw invalid(
        "--speculative-algorithm DSPARK needs a draft model, and this model bundles none "
        "for the layers in use",
        "add --speculative-draft-model-path; or if the model has one and was cut short, "
        "override dspark_target_layer_ids too");
  }
  model.draft_model = model.bundled_draft;
}

void attach_draft_model(ModelConfig& model, DraftMethod method,
                        const std::filesystem::path& folder) {
  const std::string source = (folder / "config.json").string();
  nlohmann::json object = parse_json_object(read_file(source), source, "download it again");
  apply_overrides(object, "{}", source);
  lift_sections(object, source);
  const ModelKeys keys(object, source);
  check_method(keys, method);
  require_same(keys, "vocab_size", model.vocab);
  for (const char* key : {"target_hidden_size", "hidden_size"})
    require_same(keys, key, model.hidden);

  const bool is_dspark = method == DraftMethod::kDSpark;
  DecoderDefaults usual{.partial_rope = is_dspark};
  if (is_dspark) usual.own_keys = {"is_causal"};
  ModelConfig own = read_decoder(keys, usual);
  own.names.layers = "layers";
  own.names.dspark = {.reduce = "fc",
                      .context_norm = "hidden_norm",
                      .final_norm = "norm",
                      .markov_down = "markov_head.markov_w1",
                      .markov_up = "markov_head.markov_w2"};
  DraftModelConfig draft{.method = method, .norm_epsilon = own.norm_epsilon};
  (is_dspark ? read_dspark : read_eagle3)(keys, model, own, draft);

  own.names.aliases.push_back({"", "model."});
  for (LayerSpec& layer : own.layers) layer.rope = own.rope;
  draft.layers = std::move(own.layers);
  draft.quantization = read_quantization(keys, {own.names.head});
  draft.quantization.aliases = own.names.aliases;
  draft.quantization.at_load = model.quantization.at_load;
  draft.names = std::move(own.names);
  model.mtp.reset();
  model.draft_model = std::move(draft);
}

}  // namespace shoal
