#pragma once

#include <map>

#include "model/checkpoint/peft_config.h"
#include "model/checkpoint/safetensors.h"

namespace shoal {

inline constexpr const char* kPeftWeightsName = "adapter_model.safetensors";

// The two tensors of one module, whose weight gains B * A.
struct PeftPair {
  std::string name;  // The module's, in the base model.
  int64_t layer = 0;
  std::string module;  // Within the layer and without an expert's number. See common_spelling().
  std::optional<int64_t> expert;
  StoredTensor a;  // [rank, columns]
  StoredTensor b;  // [rows, rank]

  // For one of a layer's two tensors of all its experts, A is [experts, rank, columns] and B is
  // [rows, rank, experts].
  bool is_stacked() const { return module.ends_with(".experts"); }
};

// A LoRA adapter as PEFT saves it. Its file stays open, and so may be deleted or replaced.
class PeftFiles {
 public:
  // Reads no tensor. Throws an Error that names any that is not a LoRA factor in a layer, but for
  // those of a vision tower, which text never passes through.
  explicit PeftFiles(const std::filesystem::path& folder);

  const PeftConfig& config() const { return config_; }
  const std::vector<PeftPair>& pairs() const { return pairs_; }
  // The least --max-lora-rank, and the --lora-target-modules, that have room for it.
  int64_t needed_rank() const;
  std::vector<std::string> needed_targets() const;

  // Throws an Error if the values are not finite, or not those that it gave before.
  std::vector<float> read(const PeftPair& pair, const StoredTensor& tensor);
  // The SHA-256 of a tensor that has been read.
  const std::string& digest_of(const StoredTensor& tensor) const {
    return digests_.at(tensor.offset);
  }

 private:
  PeftConfig config_;
  Safetensors tensors_;
  std::vector<PeftPair> pairs_;
  std::map<int64_t, std::string> digests_;  // By offset.
};

// PEFT fuses routed experts' gate and up, and gives the two together twice the rank.
int64_t rank_multiple(std::string_view module);

}  // namespace shoal
