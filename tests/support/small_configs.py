"""The configs of small models, one or more of each family."""

import re

from integer_checkpoints import GROUPS_OF_32, MXFP4_EXPERTS, ONLY_EXPERTS, compression

COMMON = {
    "vocab_size": 509,
    "hidden_size": 256,
    "intermediate_size": 320,
    "num_hidden_layers": 3,
    "max_position_embeddings": 2560,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "bos_token_id": 0,
    "eos_token_id": 1,
}
YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 64, "beta_fast": 8}
LATENT = COMMON | {
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "q_lora_rank": 128,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "n_routed_experts": 16,
    "n_shared_experts": 1,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 128,
    "n_group": 4,
    "topk_group": 2,
    "rope_scaling": YARN | {"beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0},
}
V2 = LATENT | {"model_type": "deepseek_v2", "scoring_func": "softmax", "norm_topk_prob": False}
V3 = LATENT | {
    "model_type": "deepseek_v3",
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}
INDEXER = {"index_n_heads": 16, "index_head_dim": 128, "index_topk": 128}
GROUPED = COMMON | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
FP8 = {
    "quantization_config": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
}
MINIMAX = GROUPED | {
    "model_type": "minimax_m2",
    "head_dim": 128,
    "rotary_dim": 64,
    "intermediate_size": 128,
    "num_local_experts": 16,
    "num_experts_per_tok": 4,
}
MINIMAX_FP8 = {
    "fmt": "float8_e4m3fn",
    "modules_to_not_convert": ["gate", "e_score_correction_bias", "lm_head"],
}
INT4_EXPERTS = {"quantization_config": compression(GROUPS_OF_32, ONLY_EXPERTS)}
V4 = COMMON | {
    "model_type": "deepseek_v4",
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 128,
    "o_groups": 2,
    "o_lora_rank": 128,
    "sliding_window": 128,
    "compress_ratios": [0, 4, 128],
    "compress_rope_theta": 160000,
    "rope_scaling": YARN,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "num_hash_layers": 1,
    "n_routed_experts": 16,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 128,
    "scoring_func": "sqrtsoftplus",
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 1.0,
}
del V4["intermediate_size"]
V41 = (
    {key: x for key, x in V4.items() if key != "num_hash_layers"}
    | INDEXER
    | {
        "model_type": "deepseek_v41",
        "num_hidden_layers": 5,
        "rms_norm_eps": 1e-20,
        "compress_ratios": [2, 2, 1, 1, 0],
        "kv_source_layer_ids": [0, 2],
        "index_source_layer_ids": [0, 2, 3],
        "index_topk": 64,
        "candidate_source_layer_id": 2,
        "candidate_topk_blocks": 12,
        "candidate_block_size": 8,
        "engram_layer_ids": [1, 3],
        "engram_num_embeddings": [800, 1000],
        "engram_max_ngram_size": 4,
        "engram_vocab_size": 100,
        "engram_n_heads": 2,
        "engram_head_dim": 64,
        "engram_pad_token_id": 2,
    }
)
TILES = {"weight_block_size": [32, 32], "scale_fmt": "ue8m0", "expert_dtype": "fp4"}
BUNDLED_DSPARK = {
    "num_nextn_predict_layers": 2,
    "dspark_block_size": 3,
    "dspark_noise_token_id": 508,
    "dspark_target_layer_ids": [1, 2],
    "dspark_markov_rank": 32,
}
OWN_EXPERTS = {"dspark_n_routed_experts": 6, "dspark_num_experts_per_tok": 2}
QWEN3_5 = GROUPED | {
    "model_type": "qwen3_5",
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 256,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": {
        "rope_type": "default",
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}
QWEN3_5_MOE = QWEN3_5 | {
    "model_type": "qwen3_5_moe",
    "num_experts": 16,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 256,
}
del QWEN3_5_MOE["intermediate_size"]
KDA = {"num_heads": 2, "head_dim": 128, "gate_lower_bound": -5.0, "short_conv_kernel_size": 4}
GLM5_NEXT = V3 | INDEXER
GLM5_NEXT |= {
    "model_type": "glm5_next",
    "layer_types": ["linear_attention", "deepseek_sparse_attention", "linear_attention"],
    "mlp_layer_types": ["dense", "sparse", "sparse"],
    "linear_attn_config": KDA,
    "qk_nope_head_dim": 256,
    "qk_rope_head_dim": 0,
    "v_head_dim": 256,
    "index_kpool": 4,
    "swiglu_limit": 1.0,
    "rope_scaling": None,
    "n_group": 1,
    "topk_group": 1,
    "pad_token_id": 2,
}
KIMI_K3 = {key: x for key, x in LATENT.items() if not re.match("n_|topk|rope|num_experts", key)} | {
    "model_type": "kimi_k3",
    "linear_attn_config": KDA
    | {"use_full_rank_gate": True, "kda_layers": [1, 3], "full_attn_layers": [2]},
    "mla_use_output_gate": True,
    "attn_res_block_size": 2,
    "hidden_act": "situ",
    "activation_situ_beta": 1.0,
    "activation_situ_linear_beta": 2.0,
    "num_experts": 16,
    "num_experts_per_token": 4,
    "num_shared_experts": 2,
    "routed_expert_hidden_size": 128,
    "routed_scaling_factor": 1.0,
    "pad_token_id": 2,
}


def fp8_but(*modules):
    listed = {"modules_to_not_convert": ["lm_head", *modules]}
    return {"quantization_config": FP8["quantization_config"] | listed}


VISION = {
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
}

FAMILIES = {
    "v2_lite": V2
    | {
        "topk_method": "greedy",
        "q_lora_rank": None,
        "n_shared_experts": 2,
        "routed_scaling_factor": 1.0,
        "rope_scaling": YARN | {"beta_slow": 1, "mscale": 0.707, "mscale_all_dim": 0.707},
    },
    "v2": V2 | {"topk_method": "group_limited_greedy", "routed_scaling_factor": 4.0},
    "v3": V3,
    "v3_fp8": V3 | FP8,
    "moonlight": V3 | {"q_lora_rank": None, "rope_scaling": None, "n_group": 1, "topk_group": 1},
    "kimi_k2_fp8": V3
    | FP8
    | {
        "model_type": "kimi_k2",
        "n_group": 1,
        "topk_group": 1,
        "rope_theta": 50000.0,
        "rope_scaling": LATENT["rope_scaling"] | {"beta_fast": 1.0},
    },
    "kimi_k25_int4": V3 | INT4_EXPERTS | {"model_type": "kimi_k25", "n_group": 1, "topk_group": 1},
    "v32": V3 | INDEXER | {"model_type": "deepseek_v32"},
    "v4_fp8": V4
    | INDEXER
    | {"quantization_config": FP8["quantization_config"] | {"scale_fmt": "ue8m0"}}
    | {"expert_dtype": "fp4", "index_topk": 64},
    "v41_fp8": V41 | {"quantization_config": FP8["quantization_config"] | TILES},
    "glm5_fp8": V3
    | INDEXER
    | FP8
    | {
        "model_type": "glm_moe_dsa",
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "indexer_types": ["full", "full", "shared"],
        "rope_scaling": None,
        "n_group": 1,
        "topk_group": 1,
    },
    "llama": GROUPED
    | {
        "model_type": "llama",
        "tie_word_embeddings": True,
        "attention_bias": True,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 128,
        },
    },
    "qwen2": GROUPED | {"model_type": "qwen2", "rope_scaling": YARN},
    "qwen3": GROUPED | {"model_type": "qwen3", "head_dim": 128},
    "qwen3_moe": GROUPED
    | {
        "model_type": "qwen3_moe",
        "num_experts": 16,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 64,
        "norm_topk_prob": True,
        "mlp_only_layers": [1],
    },
    "minimax_m2_fp8": MINIMAX | {"quantization_config": FP8["quantization_config"] | MINIMAX_FP8},
    "qwen3_5_moe_fp8": QWEN3_5_MOE | fp8_but("in_proj_a", "in_proj_b"),
    "glm5_next_fp8": GLM5_NEXT
    | fp8_but("model.layers.0.self_attn", "model.layers.2.self_attn", "indexer", "kv_b_proj"),
    "kimi_k3_mxfp4": KIMI_K3 | {"quantization_config": MXFP4_EXPERTS},
    # No size is a multiple of any vector's, and every FP8 block at an edge is partial.
    "odd_sizes_fp8": V3
    | FP8
    | {
        "hidden_size": 139,
        "intermediate_size": 261,
        "moe_intermediate_size": 37,
        "num_attention_heads": 3,
        "num_key_value_heads": 3,
        "q_lora_rank": 45,
        "kv_lora_rank": 131,
        "qk_nope_head_dim": 27,
        "qk_rope_head_dim": 10,
        "v_head_dim": 19,
    },
    "odd_sizes_qwen3_5": QWEN3_5
    | {
        "tie_word_embeddings": True,
        "hidden_size": 139,
        "head_dim": 40,
        "rope_parameters": QWEN3_5["rope_parameters"] | {"mrope_section": [2, 2, 1]},
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 19,
        "linear_value_head_dim": 27,
    },
    # Its window spans pages, and its groups do not divide it.
    "odd_sizes_v4": V4
    | {
        "hidden_size": 139,
        "num_attention_heads": 6,
        "head_dim": 40,
        "qk_rope_head_dim": 10,
        "q_lora_rank": 45,
        "o_groups": 3,
        "o_lora_rank": 19,
        "sliding_window": 61,
        "compress_ratios": [128, 4, 4],
        "compress_rates": {"compressed_sparse_attention": 3, "heavily_compressed_attention": 12},
        "hc_mult": 3,
        "hc_sinkhorn_iters": 2,
        "moe_intermediate_size": 37,
        "index_n_heads": 21,
        "index_head_dim": 32,
        "index_topk": 101,
    },
}

# DeepSeek-R1's own widths, in one dense layer and one with an eighth of its experts.
R1_WIDTHS = FAMILIES["v3_fp8"] | {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 2,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "n_routed_experts": 32,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "n_group": 8,
    "topk_group": 4,
}


def with_mtp(family):
    config = FAMILIES[family] if isinstance(family, str) else family
    if config["model_type"] == "deepseek_v41":
        return config | BUNDLED_DSPARK | OWN_EXPERTS
    is_qwen = config["model_type"].startswith("qwen")
    return config | {"mtp_num_hidden_layers" if is_qwen else "num_nextn_predict_layers": 1}
