// docs/planning.md gives the source of each figure. All err on the high side.

#include "model/plan/reserve.h"

namespace shoal {
namespace {

constexpr int64_t kCpuReserve = 256 * kMiB;

constexpr int64_t kContextBytes = 768 * kMiB;  // With every kernel's code.
// A large allocation takes whole 2 MiB pages.
constexpr int64_t kRoundingBytesPerLayer = 16 * kMiB;
constexpr int64_t kCommunicatorBytes = kGiB;  // Its rings, trees and NVLS buffers.
// NCCL gives each channel to a peer 12 MiB. Within one node there are 32, and else about 2.
constexpr int64_t kBytesPerPeerOnOneNode = 480 * kMiB;
constexpr int64_t kBytesPerPeer = 32 * kMiB;

constexpr int64_t kBytesPerGraphKernel = 64 * kKiB;
// With split KV, most layers have exchanges with their home in place of attention's kernels.
constexpr int64_t kKernelsPerLayer = 24;
constexpr int64_t kKernelsPerRound = 20;  // Of an all-to-all, with its experts.
constexpr int64_t kKernelsPerHostRound = 4;
// For what follows the last reading: the KV pool's own pages, and its registration for transfer.
constexpr int64_t kSlackBytes = 256 * kMiB;

int64_t own_layers(const MemoryPlan& plan) {
  return plan.layout.layers_of(plan.layout.stage, plan.model).count;
}

int64_t estimated_library_bytes(const MemoryPlan& plan, bool uses_nccl) {
  const Layout& layout = plan.layout;
  const int64_t cuda = kContextBytes + own_layers(plan) * kRoundingBytesPerLayer;
  if (!uses_nccl) return cuda;
  const int64_t communicators = (layout.ranks > 1 ? 1 : 0) +
                                (layout.attention_tp > 1 && layout.attention_groups > 1 ? 1 : 0) +
                                (layout.is_first_stage() ? 0 : 1) +
                                (layout.is_last_stage() ? 0 : 1);
  const bool one_node = layout.nodes <= layout.replicas;
  return cuda + communicators * kCommunicatorBytes +
         (layout.ranks - 1) * (one_node ? kBytesPerPeerOnOneNode : kBytesPerPeer);
}

int64_t graph_kernels(const MemoryPlan& plan, int64_t rows, int64_t layers) {
  const StepLimits& limits = plan.limits;
  const int64_t share = ceil_div(rows, plan.layout.attention_tp);
  const int64_t halves =
      share * plan.layout.attention_tp >= limits.overlap_tokens ? limits.lanes : 1;
  const int64_t rounds = limits.low_latency_tokens > 0
                             ? ceil_div(ceil_div(share, halves), limits.low_latency_tokens)
                             : 0;
  const int64_t host_rounds =
      plan.split.offloads()
          ? rounds + ceil_div(rows * plan.layout.attention_groups, plan.split.round_tokens)
          : 0;
  // One layer more stands for the head and the sampler.
  return (layers + 1) * halves *
         (kKernelsPerLayer + plan.extra_kernels + rounds * kKernelsPerRound +
          host_rounds * kKernelsPerHostRound);
}

}  // namespace

int64_t graph_bytes(const MemoryPlan& plan) {
  const StepLimits& limits = plan.limits;
  const int64_t passes = limits.drafts_blocks() ? 1 : limits.draft_tokens;
  const int64_t layers =
      own_layers(plan) + (limits.mtp && plan.layout.is_last_stage()
                              ? passes * plan.model.drafter_layers() + limits.draft_tokens
                              : 0);
  int64_t kernels = 0;
  for (const int64_t rows : limits.graph_batches) kernels += graph_kernels(plan, rows, layers);
  for (const int64_t rows : limits.verify_batches) kernels += graph_kernels(plan, rows, layers);
  return kernels * kBytesPerGraphKernel;
}

int64_t reserve_bytes(const MemoryPlan& plan, const Hardware& hardware) {
  if (!hardware.gpu) return kCpuReserve / hardware.process_ranks;
  const bool uses_nccl = plan.layout.replica_ranks() > 1 && hardware.process_ranks == 1;
  return hardware.library_bytes.value_or(estimated_library_bytes(plan, uses_nccl)) +
         graph_bytes(plan) + kSlackBytes;
}

}  // namespace shoal
