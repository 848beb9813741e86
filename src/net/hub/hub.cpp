#include "net/hub/hub.h"

#include <algorithm>
#include <iostream>
#include <nlohmann/json.hpp>
#include <set>
#include <vector>

#include "base/error.h"
#include "base/files.h"
#include "base/gguf_names.h"
#include "base/json_error.h"
#include "base/paths.h"
#include "net/hub/download.h"
#include "net/hub/hub_client.h"
#include "net/hub/listing.h"
#include "net/hub/repo_cache.h"

namespace shoal {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

constexpr const char* kWeightIndex = "model.safetensors.index.json";

// The files that a model may lack, and the index that names its weights.
Names small_files(HubFiles wanted) {
  if (wanted.adapter) return {};
  Names names = {"generation_config.json", "hf_quant_config.json", "quantize_config.json",
                 "quant_config.json"};
  if (wanted.tokenizer) {
    names.insert(names.end(), {"tokenizer_config.json", "special_tokens_map.json",
                               "chat_template.jinja", "additional_chat_templates/tool_use.jinja"});
  }
  if (wanted.weights) names.emplace_back(kWeightIndex);
  return names;
}

std::set<std::string> shards_in(const fs::path& index) {
  const auto damaged = [&](const std::string& problem) {
    return invalid(fmt::format("{} {}", index.string(), problem), "use another revision or model");
  };
  std::set<std::string> shards;
  try {
    const auto contents = nlohmann::json::parse(read_file(index));
    for (const auto& shard : contents.at("weight_map")) shards.insert(shard.get<std::string>());
  } catch (const nlohmann::json::exception& error) {
    throw damaged("is malformed: " + json_error_reason(error.what()));
  }
  for (const std::string& shard : shards) {
    if (!stays_inside(shard)) throw damaged(fmt::format("names {:?}, outside the model", shard));
  }
  return shards;
}

// The files that make a snapshot complete. `has` tells which the model is known to have.
Names required_files(HubFiles wanted, const fs::path& snapshot,
                     const std::function<bool(const std::string&)>& has) {
  if (wanted.adapter) return {"adapter_config.json", "adapter_model.safetensors"};
  Names names = {"config.json"};
  if (wanted.tokenizer) {
    names.emplace_back(!has("tokenizer.json") && has("tiktoken.model") ? "tiktoken.model"
                                                                       : "tokenizer.json");
  }
  if (wanted.weights && has(kWeightIndex)) {
    std::ranges::copy(shards_in(snapshot / kWeightIndex), std::back_inserter(names));
  } else if (wanted.weights) {
    names.emplace_back("model.safetensors");
  }
  return names;
}

struct CachedSnapshot {
  fs::path folder;    // Or a GGUF model's first file.
  std::string lacks;  // Empty if it is complete.
};

CachedSnapshot find_cached(const RepoCache& cache, const std::string& revision, HubFiles wanted) {
  const std::optional<std::string> commit = cache.commit_of(revision);
  if (!commit) return {.lacks = "revision " + revision};
  const fs::path folder = cache.snapshot(*commit);
  const auto has = [&](const std::string& name) { return is_regular_file(folder / name); };
  try {
    const Names required = required_files(wanted, folder, has);
    const auto missing = std::ranges::find_if_not(required, has);
    return {folder, missing == required.end() ? "" : *missing};
  } catch (const Error&) {
    return {folder, fmt::format("a readable {}", kWeightIndex)};
  }
}

// The revision moves only to a snapshot that serves all that its old one did, so an interrupted
// update, or one of the configuration alone, leaves the previous snapshot in use.
void move_revision(const RepoCache& cache, const std::string& revision, const std::string& commit) {
  for (const HubFiles part :
       {HubFiles{true, false}, HubFiles{false, true}, HubFiles{.adapter = true}}) {
    if (find_cached(cache, revision, part).lacks.empty() &&
        !find_cached(cache, commit, part).lacks.empty()) {
      return;
    }
  }
  cache.set_commit(revision, commit);
}

Names names_in(const Listing& listing) {
  Names names;
  for (const auto& [name, file] : listing.files) {
    if (stays_inside(name)) names.push_back(name);
  }
  return names;
}

bool means_gguf(const QuantizedName& model, HubFiles wanted, const Names& files) {
  if (wanted.adapter) return false;
  return wanted.gguf || !model.quantization.empty() || has_only_gguf(files);
}

// Unset if the model is not GGUF. If it is not complete, `lacks` may be why none could be chosen.
std::optional<CachedSnapshot> find_cached_gguf(const RepoCache& cache, const QuantizedName& model,
                                               const std::string& revision, HubFiles wanted) {
  const std::optional<std::string> commit = cache.commit_of(revision);
  if (!commit) return std::nullopt;
  const std::optional<Listing> listing = cache.listing_of(*commit);
  const Names files = listing ? names_in(*listing) : files_within(cache.snapshot(*commit));
  if (!means_gguf(model, wanted, files)) return std::nullopt;
  Names parts;
  try {
    parts = gguf_parts(choose_gguf(files, model));
  } catch (const Error& error) {
    return CachedSnapshot{.lacks = fmt::format("a matching model ({})", error.one_line())};
  }
  const auto within = [&](const fs::path& folder) {
    const auto missing = std::ranges::find_if_not(
        parts, [&](const std::string& name) { return is_regular_file(folder / name); });
    return CachedSnapshot{folder / parts[0], missing == parts.end() ? "" : *missing};
  };
  const CachedSnapshot whole = within(cache.snapshot(*commit));
  return whole.lacks.empty() || wanted.weights ? whole : within(cache.headers(*commit));
}

fs::path download_gguf(const Listing& listing, const QuantizedName& model,
                       const std::string& revision, HubFiles wanted, const RepoCache& cache,
                       const HubSettings& settings) {
  std::vector<RemoteFile> parts;
  for (const std::string& name : gguf_parts(choose_gguf(names_in(listing), model))) {
    if (!listing.files.contains(name)) {
      throw invalid(fmt::format("{} has no {} at revision {}", listing.repo_id, name, revision),
                    "choose a quantisation whose parts have all been uploaded");
    }
    parts.push_back(listing.files.at(name));
  }
  const fs::path snapshot = cache.snapshot(listing.commit);
  const bool is_whole = wanted.weights || std::ranges::all_of(parts, [&](const RemoteFile& part) {
                          return is_regular_file(snapshot / part.name);
                        });
  if (is_whole) {
    download_files(parts, listing, cache, settings);
  } else {
    for (const RemoteFile& part : parts) download_gguf_header(part, listing, cache, settings);
  }
  const auto previous = find_cached_gguf(cache, model, revision, {.gguf = true});
  if (is_whole || !previous || !previous->lacks.empty())
    move_revision(cache, revision, listing.commit);
  return (is_whole ? snapshot : cache.headers(listing.commit)) / parts[0].name;
}

// The small files come first, so that a snapshot with every required file has them too.
fs::path download_snapshot(const Listing& listing, const std::string& revision, HubFiles wanted,
                           const RepoCache& cache, const HubSettings& settings) {
  const auto listed = [&](const std::string& name) { return listing.files.contains(name); };
  const auto download = [&](const Names& names) {
    std::vector<RemoteFile> files;
    for (const std::string& name : names) {
      if (!listed(name)) {
        throw invalid(
            fmt::format("{} has no {} at revision {}", listing.repo_id, name, revision),
            wanted.adapter
                ? "choose a PEFT adapter that has safetensors weights"
                : "choose a model with config.json, tokenizer.json and safetensors weights");
      }
      files.push_back(listing.files.at(name));
    }
    download_files(files, listing, cache, settings);
  };
  Names small = small_files(wanted);
  std::erase_if(small, std::not_fn(listed));
  download(small);
  download(required_files(wanted, cache.snapshot(listing.commit), listed));
  move_revision(cache, revision, listing.commit);
  return cache.snapshot(listing.commit);
}

fs::path fetch(const QuantizedName& model, const std::string& revision, HubFiles wanted,
               const HubSettings& settings, const std::optional<std::string>& commit) {
  const std::string& repo_id = model.place;
  const RepoCache cache(settings.cache, repo_id);
  const auto download = [&](const Listing& listing) {
    return means_gguf(model, wanted, names_in(listing))
               ? download_gguf(listing, model, revision, wanted, cache, settings)
               : download_snapshot(listing, revision, wanted, cache, settings);
  };
  const std::string version = commit.value_or(revision);
  const CachedSnapshot cached =
      find_cached_gguf(cache, model, version, wanted).value_or(find_cached(cache, version, wanted));
  const bool complete = cached.lacks.empty();
  if (settings.offline && complete) return cached.folder;
  if (settings.offline) {
    throw Error(ErrorKind::kNotFound,
                fmt::format("the cache {} lacks {} of {}, and HF_HUB_OFFLINE is set",
                            settings.cache.string(), cached.lacks, repo_id),
                "unset HF_HUB_OFFLINE to download it, or give a folder");
  }
  if (const std::optional<Listing> kept =
          is_hash(version) ? cache.listing_of(version) : std::nullopt) {
    return download(*kept);
  }
  if (commit && complete) return cached.folder;
  Listing listing;
  try {
    listing = list_repository(repo_id, version, settings, complete ? 1 : kHubAttempts);
  } catch (const Error& error) {
    if (!complete) throw;
    std::cerr << fmt::format("{}; using the cached copy\n", error.what());
    return cached.folder;
  }
  cache.keep(listing);
  return download(listing);
}

}  // namespace

fs::path fetch_model(const std::string& repo_id, const std::string& revision, HubFiles files,
                     const HubSettings& settings, const std::optional<std::string>& commit) {
  if (commit && !is_hash(*commit)) throw invalid(fmt::format("{:?} is not a commit", *commit));
  if (settings.cache.empty())
    throw invalid("there is no folder for downloads", "set HF_HOME or HOME");
  const std::string named = revision.empty() ? "main" : revision;
  if (!stays_inside(named)) {
    throw invalid(fmt::format("{:?} is not a revision", named), "give a branch, a tag or a commit");
  }
  try {
    return fetch(split_quantization(repo_id), named, files, settings, commit);
  } catch (const fs::filesystem_error& error) {
    throw failure(
        fmt::format("cannot write {}: {}", error.path1().string(), error.code().message()),
        "free some space, or set HF_HOME to a writable folder on a disk with room");
  }
}

std::string commit_of_fetched(const fs::path& fetched) {
  std::string commit;
  for (fs::path at = fetched; at.has_relative_path() && commit.empty(); at = at.parent_path()) {
    const fs::path kind = at.parent_path().filename();
    if (is_hash(at.filename().string()) && (kind == "snapshots" || kind == "headers"))
      commit = at.filename();
  }
  return commit;
}

}  // namespace shoal
