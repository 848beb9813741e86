#pragma once

#include "cluster/control/control_links.h"
#include "cluster/rank/nccl_log.h"
#include "cluster/rank/rank.h"
#include "cluster/rank/weight_orders.h"
#include "model/parallel/in_process_fabric.h"

namespace shoal {

struct RankLaunchArgs {
  int64_t number = 0;
  cluster::Address leader;
  std::string kv_interfaces;
  cluster::LinkRules rules;
  InProcessReplica* threads = nullptr;  // Its replica's, if it is a thread. Null for a process.
  NcclLog* nccl_log = nullptr;          // If it is a process.
};

// The life of one rank among several: it joins the leader, agrees with the others, loads, and runs
// steps until the server stops, or does what `shoal check` asks. Whatever goes wrong is reported to
// the leader, not thrown.
void run_member_rank(const Invocation& call, const RankLaunchArgs& args);

// Whether a server with these flags can outlive a rank.
bool can_recover(const Options& options);

// What a rank sends when it is ready.
RankReport decode_rank_report(std::string_view bytes);
// The calls that a rank takes. It answers with what went wrong, if anything did.
std::string encode_pull(const transfer::Pull& pull);
std::string encode_profiling(bool on);
std::string encode_order(const WeightOrder& order);

}  // namespace shoal
