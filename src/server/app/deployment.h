#pragma once

#include "cluster/launch/lead_node.h"
#include "server/app/live_weights.h"
#include "server/app/recovery.h"
#include "server/app/server_options.h"
#include "server/service/service.h"

namespace shoal {

// A loaded model with its engine running: everything that start-up builds.
class Deployment {
 public:
  // Checks what is cheap before what is slow: the plan and the tokenizer come before any weight is
  // downloaded or read. Without `lead`, the only rank is part of this process.
  Deployment(const Invocation& call, const ServerOptions& server, const ModelConfig& model,
             LeadNode* lead, uint16_t port, MemoryBudget& memory, const ShowPhase& phase);

  const api::Service& service() const { return *service_; }
  Engine& engine() { return *engine_; }
  Clock::duration step_limit() const { return step_limit_; }

 private:
  std::optional<Rank> only_rank_;
  std::optional<RankWeights> only_ranks_weights_;
  std::optional<WeightRanks> weight_ranks_;
  std::optional<Engine> engine_;
  std::optional<LiveWeights> live_weights_;
  std::optional<api::Service> service_;
  std::optional<Recovery> recovery_;
  Clock::duration step_limit_{};
};

}  // namespace shoal
