#pragma once

#include "apps/bench/bench_workload.h"
#include "apps/shared/client_flags.h"

namespace shoal::client {

inline constexpr int64_t kMostRequests = 1'000'000;

struct BenchOptions {
  std::vector<std::string> urls;
  std::vector<std::string> labels;
  std::string backend = "auto";
  std::optional<std::string> model;
  ClientOptions connection;

  std::string dataset;
  std::optional<std::string> dataset_file;
  RandomWorkload random{.prefix_tokens = 2048, .groups = 4};  // Those two, if prefixes are shared.
  AgentWorkload agents;
  bool fixes_output = false;  // --output-len was given.
  std::optional<int64_t> longest_conversation;
  int64_t seed = 0;
  bool ignore_eos = true;
  std::string extra_body = "{}";

  std::vector<int64_t> concurrencies;
  std::vector<double> rates;
  std::optional<int64_t> prompts;
  int64_t warm_ups = 1;
  bool flush_cache = false;

  bool as_json = false;
  std::optional<std::string> output_file;
  std::optional<std::string> chart;
  std::vector<std::string> earlier_runs;
  std::optional<std::string> title;

  bool has_agents() const { return dataset == "agent"; }
};

void declare_bench_flags(FlagTable& flags, BenchOptions& options);

}  // namespace shoal::client
