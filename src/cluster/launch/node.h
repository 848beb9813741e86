#pragma once

#include <deque>
#include <mutex>
#include <thread>

#include "cluster/control/member.h"
#include "cluster/launch/rank_processes.h"

namespace shoal {

// What must be the same on every node.
cluster::SharedSettings node_settings(const Invocation& call);

// For a call that with_secret() gave.
cluster::LinkRules link_rules(const Invocation& call);
// In a rank's process, which has its node's secret.
cluster::LinkRules rank_link_rules(const Invocation& call);

// One node's place in a server: it joins the leader, and starts, watches and ends the node's ranks.
class Node {
 public:
  Node(const Invocation& call, cluster::Address leader, cluster::LinkRules rules);

  // Each waits for the leader's word, and gives nothing if the server stops first.
  std::optional<cluster::Welcome> await_welcome();
  bool await_all_nodes() { return member_.receive().has_value(); }
  // On the main thread. `own_address` is as for transport_variables(). From then on it starts
  // again whichever ranks the leader asks for.
  void start_ranks(const std::string& own_address);

  // These are thread-safe. Watching, several times a second, tells the leader of ranks that ended.
  void watch();
  void report(const Error& error);
  void end_ranks();
  cluster::Member& member() { return member_; }

 private:
  void start_process(int64_t number);  // It needs the lock.
  void keep_ranks(const std::stop_token& stop);

  const Invocation& call_;
  const cluster::Address leader_;
  const cluster::LinkRules rules_;
  cluster::Member member_;
  std::mutex mutex_;
  RankProcesses processes_;
  std::deque<InProcessReplica> replicas_;
  std::vector<std::jthread> threads_;
  std::string kv_interfaces_;
  std::map<std::string, std::string> variables_;
  bool has_ended_ = false;
  std::jthread keeper_;
};

}  // namespace shoal
