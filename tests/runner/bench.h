#pragma once

// What the tests that run a whole dummy model share.

#include <filesystem>

#include "backend/cpu/cpu_device.h"
#include "backend/cuda/cuda_module.h"
#include "backend/reference/reference_device.h"
#include "runner/runner.h"
#include "scheduler/scheduler.h"

namespace shoal {

inline constexpr const char* kLatentModel = R"({
  "model_type": "deepseek_v3", "vocab_size": 320, "hidden_size": 128, "num_hidden_layers": 2,
  "num_attention_heads": 2, "intermediate_size": 256, "max_position_embeddings": 512,
  "q_lora_rank": 128, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
  "v_head_dim": 128, "first_k_dense_replace": 1, "n_routed_experts": 16, "n_shared_experts": 1,
  "moe_intermediate_size": 128, "num_experts_per_tok": 2, "n_group": 4, "topk_group": 2})";

inline std::unique_ptr<Device> open_device(const std::string& name, int threads = 1) {
  if (name == "reference") return make_reference_device();
  if (name == "cpu") return make_cpu_device({.threads = threads});
  const auto folder = std::filesystem::read_symlink("/proc/self/exe").parent_path();
  return open_cuda_device(folder / "../lib/libshoal_cuda.so", 0);
}

inline std::optional<std::string> why_unavailable(const std::string& device) {
  try {
    open_device(device);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kUnavailable) throw;
    return error.what();
  }
  return std::nullopt;
}

inline Scheduler scheduler_for(const Plan& plan) {
  return Scheduler({.pages = plan.kv_pages,
                    .page_size = plan.limits.page_size,
                    .max_running = plan.limits.requests,
                    .prefill_tokens = plan.limits.prefill_tokens,
                    .headroom_tokens = 0});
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

}  // namespace shoal
