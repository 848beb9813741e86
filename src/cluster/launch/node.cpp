#include "cluster/launch/node.h"

#include <fmt/ranges.h>
#include <spdlog/logger.h>

#include "base/machine.h"
#include "base/split.h"
#include "base/thread_name.h"
#include "cluster/launch/network.h"
#include "cluster/rank/adapter_flags.h"
#include "cluster/rank/model_files.h"

namespace shoal {
namespace {

constexpr std::chrono::milliseconds kKeeperPeriod{100};

// Variables are left out, since a rank inherits them.
std::vector<std::string> rank_flags(const Invocation& call) {
  std::vector<std::string> words{std::string(call.command)};
  for (const Flag& flag : call.flags.entries()) {
    if (!flag.goes_to_ranks() || !flag.is_given_as_flag()) continue;
    const FlagValues& values = flag.values;
    words.push_back(values.size() == 1 ? fmt::format("{}={}", flag.source, values[0])
                                       : flag.source);
    if (values.size() > 1) words.insert(words.end(), values.begin(), values.end());
  }
  for (const std::string_view word : split(call.options.layout_wishes.numa.flags, ' '))
    words.emplace_back(word);
  std::ranges::copy(adapter_limit_flags(call.options.plan.adapters), std::back_inserter(words));
  return words;
}

}  // namespace

cluster::SharedSettings node_settings(const Invocation& call) {
  cluster::SharedSettings settings{
      {"Shoal's version", SHOAL_VERSION},
      {"the number of ranks on a node", std::to_string(call.options.plan.layout.node_ranks())}};
  const auto joined = [](const FlagValues& values) {
    return values.empty() ? "set" : fmt::to_string(fmt::join(values, " "));
  };
  for (const Flag& flag : call.flags.entries()) {
    if (!flag.nodes_must_agree()) continue;
    if (flag.names.empty()) {
      settings[std::string(flag.variable)] = joined(flag.current());
    } else if (flag.is_given()) {
      settings[flag.source] = joined(flag.values);
    }
  }
  return settings;
}

cluster::LinkRules link_rules(const Invocation& call) {
  return {call.secret, cluster::Seconds(call.options.cluster.silence_seconds)};
}

cluster::LinkRules rank_link_rules(const Invocation& call) {
  cluster::LinkRules rules = link_rules(call);
  rules.secret = {call.options.cluster.secret.value.value_or(""), "its node"};
  return rules;
}

Node::Node(const Invocation& call, cluster::Address leader, cluster::LinkRules rules)
    : call_(call),
      leader_(std::move(leader)),
      rules_(std::move(rules)),
      member_(leader_, rules_, cluster::Seconds(call.options.cluster.arrival_seconds),
              {false, call.options.cluster.node, host_name(), node_settings(call)}) {}

std::optional<cluster::Welcome> Node::await_welcome() {
  const std::optional<cluster::Message> message = member_.receive();
  const auto* welcome = message ? std::get_if<cluster::Welcome>(&*message) : nullptr;
  return welcome != nullptr ? std::optional(*welcome) : std::nullopt;
}

void Node::start_ranks(const std::string& own_address) {
  const LayoutOptions& layout = call_.options.plan.layout;
  const int64_t count = layout.node_ranks();
  const int64_t first = call_.options.cluster.node * count;
  std::optional<std::string> commit;
  if (call_.command == "serve")
    commit = ModelFiles(call_.options.model, call_.environment).commit();
  const std::scoped_lock lock(mutex_);
  kv_interfaces_ = kv_interfaces(call_, own_address);
  if (!call_.options.cluster.in_process) {
    variables_ = transport_variables(call_.options.cluster.network, own_address);
    if (commit) variables_[kCommitVariable] = *commit;
    for (int64_t number = first; number < first + count; ++number) start_process(number);
    keeper_ = std::jthread([this](const std::stop_token& stop) { keep_ranks(stop); });
    return;
  }
  for (int64_t number = first; number < first + count; ++number) {
    if (number % layout.replica_ranks() == 0) replicas_.emplace_back(layout.pp, layout.tp);
    const RankLaunchArgs args{number, leader_, kv_interfaces_, rules_, &replicas_.back()};
    threads_.emplace_back([this, args] {
      name_thread(fmt::format("rank {}", args.number));
      run_member_rank(call_, args);
    });
  }
}

void Node::start_process(int64_t number) {
  const pid_t process =
      processes_.start({number, leader_, kv_interfaces_, rules_}, rank_flags(call_), variables_);
  call_.log.info("rank {} is process {}", number, process);
}

// A rank starts only once its last process has let go of the device.
void Node::keep_ranks(const std::stop_token& stop) {
  using Clock = std::chrono::steady_clock;
  const int64_t count = call_.options.plan.layout.node_ranks();
  std::map<int64_t, Clock::time_point> due;
  while (!stop.stop_requested() && !member_.stopped()) {
    const std::optional<cluster::Message> message = member_.receive(kKeeperPeriod);
    const std::scoped_lock lock(mutex_);
    if (const auto* order = message ? std::get_if<cluster::Restart>(&*message) : nullptr) {
      for (int64_t rank = order->first; rank < order->first + order->count; ++rank) {
        if (rank / count != call_.options.cluster.node) continue;
        processes_.end(rank);
        due[rank] = Clock::now() + std::chrono::duration_cast<Clock::duration>(
                                       cluster::Seconds(order->delay_seconds));
      }
    }
    std::erase_if(due, [&](const auto& entry) {
      const auto& [rank, time] = entry;
      if (has_ended_ || Clock::now() < time || processes_.is_running(rank)) return false;
      try {
        start_process(rank);
      } catch (const Error& error) {
        member_.send(
            cluster::Fault{cluster::Evidence::kExitStatus, rank, error.kind(), error.one_line()});
      }
      return true;
    });
  }
}

void Node::watch() {
  const std::scoped_lock lock(mutex_);
  for (const auto& [rank, how] : processes_.ended()) {
    member_.send(cluster::Fault{cluster::Evidence::kExitStatus, rank, ErrorKind::kFailed, how});
  }
}

void Node::report(const Error& error) {
  member_.send(
      cluster::Fault{cluster::Evidence::kOwnError, std::nullopt, error.kind(), error.one_line()});
}

void Node::end_ranks() {
  const std::scoped_lock lock(mutex_);
  has_ended_ = true;
  processes_.end_all();
}

}  // namespace shoal
