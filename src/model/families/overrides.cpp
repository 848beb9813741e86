#include "model/families/overrides.h"

#include "base/spelling.h"
#include "model/families/rope_settings.h"

namespace shoal {
namespace {

constexpr const char* kTextSection = "text_config";

// Moves the text model's keys to the top, but for its model_type. They replace the wrapper's,
// except those that speak for the whole checkpoint.
void unwrap_text_model(nlohmann::json& object, const std::string& source) {
  const ConfigKeys wrapper(object, source);
  if (!wrapper.section(kTextSection)) return;
  nlohmann::json text = std::move(object[kTextSection]);
  object.erase(kTextSection);
  text.erase("model_type");
  for (const char* key :
       {"architectures", "eos_token_id", "quantization_config", "tie_word_embeddings"}) {
    if (wrapper.has(key)) text.erase(key);
  }
  object.update(text);
}

}  // namespace

std::vector<std::string> apply_overrides(nlohmann::json& config, std::string_view overrides,
                                         const std::string& source) {
  nlohmann::json changes = parse_json_object(overrides, "--json-model-override-args",
                                             R"(quote it like '{"num_hidden_layers": 5}')");
  if (ConfigKeys(config, source).has(kTextSection)) {
    unwrap_text_model(config, source);
    unwrap_text_model(changes, "--json-model-override-args");
  }
  std::vector<std::string> new_keys;
  for (const auto& [key, value] : changes.items()) {
    if (!config.contains(key) && !value.is_null()) new_keys.push_back(key);
  }
  // A file may say the same thing in two ways, and an override of either must win.
  constexpr std::pair<const char*, const char*> kHiddenBy[] = {
      {"first_k_dense_replace", "mlp_layer_types"},
      {"moe_layer_freq", "mlp_layer_types"},
      {"index_topk_pattern", "indexer_types"},
      {"index_topk_freq", "indexer_types"},
      {"index_topk_freq", "index_topk_pattern"},
      {"index_skip_topk_offset", "indexer_types"},
      {"index_skip_topk_offset", "index_topk_pattern"},
      {"num_local_experts", "num_experts"},
      {"compress_ratios", "layer_types"},
      {"full_attention_interval", "layer_types"},
      {"num_hash_layers", "mlp_layer_types"},
      {"quantization_config", "compression_config"}};
  for (const auto& [key, other] : kHiddenBy) {
    if (changes.contains(key)) config.erase(other);
  }
  merge_rope_settings(config, changes, source);
  config.update(changes);
  return new_keys;
}

void refuse_unread_overrides(const std::vector<std::string>& new_keys, const ConfigKeys& keys,
                             const std::string& model_type) {
  std::set<std::string> known = keys.asked();
  known.insert(
      {"rope_theta", "rope_scaling", "partial_rotary_factor", "original_max_position_embeddings"});
  // These change nothing in the arithmetic.
  known.insert({"bos_token_id", "pad_token_id", "torch_dtype", "dtype", "use_cache"});
  for (const std::string& key : new_keys) {
    if (known.contains(key)) continue;
    const std::string_view closest = closest_name(key, known, key.size() / 4 + 1);
    throw invalid(
        fmt::format("--json-model-override-args sets {:?}, which a {} model does not read", key,
                    model_type),
        closest.empty() ? "leave it out" : fmt::format("did you mean {}?", closest));
  }
}

}  // namespace shoal
