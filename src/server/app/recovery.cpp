#include "server/app/recovery.h"

#include <spdlog/logger.h>

#include <ranges>

#include "base/thread_name.h"
#include "model/parallel/expert_slots.h"
#include "model/parallel/regrouping.h"
#include "server/app/engine_setup.h"

namespace shoal {

Recovery::Recovery(spdlog::logger& log, MemoryPlan plan, cluster::Leader& leader, Engine& engine,
                   WeightRanks& weights, transfer::TransferEndpoint* endpoint,
                   double patience_seconds)
    : log_(log),
      plan_(std::move(plan)),
      leader_(leader),
      engine_(engine),
      weights_(weights),
      endpoint_(endpoint),
      patience_(patience_seconds) {
  const Layout& layout = plan_.layout;
  cluster::Survival survival{layout.replica_ranks(), layout.replica_ranks(),
                             layout.replica_ranks()};
  if (plan_.layout.regroups)
    survival = {layout.ranks, layout.attention_tp, least_ranks(layout, plan_.model.moe->experts)};
  leader.survive(survival);
  thread_ = std::jthread([this](const std::stop_token& stop) {
    name_thread("recovery");
    while (const std::optional<cluster::Change> change = leader_.await_change(stop))
      take(*change, stop);
  });
}

// If it gives up, another change is on its way.
void Recovery::take(const cluster::Change& change, const std::stop_token& stop) {
  const WeightRanks::Hold hold = weights_.hold_for_recovery(stop);
  if (!hold) return;
  const auto joined = std::views::keys(change.joined);
  weights_.catch_up({joined.begin(), joined.end()}, stop);
  if (!paused_at_) paused_at_ = Clock::now();
  if (!engine_.pause(change.replica, stop)) return;
  offer_pools(change);
  engine_.evacuate(groups_of(change.lost), change.cause);
  if (change.serving.empty()) return;
  const std::optional<Layout> layout = plan_.layout.regroups ? regroup(change, stop) : plan_.layout;
  if (!layout) return;
  restore_adapters(change.serving, stop);
  if (!leader_.reopen(change.replica)) return;

  balance::Topology topology;
  std::vector<balance::Placement> placements;
  if (layout->counts_load) {
    topology = topology_of(plan_.model, *layout);
    placements = layer_placements(plan_.model, *layout);
  }
  engine_.resume(change.replica, groups_of(change.serving), topology, std::move(placements));
  const cluster::Seconds paused = Clock::now() - *std::exchange(paused_at_, std::nullopt);
  if (plan_.layout.regroups) {
    log_.info("{} of {} ranks serve, after regrouping for {:.2f} s", layout->ranks,
              plan_.layout.ranks, paused.count());
  } else {
    log_.info("replica {} serves again", change.replica);
  }
}

std::optional<Layout> Recovery::regroup(const cluster::Change& change,
                                        const std::stop_token& stop) {
  const auto answers = leader_.halt(change.replica, stop);
  if (!answers) return std::nullopt;
  Layout layout = regrouped(plan_.layout, change.serving);
  for (size_t layer = 0; layer < answers->front().experts.size(); ++layer) {
    balance::Placement held;
    for (const cluster::Obeyed& answer : *answers)
      held.insert(held.end(), answer.experts.at(layer).begin(), answer.experts.at(layer).end());
    layout.placements.push_back(refilled(std::move(held), plan_.model.moe->experts, layout.ranks));
  }
  const cluster::Regroup order{.ranks = change.serving, .placements = layout.placements};
  if (!leader_.regroup(change.replica, order, patience_, stop)) return std::nullopt;
  return layout;
}

// One adapter's lost files must not keep the others from being served.
void Recovery::restore_adapters(const std::vector<int64_t>& ranks, const std::stop_token& stop) {
  for (const auto& adapter : weights_.adapters().in_slots()) {
    const std::optional<std::string> problem = weights_.install_again(*adapter, ranks, stop);
    if (!problem) continue;
    const Error error = failure(fmt::format("the adapter {:?} was unloaded, as it could not be "
                                            "read again after a rank was lost ({})",
                                            adapter->name, *problem),
                                "load it again");
    log_.error("{}", error.one_line());
    weights_.adapters().remove(adapter);
    engine_.revoke(*adapter, error);
  }
}

void Recovery::offer_pools(const cluster::Change& change) const {
  if (endpoint_ == nullptr) return;
  std::map<int64_t, std::vector<transfer::RemotePools>> groups;
  for (const auto& [rank, report] : change.joined)
    groups[plan_.layout.group_of(rank)].push_back(decode_rank_report(report).remote_pools);
  for (auto& [group, pools] : groups) endpoint_->replace_group(group, std::move(pools));
}

std::vector<int64_t> Recovery::groups_of(std::span<const int64_t> ranks) const {
  std::vector<int64_t> groups;
  for (const int64_t rank : ranks) {
    const int64_t group = plan_.layout.group_of(rank);
    if (rank == plan_.layout.ranks_of_group(group).front()) groups.push_back(group);
  }
  return groups;
}

}  // namespace shoal
