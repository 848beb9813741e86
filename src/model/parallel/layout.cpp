#include "model/parallel/layout.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace shoal {

Layout derive_layout(const ModelConfig& model, const LayoutOptions& options) {
  Layout layout{.ranks = options.tp,
                .nodes = ceil_div(options.nodes, options.pp),
                .all_nodes = options.nodes,
                .stages = options.pp,
                .attention_cp = options.cp,
                .kv_ways = options.kv_ways};
  (options.dp_attention ? layout.attention_groups : layout.replicas) = options.dp;
  layout.attention_tp = std::max<int64_t>(1, layout.ranks / layout.attention_groups);
  layout.dense_tp = options.replicate_dense ? 1 : layout.ranks;
  layout.head_tp = options.dp_lm_head ? layout.attention_tp : layout.ranks;
  layout.regroups = options.lost_ranks.has_value();
  if (!model.moe) return layout;

  layout.exchange = layout.ranks == 1 ? ExpertExchange::kGather : options.exchange;
  const bool gathers = layout.exchange == ExpertExchange::kGather;
  layout.expert_groups = gathers ? options.ep : layout.ranks;
  layout.expert_tp = std::max<int64_t>(1, layout.ranks / layout.expert_groups);
  layout.experts_per_rank = (model.moe->experts + options.redundant_experts) / layout.expert_groups;
  if (const int64_t left =
          layout.ranks - round_up(options.lost_ranks.value_or(0), layout.attention_tp);
      options.lost_ranks && left > 0) {
    layout.experts_per_rank =
        std::max(ceil_div(model.moe->experts + options.redundant_experts, layout.expert_groups),
                 ceil_div(model.moe->experts, left));
  }
  return layout;
}

std::optional<int64_t> Layout::home_of(int64_t layer) const {
  if (layer >= std::ssize(kv_homes) || kv_homes[layer] < 0) return std::nullopt;
  return kv_homes[layer];
}

int64_t Layout::stage_of(int64_t layer) const {
  return std::ranges::upper_bound(stage_starts, layer) - stage_starts.begin();
}

Range Layout::layers_of(int64_t of_stage, const ModelConfig& model) const {
  const int64_t first = of_stage == 0 ? 0 : stage_starts.at(of_stage - 1);
  return {first,
          (of_stage == stages - 1 ? model.layer_count() : stage_starts.at(of_stage)) - first};
}

int64_t Layout::group_of(int64_t number) const {
  return number / replica_ranks() * attention_groups + number % ranks / attention_tp;
}

std::vector<int64_t> Layout::ranks_of_group(int64_t group) const {
  const int64_t first =
      group / attention_groups * replica_ranks() + group % attention_groups * attention_tp;
  std::vector<int64_t> numbers(stages * attention_tp);
  for (int64_t i = 0; i < std::ssize(numbers); ++i)
    numbers[i] = first + i / attention_tp * ranks + i % attention_tp;
  return numbers;
}

Range Layout::node_ranks(int64_t of_rank) const {
  if (node_of_rank.empty()) {
    const int64_t each = ceil_div(ranks, nodes);
    const int64_t first = of_rank - of_rank % each;
    return {first, std::min(each, ranks - first)};
  }
  const auto run = std::ranges::equal_range(node_of_rank, node_of_rank.at(of_rank));
  return {run.begin() - node_of_rank.begin(), std::ssize(run)};
}

balance::Placement Layout::placement_of(int64_t layer, int64_t experts) const {
  return layer < std::ssize(placements) ? placements[layer]
                                        : balance::trivial_placement(experts, all_slots());
}

int64_t head_rows(int64_t vocab, int64_t ways) {
  return std::min(vocab, round_up(vocab, kVocabPadding) / ways);
}

}  // namespace shoal
