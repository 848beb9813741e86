#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "runtime/engine/engine_options.h"
#include "runtime/engine/engine_request.h"
#include "runtime/engine/engine_status.h"
#include "runtime/engine/fair_workers.h"

namespace shoal {

struct Delivery;
class Group;
struct GroupRequest;
class OutputThread;
class Replica;

// Gives the schedulers a clock and threads, and turns their tokens into text. Thread-safe.
//
// A group, SGLang's data-parallel rank, has its own requests, KV pool, scheduler, lock and threads.
// The engine's own lock is taken as a request comes and as it goes, and never for a token.
class Engine final : private KvTransferListener {
 public:
  // One executor a group. Where groups step together, their launches must not block.
  Engine(EngineOptions options, const std::vector<Executor*>& executors, spdlog::logger& log);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine() override;  // Waits for the running step.

  // Takes all or none. Throws kUnavailable if the queue is full or the engine has faulted.
  std::vector<RequestId> submit(std::vector<EngineRequest> submissions);
  // Their sinks are not called again once this returns. Finished requests are ignored.
  void cancel(std::span<const RequestId> ids);
  // Ends the requests with exactly this name, or all. Their sinks are soon told.
  void abort(const std::optional<std::string>& name, const std::string& reason);
  // Ends every request with the error, and refuses later ones.
  void fail(const Error& error);
  void revoke(AdapterLease& adapter, const Error& error);  // The same for one adapter's.
  // False, and nothing is done, if any request is waiting or running.
  bool flush_cache();
  EngineStatus status() const;
  // Why requests cannot succeed, if so: a fault, or a group whose probes fail. Such a group is
  // probed again as this is called, so it recovers with no traffic. It never waits for a step.
  std::optional<Error> check_health();
  // Soon gives `sink` every replica's tokens for each expert so far, with the first's placement.
  // It is called like an EngineRequest's. The options must have a balancer.
  void count_expert_load(std::function<void(balance::Record)> sink);

  // For a replica whose ranks change, these three come in order. Its requests wait meanwhile.

  // Returns once it has no step in flight, or false if a stop comes first.
  bool pause(int64_t replica, const std::stop_token& stop);
  // The groups have lost their caches and take no more requests. Theirs go on in other groups.
  void evacuate(std::span<const int64_t> groups, const std::string& cause);
  // With these of its groups. The last two are as in BalancerOptions, if there is a balancer.
  void resume(int64_t replica, std::span<const int64_t> groups, const balance::Topology& topology,
              std::vector<balance::Placement> placements);

  // One thread pauses generation and changes the weights by these. Those with a stop give false if
  // that comes first.

  // From now on, new requests are held: they wait outside the groups.
  void hold_arrivals();
  // Waits for the groups' requests to end.
  bool drain(const std::stop_token& stop);
  // Plans no more steps, and returns once none is in flight.
  bool hold_steps(const std::stop_token& stop);
  // With both held. The groups' requests are held too, and the caches are emptied. Gives how many
  // are held.
  int64_t retract();
  // Until it is unset, held and new requests fail with this, and so does check_health().
  void refuse(const std::optional<Error>& error);
  void name_weights(std::string version);  // After retract().
  void go_on();
  bool has_requests() const;  // Held ones aside.
  std::string weight_version() const;

 private:
  struct LoadReader {
    std::vector<int64_t> reports;  // The one that it waits for from each replica.
    std::function<void(balance::Record)> sink;
  };

  void start(RequestId id) override;
  void hand_over(RequestId id, Output first) override;
  void drop(RequestId id, const Finish& why) override;
  void give_back(RequestId id) override;

  RequestId next_id(int64_t group);
  int64_t first_group_of(RequestId id) const;
  void stop(RequestId id, const Finish& why);
  void resume_paced(int64_t group);
  void plan_ahead(std::vector<int64_t> groups);
  void answer_load_readers();

  // These need the lock.
  void admit(GroupRequest request);
  void check_room(int64_t requests) const;
  std::optional<int64_t> choose_group(std::optional<int64_t> named,
                                      const std::optional<BootstrapInfo>& bootstrap);
  std::vector<int64_t> end_requests(const std::optional<std::string>& name, const Finish& finish);

  const EngineOptions options_;
  std::atomic<int64_t> ids_given_ = 0;
  FairWorkers output_workers_;
  FairWorkers mask_workers_;

  mutable std::mutex mutex_;  // It is taken before any group's.
  std::unordered_map<RequestId, std::shared_ptr<Delivery>> deliveries_;
  std::vector<bool> is_lost_;  // By group.
  int64_t turn_ = 0;           // Where the search for the next request's group starts.
  int64_t moved_requests_ = 0;
  std::optional<Error> fault_;
  std::optional<Error> refusal_;
  std::string weight_version_;
  bool holds_arrivals_ = false;
  bool holds_steps_ = false;
  // In the order of their arrival. GroupRequest is not known here.
  std::map<RequestId, std::unique_ptr<GroupRequest>> held_;

  std::mutex readers_mutex_;
  std::deque<LoadReader> load_readers_;

  std::unique_ptr<KvTransfer> transfer_;
  std::vector<std::unique_ptr<OutputThread>> outputs_;
  std::vector<std::unique_ptr<Group>> groups_;
  std::vector<std::unique_ptr<Replica>> replicas_;
};

}  // namespace shoal
