#pragma once

#include <mutex>

#include "base/deadline.h"
#include "cluster/control/messages.h"
#include "cluster/rank/invocation.h"
#include "cluster/rank/kv_setup.h"
#include "cluster/rank/model_files.h"
#include "compute/conformance/tolerance.h"
#include "compute/registry/back_end.h"
#include "runtime/runner/runner.h"

namespace shoal {

using ShowPhase = std::function<void(const std::string& doing)>;

// A rank's ties to the rest of the server while it starts.
struct RankTies {
  ShowPhase phase;
  // Called on another thread when a part of start-up is overdue. It must stop the server.
  std::function<void(const Error&)> give_up;
  // Waits for every rank, and gives the least of their values.
  std::function<int64_t(int64_t)> least_of = std::identity();
  // See NcclLog.
  std::function<std::vector<std::string>()> transports = [] { return std::vector<std::string>(); };
  bool is_late = false;  // It starts again, beside ranks that serve.
};

inline constexpr const char* kChangedWeightsRemedy =
    "leave a checkpoint as it is while it is served, and write a new one to another folder";

// How one rank reaches the others of its replica.
struct RankLinks {
  std::string library;
  std::vector<std::string> transports;
  std::string low_latency;  // Empty unless there is such an exchange between GPUs.
};

// How long any part of start-up may take that reads no file, or a kernel wait for another rank.
double stall_limit_seconds(const Options& options, const std::string& device);
Error stalled(const std::string& doing, double seconds);

// What the engine and the routes need to know of the ranks.
struct RankReport {
  MemoryPlan plan;
  std::string device;         // As --device spells it.
  KernelLibraries libraries;  // Those that serve.
  RankLinks links;
  // For disaggregation:
  transfer::RemotePools remote_pools;
  cluster::SharedSettings cache_settings;
  Fingerprint weights;  // From a replica's first rank only.
  transfer::Transports kv_transports;
};

// One rank's device and its share of the model.
class Rank {
 public:
  // Plans, opens the device and checks its kernels. `number` counts over all replicas, and rank 0
  // logs the plan.
  Rank(const Invocation& call, const ModelConfig& model, int64_t number,
       const std::string& kv_interfaces, RankTies ties);

  const MemoryPlan& plan() const { return plan_; }
  const std::string& device_name() const { return back_end_.name; }
  // The back end's own, without any offloaded experts.
  Device& device() { return *own_device_; }

  std::unique_ptr<Fabric> connect(Bootstrap& bootstrap, int64_t group_ranks);
  // Every rank of a node must ask, or none.
  const Fingerprint& fingerprint(TensorSource& source);
  // Checks the exchanges, reads this rank's weights, gives KV what every rank has room for, and
  // warms up. One of several ranks that has no fabric serves once it has regrouped.
  Executor& load(TensorSource& source, RankFabrics fabrics);

  // These come after that.
  RankReport report() const;
  transfer::KvPort& port();
  const HeldExperts& held_experts() const { return runner_->held_experts(); }
  const std::optional<Fingerprint>& known_fingerprint() const { return fingerprint_; }
  // With no step in flight. The second says whose weights they now are.
  void reload(TensorSource& source, const LoadProgress& progress) {
    runner_->reload(source, progress);
  }
  void name_weights(const ModelOptions& options, std::optional<Fingerprint> fingerprint);
  void install(Adapter& adapter, int64_t slot) { runner_->install(adapter, slot); }  // Likewise.
  // Leaves its peers, reads the experts that `layout` adds, and joins that one's ranks.
  // `is_halted` says whether abort() has been called meanwhile. It needs the fingerprint.
  void regroup(Layout layout, const std::function<std::unique_ptr<TensorSource>()>& open,
               Bootstrap& bootstrap, const std::function<bool()>& is_halted);

  // These are thread-safe. See Fabric for the last two.
  void set_profiling(bool on);  // On a GPU.
  void abort();
  double seconds_waited() const;

 private:
  void begin_bounded(const std::string& doing);
  void judge(const conformance::Mismatches& found, const char* remedy) const;
  conformance::Mismatches drop_wrong_libraries(conformance::Mismatches found);
  void check_kernels();
  void offload_experts();
  void check_links(const Peers& peers);
  void replace_fabrics(RankFabrics fabrics);
  MemoryPlan plan_with(PlanOptions options, int64_t allocated_bytes) const;
  void size_kv(MemoryPlan& plan, int64_t allocated_bytes);

  const Invocation& call_;
  const int64_t number_;
  const RankTies ties_;
  std::optional<Deadline> deadline_;
  RankLinks links_;
  BackEnd back_end_;
  MemoryPlan plan_;
  KernelLibraries libraries_;
  std::unique_ptr<Device> device_;
  Device* own_device_ = nullptr;     // That one, or the GPU within it.
  mutable std::mutex fabric_mutex_;  // For the pointers.
  RankFabrics fabrics_;
  std::optional<Runner> runner_;
  std::optional<Fingerprint> fingerprint_;
  KvSetup kv_setup_;
  std::optional<transfer::KvPort> port_;
  cluster::SharedSettings cache_settings_;
};

// Reads --init-expert-location into the plan.
void place_experts(const BalancingOptions& options, MemoryPlan& plan);

// Downloads the weights if they are on the hub. `node` is null for a rank that waits for no other,
// and `beside` then says which it is of how many that read at once.
std::unique_ptr<TensorSource> open_weights(const ModelOptions& options, const ModelFiles& files,
                                           const ModelConfig& model, Bootstrap* node,
                                           Range beside = {0, 1});

}  // namespace shoal
