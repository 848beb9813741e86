#pragma once

#include "checkpoint/model_config.h"
#include "plan/options.h"

namespace shoal {

// How a model is spread over ranks. Each `_tp` is the number of ways that a part is split.
struct Layout {
  int64_t replicas = 1;  // Whole copies of the model, which share nothing.
  int64_t ranks = 1;     // In one replica.
  int64_t nodes = 1;
  int64_t attention_groups = 1;  // In one replica. Each has its own requests and KV.
  int64_t attention_tp = 1;
  int64_t expert_groups = 1;  // Each holds its own experts.
  int64_t expert_tp = 1;
  int64_t experts_per_rank = 0;
  int64_t shared_expert_tp = 1;
  int64_t dense_tp = 1;
  int64_t head_tp = 1;
  ExpertExchange exchange = ExpertExchange::kGather;

  int64_t world_size() const { return replicas * ranks; }
};

// Throws an Error with the numbers and the nearest values that would work.
Layout make_layout(const ModelConfig& model, const LayoutOptions& options);

// The rows of the output head that each of `ways` ranks holds. The last may hold fewer.
int64_t head_rows(int64_t vocab, int64_t ways);

}  // namespace shoal
