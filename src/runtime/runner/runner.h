#pragma once

#include <array>
#include <map>

#include "model/decoder/decoder.h"
#include "model/decoder/loader.h"
#include "model/plan/adapter_memory.h"
#include "runtime/runner/draft_runner.h"
#include "runtime/runner/expert_tables.h"
#include "runtime/runner/group_rows.h"
#include "runtime/runner/host_pages.h"
#include "runtime/runner/peers.h"
#include "runtime/runner/routed_experts.h"
#include "runtime/runner/staged_step.h"
#include "runtime/step/step.h"

namespace shoal {

class Adapter;

// How the maker of a Runner follows and steers its start.
struct StartUp {
  // Every peer is connected, and no weight has been read.
  std::function<void(const Peers&)> connected = [](const Peers&) {};
  LoadProgress progress = [](int64_t) {};
  // The device holds `allocated_bytes` of the plan: all but what depends on the number of KV pages.
  // That number may still change.
  std::function<void(MemoryPlan&, int64_t allocated_bytes)> size_kv = [](MemoryPlan&, int64_t) {};
  bool tries_weights = false;  // One token goes through them, and must give finite logits.
  double patience_seconds = kDefaultPatienceSeconds;  // See Peers.
  Neighbours neighbours;
  Region weights_in = Region::kLasting;
  Region caches_in = Region::kLasting;
};

// Runs steps on one device. It allocates what the plan says when it is made, and nothing later.
class Runner final : public Executor {
 public:
  // `device` and `fabric` must outlive it. A stage's only rank has no fabric. Every rank of the
  // replica must be making its Runner, and must then be given the same run of steps. With no
  // fabric, one of several ranks runs no step until it has joined. Only the last stage's results
  // have rows.
  Runner(MemoryPlan plan, Device& device, Fabric* fabric, TensorSource& source,
         const StartUp& start = {});
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;

  PendingStep launch(StepPlan step) override;
  const KvPools& kv() const { return kv_; }

  // With no step in flight.
  void install(Adapter& adapter, int64_t slot);

  // Before the first request, if the plan has a disk tier. See disk::CacheShape for `identity`.
  void open_disk(disk::PageFiles files, std::string identity) {
    host_pages_->open_disk(std::move(files), std::move(identity));
  }

  // Once every step has been collected. Whatever is cached is then void. See reload_weights().
  void reload(TensorSource& source, const LoadProgress& progress);
  void rename_disk(std::string identity) { host_pages_->rename_disk(std::move(identity)); }

  // A rank regroups by these, in order, once every step has been collected or has thrown. Its
  // caches stay as they are.
  const HeldExperts& held_experts() const { return held_experts_; }
  void leave();  // The fabric has been aborted, and may then be destroyed.
  // See regrouped() and load_experts().
  void adopt(Layout layout, const OpenSource& open);
  void join(Fabric& fabric);  // With every rank of that layout.

 private:
  // Sampling is apart, so that a step's masks are built while its forward pass runs.
  struct DecodeGraphs {
    std::function<void()> forward;
    std::function<void()> sample;
  };

  struct HostSlot {
    StepArrays arrays;
    std::unique_ptr<Fence> done;
  };

  PendingStep launch_rows(StepPlan step);
  PendingStep launch_no_rows(const StepPlan& step);
  std::shared_ptr<StagedStep> stage(StepPlan step, const GroupRows& groups, const HostSlot& slot);

  Allocate allocator(Buffer (Device::*source)(int64_t));
  LoadedWeights load(Fabric* fabric, TensorSource& source, const StartUp& start);
  int64_t allocated_bytes() const { return device_.allocated_bytes() - uncounted_bytes_; }
  void allocate_workspaces();
  void allocate_kv();
  void fill_tables();
  void prepare_steps();
  void capture(Bucket bucket);
  void warm_up();
  void try_weights(bool in_graph);

  bool has_head() const { return plan_.layout.is_last_stage(); }
  void forward(const StagedStep& step, const GroupRows& groups);
  void forward_halves(const StagedStep& step, const GroupRows& groups);
  int64_t compute_logits(const GroupRows& groups, int64_t first);
  void sample(int64_t first, int64_t rows);
  void score(const StagedStep& step, int64_t first, int64_t rows);
  void meet_group();
  void run_captured(const StagedStep& step);
  void run_uncaptured(const StagedStep& step, const GroupRows& groups);

  MemoryPlan plan_;
  Device& device_;
  const double patience_seconds_;
  std::optional<Peers> peers_;
  int64_t uncounted_bytes_ = 0;  // What trials have freed again, less what the fabric allocated.
  LoadedWeights loaded_;
  std::vector<Buffer> memory_;
  Decoder decoder_;
  Workspace space_;
  Tables tables_;
  AdapterMemory adapters_;
  KvPools kv_;
  StepArrays arrays_;
  PageTables page_tables_;
  std::array<HostSlot, kMaxStepsInFlight> slots_;
  int64_t launched_ = 0;
  std::map<Bucket, DecodeGraphs> graphs_;
  HeldExperts held_experts_;
  std::optional<ExpertTables> experts_;
  std::optional<DraftRunner> drafter_;
  std::optional<RoutedExperts> routed_;  // On the rank that answers for its group.
  std::byte* relay_ = nullptr;           // See PageRelay.
  std::optional<HostPages> host_pages_;
};

}  // namespace shoal
