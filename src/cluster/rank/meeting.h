#pragma once

#include "cluster/control/member.h"
#include "compute/ops/fabric.h"
#include "model/parallel/layout.h"

namespace shoal {

// Ranks that meet through the leader.
class Meeting final : public Bootstrap {
 public:
  // A run of consecutive ranks. See Gather for `is_kept`.
  Meeting(cluster::Member& member, Range ranks, int64_t number, bool is_kept = false)
      : member_(member),
        form_{.first = ranks.first, .count = ranks.count, .is_kept = is_kept},
        rank_(number - ranks.first),
        ranks_(ranks.count) {}
  // Two ranks.
  Meeting(cluster::Member& member, int64_t first, int64_t second, int64_t number)
      : member_(member),
        form_{.first = first, .count = second - first + 1, .stride = second - first},
        rank_(number == first ? 0 : 1),
        ranks_(2) {}
  // Those of the order, which include this one.
  Meeting(cluster::Member& member, const cluster::Regroup& order, int64_t number)
      : member_(member),
        form_{.first = order.ranks.front(),
              .count = order.ranks.back() - order.ranks.front() + 1,
              .epoch = order.epoch},
        rank_(std::ranges::find(order.ranks, number) - order.ranks.begin()),
        ranks_(std::ssize(order.ranks)) {}

  int64_t rank() const override { return rank_; }
  int64_t ranks() const override { return ranks_; }
  std::vector<std::string> all_gather(std::string mine) override {
    cluster::Gather part = form_;
    part.bytes = std::move(mine);
    return member_.all_gather(std::move(part));
  }

 private:
  cluster::Member& member_;
  cluster::Gather form_;
  int64_t rank_;
  int64_t ranks_;
};

// Tells a rank that starts late what all ranks said when the server started.
class PastMeeting final : public Bootstrap {
 public:
  PastMeeting(std::vector<cluster::Gathered> kept, int64_t ranks, int64_t number)
      : kept_(std::move(kept)), rank_(number), ranks_(ranks) {}

  int64_t rank() const override { return rank_; }
  int64_t ranks() const override { return ranks_; }
  std::vector<std::string> all_gather(std::string /*mine*/) override {
    return kept_.at(next_++).parts;
  }

 private:
  std::vector<cluster::Gathered> kept_;
  size_t next_ = 0;
  int64_t rank_;
  int64_t ranks_;
};

}  // namespace shoal
