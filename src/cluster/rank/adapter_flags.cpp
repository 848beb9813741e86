#include "cluster/rank/adapter_flags.h"

#include <algorithm>
#include <set>

#include "base/json_file.h"
#include "base/split.h"
#include "cluster/rank/model_files.h"
#include "compute/ops/low_rank.h"
#include "model/checkpoint/peft_files.h"
#include "model/checkpoint/peft_names.h"

namespace shoal {
namespace {

constexpr int64_t kUsualSlots = 8;
constexpr int64_t kMostSlots = 4096;
constexpr int64_t kMostRank = kMaxLowRank / 2;  // See rank_multiple().
constexpr size_t kLongestName = 256;

struct Given {
  bool enabled = false;
  std::vector<std::string> paths;
  std::optional<int64_t> rank;
  std::vector<std::string> targets;
  std::optional<int64_t> per_batch;
  std::optional<int64_t> loaded;
};

// PATH, NAME=PATH, or JSON: SGLang's object for one adapter, or one from names to paths.
std::vector<NamedAdapter> adapters_in(const std::string& word) {
  if (!word.starts_with('{')) {
    const size_t mark = word.find('=');
    std::error_code error;
    if (mark == std::string::npos || std::filesystem::is_directory(word, error))
      return {{word, word}};
    return {{word.substr(0, mark), word.substr(mark + 1)}};
  }
  const nlohmann::json object = parse_json_object(word, "--lora-paths", "give NAME=PATH");
  const auto text = [&](const std::string& key) -> std::string {
    if (object.value(key, nlohmann::json()).is_string()) return object[key];
    throw invalid(fmt::format("--lora-paths has no text for {:?} in {}", key, word),
                  "give NAME=PATH");
  };
  if (object.contains("lora_name") || object.contains("lora_path"))
    return {{text("lora_name"), text("lora_path")}};
  std::vector<NamedAdapter> adapters;
  for (const auto& item : object.items()) adapters.push_back({item.key(), text(item.key())});
  return adapters;
}

std::vector<NamedAdapter> parse_adapters(const std::vector<std::string>& words) {
  std::vector<NamedAdapter> adapters;
  for (const std::string& word : words) {
    for (NamedAdapter& adapter : adapters_in(word)) {
      check_adapter_name(adapter.name);
      if (std::ranges::count(adapters, adapter.name, &NamedAdapter::name) > 0) {
        throw invalid(fmt::format("--lora-paths has two adapters named {:?}", adapter.name),
                      "give each its own NAME=PATH");
      }
      adapters.push_back(std::move(adapter));
    }
  }
  return adapters;
}

std::set<std::string> parse_targets(const std::vector<std::string>& words) {
  std::set<std::string> targets;
  for (const std::string& word : words) {
    for (const std::string_view target : split(word, ','))
      targets.emplace(target == "all-linear" ? kAllModules : target);
  }
  for (const char* unbuilt : {"lm_head", "embed_tokens"}) {
    if (!targets.contains(unbuilt)) continue;
    throw invalid(
        fmt::format("LoRA on {} is not supported", unbuilt),
        "drop it from --lora-target-modules, and merge an adapter that has it into the model");
  }
  return targets;
}

AdapterOptions limits_for(const Given& given, const Options& options,
                          const Environment& environment) {
  std::set<std::string> targets = parse_targets(given.targets);
  int64_t rank = given.rank.value_or(0);
  const bool infers_targets = targets.empty();
  for (const NamedAdapter& adapter : options.adapters) {
    if (given.rank && !infers_targets) break;
    const PeftFiles files(ModelFiles(options.model, environment).adapter_folder(adapter.path));
    if (!given.rank) rank = std::max(rank, files.needed_rank());
    if (infers_targets)
      std::ranges::copy(files.needed_targets(), std::inserter(targets, targets.end()));
  }
  if (rank == 0 || targets.empty()) {
    throw invalid("--enable-lora needs to know how much room to make",
                  "add --lora-paths, or both --max-lora-rank and --lora-target-modules");
  }
  if (rank > kMostRank)
    throw invalid(fmt::format("LoRA of rank {} is past the limit of {}", rank, kMostRank),
                  "merge such an adapter into the model");
  const int64_t count = std::ssize(options.adapters);
  if (count > given.loaded.value_or(kMostSlots)) {
    throw invalid(fmt::format("--lora-paths has {} adapters, and {} can be loaded", count,
                              given.loaded.value_or(kMostSlots)),
                  "raise --max-loaded-loras, or give fewer");
  }
  return {given.loaded.value_or(std::max(count, given.per_batch.value_or(kUsualSlots))),
          rank,
          {targets.begin(), targets.end()}};
}

}  // namespace

void check_adapter_name(const std::string& name) {
  if (!name.empty() && name.size() <= kLongestName) return;
  throw invalid(fmt::format("an adapter's name has {} bytes", name.size()),
                fmt::format("give it from 1 to {}", kLongestName));
}

void declare_adapter_flags(FlagTable& flags, Options& options) {
  auto& given = flags.keep<Given>();
  const FlagSection section = flags.section("LoRA adapters", Sharing::kRanksAndNodes);
  flags.sets("enable-lora", given.enabled, "make room for adapters; --lora-paths does so too");
  flags.text(
      "lora-paths&NAME=PATH", given.paths,
      "adapters to load at the start, each a folder or a Hugging Face id, with or without a name");
  flags
      .integer("max-lora-rank=N", given.rank, 1, INT32_MAX,
               "the largest rank that an adapter may have")
      .by_default("that of --lora-paths");
  flags
      .text("lora-target-modules*NAME", given.targets,
            "the projections that adapters may change, by the ends of their names, or all")
      .by_default("those of --lora-paths");
  flags
      .integer("max-loaded-loras|max-host-loras=N", given.loaded, 1, kMostSlots,
               "how many adapters can be loaded; a batch may use them all")
      .by_default("the next flag, or more for --lora-paths");
  flags
      .integer("max-loras-per-batch|max-device-loras=N", given.per_batch, 1, kMostSlots,
               "the same, where that flag is not given")
      .by_default("8");
  flags.ignore(
      "lora-backend= max-lora-chunk-size= lora-eviction-policy= device-lora-eviction-policy= "
      "enable-lora-overlap-loading lora-drain-wait-threshold= lora-use-virtual-experts "
      "lora-strict-loading no-lora-strict-loading record-nolora-graph no-record-nolora-graph "
      "experts-shared-outer-loras no-experts-shared-outer-loras",
      "every loaded adapter stays on the device, is checked in full, and runs in the same graphs");
  flags.then([&, section] {
    if (given.enabled || !given.paths.empty()) {
      options.adapters = parse_adapters(given.paths);
      options.plan.adapters = limits_for(given, options, flags.environment());
    } else if (const Flag* flag = flags.first_given(section)) {
      flags.note(fmt::format("{} has no effect without --enable-lora", flag->source));
    }
  });
}

std::vector<std::string> adapter_limit_flags(const AdapterOptions& limits) {
  if (limits.slots == 0) return {};
  std::vector<std::string> words{fmt::format("--max-lora-rank={}", limits.rank),
                                 "--lora-target-modules"};
  words.insert(words.end(), limits.targets.begin(), limits.targets.end());
  return words;
}

}  // namespace shoal
