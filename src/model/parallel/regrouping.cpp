#include "model/parallel/regrouping.h"

#include <algorithm>
#include <ranges>

#include "base/arithmetic.h"
#include "base/error.h"

namespace shoal {

// A lone rank has no exchange, and its layers were built for one.
int64_t least_ranks(const Layout& full, int64_t experts) {
  return round_up(std::max<int64_t>(ceil_div(experts, full.experts_per_rank), 2),
                  full.attention_tp);
}

Layout regrouped(const Layout& full, std::span<const int64_t> ranks) {
  Layout layout = full;
  layout.ranks = layout.expert_groups = std::ssize(ranks);
  layout.attention_groups = layout.ranks / layout.attention_tp;
  layout.placements.clear();
  layout.node_of_rank.clear();
  layout.nodes = 0;
  int64_t last_node = -1;
  for (const int64_t rank : ranks) {
    const int64_t node = rank / (full.ranks / full.nodes);
    if (std::exchange(last_node, node) != node) ++layout.nodes;
    layout.node_of_rank.push_back(layout.nodes - 1);
  }
  layout.all_nodes = layout.nodes;
  return layout;
}

balance::Placement refilled(balance::Placement held, int64_t experts, int64_t ranks) {
  const int64_t slots = std::ssize(held);
  SHOAL_CHECK(slots >= experts && slots % ranks == 0);
  std::vector<int64_t> copies(experts);
  for (const int32_t expert : held) {
    if (expert != kUnknownExpert) ++copies.at(expert);
  }
  std::vector<int64_t> reads(ranks);
  // An unknown slot must be read in any case, and an expert's only copy must stay.
  const auto cost = [&](int64_t slot) {
    const bool is_known = held[slot] != kUnknownExpert;
    const int64_t count = is_known ? copies[held[slot]] : 0;
    return std::tuple(count == 1, is_known, reads[slot / (slots / ranks)], -count);
  };
  while (std::ranges::count(copies, 0) + std::ranges::count(held, kUnknownExpert) > 0) {
    const auto rarest = static_cast<int32_t>(std::ranges::min_element(copies) - copies.begin());
    const int64_t slot = std::ranges::min(std::views::iota(int64_t{0}, slots), {}, cost);
    if (held[slot] != kUnknownExpert) --copies[held[slot]];
    ++copies[held[slot] = rarest];
    ++reads[slot / (slots / ranks)];
  }
  return held;
}

}  // namespace shoal
