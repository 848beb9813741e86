#pragma once

#include <unordered_map>

#include "compute/ops/ops.h"

namespace shoal {

// Runs the ops that read weights, and adds each row's own LoRA adapter if those weights have any.
// Which ops it queues never depends on the rows' adapters, so one graph serves every mix.
struct Adapters {
  // An FFN has all three parts, in order. Those that are no targets have no ranks.
  std::unordered_map<const void*, std::vector<LowRank>> parts_of;  // By weight.
  Activations<1> taps;                                             // Room for any FfnTaps.

  static constexpr int64_t kTapWidths = 5;  // Of its FFN, in a row of taps.

  // Null if no weight has any.
  RowAdapters of(View<const StepToken, 1> tokens) const {
    return parts_of.empty() ? RowAdapters() : adapters_of(tokens);
  }

  void run(Ops& ops, RowAdapters adapters, const Linear& op) const;
  void run(Ops& ops, RowAdapters adapters, FeedForward op) const;
  void run(Ops& ops, RowAdapters adapters, RunExperts op) const;
  void run(Ops& ops, RowAdapters adapters, const MlaAbsorb& op) const;
  void run(Ops& ops, RowAdapters adapters, const MlaValues& op) const;
  void run(Ops& ops, RowAdapters adapters, MlaPrefill op) const;
};

}  // namespace shoal
