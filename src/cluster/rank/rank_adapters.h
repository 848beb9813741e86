#pragma once

#include "cluster/rank/rank.h"
#include "cluster/rank/weight_orders.h"
#include "model/decoder/adapter.h"

namespace shoal {

// Carries out one rank's orders for LoRA adapters. It keeps their files open, because a rank that
// regroups needs other experts' parts.
class RankAdapters {
 public:
  // Both must outlive it.
  RankAdapters(Rank& rank, const Invocation& call) : rank_(rank), call_(call) {}

  std::string check(const CheckAdapter& order);  // Gives its identity.
  void install(const InstallAdapter& order);

 private:
  std::unique_ptr<Adapter> read(const std::string& path) const;

  Rank& rank_;
  const Invocation& call_;
  std::mutex mutex_;  // Recovery may install one while another is checked.
  std::unique_ptr<Adapter> checked_;
  std::map<int64_t, std::unique_ptr<Adapter>> in_slot_;
};

}  // namespace shoal
