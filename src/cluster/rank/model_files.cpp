#include "cluster/rank/model_files.h"

#include <algorithm>

#include "base/error.h"
#include "base/gguf_header.h"
#include "base/gguf_names.h"
#include "model/families/draft_models.h"
#include "model/families/families.h"
#include "text/tokenizer/token_classes.h"

namespace shoal {

namespace fs = std::filesystem;

// No shell expands the tilde in --model-path=~/x, or in a config file.
fs::path ModelFiles::without_tilde(const std::string& path) const {
  return path.starts_with("~/") ? options_.home + path.substr(1) : path;
}

HubSettings ModelFiles::hub() const {
  HubSettings settings = hub_settings(environment_);
  if (options_.download_dir) settings.cache = *options_.download_dir;
  return settings;
}

bool ModelFiles::prefers_gguf(const std::string& path) const {
  return path == options_.path && options_.load_format == "gguf";
}

std::optional<fs::path> ModelFiles::local_folder(const std::string& path) const {
  fs::path local = without_tilde(path);
  const QuantizedName name = fs::exists(local) ? QuantizedName{local} : split_quantization(local);
  if (fs::is_directory(name.place)) {
    const std::vector<std::string> files = files_within(name.place);
    if (name.quantization.empty() && !prefers_gguf(path) && !has_only_gguf(files))
      return name.place;
    return fs::path(name.place) / choose_gguf(files, name);
  }
  if (is_gguf_file(local)) return local;
  if (fs::exists(local)) {
    if (local.extension() == ".json") return fs::absolute(local).parent_path();
    throw invalid(
        fmt::format("{} is a file", path),
        "give the folder that holds config.json and the safetensors files, or a GGUF file");
  }
  if (path.starts_with("https://") || path.starts_with("http://")) {
    throw invalid(fmt::format("{} is a URL", path),
                  "name a model on the hub as OWNER/NAME, and a GGUF one as OWNER/NAME:Q4_K_M");
  }
  const std::string place = split_quantization(path).place;
  if (has_gguf_ending(place)) {
    throw invalid(fmt::format("there is no file {}", path),
                  "check the path, or name a file on the hub as OWNER/NAME:FILE");
  }
  if (path.find_first_of("/.~") == 0 || std::ranges::count(place, '/') > 1) {
    throw invalid(fmt::format("there is no folder {}", path),
                  "check the path, or give a Hugging Face id such as deepseek-ai/DeepSeek-V3");
  }
  return std::nullopt;
}

fs::path ModelFiles::locate(const std::string& path, bool tokenizer, bool weights) const {
  if (const auto local = local_folder(path)) return *local;
  const bool is_model = path == options_.path;
  HubCommits& commits = *options_.commits;
  const std::scoped_lock lock(commits.mutex_);
  std::optional<std::string> commit = is_model ? options_.node_commit : std::nullopt;
  if (commits.by_repository_.contains(path)) commit = commits.by_repository_[path];
  const std::string other_revision = path == options_.draft_path ? options_.draft_revision : "main";
  fs::path snapshot = fetch_model(path, is_model ? options_.revision : other_revision,
                                  {tokenizer, weights, prefers_gguf(path)}, hub(), commit);
  commits.by_repository_[path] = commit_of_fetched(snapshot);
  return snapshot;
}

std::optional<std::string> ModelFiles::commit() const {
  locate(options_.path, false, false);
  return options_.commits->of(options_.path);
}

std::optional<std::string> HubCommits::of(const std::string& repository) {
  const std::scoped_lock lock(mutex_);
  const auto found = by_repository_.find(repository);
  return found != by_repository_.end() ? std::optional(found->second) : std::nullopt;
}

ModelConfig ModelFiles::config() const {
  ModelConfig model = read_model_config(config_folder(), options_.overrides);
  const std::string& format = options_.load_format;
  if (model.quantization.gguf && format != "auto" && format != "gguf" && format != "dummy") {
    throw invalid(fmt::format("--load-format {} was given, and {} is GGUF", format, options_.path),
                  "drop the flag");
  }
  model.quantization.apply_flag(options_.quantization);
  const auto method = options_.draft_method;
  if (!method) return model;
  const fs::path draft =
      options_.draft_path.empty() ? config_folder() : locate(options_.draft_path, false, false);
  if (method == DraftMethod::kDSpark && fs::equivalent(draft, config_folder())) {
    attach_bundled_draft(model);
  } else if (is_gguf_file(draft)) {
    throw invalid(fmt::format("{} is GGUF, and a draft model must be safetensors", draft.string()),
                  "give --speculative-draft-model-path the draft model's folder or id");
  } else {
    attach_draft_model(model, *method, draft);
  }
  return model;
}

std::vector<int32_t> ModelFiles::token_classes(const ModelConfig& model) const {
  if (model.ngram_table_bytes() == 0 || options_.load_format == "dummy") return {};
  const fs::path folder = tokenizer_folder();
  std::vector<int32_t> classes;
  try {
    classes = shoal::token_classes(Tokenizer::load(folder));
  } catch (const Error& error) {
    throw Error(error.kind(),
                fmt::format("the model's n-gram tables need its tokenizer, but {}", error.what()),
                error.remedy());
  }
  const int64_t count = std::ranges::max(classes) + 1;
  if (count == model.token_classes) return classes;
  throw invalid(fmt::format("the tokenizer in {} has {} classes of tokens, and the model's n-gram "
                            "tables were trained with {}",
                            folder.string(), count, model.token_classes),
                "use the tokenizer that was published with the model, with no tokens added");
}

fs::path ModelFiles::config_folder() const { return locate(options_.path, false, false); }

fs::path ModelFiles::model_folder() const {
  return locate(options_.path, false, options_.load_format != "dummy");
}

fs::path ModelFiles::draft_folder() const { return locate(options_.draft_path, false, true); }

fs::path ModelFiles::adapter_folder(const std::string& path) const {
  std::error_code error;
  fs::path local = canonical(without_tilde(path), error);
  if (!error) return is_directory(local) ? local : absolute(without_tilde(path)).parent_path();
  if (path.find_first_of("/.~") == 0 || std::ranges::count(path, '/') != 1) {
    throw invalid(fmt::format("there is no folder {:?}", path),
                  "give the adapter's folder, or its Hugging Face id");
  }
  return fetch_model(path, "main", {.tokenizer = false, .adapter = true}, hub());
}

fs::path ModelFiles::tokenizer_folder() const {
  return locate(options_.tokenizer_path, true, false);
}

}  // namespace shoal
