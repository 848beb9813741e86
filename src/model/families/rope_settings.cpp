#include "model/families/rope_settings.h"

#include <array>

#include "base/json_file.h"
#include "base/spelling.h"

namespace shoal {
namespace {

using nlohmann::json;
using Scaling = RopeConfig::Scaling;

constexpr const char* kSection = "rope_parameters";
constexpr const char* kOriginalLength = "original_max_position_embeddings";
constexpr const char* kRotatedShare = "partial_rotary_factor";
constexpr std::array kKnownKeys{"rope_type", "rope_theta", kRotatedShare, "factor", kOriginalLength,
                                "low_freq_factor", "high_freq_factor", "beta_fast", "beta_slow",
                                "mscale", "mscale_all_dim", "attention_factor", "attn_factor",
                                "extrapolation_factor", "truncate", "finetuned",
                                // These two concern images alone.
                                "mrope_section", "mrope_interleaved"};

// Transformers saves DeepSeek-V4's as two sections. The published form has the scaling once, since
// only layers that pool apply it, and has their theta apart.
json published_form(json section, json& object, const ConfigKeys& keys) {
  const auto plain = keys.section("main");
  const bool has_scaled = keys.section("compress").has_value();
  if (!plain && !has_scaled) return section;
  json scaled = has_scaled ? std::move(section["compress"]) : json::object();
  if (scaled.contains("rope_theta")) object["compress_rope_theta"] = scaled["rope_theta"];
  scaled.erase("rope_theta");
  if (!plain) return scaled;
  if (plain->text("rope_type", "default") != "default")
    throw plain->wrong("rope_type", "only default is supported");
  scaled["rope_theta"] = section["main"]["rope_theta"];
  return scaled;
}

// Takes RoPE's settings out of a config or of its overrides, with transformers' precedence.
json take_settings(json& object, const std::string& source) {
  const ConfigKeys keys(object, source);
  json settings = json::object();
  for (const char* key : {"rope_theta", kRotatedShare}) {
    if (keys.has(key)) settings[key] = object[key];
  }
  for (const char* key : {kSection, "rope_scaling"}) {
    const auto found = keys.section(key);
    if (!found) continue;
    json section = published_form(object[key], object, *found);
    if (section.contains("type") && section["rope_type"].is_null())
      section["rope_type"] = section["type"];
    section.erase("type");
    if (section["rope_theta"].is_null()) section.erase("rope_theta");
    settings.update(section);
  }
  if (keys.has(kOriginalLength)) settings[kOriginalLength] = object[kOriginalLength];
  for (const char* key : {"rope_theta", kRotatedShare, kSection, "rope_scaling", kOriginalLength}) {
    object.erase(key);
  }
  return settings;
}

// What the cosines and sines are multiplied by. "attn_factor" is SGLang's, and comes on top.
double yarn_amplitude(const ConfigKeys& keys, const RopeConfig& rope, bool enlarges) {
  const double usual =
      rope.mscale == 0 || rope.mscale_all_dim == 0
          ? rope.yarn_magnitude(1)
          : rope.yarn_magnitude(rope.mscale) / rope.yarn_magnitude(rope.mscale_all_dim);
  return keys.positive("attention_factor", enlarges ? usual : 1) * keys.positive("attn_factor", 1);
}

void require_one(const ConfigKeys& keys, const char* key) {
  if (keys.number(key).value_or(1) != 1) throw keys.wrong(key, "only 1 is supported");
}

void check_keys(const ConfigKeys& keys) {
  for (const std::string& key : keys.names()) {
    const std::string_view known = closest_name(key, kKnownKeys, 3);
    if (known == key || !keys.has(key)) continue;
    throw keys.wrong(key, "that setting of RoPE is not supported",
                     known.empty()
                         ? "to serve without it, set it to null with --json-model-override-args"
                         : fmt::format("did you mean {}?", known));
  }
  require_one(keys, "extrapolation_factor");
}

}  // namespace

void merge_rope_settings(json& config, json& overrides, const std::string& source) {
  json settings = take_settings(config, source);
  const auto clears = [&](const char* key) {
    return overrides.contains(key) && overrides[key].is_null();
  };
  if (clears(kSection) || clears("rope_scaling")) {
    settings = {{"rope_theta", settings["rope_theta"]}, {kRotatedShare, settings[kRotatedShare]}};
  }
  const json changes = take_settings(overrides, "--json-model-override-args");
  // A factor is no use without a type of scaling, so one that comes alone must find one.
  const bool needs_type = changes.contains("factor") && !changes.contains("rope_type");
  if (needs_type && settings["rope_type"] == "default") settings.erase("rope_type");
  settings.update(changes);
  config[kSection] = std::move(settings);
}

void refuse_partial_rope(const ConfigKeys& config) {
  require_one(config.section(kSection).value(), kRotatedShare);
}

int64_t read_rotated_width(const ConfigKeys& config, int64_t head_dim, const char* key,
                           int64_t usual) {
  const auto fits = [&](int64_t width) { return width > 0 && width <= head_dim && width % 2 == 0; };
  const std::string rule =
      fmt::format("RoPE must turn an even number of a head's {} values", head_dim);
  const int64_t listed = config.size(key, usual);
  if (!fits(listed)) throw config.wrong(key, rule);
  const ConfigKeys keys = config.section(kSection).value();
  if (!keys.has(kRotatedShare)) return listed;
  const double share = std::min(keys.positive(kRotatedShare), 2.0);
  const auto width = static_cast<int64_t>(share * static_cast<double>(head_dim));
  if (!fits(width)) throw keys.wrong(kRotatedShare, rule);
  // Transformers goes by the factor, and SGLang by the count.
  if (config.has(key) && width != listed) {
    throw config.wrong(key, fmt::format("{} makes it {}", kRotatedShare, width));
  }
  return width;
}

RopeConfig read_rope(const ConfigKeys& config, int64_t max_positions, double usual_theta,
                     bool enlarges) {
  const ConfigKeys keys = config.section(kSection).value();
  check_keys(keys);
  RopeConfig rope;
  rope.theta = keys.positive("rope_theta", usual_theta);
  if (!keys.has("rope_type") && keys.number("factor").value_or(1) != 1) {
    throw keys.wrong("rope_type", "a factor needs one: linear, llama3 or yarn");
  }
  const std::string type = keys.text("rope_type", "default");
  if (type == "default") return rope;
  if (type == "linear") {
    rope.scaling = Scaling::kLinear;
  } else if (type == "llama3") {
    rope.scaling = Scaling::kLlama3;
    rope.low_frequency_factor = keys.positive("low_freq_factor");
    rope.high_frequency_factor = keys.positive("high_freq_factor");
    if (rope.high_frequency_factor <= rope.low_frequency_factor) {
      throw keys.wrong("high_freq_factor", "must be above low_freq_factor");
    }
  } else if (type == "yarn" || type == "deepseek_yarn") {
    rope.scaling = Scaling::kYarn;
    rope.beta_fast = keys.positive("beta_fast", rope.beta_fast);
    rope.beta_slow = keys.positive("beta_slow", rope.beta_slow);
    rope.mscale = keys.number("mscale").value_or(0);
    rope.truncate = keys.flag("truncate", true);
  } else {
    throw keys.wrong("rope_type", "only default, linear, llama3 and yarn are supported");
  }
  rope.factor = keys.positive("factor");
  rope.original_length = keys.size(kOriginalLength, max_positions);
  rope.mscale_all_dim = keys.number("mscale_all_dim").value_or(0);
  if (rope.scaling == Scaling::kYarn) rope.attention_factor = yarn_amplitude(keys, rope, enlarges);
  return rope;
}

}  // namespace shoal
