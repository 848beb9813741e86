#pragma once

#include "runtime/engine/expert_balancer.h"
#include "runtime/scheduler/scheduler.h"
#include "runtime/step/kv_transfer.h"

namespace shoal {

// How a request that names no group is given one.
enum class GroupPolicy { kRoundRobin, kFewestRequests, kFewestTokens, kByRoom };

struct EngineOptions {
  SchedulerOptions scheduler;  // Of each group.
  int64_t vocab = 0;
  int64_t longest_request = 0;
  int64_t max_waiting = 0;
  bool overlap = true;  // Plan the next step while this one runs. Stages always do.
  int64_t steps_per_log_line = 40;
  int64_t replica_groups = 1;  // This many consecutive groups share experts, and step together.
  GroupPolicy balance = GroupPolicy::kRoundRobin;
  bool adaptive_drafts = true;  // Check only the drafts that are likely to repay their time.
  std::optional<BalancerOptions> balancer;
  DisaggregationRole role =
      DisaggregationRole::kNone;  // Of the requests that have a bootstrap address.
  std::function<std::unique_ptr<KvTransfer>(KvTransferListener&)>
      make_transfer;                       // Called once, at the start.
  std::string weight_version = "default";  // Of the first weights.

  int64_t steps_in_flight() const {
    return overlap || scheduler.stages > 1 ? scheduler.steps_in_flight() : 1;
  }
};

}  // namespace shoal
