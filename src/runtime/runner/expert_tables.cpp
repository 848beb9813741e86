#include "runtime/runner/expert_tables.h"

#include <algorithm>
#include <set>

#include "model/parallel/expert_slots.h"
#include "model/parallel/regrouping.h"
#include "model/parallel/residency.h"

namespace shoal {
namespace {

int64_t bytes_of(const std::vector<int32_t>& values) {
  return std::ssize(values) * int64_t{sizeof(int32_t)};
}

std::vector<int32_t> own_part(const Layout& layout, const balance::Placement& placement) {
  const auto first = placement.begin() + layout.slots().first;
  return {first, first + layout.experts_per_rank};
}

Error impossible_placement(int64_t layer) {
  return failure(fmt::format("the leader sent an impossible placement for layer {}", layer));
}

}  // namespace

HeldExperts experts_of_rank(const MemoryPlan& plan, const Tables& tables) {
  HeldExperts held;
  for (int64_t layer = 0; layer < tables.slot_of_expert.shape[0]; ++layer)
    held.push_back(own_part(plan.layout, plan.layout.placement_of(layer, plan.model.moe->experts)));
  return held;
}

ExpertTables::ExpertTables(const MemoryPlan& plan, Device& device, const Peers& peers,
                           const Decoder& decoder, const Tables& tables,
                           const AdapterMemory& adapters, HeldExperts& held)
    : plan_(plan),
      device_(device),
      peers_(peers),
      decoder_(decoder),
      tables_(tables),
      adapters_(adapters),
      held_(held) {
  HostCopies host;
  for (int64_t layer = 0; layer < tables.slot_of_expert.shape[0]; ++layer) {
    placements_.push_back(plan.layout.placement_of(layer, plan.model.moe->experts));
    upload_tables(layer, host);
  }
  if (plan.layout.counts_load) clear_counts(host);
  wait_for(device);
}

std::function<void(StepResult&)> ExpertTables::launch(const ExpertOrders& orders) {
  if (!orders.report_load && orders.moves.empty()) return {};
  const auto host = std::make_shared<HostCopies>();
  if (orders.report_load) report(*host);
  for (const LayerPlacement& move : orders.moves) {
    check(move);
    if (plan_.layout.stage_of(move.layer) != plan_.layout.stage) continue;
    const std::vector<int32_t> next = own_part(plan_.layout, move.experts);
    for (size_t slot = 0; slot < next.size(); ++slot) {
      if (held_[move.layer][slot] != next[slot]) held_[move.layer][slot] = kUnknownExpert;
    }
    if (plan_.split.offloads()) {
      swap_experts(move.layer, next);
    } else {
      copy_experts(move.layer, move.experts);
    }
    placements_[move.layer] = move.experts;
    upload_tables(move.layer, *host);
  }
  return [this, host, orders](StepResult& result) {
    const Layout& layout = plan_.layout;
    for (const LayerPlacement& move : orders.moves)
      held_[move.layer] = own_part(layout, move.experts);
    if (!orders.report_load || layout.rank != 0) return;
    const View<const int32_t, 3> gathered(
        host->front().data(),
        {layout.expert_groups, plan_.model.layer_count(), layout.experts_per_rank});
    for (int64_t layer = 0; layer < plan_.model.layer_count(); ++layer) {
      for (int64_t group = 0; group < layout.expert_groups; ++group) {
        std::copy_n(gathered[group][layer].data, layout.experts_per_rank,
                    std::back_inserter(result.slot_tokens));
      }
    }
  };
}

// The first rank of each expert group tells the stage's first, and all start again from zero.
void ExpertTables::report(HostCopies& host) {
  const Layout& layout = plan_.layout;
  if (!layout.counts_load) throw failure("the leader asked for a load that is not counted");
  const View<int32_t, 2>& own = tables_.slot_tokens;
  std::vector<int32_t>& all = host.emplace_back(plan_.model.layer_count() * layout.all_slots());
  int32_t* gathered = own.data;
  if (layout.ranks > 1) {
    const int64_t bytes = bytes_of(all) / layout.expert_groups;
    std::vector<Parcel> sent(layout.ranks);
    std::vector<Parcel> received(layout.ranks);
    if (layout.rank % layout.expert_tp == 0) sent[0].bytes = bytes;
    for (int64_t group = 0; layout.rank == 0 && group < layout.expert_groups; ++group) {
      received[group * layout.expert_tp] = {group * bytes, bytes};
    }
    gathered = peers_.buffers().slot_tokens.data;
    peers_.fabric()->all_to_all(reinterpret_cast<std::byte*>(own.data), sent,
                                reinterpret_cast<std::byte*>(gathered), received);
  }
  if (layout.rank == 0) device_.download(all.data(), gathered, bytes_of(all));
  clear_counts(host);
}

void ExpertTables::clear_counts(HostCopies& host) {
  const std::vector<int32_t>& zeros = host.emplace_back(tables_.slot_tokens.elements());
  device_.upload(tables_.slot_tokens.data, zeros.data(), bytes_of(zeros));
}

void ExpertTables::check(const LayerPlacement& move) const {
  const std::set<int32_t> placed(move.experts.begin(), move.experts.end());
  const bool moves = plan_.layout.moves_experts || plan_.split.swaps_per_step > 0;
  if (!moves || move.layer < 0 || move.layer >= plan_.model.layer_count() ||
      !plan_.model.layers[move.layer].has_experts() ||
      std::ssize(move.experts) != plan_.layout.all_slots() ||
      std::ssize(placed) != plan_.model.moe->experts || *placed.begin() != 0 ||
      *placed.rbegin() != std::ssize(placed) - 1) {
    throw impossible_placement(move.layer);
  }
}

void ExpertTables::swap_experts(int64_t layer, const balance::Placement& own) {
  const auto swaps =
      balance::swaps_between(own_part(plan_.layout, placements_[layer]), own, plan_.split.resident);
  if (!swaps) throw impossible_placement(layer);
  const auto& experts = dynamic_cast<const SplitFfns&>(*decoder_.experts_of(layer));
  for (const auto& [resident, offloaded] : *swaps) experts.swap(resident, offloaded);
}

// A slot may be both a source and a target, so arrivals wait in a buffer until all have been sent.
// Each exchange fills one piece of every rank's nth slot.
void ExpertTables::copy_experts(int64_t layer, const balance::Placement& next) {
  const Layout& layout = plan_.layout;
  const Range own = layout.slots();
  const Ffns& experts = *decoder_.experts_of(layer);
  const std::vector<int32_t> sources =
      copy_sources(placements_[layer], next, topology_of(plan_.model, layout));
  const auto rank_with = [&](int64_t slot) {
    return slot / own.count * layout.expert_tp + layout.rank % layout.expert_tp;
  };

  std::vector<std::vector<std::span<std::byte>>> memory;
  std::byte* lowest = experts.memory_of(0)[0].data();
  for (int64_t index = 0; index < own.count; ++index) {
    auto& pieces = memory.emplace_back(experts.memory_of(index));
    std::ranges::copy(adapters_.memory_of(layer, index), std::back_inserter(pieces));
    for (const std::span<std::byte> piece : pieces)
      lowest = std::min(lowest, piece.data(), std::less());
  }

  std::byte* free = peers_.buffers().arriving.data;
  std::vector<std::pair<std::span<std::byte>, std::byte*>> arrivals;
  for (int64_t index = 0; index < own.count; ++index) {
    for (size_t piece = 0; piece < memory[index].size(); ++piece) {
      const int64_t bytes = std::ssize(memory[index][piece]);
      std::vector<Parcel> sent(layout.ranks);
      std::vector<Parcel> received(layout.ranks);
      bool any = false;
      for (int64_t slot = index; slot < layout.all_slots(); slot += own.count) {
        const int64_t source = sources[slot];
        if (source == kNoSlot) continue;
        any = true;
        if (own.holds(source))
          sent[rank_with(slot)] = {memory[source - own.first][piece].data() - lowest, bytes};
        if (!own.holds(slot)) continue;
        received[rank_with(source)].bytes = bytes;
        arrivals.emplace_back(memory[index][piece], free);
      }
      if (any) peers_.fabric()->all_to_all(lowest, sent, free, received);
      free += bytes;
    }
  }
  for (const auto& [target, arrived] : arrivals)
    device_.upload(target.data(), arrived, std::ssize(target));
}

void ExpertTables::upload_tables(int64_t layer, HostCopies& host) {
  const std::vector<int32_t>& tables =
      host.emplace_back(slot_tables(plan_.layout, placements_[layer], plan_.model.moe->experts));
  device_.upload(tables_.slot_of_expert[layer].data, tables.data(), bytes_of(tables));
}

}  // namespace shoal
