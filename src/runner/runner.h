#pragma once

#include <array>
#include <map>

#include "model/decoder.h"
#include "model/loader.h"
#include "runner/staged_step.h"
#include "step/step.h"

namespace shoal {

// Runs steps on one device. It allocates what the plan says when it is made, and nothing later.
class Runner final : public Executor {
 public:
  // `device` and `comm` must outlive it.
  Runner(
      const Plan& plan, Device& device, Comm& comm, TensorSource& source,
      const LoadProgress& progress = [](int64_t) {});
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;

  PendingStep launch(StepPlan step) override;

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

  Runner(Plan plan, Device& device, Comm& comm, LoadedWeights loaded);

  void allocate();
  void fill_tables();
  void capture(int64_t rows);
  void check_plan_held() const;

  void forward(const StagedStep& step);
  void compute_logits(int64_t first, int64_t rows);
  void sample(int64_t first, int64_t rows);
  void score(const StagedStep& step, int64_t first, int64_t rows);
  void run_uncaptured(const StagedStep& step);

  Plan plan_;
  Device& device_;
  Comm& comm_;
  std::vector<Buffer> memory_;
  Decoder decoder_;
  Workspace space_;
  Tables tables_;
  KvPools kv_;
  StepArrays arrays_;
  std::array<HostSlot, kMaxStepsInFlight> slots_;
  int64_t launched_ = 0;
  std::map<int64_t, DecodeGraphs> graphs_;  // By rows.
};

}  // namespace shoal
