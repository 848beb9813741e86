#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/arithmetic.h"
#include "base/write_policy.h"
#include "compute/ops/hardware.h"

namespace shoal {

// How tokens reach experts on other ranks.
enum class ExpertExchange {
  kGather,      // Every rank sees every token, and partial sums are added.
  kNormal,      // All-to-all, sized for throughput.
  kLowLatency,  // All-to-all with a fixed capacity, inside the decode graph.
  kAuto,        // Normal for prefill, low-latency for decode.
};

// The parallel flags, with SGLang's meanings.
struct LayoutOptions {
  int64_t tp = 1;
  int64_t dp = 1;
  int64_t ep = 1;
  int64_t nodes = 1;
  bool dp_attention = false;
  bool dp_lm_head = false;
  bool replicate_dense = false;
  ExpertExchange exchange = ExpertExchange::kGather;
  int64_t redundant_experts = 0;
  // If set, a replica regroups when it loses ranks, and has slots to spare for this many at least.
  std::optional<int64_t> lost_ranks;
  const char* groups_flag = "--attn-dp-size";  // For messages: what sets `dp` under DP attention.
  int64_t pp = 1;
  std::vector<int64_t> stage_layers;  // How many each stage has. If empty, they are balanced.
  int64_t cp = 1;
  int64_t kv_ways = 1;

  int64_t replica_ranks() const { return tp * pp; }
  int64_t world_size() const { return replica_ranks() * (dp_attention ? 1 : dp); }
  // Rounded up, for nodes that make_layout() has yet to refuse.
  int64_t node_ranks() const { return ceil_div(world_size(), nodes); }
};

// What is done to experts while serving.
struct ExpertOptions {
  bool count_load = false;
  bool rebalance = false;
  bool spread_tokens = false;  // Over an expert's copies. Otherwise each rank keeps to one.
  // Halves a step, to exchange one half while the other computes, once a rank has this many tokens.
  std::optional<int64_t> overlap_tokens;
};

// Routed experts that run on the CPU beside a GPU.
struct OffloadOptions {
  std::string flag;  // The one that asks for it, or empty.
  // How many stay on the GPU, by the last of these that is set, or else by its memory.
  double host_gib = 0;                 // The most that a rank offloads.
  std::optional<int64_t> gpu_experts;  // Of each layer, on all expert groups together.
  std::optional<double> gpu_share;
  std::optional<int64_t> resident;       // On each rank, once the ranks have agreed on it.
  std::optional<int64_t> stream_tokens;  // See ExpertSplit.
  std::optional<bool> moves;
  std::string method;  // KTransformers' name for the experts' format, if one is expected.

  bool is_wanted() const { return !flag.empty(); }
  bool follows_memory() const { return host_gib == 0 && !gpu_experts && !gpu_share; }
};

// The prefix cache's tiers below the device.
struct TierOptions {
  bool host = false;
  double host_ratio = 2;  // Its size over that of the device's caches,
  double host_gb = 0;     // unless this is above 0.
  WritePolicy policy = WritePolicy::kThrough;
  bool on_decode = false;    // A decode server has a prefix cache too,
  bool prompt_only = false;  // with only the pages that it has received.
  bool disk = false;
  std::string disk_folder = "/tmp";
  double disk_gb = 32;
};

// Room for LoRA adapters. With no slots there is none.
struct AdapterOptions {
  int64_t slots = 0;
  int64_t rank = 0;
  std::vector<std::string> targets;  // See is_target().
  bool reaches_experts = true;       // Routed ones. It does not if they may be offloaded.
};

enum class Role { kWhole, kPrefill, kDecode };

// Every flag that bears on memory. Unset values are chosen to suit the model and the hardware.
struct PlanOptions {
  LayoutOptions layout;
  Role role = Role::kWhole;
  std::optional<int64_t> context_length;
  bool allow_longer_context = false;  // Than the model's.
  std::optional<int64_t> max_total_tokens;
  std::optional<int64_t> max_running_requests;  // For all attention groups together.
  std::optional<int64_t> running_requests_cap;  // Likewise. It only ever lowers that limit.
  std::optional<int64_t> chunked_prefill_size;  // Likewise. Below 1, only the next limit applies.
  int64_t max_prefill_tokens = 16384;
  std::optional<int64_t> page_size;
  std::optional<double> mem_fraction_static;
  std::optional<double> window_ratio;   // Window pages for each full page.
  std::optional<int64_t> window_pages;  // Once the ranks have agreed on them.
  bool prefix_cache = true;
  std::optional<int64_t> max_states;  // Slots and checkpoints, for all attention groups together.
  std::optional<double> state_ratio;  // Their memory over KV's.
  std::optional<int64_t> slots;       // These two once the ranks have agreed on them.
  std::optional<int64_t> checkpoints;
  bool graphs = true;
  std::optional<int64_t> graph_max_batch;
  std::vector<int64_t> graph_batches;
  int64_t dispatch_tokens = 128;  // What one rank may send in a low-latency exchange.
  bool fp8_kv = false;
  bool mtp = false;  // Load the MTP layer.
  int64_t draft_tokens =
      1;  // Query tokens a request in a decode step. With DSpark, 1 means its own.
  ExpertOptions experts;
  bool deterministic = false;
  OffloadOptions offload;
  TierOptions tiers;
  AdapterOptions adapters;
  bool records_experts = false;  // See StepLimits.
  bool memory_saver = false;     // Weights and caches can be released.
  std::optional<int64_t> stage;  // The one to plan. If unset, that with the least memory to spare.

  bool caches_prefixes() const {
    return prefix_cache && (role != Role::kDecode || tiers.on_decode);
  }
  // A decode server gets its recurrent state from elsewhere, whole.
  bool keeps_checkpoints() const { return prefix_cache && role != Role::kDecode; }
};

}  // namespace shoal
