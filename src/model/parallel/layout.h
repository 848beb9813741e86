#pragma once

#include "base/range.h"
#include "model/parallel/options.h"
#include "model/parallel/placement.h"
#include "model/spec/model_config.h"

namespace shoal {

// How a model is spread over ranks. Each `_tp` is the number of ways that a part is split.
struct Layout {
  int64_t replicas = 1;  // Whole copies of the model, which share nothing.
  int64_t ranks = 1;     // In one stage of a replica. Stages are alike but for their layers.
  int64_t nodes = 1;     // That those span.
  int64_t attention_groups = 1;  // In one replica. Each has its own requests and KV.
  int64_t attention_tp = 1;      // A group's ranks in one stage.
  int64_t expert_groups = 1;     // Each holds its own experts.
  int64_t expert_tp = 1;
  int64_t experts_per_rank = 0;
  int64_t dense_tp = 1;
  int64_t head_tp = 1;
  ExpertExchange exchange = ExpertExchange::kGather;

  bool regroups = false;  // When it loses ranks.
  bool counts_load = false;
  bool moves_experts = false;
  int64_t slot_tables = 1;                     // See Route.
  std::vector<balance::Placement> placements;  // At the start, for each layer. Empty if trivial.

  // Ascending, for each of a stage's ranks. If empty, they make `nodes` equal runs.
  std::vector<int64_t> node_of_rank;

  int64_t all_nodes = 1;
  int64_t stages = 1;
  std::vector<int64_t> stage_starts;  // The first layer of each but the first.
  // So many consecutive ranks of a group have the same heads, and share a prefill's rows.
  int64_t attention_cp = 1;
  // So many consecutive ranks, which would cache the same entries, keep different layers' instead.
  int64_t kv_ways = 1;
  std::vector<int64_t> kv_homes;  // If those are several: see home_of().

  int64_t rank = 0;  // This one, in its stage. A group's ranks are consecutive.
  int64_t stage = 0;

  int64_t replica_ranks() const { return stages * ranks; }
  int64_t world_size() const { return replicas * replica_ranks(); }
  int64_t attention_group() const { return rank / attention_tp; }
  int64_t attention_rank() const { return rank % attention_tp; }
  int64_t head_ways() const { return attention_tp / attention_cp; }
  int64_t head_rank() const { return attention_rank() / attention_cp; }
  int64_t context_rank() const { return rank % attention_cp; }
  int64_t kv_rank() const { return rank % kv_ways; }
  // The kv_rank() that holds the full pages which a layer's attention reads. Unset if all do.
  std::optional<int64_t> home_of(int64_t layer) const;

  bool is_first_stage() const { return stage == 0; }
  bool is_last_stage() const { return stage == stages - 1; }
  int64_t stage_of(int64_t layer) const;  // A drafter's are the last one's.
  Range layers_of(int64_t of_stage, const ModelConfig& model) const;
  // A server's ranks are numbered by replica, then by stage. Its groups count over all replicas.
  int64_t group_of(int64_t number) const;
  std::vector<int64_t> ranks_of_group(int64_t group) const;

  Range node_ranks(int64_t of_rank) const;  // The stage's, on that rank's node.
  // The expert slots on this rank.
  Range slots() const { return {rank / expert_tp * experts_per_rank, experts_per_rank}; }
  int64_t all_slots() const { return expert_groups * experts_per_rank; }
  balance::Placement placement_of(int64_t layer, int64_t experts) const;
};

// What the flags ask for, whether or not the model divides that way, and with no layers given to
// stages or homes. See make_layout().
Layout derive_layout(const ModelConfig& model, const LayoutOptions& options);

inline constexpr int64_t kVocabPadding = 64;

// The rows of the output head that each of `ways` ranks holds, from first_of_part() on.
int64_t head_rows(int64_t vocab, int64_t ways);

}  // namespace shoal
