"""Models whose heads and widths split over up to eight ranks."""

from small_configs import (
    FP8,
    GLM5_NEXT,
    GROUPED,
    INT4_EXPERTS,
    KDA,
    KIMI_K3,
    MINIMAX,
    QWEN3_5_MOE,
    V3,
    V41,
    with_mtp,
)

NARROW = {"hidden_size": 32, "intermediate_size": 48, "moe_intermediate_size": 16}
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 8}
MODELS = {
    "v3": V3
    | NARROW
    | HEADS
    | {
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 4,
        "v_head_dim": 8,
        "max_position_embeddings": 16384,
    },
    # Wide enough to split into whole blocks of scales.
    "v3_fp8": V3
    | FP8
    | {"num_attention_heads": 4, "num_key_value_heads": 4, "kv_lora_rank": 128}
    | {"intermediate_size": 512, "moe_intermediate_size": 256, "n_routed_experts": 8},
    # Biases, tied embeddings, and fewer KV heads than ranks.
    "llama": GROUPED
    | NARROW
    | {"model_type": "llama", "head_dim": 8, "attention_bias": True, "tie_word_embeddings": True},
}
MODELS["kimi"] = MODELS["v3"] | {"model_type": "kimi_k2", "n_group": 1, "topk_group": 1}
# Wide enough to split in two, into whole groups of scales.
MODELS["kimi_k25"] = (
    MODELS["kimi"]
    | INT4_EXPERTS
    | {
        "model_type": "kimi_k25",
        "qk_rope_head_dim": 8,
        "intermediate_size": 64,
        "moe_intermediate_size": 64,
    }
)
MODELS["minimax_m2"] = MINIMAX | NARROW | {"head_dim": 8, "rotary_dim": 4, "intermediate_size": 16}
MODELS["v32"] = MODELS["v3"] | {
    "model_type": "deepseek_v32",
    "index_n_heads": 2,
    "index_head_dim": 16,
    "index_topk": 16,
    "num_nextn_predict_layers": 1,
}
MODELS["qwen3_5_moe"] = with_mtp(QWEN3_5_MOE) | {
    "hidden_size": 32,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 18,  # It splits two ways, and is whole on four ranks.
    "head_dim": 16,
    "rope_parameters": {"rope_type": "default", "mrope_section": [1, 1, 0]},
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
NARROW_MLA = {key: MODELS["v3"][key] for key in MODELS["v3"] if "rank" in key or "head" in key}
NARROW_KDA = KDA | {"num_heads": 4, "head_dim": 8}
MODELS["glm5_next"] = with_mtp(GLM5_NEXT | NARROW | NARROW_MLA) | {
    "qk_rope_head_dim": 0,
    "linear_attn_config": NARROW_KDA,
    "index_n_heads": 16,
    "index_head_dim": 16,
    "index_topk": 16,
}
MODELS["kimi_k3"] = (KIMI_K3 | NARROW | NARROW_MLA) | {
    "linear_attn_config": KIMI_K3["linear_attn_config"] | NARROW_KDA,
    "routed_expert_hidden_size": 16,
}
MODELS["v41"] = with_mtp(V41) | {
    "hidden_size": 32,
    "moe_intermediate_size": 16,
    "head_dim": 16,
    "qk_rope_head_dim": 4,
    "q_lora_rank": 16,
    "o_groups": 4,
    "o_lora_rank": 8,
    "sliding_window": 16,
    "index_head_dim": 16,
    "index_topk": 8,
    "candidate_topk_blocks": 3,
}
