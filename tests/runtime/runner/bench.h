#pragma once

// What the tests that run a whole dummy model share.

#include <deque>

#include "model/families/families.h"
#include "runtime/runner/echoing_weights.h"
#include "runtime/runner/runner.h"
#include "runtime/scheduler/scheduler.h"
#include "support/devices.h"

namespace shoal {

inline constexpr const char* kLatentModel = R"({
  "model_type": "deepseek_v3", "vocab_size": 320, "hidden_size": 128, "num_hidden_layers": 2,
  "num_attention_heads": 2, "intermediate_size": 256, "max_position_embeddings": 512,
  "q_lora_rank": 128, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
  "num_nextn_predict_layers": 1,
  "v_head_dim": 128, "first_k_dense_replace": 1, "n_routed_experts": 16, "n_shared_experts": 1,
  "moe_intermediate_size": 128, "num_experts_per_tok": 2, "n_group": 4, "topk_group": 2})";
// Overrides for it.
inline constexpr const char* kFp8 =
    R"({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}})";
inline constexpr const char* kGrouped =
    R"({"model_type": "qwen3", "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64})";
inline constexpr const char* kWideNorm = R"({"model_type": "minimax_m2", "num_attention_heads": 4,
  "num_key_value_heads": 2, "head_dim": 64, "rotary_dim": 32, "num_local_experts": 16})";
inline constexpr const char* kSparse =
    R"({"model_type": "deepseek_v32", "index_n_heads": 8, "index_head_dim": 128, "index_topk": 32})";
inline constexpr const char* kWindowed = R"({"model_type": "deepseek_v4", "head_dim": 512,
  "o_groups": 2, "o_lora_rank": 128, "compress_ratios": [4, 128], "num_hash_layers": 1,
  "index_n_heads": 8, "index_head_dim": 128, "index_topk": 32})";
inline constexpr const char* kSmallWindowed = R"({"model_type": "deepseek_v4", "hidden_size": 16,
  "num_hidden_layers": 3, "num_attention_heads": 8, "head_dim": 6, "qk_rope_head_dim": 2,
  "q_lora_rank": 8, "o_groups": 8, "o_lora_rank": 2, "sliding_window": 7, "num_hash_layers": 2,
  "compress_ratios": [0, 4, 128], "compress_rate_csa": 2, "compress_rate_hca": 4,
  "index_n_heads": 24, "index_head_dim": 4, "index_topk": 5, "moe_intermediate_size": 8})";

inline Scheduler scheduler_for(const MemoryPlan& plan) {
  return Scheduler({.pages = plan.kv_pages,
                    .page_size = plan.limits.page_size,
                    .max_running = plan.limits.requests,
                    .prefill_tokens = plan.limits.prefill_tokens,
                    .headroom_tokens = 0,
                    .drafts = {plan.limits.draft_tokens - 1, plan.limits.drafting_rows(),
                               plan.limits.drafts_blocks()},
                    .window_tokens = plan.limits.window_tokens,
                    .window_pages = plan.window_pages,
                    .recurrent = plan.limits.recurrent,
                    .checkpoints = plan.checkpoints,
                    .stages = plan.layout.stages});
}

// Its output is forced, so that rounding cannot send two back ends down different paths.
inline Request scored_request(int64_t length, int64_t new_tokens, uint64_t seed) {
  constexpr int64_t kSmallestVocab = 300;
  Request request{.sampling = {.max_new_tokens = new_tokens, .temperature = 0},
                  .logprobs = LogprobParams{.prompt_start = 0}};
  for (int64_t i = 0; i < length; ++i) {
    request.prompt.push_back(static_cast<TokenId>(mix_bits(seed * 1000 + i) % kSmallestVocab));
  }
  request.sampling.logit_bias[request.prompt[0]] = 1000;
  return request;
}

// Every log-probability of each request: its prompt's, then its output's.
using Logprobs2d = std::vector<std::vector<float>>;

inline Logprobs2d logprobs_in(const Effects& effects, int64_t first_id, int64_t requests) {
  Logprobs2d logprobs(requests);
  for (const auto& [id, output] : effects) {
    for (const auto* list : {&output.prompt_scores, &output.scores}) {
      for (const PositionScores& scores : *list) {
        logprobs[static_cast<int64_t>(id) - first_id].push_back(scores.chosen.logprob);
      }
    }
  }
  return logprobs;
}

// A dummy model on a device, behind a real scheduler.
class Bench {
 public:
  Bench(Device& device, const char* overrides, const PlanOptions& options)
      : Bench(device, parse_model_config(kLatentModel, overrides), options,
              *std::make_unique<EchoingWeights>()) {}
  Bench(Device& device, const ModelConfig& model, const PlanOptions& options, TensorSource& weights)
      : plan(make_plan(model, options, {false, 16 * kGiB}, device.sizing())),
        runner(plan, device, nullptr, weights),
        scheduler_(scheduler_for(plan)) {}

  Logprobs2d run(const std::vector<Request>& requests) {
    effects.clear();
    const int64_t first = next_id_;
    for (const Request& request : requests) {
      scheduler_.apply(Submit{RequestId{next_id_++}, std::make_shared<Request>(request)}, effects);
    }
    for (std::deque<PendingStep> pending;; pending.pop_front()) {
      while (auto step = scheduler_.plan()) pending.push_back(runner.launch(std::move(*step)));
      if (pending.empty()) break;
      scheduler_.apply(pending.front()(), effects);
    }
    return logprobs_in(effects, first, std::ssize(requests));
  }

  const MemoryPlan plan;
  Runner runner;
  Effects effects;  // Of the last run.

 private:
  Scheduler scheduler_;
  int64_t next_id_ = 0;
};

}  // namespace shoal
