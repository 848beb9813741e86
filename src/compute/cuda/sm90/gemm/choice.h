#pragma once

// Chooses a GEMM's cut: the one with the least time, by a model whose constants are in a table.

#include <array>
#include <functional>

#include "compute/cuda/gemm/coded_layout.h"
#include "compute/cuda/sm90/gemm/tiling.h"

namespace shoal::cuda {

// `groups` GEMMs of this size share a launch.
struct GemmSize {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t steps = 0;
  int64_t groups = 1;
  bool may_split = false;
  int64_t coded_bytes = 0;  // If the weights are coded panels: a row's bytes for each step.
};

struct TileCost {
  GemmTile tile;
  bool paired = false;
  float step_ns = 0;
  float tile_ns = 0;  // To store it and start the next.
  float join_ns = 0;  // To add up its spans,
  float span_ns = 0;  // and this much more for each.
};

struct GemmCosts {
  std::array<TileCost, 7> tiles;
  float launch_ns = 0;
  float memory_ns = 0;  // For memory to give one SM its share of a MiB for each SM.
};

// Fitted to the times that `gpu_bench tiles` took on an H200. It prints such a table.
inline constexpr GemmCosts kGemmCosts{{{{{16, 64}, false, 142, 171, 382, 2},
                                        {{64, 64}, false, 211, 392, 1041, 151},
                                        {{64, 128}, false, 289, 917, 1583, 154},
                                        {{128, 128}, false, 477, 873, 0, 0},
                                        {{128, 128}, true, 468, 1376, 0, 0},
                                        {{128, 256}, false, 785, 1569, 0, 0},
                                        {{128, 256}, true, 819, 1801, 0, 0}}},
                                      3094,
                                      31712};

// Estimates from the instructions that widen a step's weights, and from its wgmmas.
inline constexpr std::array kCodedTileCosts{TileCost{kSmallCodedTile, false, 300, 400, 1600, 80},
                                            TileCost{kMediumCodedTile, false, 620, 900, 2400, 800},
                                            TileCost{kHugeTile, false, 800, 1600, 0, 0}};

GemmSize gemm_size(int64_t rows, const CodedLayout& weights, bool may_split);
// Of the first GEMM of `groups` FFNs.
GemmSize gate_up_size(int64_t rows, const FfnShape& shape, int64_t groups, bool may_split);

// Those that are worth weighing.
void for_each_cut(const GemmSize& size, int multiprocessors,
                  const std::function<void(const GemmCut&)>& visit);
float predict_ns(const GemmSize& size, const GemmCut& cut, int multiprocessors,
                 const GemmCosts& costs = kGemmCosts);
GemmCut choose_cut(const GemmSize& size, int multiprocessors, const GemmCosts& costs = kGemmCosts);

// For deterministic mode: its spans depend on nothing but the weights' shape.
GemmCut choose_fixed_cut(int64_t rows, const MatrixLayout& weights, int multiprocessors);

// For a rank's `experts`, when `tokens` tokens each choose `top_k` of `routed` experts evenly.
// However much room there is for rows, only these are expected.
GemmCut choose_expert_cut(const FfnShape& experts, int64_t tokens, int64_t top_k, int64_t routed,
                          int multiprocessors);

constexpr int64_t steps_of(const MatrixLayout& weights) {
  return ceil_div(weights.line_bytes(), kPanelBytes);
}

}  // namespace shoal::cuda
