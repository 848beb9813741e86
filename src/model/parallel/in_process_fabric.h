#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>

#include "model/parallel/rank_fabrics.h"

namespace shoal {

// Joins ranks that are threads of one process, with devices that can read each other's memory:
// CPUs, or queues on one GPU. To abort one rank's fabric aborts them all.
class InProcessRanks {
 public:
  explicit InProcessRanks(int64_t ranks) : offers_(ranks) {}

  // This object and `device` must outlive the result.
  std::unique_ptr<Fabric> fabric(int64_t rank, Device& device);

 private:
  class RankFabric;

  struct Offer {
    const std::byte* from = nullptr;
    std::span<const Parcel> sent;
  };

  void meet(bool may_abort);
  void abort();

  std::vector<Offer> offers_;
  std::mutex mutex_;
  std::condition_variable changed_;
  size_t arrived_ = 0;
  int64_t meetings_ = 0;
  bool aborted_ = false;
};

// The same for a replica of any number of stages.
class InProcessReplica {
 public:
  InProcessReplica(int64_t stages, int64_t ranks);

  RankFabrics fabrics(int64_t stage, int64_t rank, Device& device);

 private:
  int64_t ranks_;  // Of a stage.
  std::deque<InProcessRanks> stages_;
  std::deque<InProcessRanks> pairs_;  // Each rank before the last stage, with its next.
};

}  // namespace shoal
