#pragma once

#include <filesystem>

#include "checkpoint/model_config.h"
#include "cli/options.h"

namespace shoal {

// Finds a model's files: in the folder given, or else on the hub, fetching only what is asked for.
class ModelFiles {
 public:
  ModelFiles(ModelOptions options, Environment environment)
      : options_(std::move(options)), environment_(std::move(environment)) {}

  ModelConfig config() const;
  // Holds generation_config.json, and the weights unless they are dummy ones.
  std::filesystem::path model_folder() const;
  std::filesystem::path tokenizer_folder() const;

 private:
  std::filesystem::path locate(const std::string& path, bool tokenizer, bool weights) const;

  ModelOptions options_;
  Environment environment_;
};

}  // namespace shoal
