#pragma once

#include <unordered_map>

#include "runtime/engine/delivery.h"
#include "runtime/engine/engine_options.h"
#include "runtime/engine/engine_status.h"
#include "runtime/engine/health_monitor.h"
#include "runtime/engine/load_cost_model.h"
#include "runtime/engine/mask_builder.h"

namespace shoal {

// A request as a group takes it, whether it is new or comes from a lost group.
struct GroupRequest {
  RequestId id{};
  std::shared_ptr<Delivery> delivery;  // Null for a probe.
  std::shared_ptr<const Request> request;
  std::shared_ptr<GrammarMatcher> grammar;
  FairWorkers::QueuePtr mask_queue;
  std::optional<BootstrapInfo> bootstrap;  // Until its pages have been handed over.
  std::function<void(int64_t)> on_start;
  int64_t losses = 0;  // Of groups that were running it.
};

// One attention group, SGLang's data-parallel rank: its requests, their scheduler and their masks.
// Thread-safe, under a lock of its own. No call plans a step but plan(), or waits for one.
class Group {
 public:
  // What a server's groups share. All must outlive them.
  struct Context {
    const EngineOptions& options;
    spdlog::logger& log;
    FairWorkers& mask_workers;
    KvTransfer* transfer = nullptr;
    std::function<RequestId(int64_t group)> next_id;
  };

  // As of its last change. Reading them takes no lock.
  struct Gauges {
    std::atomic<int64_t> waiting = 0;
    std::atomic<int64_t> running = 0;
    std::atomic<int64_t> tokens = 0;  // Of all its requests, in prompt and output.
  };

  Group(Context context, int64_t index, const std::string& log_prefix, OutputThread& outputs,
        std::function<void()> on_paced_mask);

  void admit(GroupRequest request);
  // With no further Output. A request that has ended is ignored.
  void cancel(RequestId id, const Finish& why);
  // At once, and its sink is told.
  void end(const std::shared_ptr<Delivery>& delivery, const Finish& finish);
  void end_failed_grammars();
  bool has_requests() const;  // Probes aside.
  void flush_cache();
  // For a group that is lost, with no step in flight. Gives up the requests that can go on
  // elsewhere, and fails the others with `cause`. With none, it is only being emptied.
  std::vector<GroupRequest> evacuate(const std::optional<std::string>& cause);

  // See Scheduler. A step has no rows if there is nothing to compute.
  bool awaits_results(const DraftBudget& terms);
  StepPlan plan(const DraftBudget& terms);
  void take_result(StepResult result, StepCounts counts, Clock::duration took);
  void lose_steps();
  void start_masks();  // For a launch that waits for them, when no result will be taken.

  // See KvTransferListener.
  void start(RequestId id);
  void hand_over(RequestId id, Output first);
  void drop(RequestId id, const Finish& why);
  void give_back(RequestId id);

  const Gauges& gauges() const { return gauges_; }
  GroupStatus status() const;
  std::optional<Error> trouble() const;

 private:
  struct Member : GroupRequest {
    std::vector<TokenId> drawn;  // In this group.
    Output totals_before;
    bool is_held = false;  // Until the decode server has pages for it.
    bool has_started = false;
  };

  // Holds the lock, and at its end publishes the gauges and posts the Outputs.
  class Change;

  // These need the lock.
  SchedulerLoad load() const;
  void enter(GroupRequest request);
  void submit(Member& member);
  void price_loads(const StepResult& result, StepCounts counts, Clock::duration took);
  void note_start(Member& member) const;
  void prepare();
  void probe_if_due();
  void end_probes();
  void note_health(const Effects& effects);
  void apply(Event event);
  void pass_on_pinned();
  void deliver(RequestId id, Output output);
  void post(const std::shared_ptr<Delivery>& delivery, Output output, PostedOutput::Kind kind);
  void cut_short(const std::shared_ptr<Delivery>& delivery, const Finish& finish);
  void fail_grammars();
  void release(RequestId id, const Finish& why);

  const Context context_;
  const int64_t index_;
  OutputThread& outputs_;
  Gauges gauges_;

  mutable std::mutex mutex_;
  Scheduler scheduler_;
  StepMeter meter_;
  LoadCostModel load_costs_;
  HealthMonitor health_;
  MaskBuilder masks_;
  std::unordered_map<RequestId, Member> members_;
  std::vector<PostedOutput> unposted_;
  int64_t tokens_ = 0;
  int64_t held_ = 0;
  int64_t halved_steps_ = 0;
};

}  // namespace shoal
