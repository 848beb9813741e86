#include "server/app/deployment.h"

#include <fmt/ranges.h>
#include <spdlog/logger.h>

#include "cluster/launch/network.h"
#include "server/app/engine_setup.h"
#include "server/app/server_info.h"
#include "server/app/text_model.h"

namespace shoal {
namespace {

constexpr std::chrono::seconds kProgressPeriod{5};

api::ServiceOptions service_options(const ServerOptions& server, const MemoryPlan& plan) {
  return {.model_name = server.model_name,
          .vocab = plan.model.vocab,
          .context_length = plan.limits.context_length,
          .kv_tokens = plan.kv_tokens(),
          .page_size = plan.limits.page_size,
          .groups = plan.layout.attention_groups * plan.layout.replicas,
          .has_host_tier = plan.host_tier.pages > 0,
          .has_disk_tier = plan.host_tier.disk_bytes > 0,
          .seed = static_cast<uint64_t>(server.seed),
          .truncate_prompts = server.truncate_prompts,
          .report_cached_tokens = server.report_cached_tokens,
          .priorities = server.queue.priorities,
          .stream_interval = server.stream_interval,
          .stream_style = server.incremental_text  ? api::StreamStyle::kIncremental
                          : server.incremental_ids ? api::StreamStyle::kIncrementalIds
                                                   : api::StreamStyle::kCumulative};
}

// With no leader to log its progress, or to end it.
RankTies ties_of_only_rank(const Invocation& call, const ShowPhase& phase) {
  RankTies ties;
  ties.phase = [&log = call.log, phase, reported = Clock::now()](const std::string& doing) mutable {
    phase(doing);
    if (Clock::now() - reported < kProgressPeriod) return;
    reported = Clock::now();
    log.info("{}", doing);
  };
  ties.give_up = [](const Error& error) { exit_at_once(report(error)); };
  return ties;
}

using ProfilingDone = std::function<void(std::string problem)>;

// Answers with the first problem, once all have answered. The leader's lock keeps them apart.
void set_profiling_everywhere(cluster::Leader& leader, int64_t ranks, bool on,
                              const ProfilingDone& done) {
  const auto state = std::make_shared<std::pair<int64_t, std::string>>(ranks, "");
  for (int64_t rank = 0; rank < ranks; ++rank) {
    leader.ask(rank, encode_profiling(on), [state, rank, done](const std::string& problem) {
      auto& [waiting, first] = *state;
      if (first.empty() && !problem.empty()) first = fmt::format("rank {}: {}", rank, problem);
      if (--waiting == 0) done(first);
    });
  }
}

}  // namespace

Deployment::Deployment(const Invocation& call, const ServerOptions& server,
                       const ModelConfig& model, LeadNode* lead, uint16_t port,
                       MemoryBudget& memory, const ShowPhase& phase) {
  const Options& options = call.options;
  const ModelFiles files(options.model, call.environment);
  check_bootstrap_port(options);
  if (lead == nullptr)
    only_rank_.emplace(call, model, 0, kv_interfaces(call, ""), ties_of_only_rank(call, phase));

  if (!options.model.skip_tokenizer) phase("loading the tokenizer");
  TextModel text = load_text_model(call, server, model);

  std::vector<Executor*> executors;
  if (lead != nullptr) {
    lead->start_ranks();
  } else {
    phase("fetching weights");
    SeenFiles seen(options.model, call.environment);
    executors = {&only_rank_->load(*open_weights(options.model, files, model, nullptr), {})};
    only_ranks_weights_.emplace(*only_rank_, call, Range{0, 1}, 0, std::move(seen));
  }
  const std::vector<RankReport> ranks =
      lead != nullptr ? lead->await_ranks() : std::vector{only_rank_->report()};
  if (lead != nullptr) executors = lead->executors();
  const MemoryPlan& plan = ranks[0].plan;
  const std::string& device = ranks[0].device;

  const transfer::PullOn pull_on = [this, lead](int64_t rank, transfer::Pull pull,
                                                transfer::KvPort::Done done) {
    if (lead != nullptr) {
      lead->leader().ask(rank, encode_pull(pull), std::move(done));
    } else {
      only_rank_->port().pull(std::move(pull), std::move(done));
    }
  };
  MadeTransfer made{.bootstrap_port = options.transfer.bootstrap_port};
  EngineOptions engine = engine_options(call, server, ranks, pull_on, made);
  engine.weight_version = server.weight_version;
  engine_.emplace(engine, executors, call.log);
  weight_ranks_.emplace(lead != nullptr ? &lead->leader() : nullptr, std::ssize(ranks),
                        only_ranks_weights_ ? &*only_ranks_weights_ : nullptr, plan.adapters.slots);
  live_weights_.emplace(call, model, *engine_, *weight_ranks_, made.endpoint);
  for (const auto& [name, path] : options.adapters) {
    phase(fmt::format("loading the adapter {:?}", name));
    live_weights_->load_adapter(name, path);
  }

  api::ServiceOptions settings = service_options(server, plan);
  settings.caches_tokens = options.plan.prefix_cache;
  settings.eos_tokens = text.eos_tokens;
  settings.chat_defaults = text.chat_defaults;
  settings.replies = text.replies;
  settings.monitoring = server.monitoring;
  if (auto& metrics = settings.monitoring.metrics) {
    metrics->placement = {plan.layout.ranks, plan.layout.attention_tp, plan.layout.expert_tp};
    if (lead != nullptr) metrics->ranks = [lead] { return lead->leader().health(); };
  }
  settings.model_info = model_info(options, server, model);
  settings.server_info = server_info(call, plan, text.replies, device, port);
  settings.server_info["disaggregation_bootstrap_port"] = made.bootstrap_port;
  settings.server_info.update(libraries_info(ranks));
  settings.server_info["transports"] = transports_info(options, ranks);
  settings.role = engine.role;
  if (device == "cuda") {
    settings.set_profiling = [this, lead, count = std::ssize(ranks)](bool on,
                                                                     const ProfilingDone& done) {
      if (lead != nullptr) return set_profiling_everywhere(lead->leader(), count, on, done);
      only_rank_->set_profiling(on);
      done({});
    };
  }
  settings.expert_dumps = options.balancing.dump_folder;
  if (plan.limits.records_experts)
    settings.experts_per_token = model.layer_count() * model.moe->top_k;
  settings.weights = &*live_weights_;
  if (plan.adapters.slots > 0) settings.adapters = &weight_ranks_->adapters();
  settings.weight_refusal = server.http.keys.weight_refusal();

  service_.emplace(std::move(settings), *engine_, std::move(text.tokenizer),
                   std::move(text.chat_template), memory, call.log);
  step_limit_ = std::chrono::duration_cast<Clock::duration>(
      std::chrono::duration<double>(step_limit_seconds(options, device)));
  if (can_recover(options)) {
    recovery_.emplace(call.log, plan, lead->leader(), *engine_, *weight_ranks_, made.endpoint,
                      stall_limit_seconds(options, device));
  } else if (options.plan.layout.lost_ranks) {
    call.log.warn(
        "--max-lost-ranks only adds expert slots, since ranks in one process end together");
  }
}

}  // namespace shoal
