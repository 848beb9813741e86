#pragma once

#include <map>
#include <memory>

#include "model/plan/plan.h"
#include "runtime/speed/prediction.h"
#include "runtime/speed/rates.h"

namespace shoal::speed {

class StepTimer;
struct StepShape;

// Traffic::accept_length, or what is assumed without it. 1 for a plan that has no drafts.
double accept_length(const StepLimits& limits, const Traffic& traffic);

// One server under steady traffic: which steps its scheduler makes, and what users see of them.
class ServerModel {
 public:
  // `sizing` and `rates` must outlive it. Throws an Error if no request fits, or if the rates lack
  // a kind of link that the layout has.
  ServerModel(MemoryPlan plan, Role role, const Sizing& sizing, const Rates& rates,
              const Traffic& traffic);
  ~ServerModel();

  const MemoryPlan& plan() const { return plan_; }

  // Requests that do not fit wait in the queue.
  Prediction at(int64_t concurrency);
  // From one request to as many as fit, in doublings.
  std::vector<Prediction> sweep();
  // The most throughput within the limits. Unset if even one request breaks them.
  std::optional<Prediction> best(const LatencyLimits& limits);
  // The fewest requests at once, up to those of `most`, that keep up with a rate.
  Prediction keeping_up_with(double requests_a_second, const Prediction& most);

 private:
  // A replica's groups that have requests, and how many each has.
  struct Batch {
    int64_t groups = 1;
    int64_t requests = 1;
    int64_t stages = 1;  // So many of a pipeline's stages are there for each such batch.
  };

  int64_t groups() const { return plan_.layout.attention_groups * plan_.layout.replicas; }
  int64_t length() const;
  double tokens_a_step(int64_t drafts) const;
  StepShape decoding(const Batch& batch, int64_t drafts) const;
  Cost decode_step(const Batch& batch, int64_t drafts);
  std::pair<int64_t, Cost> choose_drafts(const Batch& batch);
  Cost prompt_step(StepShape shape, int64_t prompt_tokens);
  Prediction running(const Batch& batch);

  MemoryPlan plan_;
  Role role_;
  Traffic traffic_;
  int64_t room_;  // For requests in each group.
  double draft_chance_;
  std::unique_ptr<StepTimer> timer_;
  std::map<int64_t, Prediction> known_;  // By concurrency.
};

}  // namespace shoal::speed
