#pragma once

#include "base/error.h"
#include "compute/ops/expert_split.h"
#include "model/parallel/layout.h"
#include "model/spec/step_limits.h"

namespace shoal {

struct RankBytes {
  int64_t weights = 0;
  int64_t kv = 0;
  int64_t state = 0;  // Slots and checkpoints.
  int64_t workspace = 0;
  int64_t exchange = 0;
  int64_t reserve = 0;   // For CUDA and NCCL, or on a CPU for the server's own heap.
  int64_t adapters = 0;  // Their slots and their working memory.

  int64_t allocated() const { return weights + kv + state + workspace + exchange + adapters; }
  int64_t total() const { return allocated() + reserve; }
};

// What a GPU's rank takes of its host for offloaded experts.
struct HostShare {
  int64_t weights = 0;
  int64_t workspace = 0;
  int64_t threads = 0;

  int64_t total() const { return weights + workspace; }
};

// An attention group's copies of cached state in host memory. All are 0 if it keeps none.
struct HostTierPlan {
  int64_t pages = 0;
  int64_t window_pages = 0;
  int64_t checkpoints = 0;
  int64_t bytes = 0;  // On each rank.
  // By PageKind: the most that a page takes on any rank. A full one has its token ids too.
  std::array<int64_t, 4> page_bytes{};
  // Likewise: so many neighbouring ranks keep one copy between them.
  std::array<int64_t, 4> sharers{1, 1, 1, 1};
  int64_t relay_pages = 0;  // That they pass to each other at once,
  int64_t relay_bytes = 0;  // in this much of the workspace.
  int64_t step_pages = 0;   // The most that a step loads.
  int64_t disk_bytes = 0;   // The limit of the disk tier behind it, or 0.
};

// Everything that a rank will allocate, from config.json and the flags alone.
struct MemoryPlan {
  ModelConfig model;
  Layout layout;
  StepLimits limits;
  Workload workload;
  MatrixShape head;  // This rank's part of the output head, on the last stage.
  // The most that any layer has. See AttentionTraits.
  int64_t attention_heads = 0;
  int64_t extra_kernels = 0;
  int64_t rank_memory_bytes = 0;
  RankBytes bytes;
  ExpertSplit split;
  HostShare host;
  HostTierPlan host_tier;
  AdapterOptions adapters;
  int64_t expert_adapter_bytes = 0;  // The most that one layer's routed experts have.
  int64_t kv_bytes_per_token = 0;
  int64_t kv_page_bytes = 0;
  int64_t kv_pages = 0;      // Those that requests can have. The reserved page comes on top.
  int64_t window_pages = 0;  // Likewise.
  int64_t window_page_bytes = 0;
  int64_t checkpoints = 0;  // Likewise.
  int64_t checkpoint_bytes = 0;
  int64_t slot_bytes = 0;
  std::vector<std::string> warnings;  // Limits that work, but not as their flags suggest.

  int64_t slots() const { return limits.recurrent ? limits.requests : 0; }
  // A rank's experts of one layer that are on its device.
  int64_t resident_experts() const {
    return split.offloads() ? split.resident : layout.experts_per_rank;
  }
  int64_t kv_tokens() const { return kv_pages * limits.page_size; }
  // Ranks of one attention group hold the same tokens, and count once.
  int64_t total_kv_tokens() const {
    return kv_tokens() * layout.attention_groups * layout.replicas;
  }
  // Those whose windows fit at once.
  int64_t windowed_requests() const {
    return window_pages == 0 ? INT64_MAX : window_pages / limits.least_window_pages();
  }
  int64_t longest_request() const { return std::min(limits.context_length, kv_tokens()); }
};

// The parts that cannot shrink need more memory than a rank has.
struct DoesNotFit : Error {
  using Error::Error;
};

// Throws an Error, with the numbers and a remedy, unless the layout divides and fits.
// Whether the back end has kernels for `workload` is the caller's to check.
MemoryPlan make_plan(const ModelConfig& model, const PlanOptions& options, const Hardware& hardware,
                     const Sizing& sizing);

}  // namespace shoal
