#pragma once

#include "base/error.h"
#include "runtime/engine/expert_balancer.h"
#include "runtime/engine/step_meter.h"
#include "runtime/step/kv_transfer.h"

namespace shoal {

struct GroupStatus {
  SchedulerLoad load;
  RecentWork recent;
  int64_t halved_steps = 0;
};

struct EngineStatus {
  std::vector<GroupStatus> groups;
  SchedulerLoad load;          // Only its requests and steps, summed over the groups.
  Clock::duration step_age{};  // How long the oldest running step has taken so far.
  int64_t oldest_step_replica = 0;
  std::vector<BalanceStatus> balance;  // For each replica, if the load is counted.
  int64_t moved_requests = 0;          // From lost groups to others, since the start.
  bool holds_steps = false;
  std::optional<KvTransferStatus> kv_transfer;
  std::optional<Error> fault;  // After one, every request has failed and no more are taken.
};

}  // namespace shoal
