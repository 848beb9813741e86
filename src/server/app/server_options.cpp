#include "server/app/server_options.h"

#include <random>

#include "net/http/server_flags.h"
#include "server/app/monitoring_flags.h"
#include "server/app/reply_flags.h"
#include "server/app/sglang_flags.h"

namespace shoal {
namespace {

constexpr int64_t kPrefixLookahead = 128;

void declare_api_flags(FlagTable& flags, ServerOptions& server, const ModelOptions& model) {
  server.seed = std::random_device{}();
  flags.section("Requests and replies");
  flags.text("served-model-name=NAME", server.model_name, "the model's name in the API")
      .by_default("--model-path");
  flags.text("weight-version=NAME", server.weight_version,
             "a label for the weights, in replies and /model_info");
  flags.mapped(
      "sampling-defaults=SOURCE", server.model_sampling_defaults,
      {{"model", true}, {"openai", false}},
      "where a chat's missing sampling settings come from; model is generation_config.json");
  flags
      .integer("random-seed=N", server.seed, INT64_MIN, INT64_MAX,
               "seeds the sampling of requests that bring no seed")
      .by_default("random");
  flags.sets("allow-auto-truncate", server.truncate_prompts,
             "cut a request that is too long, and do not refuse it");
  flags.integer("stream-interval=N", server.stream_interval, 1, 1 << 24,
                "tokens in each streamed event");
  flags.sets("stream-output", server.incremental_ids,
             "/generate streams only the new output_ids in each event");
  flags.sets("incremental-streaming-output", server.incremental_text,
             "/generate streams only the new ids, text and log-probabilities in each event");
  flags.sets("enable-cache-report", server.report_cached_tokens,
             "count cached prompt tokens in OpenAI's usage");
  flags.then([&] {
    if (!flags.given(&server.model_name)) server.model_name = model.path;
    server.incremental_ids |= server.incremental_text;
  });
}

void declare_queue_flags(FlagTable& flags, QueueOptions& queue) {
  struct Asked {
    int64_t margin = 10;
    bool preempts = true;
  };
  auto& asked = flags.keep<Asked>();
  api::PriorityRules& priorities = queue.priorities;
  flags.section("Scheduling", Sharing::kNodes);
  flags.choice("schedule-policy=NAME", queue.policy,
               {"fcfs", "lpm", "priority", "dfs-weight", "lof", "random", "routing-key", "hrrn",
                "shortest-prefill-first", "uniboost"},
               "the queue's order: by arrival, by longest cached prefix, or by priority; "
               "dfs-weight is served as lpm, and the rest as fcfs");
  flags.sets("enable-priority-scheduling", priorities.enabled,
             "serve requests with a higher priority first");
  flags.sets("schedule-low-priority-values-first", priorities.low_first,
             "take a lower priority value as more urgent");
  flags
      .integer("default-priority-value=N", priorities.fallback, INT64_MIN, INT64_MAX,
               "the priority of a request that brings none")
      .by_default("it comes last");
  flags.integer("priority-scheduling-preemption-threshold=N", asked.margin, 0, INT64_MAX,
                "preempt a running request for one whose priority is ahead by more than this");
  flags.clears("disable-priority-preemption", asked.preempts,
               "never preempt a request for a more urgent one");
  flags.sets("abort-on-priority-when-disabled", priorities.refuse_if_disabled,
             "refuse a request that has a priority while priority scheduling is off");
  flags.then([&] {
    const std::string named = queue.policy;
    if (named == "dfs-weight") queue.policy = "lpm";
    if (queue.policy != "lpm" && queue.policy != "priority") queue.policy = "fcfs";
    if (queue.policy != named) {
      flags.note(fmt::format("--schedule-policy {} is served as {}", named, queue.policy));
    }
    if (queue.policy == "lpm") queue.lookahead = kPrefixLookahead;
    priorities.enabled |= queue.policy == "priority";
    if (priorities.enabled && asked.preempts) queue.preemption_margin = asked.margin;
    if (!priorities.enabled &&
        (priorities.fallback || priorities.low_first || flags.given(&asked.margin))) {
      flags.note("priority flags have no effect without --enable-priority-scheduling");
    }
  });
}

void declare_engine_flags(FlagTable& flags, ServerOptions& server) {
  flags.section("Scheduling", Sharing::kNodes);
  flags.integer("max-queued-requests=N", server.max_waiting, 1, INT64_MAX,
                "answer 503 once this many requests wait");
  flags.real("schedule-conservativeness=X", server.conservativeness, 0, 1e4,
             "a higher value admits fewer requests at once, and so preempts fewer");
  flags.clears("disable-overlap-schedule", server.overlap,
               "plan a step only when the one before it has ended");
  flags.section("Speculation", Sharing::kNodes);
  flags.clears("disable-adaptive-speculation", server.adaptive_drafts,
               "verify every drafted token, even where fewer would be faster");
  flags.section("Logging");
  flags.integer("decode-log-interval=N", server.steps_per_log_line, 1, INT32_MAX,
                "steps from one throughput line to the next");
}

}  // namespace

void declare_serve_flags(FlagTable& flags, Options& options, ServerOptions& server) {
  declare_model_flags(flags, options.model);
  http::declare_server_flags(flags, server.http);
  flags.section("Server");
  flags.config_file();
  declare_api_flags(flags, server, options.model);
  declare_reply_flags(flags, server.replies);
  declare_serving_rank_flags(flags, options);
  declare_engine_flags(flags, server);
  declare_queue_flags(flags, server.queue);
  declare_monitoring_flags(flags, server.monitoring);
  declare_sglang_flags(flags);
  flags.then([&] {
    options.host = server.http.host;
    // A preempted request would hold two sets of pages: those that it has pinned, and new ones.
    if (options.plan.role == Role::kPrefill) server.queue.preemption_margin.reset();
  });
}

}  // namespace shoal
