#include "cluster/rank/rank_weights.h"

#include <spdlog/logger.h>

#include "cluster/rank/shared_settings.h"

namespace shoal {
namespace {

void require_same_model(const ModelConfig& found, const ModelConfig& served) {
  cluster::SharedSettings here;
  cluster::SharedSettings there;
  add_settings(here, "model", found);
  add_settings(there, "model", served);
  const std::string differing = cluster::differences(here, there, "the server");
  if (differing.empty()) return;
  throw invalid(fmt::format("the checkpoint is of another model: {:.600}", differing),
                "save it with the served model's config.json, or start a server for it");
}

}  // namespace

ModelOptions options_for(const WeightSet& weights, ModelOptions options) {
  if (weights.number == 0) return options;
  if (weights.path != options.path) options.revision = "main";
  if (weights.holds_draft_model) options.draft_path.clear();
  options.path = weights.path;
  options.load_format = weights.load_format;
  options.node_commit = weights.commit;
  options.commits = std::make_shared<HubCommits>();  // A branch may have moved on.
  return options;
}

// A trainer may point a link such as `latest` at each new folder.
SeenFiles::SeenFiles(ModelOptions options, Environment environment)
    : options_(std::move(options)), environment_(std::move(environment)) {
  const auto local = files().local_folder(options_.path);
  if (local && is_directory(*local)) options_.path = canonical(*local);
  stamps_ = stamps();
}

SeenFiles::Stamps SeenFiles::stamps() const {
  namespace fs = std::filesystem;
  Stamps stamps;
  if (options_.load_format == "dummy") return stamps;
  std::error_code error;
  for (const std::string& path :
       {options_.path, options_.draft_method ? options_.draft_path : ""}) {
    const std::optional<fs::path> local = path.empty() ? std::nullopt : files().local_folder(path);
    if (!local) continue;
    // A GGUF model's further parts lie beside its first, and so may other models.
    const bool is_folder = is_directory(*local);
    const std::string name = local->filename();
    const std::string stem = is_folder ? "" : name.substr(0, name.find("-00001-of-"));
    for (const fs::directory_entry& entry :
         fs::directory_iterator(is_folder ? *local : absolute(*local).parent_path(), error)) {
      const fs::path& file = entry.path();
      if (is_folder ? file.extension() != ".safetensors"
                    : !file.filename().string().starts_with(stem))
        continue;
      stamps[file] = {entry.file_size(error),
                      entry.last_write_time(error).time_since_epoch().count()};
    }
  }
  return stamps;
}

void SeenFiles::require_unchanged() const {
  if (stamps() == stamps_) return;
  throw invalid(fmt::format("the files of {} have changed", options_.path),
                "finish writing each checkpoint, to a new folder, before the update");
}

RankWeights::RankWeights(Rank& rank, const Invocation& call, Range beside, int64_t number,
                         SeenFiles files)
    : rank_(rank), call_(call), beside_(beside), held_(number), last_loaded_(files) {
  known_.emplace(number, KnownSet{std::move(files), rank.known_fingerprint()});
}

WeightAnswer RankWeights::obey(const WeightOrder& order, const std::stop_token& stop) {
  WeightAnswer answer;
  try {
    if (const auto* asked = std::get_if<CheckWeights>(&order)) {
      std::erase_if(known_, [&](const auto& set) { return set.first != asked->serving; });
      const auto added = known_.emplace(asked->weights.number, check(asked->weights)).first;
      answer.fingerprint = *added->second.fingerprint;
      if (rank_.plan().layout.rank != 0) answer.fingerprint.tensors.clear();
    } else if (const auto* loading = std::get_if<LoadWeights>(&order)) {
      load(loading->weights, answer, stop);
    } else if (const auto* adapter = std::get_if<CheckAdapter>(&order)) {
      answer.identity = adapters_.check(*adapter);
    } else if (const auto* installing = std::get_if<InstallAdapter>(&order)) {
      adapters_.install(*installing);
    } else {
      const auto [weights, caches] = std::get<KeepMemory>(order);
      if (!weights) held_.reset();
      keep(Region::kWeights, weights);
      keep(Region::kCache, caches);
    }
  } catch (const Error& error) {
    answer.problem = error.one_line();
  } catch (const std::exception& error) {
    answer.problem = error.what();
  }
  return answer;
}

// Taking the fingerprint checks the name, shape and type of every rank's tensors, and that the
// files are long enough to hold them.
RankWeights::KnownSet RankWeights::check(const WeightSet& weights) const {
  const MemoryPlan& plan = rank_.plan();
  if (call_.options.model.load_format == "dummy" && plan.model.ngram_table_bytes() > 0) {
    throw invalid("n-gram tables cannot replace dummy ones",
                  "start the server without --load-format dummy");
  }
  KnownSet set{{options_for(weights, call_.options.model), call_.environment}};
  require_same_model(set.seen.files().config(), plan.model);
  set.fingerprint = fingerprint_of(plan.model, plan.limits.mtp, *open(set.seen, beside_));
  return set;
}

void RankWeights::load(const WeightSet& weights, WeightAnswer& answer,
                       const std::stop_token& stop) {
  if (held_ == weights.number) return;
  if (!known_.contains(weights.number)) {
    call_.log.info("a rank that was starting during an update now loads it");
    KnownSet set = check(weights);
    const std::string found =
        differing_tensors(*set.fingerprint, weights.checksums, "the other ranks");
    if (!found.empty()) throw invalid(found, kChangedWeightsRemedy);
    known_.emplace(weights.number, std::move(set));
  }
  const auto& [seen, fingerprint] = known_.at(weights.number);
  seen.require_unchanged();
  const std::unique_ptr<TensorSource> source = open(seen, beside_);
  keep(Region::kWeights, true);
  held_.reset();
  answer.has_written = true;
  rank_.reload(*source, [&](int64_t /*bytes*/) {
    if (stop.stop_requested()) throw Error(ErrorKind::kUnavailable, "the server is shutting down");
  });
  seen.require_unchanged();
  rank_.name_weights(seen.options(), fingerprint);
  held_ = weights.number;
  last_loaded_ = seen;
}

void RankWeights::keep(Region region, bool is_kept) {
  if (!is_kept && released_.insert(region).second) rank_.device().release(region);
  if (!is_kept || !released_.contains(region)) return;
  rank_.device().restore(region);
  released_.erase(region);
}

std::unique_ptr<TensorSource> RankWeights::open() const { return open(last_loaded_, {0, 1}); }

// The node's ranks do not wait for each other, since any of them may fail.
std::unique_ptr<TensorSource> RankWeights::open(const SeenFiles& seen, Range beside) const {
  return open_weights(seen.options(), seen.files(), rank_.plan().model, nullptr, beside);
}

}  // namespace shoal
