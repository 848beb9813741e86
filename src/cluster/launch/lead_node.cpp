#include "cluster/launch/lead_node.h"

#include <spdlog/logger.h>

#include <csignal>

#include "cluster/control/handshake.h"
#include "cluster/launch/network.h"

namespace shoal {
namespace {

cluster::LeaderOptions leader_options(const Invocation& call, uint16_t http_port) {
  const LayoutOptions& layout = call.options.plan.layout;
  cluster::LeaderOptions options{.address = {"127.0.0.1", 0},
                                 .rules = link_rules(call),
                                 .nodes = layout.nodes,
                                 .ranks = layout.world_size(),
                                 .settings = node_settings(call),
                                 .http_port = http_port,
                                 .arrival = cluster::Seconds(call.options.cluster.arrival_seconds),
                                 .replicas = layout.world_size() / layout.replica_ranks(),
                                 .stages = layout.pp};
  if (layout.nodes > 1) {
    options.address = parse_leader_address(call.options.cluster.leader);
    options.on_every_interface = hides_own_address(options.address.host);
    if (options.on_every_interface) {
      call.log.warn(
          "the rendezvous listens on every interface, since {} does not resolve here to an "
          "address that other machines can reach; give --dist-init-addr node 0's address",
          options.address.host);
    }
  } else {
    options.rules.secret = {cluster::random_secret(), "this process"};
  }
  return options;
}

}  // namespace

LeadNode::LeadNode(const Invocation& call, uint16_t http_port)
    : LeadNode(call, leader_options(call, http_port)) {}

LeadNode::LeadNode(const Invocation& call, const cluster::LeaderOptions& options)
    : call_(call),
      leader_(options, call.log),
      node_(call, {options.address.host, leader_.port()}, options.rules) {}

void LeadNode::start_ranks() {
  if (!node_.await_welcome() || !node_.await_all_nodes()) return;
  node_.start_ranks(call_.options.plan.layout.nodes > 1 ? leader_.reached_at() : "");
}

std::vector<RankReport> LeadNode::await_ranks() {
  std::vector<RankReport> reports;
  for (const std::string& bytes : leader_.await_ranks())
    reports.push_back(decode_rank_report(bytes));
  const Layout& layout = reports[0].plan.layout;
  for (int64_t group = 0; group < layout.replicas * layout.attention_groups; ++group)
    groups_.emplace_back(leader_, layout.ranks_of_group(group).front(), layout.attention_tp);
  return reports;
}

std::vector<Executor*> LeadNode::executors() {
  std::vector<Executor*> all(groups_.size());
  std::ranges::transform(groups_, all.begin(), [](Executor& group) { return &group; });
  return all;
}

std::optional<Error> LeadNode::watch() {
  node_.watch();
  return leader_.watch();
}

int LeadNode::passed_on_signal() const {
  const std::optional<cluster::Leaving> leaving = leader_.leaving();
  if (!leaving) return 0;
  return leaving->at_once ? SIGINT : SIGTERM;
}

void LeadNode::stop() {
  leader_.stop();
  leader_.flush();
  node_.end_ranks();
}

Error LeadNode::fail(const Error& error) {
  std::optional<Error> verdict = watch();
  if (!verdict && call_.options.plan.layout.nodes > 1) {
    node_.report(error);
    while (!(verdict = watch())) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  stop();
  return verdict.value_or(error);
}

}  // namespace shoal
