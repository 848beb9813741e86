#pragma once

#include <string>

#include "model/families/families.h"
#include "model/plan/plan.h"

namespace shoal::bench {

// DeepSeek-R1 cut to its first 5 layers, of which 2 have experts.
inline ModelConfig short_r1(const std::string& overrides = "{}") {
  return parse_model_config(R"({
    "model_type": "deepseek_v3", "vocab_size": 129280, "hidden_size": 7168, "num_hidden_layers": 5,
    "num_attention_heads": 128, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64, "v_head_dim": 128, "intermediate_size": 18432,
    "first_k_dense_replace": 3, "moe_intermediate_size": 2048, "n_routed_experts": 256,
    "n_shared_experts": 1, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4,
    "max_position_embeddings": 163840,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}})",
                            overrides);
}

// Overrides that shrink it to what the emulator runs.
inline constexpr const char* kRehearsalR1 = R"({
  "vocab_size": 320, "hidden_size": 128, "num_hidden_layers": 2, "first_k_dense_replace": 1,
  "num_attention_heads": 2, "q_lora_rank": 128, "intermediate_size": 128,
  "moe_intermediate_size": 128, "n_routed_experts": 16})";

// DeepSeek-V4-Flash cut to one layer of each kind, of which the first routes by token.
inline ModelConfig short_v4(const std::string& overrides = "{}") {
  return parse_model_config(R"({
    "model_type": "deepseek_v4", "vocab_size": 129280, "hidden_size": 4096, "num_hidden_layers": 3,
    "num_attention_heads": 64, "head_dim": 512, "q_lora_rank": 1024, "o_groups": 8,
    "o_lora_rank": 1024, "compress_ratios": [0, 4, 128], "index_n_heads": 64, "index_head_dim": 128,
    "index_topk": 512, "n_routed_experts": 256, "num_experts_per_tok": 6, "num_hash_layers": 1,
    "moe_intermediate_size": 2048, "expert_dtype": "fp4", "max_position_embeddings": 1048576,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128],
                            "scale_fmt": "ue8m0"}})",
                            overrides);
}

inline constexpr const char* kRehearsalV4 = R"({
  "vocab_size": 320, "hidden_size": 128, "num_attention_heads": 2, "q_lora_rank": 128,
  "o_groups": 2, "o_lora_rank": 128, "index_n_heads": 2, "moe_intermediate_size": 128,
  "n_routed_experts": 8})";

}  // namespace shoal::bench
