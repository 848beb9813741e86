#pragma once

#include <ranges>
#include <span>

#include "compute/ops/ops.h"
#include "model/layers/adapters.h"
#include "model/layers/cache.h"
#include "model/parallel/comm.h"

namespace shoal {

// The memory between layers, with a row for each token of the largest step.
struct Workspace {
  View<float, 2> residual;
  View<float, 2> coefficients;  // See MixStreams. Null with one stream.
  View<float, 2> reads;         // Likewise, and null unless they are delayed.
  View<float, 3> snapshots;     // See MixSnapshots. Null without attention residuals.
  View<StepToken, 1> resolved;  // See Embed. Null unless some layer routes by token id.
  Activations<2> normed;
  RoundedRows rounded;        // Of `normed`.
  Activations<2> delta;       // What attention or the FFN adds to the residual.
  Activations<2> features;    // The states that a draft model reads, side by side. Or null.
  Activations<2> head_input;  // [logit_rows, hidden]
  View<float, 2> logits;      // [logit_rows, vocab]
  int64_t first_row = 0;      // Of the step's, where all but the last two start.

  // For the part of a step that starts at this row.
  Workspace from_row(int64_t first) const {
    const int64_t left = residual.shape[0] - first;
    const auto rest = [&](const auto& all) {
      return all.data == nullptr ? all : all.rows(first, left);
    };
    return {rest(residual), rest(coefficients),        rest(reads), rest(snapshots), rest(resolved),
            rest(normed),   rounded.rows(first, left), rest(delta), rest(features),  head_input,
            logits,         first_row + first};
  }
};

// What outlives a step, beside the KV cache, and is written once or by the device alone.
struct Tables {
  // Each layer's [context_length, rotated width]. Layers that rotate alike share one.
  std::vector<View<float, 2>> rope;
  View<int32_t, 2> slot_of_expert;  // [layers, slot_tables * experts]
  View<int32_t, 2> slot_tokens;     // [layers, experts_per_rank], if the load is counted
  View<TokenId, 1> last_sampled_tokens;
  Adapters adapters;
};

// Consecutive token rows that one attention call serves: many short sequences, or one long one.
struct AttentionRun {
  int64_t first_token = 0;
  int64_t tokens = 0;
  Sequences sequences;  // Their first_token counts from the run's.
  // For a long sequence only: its keys, and where its pages start in the step's page list.
  int64_t long_length = 0;
  int64_t long_first_page = 0;
  bool is_own = true;  // If not, another rank with the same heads attends for it.

  template <class Rows>
  Rows of(const Rows& all) const {
    return all.rows(first_token, tokens);
  }
};

// A step as a rank sees it that has borrowed a layer's pages: they are numbered afresh, from 1.
struct Borrowing {
  View<const int32_t, 1> lent_pages;  // Their own numbers. Later ones start empty.
  View<const StepToken, 1> tokens;
  std::span<const AttentionRun> runs;
};

// All that one trip through the layers reads and writes, apart from their own members.
struct Pass {
  Ops& ops;
  Comm& comm;
  const Workspace& space;
  const Tables& tables;
  const KvPools& kv;
  View<const StepToken, 1> tokens;
  std::span<const AttentionRun> runs;
  bool only_stores = false;  // Attention fills its cache and does no more, so it needs no rank.
  const Borrowing* borrowing = nullptr;  // Null if each layer with a home attends there.
  std::optional<int64_t> home;           // While such a layer does: its kv_rank().
  int64_t first_row = 0;                 // Of live().

  auto attending_runs() const {
    return runs.first(only_stores ? 0 : runs.size()) | std::views::filter(&AttentionRun::is_own);
  }
  bool is_away() const { return home && home != comm.layout().kv_rank(); }

  // For an op that reads weights of one of the model's layers, on the rows of these tokens.
  template <class Op>
  void apply(const Op& op, View<const StepToken, 1> rows) const {
    tables.adapters.run(ops, tables.adapters.of(rows), op);
  }
  void apply(const Linear& op) const { apply(op, tokens); }

  // The same pass on other memory, which must outlive it.
  Pass in(const Workspace& other) const {
    return {ops, comm, other, tables, kv, tokens, runs, only_stores, borrowing, home, first_row};
  }

  // For the rows of attending_runs(), to make the calls that treat each row alone.
  std::vector<Pass> own_parts() const {
    if (!comm.shares_rows()) return {*this};
    const Layout& layout = comm.layout();
    std::vector<Pass> parts;
    for (const Range rows :
         context_blocks(tokens.shape[0], layout.context_rank(), layout.attention_cp)) {
      if (rows.count == 0) continue;
      parts.emplace_back(*this).first_row = rows.first;
      parts.back().tokens = tokens.rows(rows.first, rows.count);
    }
    return parts;
  }

  // A workspace buffer's rows for this step.
  template <class Rows>
  Rows live(const Rows& all) const {
    return all.rows(first_row, tokens.shape[0]);
  }

  View<const StepToken, 1> routed_tokens() const {
    return space.resolved.data == nullptr ? tokens : live(space.resolved);
  }
  // A step's two halves take turns at each pause. So of a layer's buffer whose values must outlast
  // a pause, each half has its own rows: these.
  template <class Rows>
  Rows lasting(const Rows& all) const {
    return all.data == nullptr ? all : all.rows(space.first_row, all.shape[0] - space.first_row);
  }
};

}  // namespace shoal
