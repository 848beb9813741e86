#pragma once

// Overrides for kLatentModel: the hybrid families and DeepSeek-V4.1, with real widths of head.

namespace shoal::cuda {

inline constexpr const char* kQwenHybrid = R"({"model_type": "qwen3_5_moe",
  "layer_types": ["linear_attention", "full_attention"], "num_key_value_heads": 1, "head_dim": 256,
  "linear_num_value_heads": 2, "linear_num_key_heads": 1, "linear_key_head_dim": 128,
  "linear_value_head_dim": 128, "num_experts": 16, "shared_expert_intermediate_size": 128,
  "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128],
                          "modules_to_not_convert": ["in_proj_a", "in_proj_b"]}})";
inline constexpr const char* kGlmHybrid = R"({"model_type": "glm5_next",
  "layer_types": ["linear_attention", "deepseek_sparse_attention"], "qk_nope_head_dim": 256,
  "qk_rope_head_dim": 0, "v_head_dim": 256, "index_n_heads": 32, "index_head_dim": 128,
  "linear_attn_config": {"num_heads": 2, "head_dim": 128, "gate_lower_bound": -5},
  "index_topk": 32, "index_kpool": 4})";
inline constexpr const char* kKimiHybrid = R"({"model_type": "kimi_k3", "hidden_size": 256,
  "layer_types": ["linear_attention", "full_attention"], "mla_use_output_gate": true,
  "linear_attn_config": {"num_heads": 2, "head_dim": 128, "gate_lower_bound": -5,
                         "use_full_rank_gate": true},
  "attn_res_block_size": 1, "hidden_act": "situ", "activation_situ_beta": 4,
  "activation_situ_linear_beta": 25, "num_experts": 16, "num_experts_per_token": 2,
  "num_shared_experts": 1, "routed_expert_hidden_size": 128})";
inline constexpr const char* kBorrowing = R"({"model_type": "deepseek_v41", "head_dim": 512,
  "o_groups": 2, "o_lora_rank": 128, "compress_ratios": [2, 1], "kv_source_layer_ids": [0, 1],
  "index_source_layer_ids": [0, 1], "index_n_heads": 32, "index_head_dim": 128, "index_topk": 32,
  "candidate_source_layer_id": 1, "candidate_topk_blocks": 8, "candidate_block_size": 8,
  "engram_layer_ids": [1], "engram_num_embeddings": [900], "engram_max_ngram_size": 4,
  "engram_vocab_size": 100, "engram_n_heads": 2, "engram_head_dim": 64,
  "engram_compressed_vocab_size": 50, "quantization_config": {"quant_method": "fp8",
  "weight_block_size": [32, 32], "scale_fmt": "ue8m0"}})";

}  // namespace shoal::cuda
