#pragma once

#include "cluster/launch/lead_node.h"
#include "cluster/transfer/transfer_endpoint.h"
#include "runtime/engine/engine.h"
#include "server/app/weight_ranks.h"

namespace shoal {

// Takes the engine through each change in the server's ranks, on a thread of its own.
class Recovery {
 public:
  // `endpoint` is null without disaggregation. All but `plan` must outlive it.
  Recovery(spdlog::logger& log, MemoryPlan plan, cluster::Leader& leader, Engine& engine,
           WeightRanks& weights, transfer::TransferEndpoint* endpoint, double patience_seconds);

 private:
  void take(const cluster::Change& change, const std::stop_token& stop);
  std::optional<Layout> regroup(const cluster::Change& change, const std::stop_token& stop);
  void restore_adapters(const std::vector<int64_t>& ranks, const std::stop_token& stop);
  void offer_pools(const cluster::Change& change) const;
  std::vector<int64_t> groups_of(std::span<const int64_t> ranks) const;

  spdlog::logger& log_;
  const MemoryPlan plan_;
  cluster::Leader& leader_;
  Engine& engine_;
  WeightRanks& weights_;
  transfer::TransferEndpoint* endpoint_;
  const cluster::Seconds patience_;
  std::optional<Clock::time_point> paused_at_;
  std::jthread thread_;
};

}  // namespace shoal
