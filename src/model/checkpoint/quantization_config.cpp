// Reads each method's description of a checkpoint.

#include <fmt/ranges.h>

#include <algorithm>
#include <regex>
#include <utility>

#include "base/files.h"
#include "base/json_file.h"
#include "model/checkpoint/quantization.h"

namespace shoal {
namespace {

constexpr const char* kRemedy =
    "serve the model's BF16 or block-FP8 release; on a CPU, --quantization makes it smaller";
constexpr size_t kLongestPattern = 1024;

void require(const ConfigKeys& keys, const std::string& key, const std::string& value) {
  if (keys.text(key, value) != value) {
    throw keys.wrong(key, fmt::format("only {} is supported", value), kRemedy);
  }
}

void require_fp8_blocks(const ConfigKeys& keys, const std::string& key) {
  if (keys.integers(key) != std::vector{kFp8Block, kFp8Block})
    throw keys.wrong(key, "only [128, 128] is supported, and [32, 32] with ue8m0 scales", kRemedy);
}

std::vector<std::string> read_modules(const ConfigKeys& keys, const std::string& key) {
  std::vector<std::string> entries = keys.texts(key);
  for (const std::string& entry : entries) {
    if (entry.size() > kLongestPattern) {
      throw keys.wrong(key, fmt::format("an entry may have at most {} bytes", kLongestPattern));
    }
    try {
      matches_pattern("", entry);
    } catch (const std::regex_error&) {
      throw keys.wrong(key, fmt::format("{:?} is no ECMAScript pattern", entry));
    }
  }
  return entries;
}

Quantization read_fp8(const ConfigKeys& keys) {
  if (keys.text("fmt", "") != "float8_e4m3fn") require(keys, "fmt", "e4m3");
  require(keys, "activation_scheme", "dynamic");
  Quantization fp8{.method = "fp8", .stored = WeightFormat::kTileFp8};
  const std::string scales = keys.text("scale_fmt", "float");
  const int64_t tile = group_columns(fp8.stored);
  if (scales != "ue8m0" || keys.integers("weight_block_size") != std::vector{tile, tile}) {
    require_fp8_blocks(keys, "weight_block_size");
    fp8.stored = WeightFormat::kBlockFp8;
  }
  fp8.block = group_columns(fp8.stored);
  if (scales != "ue8m0" && !scales.starts_with("float")) {
    throw keys.wrong("scale_fmt", "only float and ue8m0 are supported", kRemedy);
  }
  fp8.power_of_two_scales = scales == "ue8m0";
  fp8.exceptions =
      keys.texts(keys.has("ignored_layers") ? "ignored_layers" : "modules_to_not_convert");
  return fp8;
}

// DeepSeek-V4 names its experts' format outside the section, and V4.1 inside. NVIDIA's conversion
// adds to both.
void read_fp4_experts(const ConfigKeys& config, const ConfigKeys& keys, Quantization& fp8) {
  if (config.text("expert_dtype", keys.text("expert_dtype", "")) == "fp4")
    fp8.experts = WeightFormat::kMxfp4;
  if (!keys.has("moe_quant_algo")) return;
  require(keys, "moe_quant_algo", "NVFP4");
  fp8.unconverted = keys.texts("ignore");
  fp8.unconverted_format = fp8.experts.value_or(fp8.stored);
  fp8.experts = WeightFormat::kNvfp4;
}

// Routed experts are INT4, and the rest is block FP8. Its scales for activations are not used.
Quantization read_w4afp8(const ConfigKeys& keys) {
  if (keys.size("group_size", kFp8Block) != kFp8Block)
    throw keys.wrong("group_size", "only 128 is supported", kRemedy);
  return {.method = "w4afp8",
          .stored = WeightFormat::kBlockFp8,
          .experts = WeightFormat::kInt4,
          .group = kFp8Block,
          .block = kFp8Block,
          .exceptions = keys.texts("ignored_layers")};
}

// TensorRT-LLM describes W4AFP8 as a mixture, mostly with no list of layers.
Quantization read_mixed_precision(const ConfigKeys& keys) {
  if (const auto layers = keys.section("quantized_layers")) {
    for (const std::string& name : layers->names()) {
      const auto layer = layers->section(name);
      const std::string algorithm = layer ? layer->text("quant_algo", "") : "";
      if (algorithm != "W4A8_AWQ" && algorithm != "FP8_BLOCK_SCALES")
        throw layers->wrong(name, "the only mixture that is supported is W4AFP8", kRemedy);
    }
  }
  return read_w4afp8(keys);
}

// Its scales for activations and for the KV cache are not used.
Quantization read_modelopt(const ConfigKeys& top) {
  const ConfigKeys keys = top.section("quantization").value_or(top);
  const std::string algorithm = keys.text("quant_algo");
  if (algorithm == "MIXED_PRECISION") return read_mixed_precision(keys);
  Quantization read{.method = "modelopt_fp8", .stored = WeightFormat::kBlockFp8, .one_scale = true};
  if (algorithm == "NVFP4" || algorithm == "W4A16_NVFP4") {
    constexpr int64_t kGroup = group_columns(WeightFormat::kNvfp4);
    if (keys.size("group_size", kGroup) != kGroup)
      throw keys.wrong("group_size", "only 16 is supported", kRemedy);
    read = {.method = "modelopt_fp4", .stored = WeightFormat::kNvfp4, .block = kGroup};
  } else if (algorithm != "FP8") {
    throw keys.wrong("quant_algo", "only NVFP4, W4A16_NVFP4, FP8 and MIXED_PRECISION are supported",
                     kRemedy);
  }
  read.exceptions = keys.texts(keys.has("ignore") ? "ignore" : "exclude_modules");
  return read;
}

ConfigKeys only_group(const ConfigKeys& keys) {
  const auto groups = keys.section("config_groups");
  const std::vector<std::string> names = groups ? groups->names() : std::vector<std::string>{};
  const auto group = names.size() == 1 ? groups->section(names[0]) : std::nullopt;
  if (!group) throw keys.wrong("config_groups", "it must hold exactly one group", kRemedy);
  return *group;
}

Quantization compressed_integers(const ConfigKeys& keys, const ConfigKeys& weights, int64_t bits) {
  require(keys, "format", bits == 4 ? "pack-quantized" : "int-quantized");
  Quantization integers{.stored = bits == 4 ? WeightFormat::kInt4 : WeightFormat::kInt8,
                        .block = 8 / bits};
  if (weights.text("strategy", "channel") == "channel") return integers;
  require(weights, "strategy", "group");
  integers.block = integers.group = weights.size("group_size");
  if (const int64_t least = group_columns(integers.stored); integers.block % least != 0) {
    throw weights.wrong("group_size", fmt::format("must be a multiple of {}", least), kRemedy);
  }
  return integers;
}

Quantization compressed_fp4(const ConfigKeys& keys, const ConfigKeys& weights) {
  const int64_t group = weights.size("group_size");
  if (group != 16 && group != 32) throw weights.wrong("group_size", "must be 16 or 32", kRemedy);
  require(keys, "format", group == 16 ? "nvfp4-pack-quantized" : "mxfp4-pack-quantized");
  return {.stored = group == 16 ? WeightFormat::kNvfp4 : WeightFormat::kMxfp4, .block = group};
}

Quantization compressed_fp8(const ConfigKeys& keys, const ConfigKeys& weights) {
  const std::string strategy = weights.text("strategy", "tensor");
  if (strategy != "tensor" && strategy != "channel" && strategy != "block")
    throw weights.wrong("strategy", "FP8 must have tensor, channel or block", kRemedy);
  // The two differ only in whether activations are quantised.
  if (keys.text("format", "") != "naive-quantized") require(keys, "format", "float-quantized");
  if (strategy == "channel") return {.stored = WeightFormat::kRowFp8};
  if (strategy == "tensor") return {.stored = WeightFormat::kBlockFp8, .one_scale = true};
  require_fp8_blocks(weights, "block_structure");
  return {.stored = WeightFormat::kBlockFp8, .block = kFp8Block};
}

// Whatever the checkpoint says of activations, they are rounded by their own range.
Quantization read_compressed_tensors(const ConfigKeys& keys) {
  const ConfigKeys group = only_group(keys);
  const auto weights = group.section("weights");
  if (!weights) throw group.wrong("weights", "it must describe them", kRemedy);
  const bool floats = weights->text("type", "int") == "float";
  if (!floats) require(*weights, "type", "int");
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
  Quantization read = !floats     ? compressed_integers(keys, *weights, bits)
                      : bits == 4 ? compressed_fp4(keys, *weights)
                                  : compressed_fp8(keys, *weights);
  read.method = "compressed-tensors";
  read.has_patterns = true;
  read.targets = read_modules(group, "targets");
  read.exceptions = read_modules(keys, "ignore");
  return read;
}

struct Method {
  std::string_view name;
  Quantization (*read)(const ConfigKeys& keys);
};

// By quant_method.
constexpr Method kMethods[] = {{"fp8", read_fp8},
                               {"compressed-tensors", read_compressed_tensors},
                               {"w4afp8", read_w4afp8},
                               {"modelopt", read_modelopt},
                               {"modelopt_fp4", read_modelopt},
                               {"modelopt_fp8", read_modelopt}};

}  // namespace

Quantization read_quantization(const ConfigKeys& config, const std::vector<std::string>& unlisted) {
  // The second is the name that compressed-tensors first used.
  const auto keys = config.section(config.has("quantization_config") ? "quantization_config"
                                                                     : "compression_config");
  if (!keys) return {.exceptions = unlisted};
  const std::string name = keys->text("quant_method", keys->has("quant_algo") ? "modelopt" : "fp8");
  std::vector<std::string_view> known;
  for (const Method& method : kMethods) {
    known.push_back(method.name);
    if (name != method.name) continue;
    Quantization read = method.read(*keys);
    if (name == "fp8") read_fp4_experts(config, *keys, read);
    if (!read.has_patterns)
      read.exceptions.insert(read.exceptions.end(), unlisted.begin(), unlisted.end());
    return read;
  }
  throw keys->wrong("quant_method", fmt::format("only {} are supported", fmt::join(known, ", ")),
                    kRemedy);
}

void read_side_quantization(const std::filesystem::path& folder, Quantization& quantization) {
  if (const std::filesystem::path file = folder / "hf_quant_config.json"; exists(file)) {
    const nlohmann::json object =
        parse_json_object(read_file(file), file.string(), "download it again");
    const ConfigKeys top(object, file.string());
    if (top.section("quantization").value_or(top).has("quant_algo")) {
      Quantization read = read_modelopt(top);
      std::ranges::copy(quantization.exceptions, std::back_inserter(read.exceptions));
      read.aliases = quantization.aliases;
      quantization = std::move(read);
      return;
    }
  }
  for (const char* name : {"quantize_config.json", "quant_config.json"}) {
    if (!exists(folder / name)) continue;
    throw invalid(fmt::format("{} describes GPTQ or AWQ weights, which are not supported",
                              (folder / name).string()),
                  "serve the model's BF16 or block-FP8 release");
  }
}

}  // namespace shoal
