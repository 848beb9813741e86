#include "model/checkpoint/peft_files.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/sha256.h"
#include "model/checkpoint/peft_names.h"

namespace shoal {
namespace {

namespace fs = std::filesystem;

constexpr size_t kLongestName = 256;

fs::path file_in(const fs::path& folder, const char* name) {
  std::error_code error;
  if (exists(folder / name, error)) return folder / name;
  std::string remedy = "give the folder that PEFT's save_pretrained() wrote";
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    if (exists(entry.path() / name, error))
      remedy = "give a folder within it, such as " + entry.path().string();
  }
  if (exists(folder / "adapter_model.bin", error))
    remedy = "save the adapter with safe_serialization=True";
  throw invalid(fmt::format("{} has no {}", folder.string(), name), remedy);
}

bool is_for_images(const std::string& name) {
  constexpr std::array kTowers{"visual.", "vision_tower.", "vision_model.", "mm_projector."};
  return std::ranges::any_of(
      kTowers, [&](const char* part) { return name.find(part) != std::string::npos; });
}

}  // namespace

PeftFiles::PeftFiles(const fs::path& folder)
    : config_(file_in(folder, kPeftConfigName)),
      tensors_(Safetensors::OneFile{file_in(folder, kPeftWeightsName)}) {
  // The module, its layer, the name within that, and the factor. The wrapper of one stacked tensor
  // may lie around that of the other, which is then its base_layer.
  static const std::regex kFactor(
      R"((?:base_model\.model\.)?((?:.*\.)?layers\.(\d{1,6})\.(.+?))(\.base_layer)?\.lora_([AB])(?:\.default)?\.weight)");
  static const std::regex kExpert(R"((.*\.experts)\.(\d{1,6})(\..+))");
  const std::string source = folder / kPeftWeightsName;
  std::map<std::string, PeftPair> found;
  for (const std::string& name : tensors_.names()) {
    if (is_for_images(name)) continue;
    std::smatch parts;
    if (name.size() > kLongestName || !std::regex_match(name, parts, kFactor)) {
      throw invalid(
          fmt::format("{} holds {:.256}, and only LoRA on the layers' projections is supported",
                      source, name),
          "train without lm_head and embed_tokens, or merge the adapter into the model");
    }
    PeftPair& pair = found[parts.str(1) + parts.str(4)];
    pair.name = parts[1];
    pair.layer = std::stoll(parts[2]);
    pair.module = common_spelling(parts.str(3));
    if (std::smatch within; std::regex_match(pair.module, within, kExpert)) {
      pair.expert = std::stoll(within[2]);
      pair.module = within.str(1) + within.str(3);
    }
    const StoredTensor& tensor = (parts[5] == "A" ? pair.a : pair.b) = tensors_.tensor(name);
    if (tensor.shape.size() != 2 || tensor.bytes == 0 || tensor.integer_bytes > 0 ||
        tensor.type == DType::kFp8) {
      throw invalid(
          fmt::format("{}: {} is {} of shape {}", source, name, tensor.type_name, tensor.shape),
          "save LoRA's factors as whole matrices, in FP32, FP16 or BF16");
    }
  }
  for (auto& [key, pair] : found) {
    if (pair.a.file == nullptr || pair.b.file == nullptr || pair.a.shape[0] != pair.b.shape[1]) {
      throw invalid(fmt::format("{} has no lora_A and lora_B of one rank for {}", source, key),
                    "save the adapter again");
    }
    if (!pair.is_stacked() && config_.leaves_out(pair.name, pair.layer)) {
      throw invalid(
          fmt::format("{} has factors for {}, which {} leaves out", source, key, kPeftConfigName),
          "use the two files that were saved together");
    }
    pairs_.push_back(std::move(pair));
  }
  if (pairs_.empty())
    throw invalid(source + " has no tensor for the language model",
                  "save the adapter again, with its weights gathered");
}

int64_t rank_multiple(std::string_view module) {
  return module.ends_with(".experts.gate_proj") || module.ends_with(".experts.up_proj") ? 2 : 1;
}

int64_t PeftFiles::needed_rank() const {
  int64_t rank = 1;
  for (const PeftPair& pair : pairs_) {
    rank = std::max(rank, !pair.is_stacked()
                              ? pair.a.shape[0]
                              : std::max(ceil_div(config_.rank_of(pair.name + ".gate_up_proj"), 2),
                                         config_.rank_of(pair.name + ".down_proj")));
  }
  return rank;
}

std::vector<std::string> PeftFiles::needed_targets() const {
  std::set<std::string> targets;
  for (const PeftPair& pair : pairs_) {
    if (pair.is_stacked()) {
      targets.insert({pair.module + ".gate_up_proj", pair.module + ".down_proj"});
    } else {
      targets.insert(pair.module);
    }
  }
  return {targets.begin(), targets.end()};
}

std::vector<float> PeftFiles::read(const PeftPair& pair, const StoredTensor& tensor) {
  std::string bytes(tensor.bytes, 0);
  tensor.file->read(tensor.offset, std::as_writable_bytes(std::span(bytes)));
  const std::string digest = sha256(bytes);
  if (digests_.try_emplace(tensor.offset, digest).first->second != digest)
    throw invalid(tensor.file->path() + " has been written over",
                  "save each adapter to a new folder");
  std::vector<float> values(tensor.shape[0] * tensor.shape[1]);
  for (int64_t i = 0; i < std::ssize(values); ++i)
    values[i] = load_as_float(tensor.type, bytes.data(), i);
  if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
    throw invalid(
        fmt::format("{} holds a NaN or an infinity for {}", tensor.file->path(), pair.name),
        "check how the adapter was trained");
  }
  return values;
}

}  // namespace shoal
