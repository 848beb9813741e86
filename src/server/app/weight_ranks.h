#pragma once

#include <mutex>

#include "cluster/control/leader.h"
#include "cluster/rank/rank_weights.h"
#include "server/service/adapter_list.h"

namespace shoal {

// The weights of all of a server's ranks, as the leader sees them.
class WeightRanks {
 public:
  using Hold = std::unique_lock<std::timed_mutex>;

  // It has a leader, or else the only rank's weights. Either must outlive it.
  WeightRanks(cluster::Leader* leader, int64_t ranks, RankWeights* only_rank, int64_t adapter_slots)
      : leader_(leader), ranks_(ranks), only_rank_(only_rank), adapters_(adapter_slots) {}

  api::AdapterList& adapters() { return adapters_; }

  // Each rank that serves gives an answer, whose problem names it. Throws an Error for a stop.
  std::vector<WeightAnswer> ask(const WeightOrder& order, const std::stop_token& stop);

  // Ranks regroup with their weights, so recovery and a change of weights take turns. A Hold is
  // empty if a stop came first.
  Hold hold_for_recovery(const std::stop_token& stop);
  Hold hold_once_settled(const std::stop_token& stop);

  // The rest need a Hold.
  void serve(const WeightSet& weights);  // Ranks that start from now on load these.
  // For those that were starting meanwhile. One that fails is lost again.
  void catch_up(const std::vector<int64_t>& joined, const std::stop_token& stop);
  // For ranks that are new, or have other experts. Gives what went wrong, if anything did.
  std::optional<std::string> install_again(const api::ServedAdapter& adapter,
                                           const std::vector<int64_t>& ranks,
                                           const std::stop_token& stop);

 private:
  std::vector<WeightAnswer> ask(const std::vector<int64_t>& ranks, const WeightOrder& order,
                                const std::stop_token& stop);

  cluster::Leader* leader_;
  const int64_t ranks_;
  RankWeights* only_rank_;
  std::timed_mutex mutex_;
  WeightSet served_;
  api::AdapterList adapters_;
};

std::optional<std::string> first_problem(const std::vector<WeightAnswer>& answers);

inline Error stopped_by_shutdown() {
  return {ErrorKind::kUnavailable, "the server is shutting down"};
}

}  // namespace shoal
