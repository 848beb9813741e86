#pragma once

// An all-reduce of a few rows among the GPUs of one node, in one kernel and one trip.

#include <optional>

#include "compute/cuda/queue.h"
#include "compute/ops/moe_ops.h"

namespace shoal::cuda {

// Each rank's memory that its peers write to. It starts as zeros.
struct NodeSumWindow {
  static constexpr int kRanks = 8;
  static constexpr int kRows = 32;
  static constexpr int kColumns = 8192;

  alignas(16) BF16 parts[2][kRanks][kRows][kColumns];  // Even and odd rounds take turns.
  uint64_t arrivals[2][kRows];
  uint64_t rounds[kRows];  // Here, so that a graph can be replayed.
  uint64_t given_up;       // After one wait has run out, no other begins.
};

struct NodeTeam {
  NodeSumWindow* windows[NodeSumWindow::kRanks] = {};  // As this GPU maps them.
  int32_t rank = 0;
  int32_t ranks = 0;
  // A bound on each wait. The watchdog usually ends a stalled step long before it.
  float patience_seconds = 1800;
};

// out = the sum of the ranks' `out`, in rank order and in FP32.
struct NodeSum {
  NodeTeam team;
  Activations<2> out;
  std::optional<Combine> combine;  // Makes this rank's `out` first.
};

// Queues the sum of dense BF16 rows, or gives false if they are too many or too wide. It takes over
// a Combine that is held, and is itself held for a norm.
bool sum_in_node(Queue& queue, const NodeTeam& team, const Activations<2>& values);
// `norm` is null, or has the sum as its delta.
void launch_node_sum(Queue& queue, const NodeSum& op, const AddNorm* norm);

}  // namespace shoal::cuda
