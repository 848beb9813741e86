#pragma once

#include "cluster/rank/options.h"
#include "net/http/server_options.h"
#include "server/service/monitoring_options.h"
#include "server/service/priority_rules.h"
#include "server/service/reply_options.h"

namespace shoal {

struct QueueOptions {
  std::string policy = "fcfs";
  int64_t lookahead = 1;
  std::optional<uint64_t> preemption_margin;
  api::PriorityRules priorities;
};

// What only node 0's own process acts on. Ranks do not know these flags.
struct ServerOptions {
  http::ServerOptions http;
  std::string model_name;
  std::string weight_version = "default";
  bool model_sampling_defaults = true;
  api::ReplyOptions replies;
  int64_t seed = 0;
  bool truncate_prompts = false;
  int64_t stream_interval = 1;
  bool incremental_ids = false;
  bool incremental_text = false;
  bool report_cached_tokens = false;
  int64_t steps_per_log_line = 40;
  int64_t max_waiting = 65536;
  double conservativeness = 1;
  bool overlap = true;
  bool adaptive_drafts = true;
  QueueOptions queue;
  api::MonitoringOptions monitoring;
};

// Every entry of `shoal serve`: the server's own, its ranks', and the rest of SGLang's.
void declare_serve_flags(FlagTable& flags, Options& options, ServerOptions& server);

}  // namespace shoal
