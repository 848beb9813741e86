"""Models whose heads and widths split over up to eight ranks."""

from small_checkpoints import FP8, GROUPED, INT4_EXPERTS, MINIMAX, V3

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
