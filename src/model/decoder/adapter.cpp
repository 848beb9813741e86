#include "model/decoder/adapter.h"

#include <fmt/ranges.h>

#include "base/error.h"
#include "base/sha256.h"
#include "model/checkpoint/peft_names.h"
#include "model/decoder/loader.h"

namespace shoal {
namespace {

Error of_another_model(const std::string& problem) {
  return invalid(problem, "use an adapter that was trained on this model");
}

Error no_such_module(const PeftPair& pair) {
  return of_another_model(fmt::format(
      "the adapter changes {}, which is not one of this model's projections", pair.name));
}

Error wrong_shape(const PeftPair& pair, const AdapterSite& site) {
  return of_another_model(fmt::format(
      "the adapter has factors of shapes {} and {} for {}, where the model's weight is [{}, {}]",
      pair.b.shape, pair.a.shape, pair.name, site.rows, site.columns));
}

}  // namespace

int64_t rank_limit(const AdapterSite& site, const AdapterOptions& options) {
  if (site.expert_slots > 0 && !options.reaches_experts) return 0;
  return is_target(site.module, options.targets) ? options.rank * rank_multiple(site.module) : 0;
}

Adapter::Adapter(const std::filesystem::path& folder, const ModelConfig& model,
                 AdapterOptions options)
    : files_(folder), options_(std::move(options)), experts_(model.moe ? model.moe->experts : 0) {
  Sites sites;
  for (const AdapterSite& site : all_adapter_sites(model))
    sites.try_emplace({site.layer, site.module}, site);
  for (const PeftPair& pair : files_.pairs()) {
    if (pair.is_stacked()) {
      match_stacked(pair, sites);
    } else {
      match(pair, sites);
    }
  }
  for (const PeftPair& pair : files_.pairs()) {
    files_.read(pair, pair.a);
    files_.read(pair, pair.b);
  }
  std::string all;
  for (const auto& [module, experts] : factors_) {
    for (const auto& [expert, factors] : experts) {
      const PeftPair& pair = *factors.pair;
      all += fmt::format("{} {} {} {} {} {} {}{}", module.first, module.second, expert,
                         factors.scale, pair.a.type_name, pair.b.type_name,
                         files_.digest_of(pair.a), files_.digest_of(pair.b));
    }
  }
  identity_ = sha256(all);
}

void Adapter::match(const PeftPair& pair, const Sites& sites) {
  const auto found = sites.find({pair.layer, pair.module});
  if (found == sites.end() || (found->second.expert_slots > 0) != pair.expert.has_value() ||
      pair.expert >= experts_)
    throw no_such_module(pair);
  const AdapterSite& site = found->second;
  if (pair.b.shape[0] != site.rows || pair.a.shape[1] != site.columns)
    throw wrong_shape(pair, site);
  const std::string parameter = pair.name + ".weight";
  add(site, pair, files_.config().targets_parameter(parameter) ? parameter : pair.name, 0);
}

// Both tensors' pairs may have the same name, so their shapes tell them apart.
void Adapter::match_stacked(const PeftPair& pair, const Sites& sites) {
  if (!files_.config().knows_stacked_experts()) {
    throw invalid(fmt::format("the adapter of {} was saved by a PEFT before 0.19, which lays out "
                              "stacked experts in another way",
                              pair.name),
                  "merge it into the model with the PEFT that saved it");
  }
  const auto site_of = [&](const char* part) -> const AdapterSite& {
    const auto found = sites.find({pair.layer, pair.module + part});
    if (found == sites.end()) throw no_such_module(pair);
    return found->second;
  };
  const AdapterSite& down = site_of(".down_proj");
  const std::pair shape(pair.b.shape[0], pair.a.shape[1]);
  if (pair.a.shape[0] % experts_ != 0) throw wrong_shape(pair, down);
  if (shape == std::pair(down.rows, down.columns))
    return add(down, pair, pair.name + ".down_proj", 0);
  if (shape != std::pair(2 * down.columns, down.rows)) throw wrong_shape(pair, down);
  add(site_of(".gate_proj"), pair, pair.name + ".gate_up_proj", 0);
  add(site_of(".up_proj"), pair, pair.name + ".gate_up_proj", down.columns);
}

void Adapter::add(const AdapterSite& site, const PeftPair& pair, const std::string& name,
                  int64_t first_row) {
  const PeftConfig& config = files_.config();
  const int64_t rank = pair.a.shape[0] / (pair.is_stacked() ? experts_ : 1);
  if (rank != config.rank_of(name)) {
    throw invalid(fmt::format("the adapter's tensors give {} rank {}, and its {} says {}", name,
                              rank, kPeftConfigName, config.rank_of(name)),
                  "use the two files that were saved together, for this model");
  }
  if (site.expert_slots > 0 && !options_.reaches_experts) {
    throw invalid(
        fmt::format("the adapter changes {}, and offloaded experts take no adapter", name),
        "keep the experts on the GPUs, or merge the adapter into the model");
  }
  if (rank_limit(site, options_) == 0) {
    throw invalid(
        fmt::format("the adapter changes {}, for which the server has no room", name),
        fmt::format("start it with --lora-target-modules all, or with those and these: {}",
                    fmt::join(files_.needed_targets(), " ")));
  }
  if (rank > rank_limit(site, options_)) {
    throw invalid(fmt::format("the adapter has rank {} for {}, and the server has room for {}",
                              rank, name, rank_limit(site, options_)),
                  fmt::format("start it with --max-lora-rank {}", files_.needed_rank()));
  }
  auto& experts = factors_[{site.layer, site.module}];
  const int64_t expert = pair.expert.value_or(kWhole);
  if (experts.contains(expert) || experts.contains(kWhole) ||
      (expert == kWhole && !experts.empty()))
    throw invalid(fmt::format("the adapter changes {} twice", name),
                  "save one adapter in a folder");
  experts[expert] = {&pair, rank, static_cast<float>(config.scale_of(name)), first_row};
}

int64_t Adapter::rank_at(const AdapterSite& site) const {
  const auto changed = factors_.find({site.layer, site.module});
  if (changed == factors_.end()) return 0;
  int64_t rank = 0;
  for (const auto& [expert, factors] : changed->second) rank = std::max(rank, factors.rank);
  return rank;
}

std::vector<Adapter::Share> Adapter::read(const AdapterSite& site,
                                          std::span<const int32_t> experts) {
  std::vector<Share> shares(std::max<size_t>(experts.size(), 1));
  const auto changed = factors_.find({site.layer, site.module});
  if (changed == factors_.end()) return shares;
  const PeftPair* loaded = nullptr;
  std::vector<float> a;
  std::vector<float> b;
  for (size_t matrix = 0; matrix < shares.size(); ++matrix) {
    const int64_t expert = experts.empty() ? 0 : experts[matrix];
    auto found = changed->second.find(kWhole);
    if (found == changed->second.end()) found = changed->second.find(expert);
    if (found == changed->second.end() || expert < 0) continue;
    const auto [pair, rank, scale, first_row] = found->second;
    if (std::exchange(loaded, pair) != pair) {
      a = files_.read(*pair, pair->a);
      b = files_.read(*pair, pair->b);
    }
    const int64_t stacked = pair->is_stacked() ? experts_ : 1;
    const int64_t index = pair->is_stacked() ? expert : 0;
    Share& share = shares[matrix];
    for (int64_t r = 0; r < rank; ++r) {
      const auto own = a.begin() + (index * rank + r) * site.columns + site.own_columns.first;
      share.down.insert(share.down.end(), own, own + site.own_columns.count);
      for (int64_t row = site.own_rows.first; site.own_rows.holds(row); ++row)
        share.up.push_back(scale * b[((first_row + row) * rank + r) * stacked + index]);
    }
  }
  return shares;
}

}  // namespace shoal
