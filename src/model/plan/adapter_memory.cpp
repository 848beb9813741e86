#include "model/plan/adapter_memory.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>

#include "model/checkpoint/peft_names.h"
#include "model/decoder/adapter.h"
#include "model/decoder/loader.h"

namespace shoal {
namespace {

constexpr int64_t kSlotMultiple = 64;  // Of values, so that each slot is aligned for any load.

int64_t matrices_of(const AdapterSite& site) { return std::max<int64_t>(site.expert_slots, 1); }

int64_t bytes_of_matrix(const Activations<3>& factors) {
  return factors.stride[0] * size_of(factors.type);
}

// It adds zeros until it is given memory and ranks.
LowRank empty_low_rank(const AdapterSite& site, DType type) {
  return {.down = {nullptr, type, {matrices_of(site), 0, 0, site.own_columns.count}},
          .up = {nullptr, type, {matrices_of(site), 0, 0, site.own_rows.count}},
          .first_row = site.first_row};
}

LowRank low_rank_of(const AdapterMemory::Target& target, View<int32_t, 2> ranks) {
  const Activations<3>& all = target.factors;
  const auto factor = [&](int64_t first, int64_t width) {
    return ConstActivations<4>(all.slice(2, first, 0).data, all.type,
                               Extents<4>{{all.shape[0], all.shape[1], target.rank, width},
                                          {all.stride[0], all.stride[1], width, 1}});
  };
  const int64_t columns = target.site.own_columns.count;
  return {factor(0, columns), factor(target.rank * columns, target.site.own_rows.count), ranks,
          target.site.first_row};
}

int64_t tapped_rows(const MemoryPlan& plan, const AdapterSite& site) {
  if (site.expert_slots == 0) return plan.limits.tokens;
  if (plan.layout.exchange == ExpertExchange::kGather)
    return plan.limits.tokens * plan.model.moe->top_k;
  return plan.workload.moe[0].dispatched_rows;
}

}  // namespace

std::vector<std::span<std::byte>> AdapterMemory::memory_of(int64_t layer,
                                                           int64_t expert_slot) const {
  std::vector<std::span<std::byte>> pieces;
  for (const auto& [site, rank, factors] : targets) {
    if (site.layer == layer && site.expert_slots > 0)
      pieces.emplace_back(factors.rows(expert_slot, 1).data, bytes_of_matrix(factors));
  }
  return pieces;
}

int64_t AdapterMemory::most_expert_bytes() const {
  std::map<int64_t, int64_t> by_layer;
  int64_t most = 0;
  for (const auto& [site, rank, factors] : targets)
    most = std::max(most, by_layer[site.layer] += site.expert_slots * bytes_of_matrix(factors));
  return most;
}

AdapterMemory declare_adapters(const MemoryPlan& plan, std::span<const AdapterSite> sites,
                               const Sizing& sizing, const Allocate& allocate) {
  const AdapterOptions& options = plan.adapters;
  AdapterMemory memory;
  if (options.slots == 0) return memory;
  std::set<const void*> adapted;
  int64_t tap_values = 0;
  for (const AdapterSite& site : sites) {
    const int64_t rank = rank_limit(site, options);
    if (rank == 0) continue;
    const int64_t rows = site.own_rows.count;
    const int64_t columns = site.own_columns.count;
    place(memory.targets.emplace_back(site, rank).factors, sizing.cache_type(), allocate,
          {matrices_of(site), options.slots, round_up(rank * (columns + rows), kSlotMultiple)});
    adapted.insert(site.weight);
    if (!site.part) continue;
    const int64_t width = site.part == FfnPart::kDown ? columns : rows;
    tap_values = std::max(tap_values, tapped_rows(plan, site) * width * Adapters::kTapWidths);
  }
  place(memory.ranks, allocate, {options.slots, std::ssize(memory.targets)});
  place(memory.adapters.taps, sizing.activation_type(), allocate, {tap_values});
  if (memory.ranks.data == nullptr) return memory;

  int64_t index = 0;
  for (const AdapterSite& site : sites) {
    if (!adapted.contains(site.weight)) continue;
    std::vector<LowRank>& parts = memory.adapters.parts_of[site.weight];
    if (rank_limit(site, options) > 0) {
      parts.push_back(low_rank_of(memory.targets[index], memory.ranks.slice(1, index, 1)));
      ++index;
    } else if (site.part) {
      parts.push_back(empty_low_rank(site, sizing.cache_type()));
    }
  }
  return memory;
}

std::vector<std::string> adapter_warnings(const ModelConfig& model, const AdapterOptions& options) {
  if (options.slots == 0) return {};
  std::set<std::string> modules;
  for (const AdapterSite& site : all_adapter_sites(model)) modules.insert(site.module);
  std::vector<std::string> unknown = options.targets;
  std::erase_if(unknown, [&](const std::string& target) {
    return std::ranges::any_of(
        modules, [&](const std::string& module) { return is_target(module, {target}); });
  });
  if (unknown.empty()) return {};
  const std::string problem =
      fmt::format("this model has none of the LoRA targets {}", fmt::join(unknown, " "));
  if (unknown.size() < options.targets.size()) return {problem};
  throw invalid(
      problem,
      fmt::format(
          "use an adapter for this model, and --lora-target-modules all or ends of these names: {}",
          fmt::join(modules, " ")));
}

}  // namespace shoal
