#include "server/app/engine_setup.h"

#include "cluster/control/handshake.h"
#include "cluster/launch/node.h"
#include "model/parallel/expert_slots.h"

namespace shoal {
namespace {

constexpr int64_t kLeastDiskTokens = 256;  // Fewer are computed in the steps that a fetch takes.

EngineOptions basic_options(const Options& options, const ServerOptions& server,
                            const MemoryPlan& plan) {
  const std::string& balance = options.cluster.balance;
  SchedulerOptions scheduler{.pages = plan.kv_pages,
                             .page_size = plan.limits.page_size,
                             .max_running = plan.limits.requests,
                             .prefill_tokens = plan.limits.prefill_tokens,
                             .prefix_cache = options.plan.caches_prefixes(),
                             .lookahead = server.queue.lookahead,
                             .preemption_margin = server.queue.preemption_margin,
                             .drafts = {plan.limits.draft_tokens - 1, plan.limits.drafting_rows(),
                                        plan.limits.drafts_blocks()},
                             .window_tokens = plan.limits.window_tokens,
                             .window_pages = plan.window_pages,
                             .recurrent = plan.limits.recurrent,
                             .checkpoints = plan.checkpoints,
                             .stages = plan.layout.stages};
  const HostTierPlan& tier = plan.host_tier;
  scheduler.host = {tier.pages, tier.window_pages, tier.checkpoints, tier.step_pages,
                    options.plan.tiers.policy};
  // The prefill server's layout may round otherwise.
  scheduler.caches_only_received = options.plan.role == Role::kDecode &&
                                   (options.plan.tiers.prompt_only || options.plan.deterministic);
  if (tier.disk_bytes > 0) {
    scheduler.disk = {plan.layout.stages * plan.layout.attention_tp,
                      ceil_div(kLeastDiskTokens, plan.limits.page_size)};
  }
  scheduler.headroom_tokens = static_cast<int64_t>(static_cast<double>(scheduler.headroom_tokens) *
                                                   server.conservativeness);
  return {.scheduler = scheduler,
          .vocab = plan.model.vocab,
          .longest_request = plan.longest_request(),
          .max_waiting = server.max_waiting,
          .overlap = server.overlap,
          .steps_per_log_line = server.steps_per_log_line,
          .replica_groups = plan.layout.attention_groups,
          .balance = balance == "total_requests"          ? GroupPolicy::kFewestRequests
                     : balance == "total_tokens"          ? GroupPolicy::kFewestTokens
                     : balance == "follow_bootstrap_room" ? GroupPolicy::kByRoom
                                                          : GroupPolicy::kRoundRobin,
          .adaptive_drafts = server.adaptive_drafts};
}

BalancerOptions balancer_options(const BalancingOptions& flags, const MemoryPlan& plan) {
  BalancerOptions options;
  options.topology = topology_of(plan.model, plan.layout);
  options.experts = plan.model.moe->experts;
  for (int64_t layer = 0; layer < plan.model.layer_count(); ++layer)
    options.has_experts.push_back(plan.model.layers[layer].has_experts());
  options.placements = layer_placements(plan.model, plan.layout);
  options.algorithm = flags.algorithm;
  if (plan.layout.moves_experts || plan.split.swaps_per_step > 0) options.period = flags.period;
  if (plan.split.offloads()) options.resident = plan.split.resident;
  options.swaps_per_step = plan.split.swaps_per_step;
  options.layers_per_step = flags.layers_per_step;
  options.good_enough = flags.good_enough;
  return options;
}

transfer::EndpointOptions endpoint_options(const Invocation& call,
                                           const std::vector<RankReport>& ranks) {
  transfer::EndpointOptions endpoint;
  endpoint.rules = link_rules(call);
  if (const cluster::Seconds silence(call.options.transfer.silence_seconds);
      silence < endpoint.rules.longest_silence) {
    endpoint.rules.longest_silence = silence;
    endpoint.rules.setting = "SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL times _MAX_FAILURE";
  }
  endpoint.weights = ranks[0].weights;
  const Layout& layout = ranks[0].plan.layout;
  endpoint.groups.resize(layout.replicas * layout.attention_groups);
  for (int64_t number = 0; number < std::ssize(ranks); ++number) {
    const RankReport& rank = ranks[number];
    endpoint.settings.insert(rank.cache_settings.begin(), rank.cache_settings.end());
    endpoint.groups[layout.group_of(number)].push_back(rank.remote_pools);
  }
  return endpoint;
}

}  // namespace

EngineOptions engine_options(const Invocation& call, const ServerOptions& server,
                             const std::vector<RankReport>& ranks, const transfer::PullOn& pull_on,
                             MadeTransfer& made) {
  const Options& flags = call.options;
  const MemoryPlan& plan = ranks[0].plan;
  EngineOptions options = basic_options(flags, server, plan);
  if (plan.layout.counts_load) options.balancer = balancer_options(flags.balancing, plan);
  if (flags.plan.role == Role::kWhole) return options;

  options.role = flags.plan.role == Role::kPrefill ? DisaggregationRole::kSends
                                                   : DisaggregationRole::kReceives;
  options.make_transfer = [&, endpoint = endpoint_options(call, ranks)](KvTransferListener& host) {
    std::unique_ptr<transfer::TransferEndpoint> own;
    if (flags.plan.role == Role::kDecode) {
      // The endpoint counts ranks group by group.
      const auto pull_in_group = [layout = plan.layout, pull_on](int64_t place, transfer::Pull pull,
                                                                 transfer::KvPort::Done done) {
        const int64_t each = layout.stages * layout.attention_tp;
        pull_on(layout.ranks_of_group(place / each)[place % each], std::move(pull),
                std::move(done));
      };
      own = transfer::make_kv_receiver(
          endpoint, {plan.model.vocab, pull_in_group, flags.transfer.allowed_networks}, host,
          call.log);
    } else {
      transfer::PrefillOptions prefill{{flags.host, flags.transfer.bootstrap_port},
                                       cluster::Seconds(flags.transfer.bootstrap_seconds)};
      own = transfer::make_kv_sender(endpoint, prefill, host, call.log);
      made.bootstrap_port = prefill.address.port;
    }
    made.endpoint = own.get();
    return own;
  };
  return options;
}

std::vector<balance::Placement> layer_placements(const ModelConfig& model, const Layout& layout) {
  std::vector<balance::Placement> placements;
  placements.reserve(model.layer_count());
  for (int64_t layer = 0; layer < model.layer_count(); ++layer)
    placements.push_back(layout.placement_of(layer, model.moe->experts));
  return placements;
}

void check_bootstrap_port(const Options& options) {
  if (options.plan.role != Role::kPrefill) return;
  const auto ignore = [](const auto&...) {};
  cluster::ControlLinks({.secret = {.value = cluster::random_secret()}}, {ignore, ignore})
      .listen({options.host, options.transfer.bootstrap_port}, transfer::kBootstrapRemedy);
}

}  // namespace shoal
