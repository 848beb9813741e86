#include "model/checkpoint/quantization.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <regex>
#include <utility>

#include "base/files.h"
#include "base/json_file.h"
#include "base/number_formats.h"

namespace shoal {
namespace {

constexpr const char* kRemedy =
    "serve the model's BF16 or block-FP8 release; on a CPU, --quantization makes it smaller";
constexpr std::string_view kPatternMark = "re:";
constexpr size_t kLongestPattern = 1024;

void require(const ConfigKeys& keys, const std::string& key, const std::string& value) {
  if (keys.text(key, value) != value) {
    throw keys.wrong(key, fmt::format("only {} is supported", value), kRemedy);
  }
}

// FP8's lists match whole dotted parts: "mlp.gate" is not "mlp.gate_proj".
bool has_parts(std::string_view module, const std::string& entry) {
  const size_t at = module.find(entry);
  const size_t end = at + entry.size();
  return at != std::string_view::npos && (at == 0 || module[at - 1] == '.') &&
         (end == module.size() || module[end] == '.');
}

// Those of compressed-tensors hold names, a class, and patterns for the start of a name.
bool matches(const std::string& module, const std::string& entry) {
  if (!entry.starts_with(kPatternMark)) return entry == module || entry == "Linear";
  return std::regex_search(module, std::regex(entry.substr(kPatternMark.size())),
                           std::regex_constants::match_continuous);
}

std::vector<std::string> read_modules(const ConfigKeys& keys, const std::string& key) {
  std::vector<std::string> entries = keys.texts(key);
  for (const std::string& entry : entries) {
    if (entry.size() > kLongestPattern) {
      throw keys.wrong(key, fmt::format("an entry may have at most {} bytes", kLongestPattern));
    }
    try {
      matches("", entry);
    } catch (const std::regex_error&) {
      throw keys.wrong(key, fmt::format("{:?} is no ECMAScript pattern", entry));
    }
  }
  return entries;
}

Quantization read_fp8(const ConfigKeys& keys) {
  require(keys, "fmt", "e4m3");
  require(keys, "activation_scheme", "dynamic");
  if (keys.integers("weight_block_size") != std::vector{kFp8Block, kFp8Block}) {
    throw keys.wrong("weight_block_size", "only [128, 128] is supported", kRemedy);
  }
  Quantization fp8{.stored = WeightFormat::kBlockFp8, .block = kFp8Block};
  const std::string scales = keys.text("scale_fmt", "float");
  if (scales != "ue8m0" && !scales.starts_with("float")) {
    throw keys.wrong("scale_fmt", "only float and ue8m0 are supported", kRemedy);
  }
  fp8.power_of_two_scales = scales == "ue8m0";
  fp8.exceptions =
      keys.texts(keys.has("ignored_layers") ? "ignored_layers" : "modules_to_not_convert");
  return fp8;
}

ConfigKeys only_group(const ConfigKeys& keys) {
  const auto groups = keys.section("config_groups");
  const std::vector<std::string> names = groups ? groups->names() : std::vector<std::string>{};
  const auto group = names.size() == 1 ? groups->section(names[0]) : std::nullopt;
  if (!group) throw keys.wrong("config_groups", "it must hold exactly one group", kRemedy);
  return *group;
}

// Whatever the checkpoint says of activations, they are rounded by their own range.
Quantization read_compressed_tensors(const ConfigKeys& keys) {
  const ConfigKeys group = only_group(keys);
  const auto weights = group.section("weights");
  if (!weights) throw group.wrong("weights", "it must describe them", kRemedy);
  require(*weights, "type", "int");
  if (!weights->flag("symmetric", true)) {
    throw weights->wrong("symmetric", "zero points are not supported", kRemedy);
  }
  if (const std::string order = weights->text("actorder", "");
      order == "group" || order == "dynamic") {
    throw weights->wrong("actorder", "groups must be of adjacent columns", kRemedy);
  }
  for (const char* key : {"sparsity_config", "transform_config"}) {
    const auto section = keys.section(key);
    if (section && !section->names().empty() && section->text("format", "") != "dense") {
      throw keys.wrong(key, "that is not supported", kRemedy);
    }
  }

  const int64_t bits = weights->size("num_bits");
  if (bits != 4 && bits != 8) throw weights->wrong("num_bits", "must be 4 or 8", kRemedy);
  Quantization integers{.stored = bits == 4 ? WeightFormat::kInt4 : WeightFormat::kInt8,
                        .block = 8 / bits,
                        .has_patterns = true};
  require(keys, "format", bits == 4 ? "pack-quantized" : "int-quantized");
  if (weights->text("strategy", "channel") != "channel") {
    require(*weights, "strategy", "group");
    integers.block = integers.group = weights->size("group_size");
    if (const int64_t least = group_columns(integers.stored); integers.block % least != 0) {
      throw weights->wrong("group_size", fmt::format("must be a multiple of {}", least), kRemedy);
    }
  }
  integers.targets = read_modules(group, "targets");
  integers.exceptions = read_modules(keys, "ignore");
  return integers;
}

struct Method {
  std::string_view name;
  Quantization (*read)(const ConfigKeys& keys);
};

constexpr Method kMethods[] = {{"fp8", read_fp8}, {"compressed-tensors", read_compressed_tensors}};

constexpr TensorCoding kCodings[] = {{WeightFormat::kInt4, "_packed", "I32", 8, "_scale"},
                                     {WeightFormat::kInt8, "", "I8", 1, "_scale"},
                                     {WeightFormat::kBlockFp8, "", "F8_E4M3", 1, "_scale_inv"}};

// The values of --quantization that round weights at load.
constexpr std::pair<std::string_view, WeightFormat> kConversions[] = {
    {"w8a8_int8", WeightFormat::kInt8}, {"int4", WeightFormat::kInt4}};

}  // namespace

std::span<const TensorCoding> tensor_codings() { return kCodings; }

WeightFormat Quantization::stored_format(const std::string& module) const {
  const auto any = [&](const std::vector<std::string>& entries, const auto& test) {
    return std::ranges::any_of(spellings_of(module, aliases), [&](const std::string& name) {
      return std::ranges::any_of(entries, [&](const auto& entry) { return test(name, entry); });
    });
  };
  const bool quantized = has_patterns ? any(targets, matches) && !any(exceptions, matches)
                                      : !any(exceptions, has_parts);
  return quantized ? stored : WeightFormat::kBF16;
}

WeightFormat Quantization::format_of(const std::vector<std::string>& modules) const {
  if (!is_integer(stored)) return at_load.value_or(stored_format(modules[0]));
  const auto coded = std::ranges::count_if(
      modules, [&](const std::string& module) { return stored_format(module) == stored; });
  if (coded == std::ssize(modules)) return stored;
  return coded == 0 ? at_load.value_or(WeightFormat::kBF16) : WeightFormat::kInt8;
}

void Quantization::apply_flag(const std::string& wanted) {
  for (const auto& [name, format] : kConversions) {
    if (wanted == name) at_load = format;
  }
  if (wanted == method || std::ranges::count(kMethods, wanted, &Method::name) == 0) return;
  throw invalid(fmt::format("--quantization {} was given, and the checkpoint is {}", wanted,
                            format_name(stored)),
                "drop the flag: only w8a8_int8 and int4 convert weights");
}

std::string Quantization::flag() const {
  for (const auto& [name, format] : kConversions) {
    if (at_load == format) return std::string(name);
  }
  return method;
}

Quantization read_quantization(const ConfigKeys& config, const std::vector<std::string>& unlisted) {
  // The second is the name that compressed-tensors first used.
  const auto keys = config.section(config.has("quantization_config") ? "quantization_config"
                                                                     : "compression_config");
  if (!keys) return {};
  const std::string name = keys->text("quant_method", "fp8");
  std::vector<std::string_view> known;
  for (const Method& method : kMethods) {
    known.push_back(method.name);
    if (name != method.name) continue;
    Quantization read = method.read(*keys);
    read.method = name;
    if (!read.has_patterns)
      read.exceptions.insert(read.exceptions.end(), unlisted.begin(), unlisted.end());
    return read;
  }
  throw keys->wrong("quant_method", fmt::format("only {} are supported", fmt::join(known, " and ")),
                    kRemedy);
}

void refuse_side_quantization(const std::filesystem::path& folder) {
  constexpr const char* kSideRemedy = "serve the model's BF16 or block-FP8 release";
  if (const std::filesystem::path file = folder / "hf_quant_config.json"; exists(file)) {
    const nlohmann::json object =
        parse_json_object(read_file(file), file.string(), "download it again");
    const ConfigKeys top(object, file.string());
    const ConfigKeys keys = top.section("quantization").value_or(top);
    if (keys.has("quant_algo"))
      throw keys.wrong("quant_algo", "that format is not supported", kSideRemedy);
  }
  for (const char* name : {"quantize_config.json", "quant_config.json"}) {
    if (!exists(folder / name)) continue;
    throw invalid(fmt::format("{} describes GPTQ or AWQ weights, which are not supported",
                              (folder / name).string()),
                  kSideRemedy);
  }
}

}  // namespace shoal
