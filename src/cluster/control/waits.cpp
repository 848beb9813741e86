// The leader's part in naming a rank that keeps the others waiting.

#include <spdlog/logger.h>

#include "cluster/control/leader.h"

namespace shoal::cluster {

// Judges the answers to the last question, and asks again.
void Leader::find_straggler(int64_t replica, int64_t stage, Seconds period) {
  std::vector<int64_t> ranks = serving(replica);
  std::erase_if(ranks, [&](int64_t rank) { return stage_of(rank) != stage; });
  if (ranks.size() < 2 || !replicas_[replica].is_open) return;
  std::vector<RankProgress> progress;
  bool awaits_step = false;
  for (const int64_t rank : ranks) {
    MemberState& member = ranks_[rank];
    if (!member.line) return;  // It has had no step since the ranks connected.
    awaits_step |= member.line->awaits_result();
    RankProgress& own = progress.emplace_back(std::nullopt, member.line->tokens());
    if (std::exchange(member.owes_waited, true)) continue;
    own.waited_seconds = member.waited_seconds;
    tell(member, Waited{});
  }
  const std::optional<Straggler> found =
      replicas_[replica].stragglers[stage].take(progress, period.count(), awaits_step);
  for (size_t place = 0; place < ranks.size(); ++place) {
    const int64_t rank = ranks[place];
    RankHealth& health = health_[rank];
    const bool is_found = found && found->place == place;
    if (is_found) health.delay_seconds += found->delay_seconds;
    const bool was_straggler = std::exchange(health.is_straggler, is_found && found->is_confirmed);
    if (was_straggler || !health.is_straggler) continue;
    const std::string& host = nodes_[rank / node_ranks()].host;
    if (found->is_silent) {
      log_.warn("rank {} (host {}) keeps the others waiting, and does not answer", rank, host);
    } else {
      log_.warn(
          "rank {} (host {}) keeps the others waiting for {:.0f}% of the time, with no more tokens "
          "than they have; check its device's clocks, what else runs there, and its experts' load",
          rank, host, std::min(100 * found->delay_seconds / period.count(), 100.0));
    }
  }
}

void Leader::take_waited(int64_t rank, double seconds) {
  MemberState& member = ranks_[rank];
  member.owes_waited = false;
  health_[rank].wait_seconds += std::max(seconds - member.waited_seconds, 0.0);
  member.waited_seconds = seconds;
}

ClusterHealth Leader::health() const {
  const std::scoped_lock lock(mutex_);
  return health_;
}

}  // namespace shoal::cluster
