#pragma once

#include <filesystem>
#include <map>
#include <mutex>

#include "cluster/rank/options.h"
#include "model/spec/model_config.h"
#include "net/hub/hub.h"

namespace shoal {

// Tells the ranks that a node starts which commit the node has found.
inline constexpr const char* kCommitVariable = "SHOAL_MODEL_COMMIT";

// The commit that each repository was first found at. A branch may move while a server starts, and
// all of a model's files must be of one version.
class HubCommits {
 public:
  // Of a repository whose files have been located.
  std::optional<std::string> of(const std::string& repository);

 private:
  friend class ModelFiles;

  std::mutex mutex_;
  std::map<std::string, std::string> by_repository_;
};

// Finds a model's files: in the folder given, or else on the hub, fetching only what is asked for.
// A GGUF model's file stands for each of its folders.
class ModelFiles {
 public:
  ModelFiles(ModelOptions options, Environment environment)
      : options_(std::move(options)), environment_(std::move(environment)) {}

  ModelConfig config() const;
  std::filesystem::path config_folder() const;  // Holds generation_config.json too.
  // The same, with the weights unless they are dummy ones.
  std::filesystem::path model_folder() const;
  std::filesystem::path draft_folder() const;  // With its weights.
  std::filesystem::path tokenizer_folder() const;
  std::filesystem::path adapter_folder(const std::string& path) const;  // With no links in it.
  // For the model's n-gram tables. Empty if it has none, or its weights are dummy ones.
  std::vector<int32_t> token_classes(const ModelConfig& model) const;
  std::optional<std::string> commit() const;  // Unset for a model in a folder.
  // Unset for a hub id. Throws an Error for a path that is neither that nor a folder.
  std::optional<std::filesystem::path> local_folder(const std::string& path) const;

 private:
  HubSettings hub() const;
  std::filesystem::path without_tilde(const std::string& path) const;
  bool prefers_gguf(const std::string& path) const;
  std::filesystem::path locate(const std::string& path, bool tokenizer, bool weights) const;

  ModelOptions options_;
  Environment environment_;
};

}  // namespace shoal
