#pragma once

#include <memory>

#include "cluster/rank/cluster_flags.h"
#include "cluster/rank/plan_flags.h"
#include "compute/registry/back_end.h"
#include "model/spec/model_config.h"

namespace shoal {

class HubCommits;

struct ModelOptions {
  std::string path;
  std::string tokenizer_path;
  std::string revision = "main";
  std::optional<std::string> download_dir;
  std::string overrides = "{}";
  std::string load_format = "auto";
  std::string quantization;
  bool skip_tokenizer = false;
  std::optional<std::string> chat_template;
  int64_t parallel_reads = 32;              // Of weights, by all of a node's ranks.
  std::optional<DraftMethod> draft_method;  // Set if a draft model is to be loaded.
  std::string draft_path;
  std::string draft_revision = "main";
  std::string home = "~";
  std::optional<std::string> node_commit;  // See kCommitVariable.
  std::shared_ptr<HubCommits> commits;     // Shared by every copy.
};

struct NamedAdapter {
  std::string name;
  std::string path;
};

// The flags that every rank reads, typed and checked.
struct Options {
  ModelOptions model;
  DeviceOptions device;
  PlanOptions plan;
  LayoutWishes layout_wishes;
  ClusterOptions cluster;
  BalancingOptions balancing;
  TransferOptions transfer;
  std::vector<NamedAdapter> adapters;  // To load at the start.
  std::string host;                    // Where HTTP listens.
  int64_t request_memory_bytes = 0;
  std::optional<double> watchdog_seconds;
  std::string log_level;
  std::string cases;  // For `shoal check`: a part of the names of those to run.
};

// What any rank takes, whether it serves or checks.
void declare_rank_flags(FlagTable& flags, Options& options);
// A server's rank takes these two. The second includes the above.
void declare_model_flags(FlagTable& flags, ModelOptions& model);
void declare_serving_rank_flags(FlagTable& flags, Options& options);

// What --device asks for on this machine: the share of the rank that is `node_rank` among its own.
BackEnd local_back_end(const Options& options, int64_t node_rank, spdlog::logger& log);

// --watchdog-timeout, or the default for a device.
double step_limit_seconds(const Options& options, const std::string& device);
// How long a GPU waits for the CPU to run one round of offloaded experts.
double host_round_seconds(const Options& options);

}  // namespace shoal
