#pragma once

#include <set>
#include <stop_token>

#include "cluster/rank/rank_adapters.h"

namespace shoal {

// The flags with which a server would start on these weights. The tokenizer stays the same.
ModelOptions options_for(const WeightSet& weights, ModelOptions options);

// A checkpoint's files, as they were when they were first seen.
class SeenFiles {
 public:
  SeenFiles(ModelOptions options, Environment environment);

  const ModelOptions& options() const { return options_; }
  ModelFiles files() const { return {options_, environment_}; }
  void require_unchanged() const;

 private:
  // Each weight file's size and time. The hub's files have none, as a commit never changes.
  using Stamps = std::map<std::filesystem::path, std::pair<uintmax_t, int64_t>>;

  Stamps stamps() const;

  ModelOptions options_;
  Environment environment_;
  Stamps stamps_;
};

// Carries out WeightOrders on one rank, one at a time.
class RankWeights {
 public:
  // The rank has loaded set `number` from `files`. `call` must outlive it. See open_weights() for
  // `beside`.
  RankWeights(Rank& rank, const Invocation& call, Range beside, int64_t number, SeenFiles files);

  WeightAnswer obey(const WeightOrder& order, const std::stop_token& stop = {});
  // The weights that it has, for a rank that reads some of them alone.
  std::unique_ptr<TensorSource> open() const;

 private:
  struct KnownSet {
    SeenFiles seen;
    std::optional<Fingerprint> fingerprint;  // The first set has one only if start-up needed it.
  };

  KnownSet check(const WeightSet& weights) const;
  void load(const WeightSet& weights, WeightAnswer& answer, const std::stop_token& stop);
  void keep(Region region, bool is_kept);
  std::unique_ptr<TensorSource> open(const SeenFiles& seen, Range beside) const;

  Rank& rank_;
  const Invocation& call_;
  const Range beside_;
  std::map<int64_t, KnownSet> known_;  // By number.
  std::optional<int64_t> held_;        // Unset while the weights are released, or a mixture.
  SeenFiles last_loaded_;
  std::set<Region> released_;
  RankAdapters adapters_{rank_, call_};
};

}  // namespace shoal
