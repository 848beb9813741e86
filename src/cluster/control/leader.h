#pragma once

#include <spdlog/fwd.h>

#include <condition_variable>

#include "base/rank_health.h"
#include "cluster/control/roster.h"
#include "cluster/control/step_line.h"
#include "cluster/control/stragglers.h"

namespace shoal::cluster {

struct LeaderOptions {
  Address address;
  bool on_every_interface = false;  // And not only at that host's addresses.
  LinkRules rules;
  int64_t nodes = 1;
  int64_t ranks = 1;  // Of all replicas. Each node has an equal run of them.
  SharedSettings settings;
  uint16_t http_port = 0;
  Seconds arrival{1800};  // How long the nodes have to come.
  int64_t replicas = 1;
  int64_t stages = 1;  // In each. A stage's ranks are consecutive.
};

inline constexpr const char* kRankIsLost = "its rank is lost";

// How one replica's ranks have changed.
struct Change {
  int64_t replica = 0;
  std::vector<int64_t> lost;  // Since its last change. One may have joined again too.
  std::string cause;
  std::map<int64_t, std::string> joined;  // With their reports.
  std::vector<int64_t> serving;           // From now on. It may be empty.
};

// The hub on node 0 to which every node and every rank connects. It holds the rendezvous, carries
// steps, and decides what the first cause of a fault was, and whether the server outlives it.
// Thread-safe.
class Leader {
 public:
  Leader(LeaderOptions options, spdlog::logger& log);

  uint16_t port() const { return port_; }
  // This host's address as the last node to come reached it.
  std::string reached_at() const;

  // Call it several times a second. It gives the first cause once there is one, which every member
  // has then been told.
  std::optional<Error> watch();
  // What start-up is waiting for.
  std::string phase() const;
  // The most urgent request to stop that a member has passed on.
  std::optional<Leaving> leaving() const;

  // Blocks until every rank is ready, and gives their reports.
  std::vector<std::string> await_ranks();
  void announce(const std::string& phase);
  // Lays an overdue step of these ranks at the quietest one's door.
  void blame(int64_t first, int64_t count, const Error& error);
  void stop();
  void flush() { links_.flush(); }

  // The current one for the group whose first stage has these ranks. A fault that ends the server
  // never closes it.
  std::shared_ptr<StepLine> line_to(Range ranks);
  // `on_answer` must be quick, and must not call the leader. If the rank is lost, it is told so.
  void ask(int64_t rank, std::string rank_call, std::function<void(std::string)> on_answer,
           bool after_steps = false);
  void tell_late_ranks(std::string weights);  // See Admitted.
  // Whether no rank that serves may be waiting for a lost one.
  bool is_settled() const;
  ClusterHealth health() const;

  // From now on, a loss that the server can outlive closes its replica's lines, and the lost ranks
  // start again. One thread must then take each change through the calls below, in their order.
  void survive(const Survival& survival);
  std::optional<Change> await_change(const std::stop_token& stop);
  // These three fail if another loss or a stop comes first. The first two are only for ranks that
  // regroup, and halting gives each one's Obeyed::experts.
  std::optional<std::vector<Obeyed>> halt(int64_t replica, const std::stop_token& stop);
  bool regroup(int64_t replica, Regroup order, Seconds patience, const std::stop_token& stop);
  bool reopen(int64_t replica);

 private:
  using Clock = std::chrono::steady_clock;
  using Link = ControlLinks::Link;

  struct MemberState {
    std::optional<Link> link;
    std::string host;
    std::string phase = "starting";
    std::optional<Gather> gather;
    std::optional<std::string> report;
    std::shared_ptr<StepLine> line;
    Clock::time_point started_at;  // Perhaps in the future.
    bool is_halting = false;       // So it is no news that it has lost a peer.
    std::optional<Obeyed> obeyed;
    double waited_seconds = 0;
    bool owes_waited = false;
  };

  struct ReplicaState {
    std::optional<Change> change;  // That has not been taken.
    bool is_interrupted = false;   // Since its last change was taken.
    bool is_open = true;
    int64_t epoch = 0;
    std::map<int64_t, StragglerFinder> stragglers;  // By stage.
  };

  struct Sender {
    bool is_rank = false;
    int64_t number = 0;
  };

  struct Report {
    Range ranks;
    bool is_of_leader = false;
    Fault fault;
  };

  struct Call {
    int64_t rank = 0;
    std::function<void(std::string)> on_answer;
  };

  // These need the lock.
  void receive(Link link, Message message);
  void admit(Link link, const Hello& hello);
  void admit_node(Sender node, const std::string& differing);
  void gather(int64_t rank, Gather part);
  void lose(Link link, const ControlLinks::Loss& loss);
  void note(Sender subject, Evidence evidence, ErrorKind kind, const std::string& cause);
  void check_arrivals();
  std::vector<int64_t> missing_nodes() const;
  std::string phase_now() const;
  void tell_nodes(const Message& message);
  void tell(const MemberState& member, const Message& message);
  int64_t node_ranks() const { return options_.ranks / options_.nodes; }
  int64_t replica_ranks() const { return options_.ranks / options_.replicas; }
  int64_t stage_ranks() const { return replica_ranks() / options_.stages; }
  int64_t stage_of(int64_t rank) const { return rank / stage_ranks() % options_.stages; }
  std::vector<int64_t> serving(int64_t replica) const;

  // In recovery.cpp.
  std::optional<std::string> outlive();
  std::string shortfall(const std::set<int64_t>& lost) const;
  void log_late_ranks();
  void restart(const Roster::LostUnit& unit, const std::string& cause);
  void forget(MemberState& member);
  void interrupt(int64_t replica, const std::string& cause);
  Change& change_of(int64_t replica);
  void take_leaving(Sender sender, const Leaving& request);
  void let_nodes_leave();
  bool await_obedience(std::unique_lock<std::mutex>& lock, int64_t replica, Seconds patience,
                       const std::stop_token& stop);
  // In waits.cpp.
  void find_straggler(int64_t replica, int64_t stage, Seconds period);
  void take_waited(int64_t rank, double seconds);

  const LeaderOptions options_;
  spdlog::logger& log_;
  mutable std::mutex mutex_;
  std::condition_variable_any changed_;
  std::vector<MemberState> nodes_;
  std::vector<MemberState> ranks_;
  std::vector<ReplicaState> replicas_;
  std::map<Link, Sender> senders_;
  std::map<int64_t, Call> calls_;
  int64_t calls_made_ = 0;
  std::vector<Gathered> kept_gathers_;
  std::string weights_;
  std::string reached_at_;
  Clock::time_point began_at_ = Clock::now();
  Clock::time_point logged_at_ = Clock::now();
  Clock::time_point polled_at_ = Clock::now();
  std::optional<std::string> announced_;
  std::optional<Leaving> leaving_;
  std::set<int64_t> leaving_nodes_;
  Leaving nodes_leaving_;  // The most urgent of their requests.
  Clock::time_point last_node_asked_at_;
  std::vector<Report> reports_;
  Clock::time_point first_report_at_;
  std::optional<Stop> stop_;
  std::optional<Roster> roster_;
  int64_t epochs_ = 0;
  std::deque<Clock::time_point> unexplained_stalls_;  // The recent ones.
  ClusterHealth health_;
  ControlLinks links_;
  uint16_t port_;
};

}  // namespace shoal::cluster
