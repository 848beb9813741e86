#pragma once

// A rank's memory apart from its weights and exchange buffers. The planner and the runner both call
// these.

#include "model/decoder/model_weights.h"
#include "model/plan/plan.h"

namespace shoal {

inline int64_t aligned(int64_t bytes) { return round_up(bytes, kAllocationAlignment); }

// What the host tells the device in a step, and what comes back. The device has one copy at
// fixed addresses; the host has one for each step in flight.
struct StepArrays {
  View<StepToken, 1> tokens;
  View<Sequence, 1> sequences;
  View<PageId, 1> pages;
  View<PageId, 1> window_pages;  // Null if the model has none.
  View<PageId, 1> checkpoints;   // Likewise.
  View<int32_t, 1> logit_rows;   // The token rows whose logits are needed.
  View<SamplingRow, 1> sampling;
  View<LogitBias, 1> biases;
  View<MaskWord, 2> masks;  // [draws, mask_words(vocab)]
  View<LogprobQuery, 1> queries;
  View<TokenId, 1> sampled;
  View<float, 1> answers;
  View<TokenId, 1> top_tokens;
  View<float, 1> top_logprobs;
  // See Borrowing. They are null unless KV is split.
  View<int32_t, 1> lent_pages;
  View<PageId, 1> borrowed_pages;  // Beside `pages`.
  View<StepToken, 1> borrowed_tokens;
};

// Also gives each layer its own buffers.
Workspace declare_workspace(const MemoryPlan& plan, ModelWeights& weights, const Sizing& sizing,
                            const Allocate& allocate);
Tables declare_tables(const MemoryPlan& plan, std::span<const Layer> layers,
                      const Allocate& allocate);
StepArrays declare_step_arrays(const ModelConfig& model, const StepLimits& limits,
                               const Allocate& allocate);
// Those that requests can have.
int64_t pages_of_kind(const MemoryPlan& plan, PageKind kind);
// The layers' caches, with the reserved page on top of the plan's. The pool of tokens is not among
// them.
KvPools declare_caches(const MemoryPlan& plan, std::span<const Layer> layers, const Sizing& sizing,
                       const Allocate& allocate);

}  // namespace shoal
