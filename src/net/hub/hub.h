#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>

namespace shoal {

struct HubSettings {
  std::string endpoint = "https://huggingface.co";
  std::filesystem::path cache;
  std::string token;
  bool offline = false;
  bool show_progress = true;
  std::filesystem::path ca_bundle;                   // Empty for the usual ones.
  std::chrono::seconds stall_timeout{60};            // How long a transfer may receive nothing.
  std::chrono::milliseconds first_retry_delay{500};  // Doubles with each failure in a row.
};

// Reads the variables, and the token file, that huggingface_hub reads.
HubSettings hub_settings(const std::function<std::optional<std::string>(const char*)>& environment);

// What to fetch besides config.json and generation_config.json.
struct HubFiles {
  bool tokenizer = true;
  bool weights = true;
  bool gguf = false;     // Even if the repository has safetensors too.
  bool adapter = false;  // A PEFT adapter's two files, in place of all the others.
};

// Brings a model into the cache, in huggingface_hub's layout, and returns its snapshot folder.
// A complete snapshot serves when the hub is unreachable. Progress goes to stderr.
//
// The folder's name is the commit. Given as `commit` to later calls, it gets them files of the same
// version, even if the branch has moved on, and without asking the hub for any that are here.
//
// For OWNER/NAME:QUANTISATION, and for a repository of GGUF files alone, it returns the model's
// first file instead. Without `weights`, that and the other parts may be copies of their headers.
std::filesystem::path fetch_model(const std::string& repo_id, const std::string& revision,
                                  HubFiles files, const HubSettings& settings,
                                  const std::optional<std::string>& commit = {});

// Of what fetch_model() returned.
std::string commit_of_fetched(const std::filesystem::path& fetched);

}  // namespace shoal
