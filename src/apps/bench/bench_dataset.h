#pragma once

#include "apps/bench/bench_file.h"
#include "apps/bench/bench_load.h"
#include "apps/bench/bench_options.h"

namespace shoal::client {

// The workload that the flags ask for, from a file or drawn at random.
class BenchDataset {
 public:
  explicit BenchDataset(const BenchOptions& options);

  bool has(PromptForm form) const;
  // Those of one run. A file's are repeated if there are too few.
  std::vector<BenchRequest> requests(const Pace& pace, Api api) const;
  // Short requests, none of which follows another.
  std::vector<BenchRequest> warm_ups(int64_t count, Api api) const;

  nlohmann::ordered_json json() const;
  std::string title() const;

 private:
  std::vector<BenchRequest> draw(int64_t count, uint64_t seed, Api api) const;

  const BenchOptions& options_;
  RequestFile file_;
};

}  // namespace shoal::client
