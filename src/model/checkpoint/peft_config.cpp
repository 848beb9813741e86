#include "model/checkpoint/peft_config.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <sstream>

#include "base/files.h"
#include "base/json_file.h"
#include "base/split.h"
#include "model/checkpoint/peft_names.h"

namespace shoal {
namespace {

constexpr const char* kMergeRemedy =
    "merge the adapter into the model with merge_and_unload(), and serve that";
constexpr size_t kLongestOverride = 512;
constexpr int64_t kUsualRank = 8;  // PEFT's default, for alpha too.

// The options that are read here, or that steer only training, or only which modules have tensors.
// Any other that is set may change the result, and so is refused.
constexpr std::string_view kHarmless =
    "peft_type peft_version task_type auto_mapping base_model_name_or_path revision inference_mode "
    "r lora_alpha use_rslora rank_pattern alpha_pattern target_modules exclude_modules "
    "target_parameters layers_to_transform layers_pattern lora_dropout init_lora_weights "
    "eva_config corda_config loftq_config lora_ga_config megatron_core qalora_group_size "
    "runtime_config ensure_weight_tying velora_config lora_dtype lorap_lr_ratio lorap_emb_lr "
    "unsloth_fixed";

bool is_set(const nlohmann::json& value) {
  if (const auto* text = value.get_ptr<const std::string*>())
    return !text->empty() && *text != "none";
  return !value.empty() && value != false;
}

void refuse_unbuilt(const nlohmann::json& object, const ConfigKeys& keys,
                    const std::string& source) {
  if (keys.text("peft_type", "LORA") != "LORA")
    throw keys.wrong("peft_type", "only LORA is built", kMergeRemedy);
  const std::vector<std::string_view> harmless = split(kHarmless, ' ');
  std::vector<std::string> unbuilt;
  for (const auto& [key, value] : object.items()) {
    if (is_set(value) && std::ranges::count(harmless, key) == 0) unbuilt.push_back(key);
  }
  if (!unbuilt.empty()) {
    throw invalid(fmt::format("{} sets {:.300}, which Shoal does not support", source,
                              fmt::to_string(fmt::join(unbuilt, ", "))),
                  fmt::format("delete any such key that is only a note, or else {}", kMergeRemedy));
  }
  const nlohmann::json start = object.value("init_lora_weights", nlohmann::json());
  if (start.is_string() && start != "gaussian" && start != "eva" && start != "orthogonal") {
    throw keys.wrong("init_lora_weights", "that changes the base model's weights too",
                     "save the adapter with path_initial_model_for_weight_conversion, or merge it "
                     "into the model");
  }
}

bool ends_with_parts(const std::string& name, const std::string& ending) {
  return name == ending || (name.ends_with(ending) && name[name.size() - ending.size() - 1] == '.');
}

std::pair<int, int> major_and_minor(const std::string& version) {
  std::pair<int, int> numbers{};
  char dot = 0;
  std::istringstream(version) >> numbers.first >> dot >> numbers.second;
  return numbers;
}

}  // namespace

PeftConfig::PeftConfig(const std::filesystem::path& file) {
  const nlohmann::json object = parse_json_object(read_file(file), file, "save the adapter again");
  const ConfigKeys keys(object, file);
  refuse_unbuilt(object, keys, file);
  rank_ = keys.size("r", kUsualRank);
  alpha_ = keys.number("lora_alpha").value_or(kUsualRank);
  is_stabilized_ = keys.flag("use_rslora", false);
  if (object.value("target_modules", nlohmann::json()).is_array())
    modules_ = keys.texts("target_modules");
  layers_ = keys.integers("layers_to_transform");
  parameters_ = keys.texts("target_parameters");
  knows_stacked_experts_ = major_and_minor(keys.text("peft_version", "0.0")) >= std::pair(0, 19);

  for (const auto& [key, overrides] :
       {std::pair("rank_pattern", &ranks_), {"alpha_pattern", &alphas_}}) {
    const std::optional<ConfigKeys> section = keys.section(key);
    if (!section) continue;
    for (const std::string& ending : section->names()) {
      if (!section->has(ending)) continue;
      const double value = overrides == &ranks_ ? static_cast<double>(section->size(ending))
                                                : *section->number(ending);
      Override& added = overrides->emplace_back(ending, std::nullopt, value);
      if (ending.size() > kLongestOverride) throw section->wrong(ending, "its pattern is too long");
      if (ending.find_first_of("^$*+?|\\([{") == std::string::npos) continue;
      try {
        added.pattern.emplace(fmt::format(R"((.*\.)?({}))", ending));
      } catch (const std::regex_error&) {
        throw section->wrong(ending, "its key is no regular expression", "name the module");
      }
    }
  }
}

double PeftConfig::look_up(const std::vector<Override>& overrides, const std::string& name,
                           double usual) {
  const auto found = std::ranges::find_if(overrides, [&](const Override& candidate) {
    return candidate.pattern ? std::regex_match(name, *candidate.pattern)
                             : ends_with_parts(name, candidate.ending);
  });
  return found != overrides.end() ? found->value : usual;
}

bool PeftConfig::leaves_out(const std::string& name, int64_t layer) const {
  if (targets_parameter(name + ".weight") || std::ranges::count(modules_, name) > 0) return false;
  if (!layers_.empty() && std::ranges::count(layers_, layer) == 0) return true;
  const auto last_part = [](const std::string& whole) {
    return common_spelling(whole.substr(whole.rfind('.') + 1));
  };
  return !modules_.empty() && std::ranges::count(modules_, last_part(name), last_part) == 0;
}

bool PeftConfig::targets_parameter(const std::string& name) const {
  return std::ranges::any_of(
      parameters_, [&](const std::string& ending) { return ends_with_parts(name, ending); });
}

int64_t PeftConfig::rank_of(const std::string& name) const {
  return static_cast<int64_t>(look_up(ranks_, name, static_cast<double>(rank_)));
}

double PeftConfig::scale_of(const std::string& name) const {
  const auto rank = static_cast<double>(rank_of(name));
  return look_up(alphas_, name, alpha_) / (is_stabilized_ ? std::sqrt(rank) : rank);
}

}  // namespace shoal
