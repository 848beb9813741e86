"""Small random checkpoints in the published layout, and the same weights in transformers."""

import json
import re

import hybrid_checkpoints
import torch
import transformers
import v4_checkpoints
import v41_checkpoints
from integer_checkpoints import (
    GROUPS_OF_32,
    MXFP4_EXPERTS,
    ONLY_EXPERTS,
    compress_weights,
    compression,
)
from k3_oracle import KimiK3
from safetensors.torch import save_file
from v41_oracle import DeepSeekV41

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


class Weights(dict):
    """Tensors by published name, large enough that every part of the model moves the logits."""

    def __init__(self, config, fill=True):
        self.config = config
        self.hidden = config["hidden_size"]
        self.generator = torch.Generator().manual_seed(0)
        if not fill:
            return
        if config["model_type"] == "deepseek_v4":
            v4_checkpoints.fill(self)
            if "dspark_block_size" in config:
                v41_checkpoints.dspark(self)
            return
        if config["model_type"] == "deepseek_v41":
            v41_checkpoints.fill(self)
            return
        if config["model_type"] in hybrid_checkpoints.TYPES:
            hybrid_checkpoints.fill(self)
            return
        tied = config["tie_word_embeddings"]
        self.matrix("model.embed_tokens", config["vocab_size"], self.hidden, 2 if tied else 16)
        mtp_layers = config.get("num_nextn_predict_layers", 0)
        for layer in range(config["num_hidden_layers"] + mtp_layers):
            at = f"model.layers.{layer}."
            self.gain(at + "input_layernorm", self.hidden)
            self.gain(at + "post_attention_layernorm", self.hidden)
            attention = self.latent if "kv_lora_rank" in config else self.grouped
            attention(at + "self_attn.")
            if "index_topk" in config and config.get("indexer_types", [])[layer:][:1] != ["shared"]:
                self.indexer(at + "self_attn.indexer.")
            if config["model_type"] == "minimax_m2":
                self.block_sparse_moe(at + "block_sparse_moe.")
            else:
                self.mlp(at + "mlp", layer)
        self.gain("model.norm", self.hidden)
        if not tied:
            self.matrix("lm_head", config["vocab_size"], self.hidden, 1.5)
        if mtp_layers:
            self.mtp(f"model.layers.{config['num_hidden_layers']}.")

    def mtp(self, at):
        """Makes the next token depend mostly on the last, which the MTP layer mostly passes on. So
        its drafts are often right, and often wrong."""
        for name in self:
            if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
                self[name] /= 8
        self.gain(at + "hnorm", self.hidden)
        for name, near in [("enorm", 1), ("shared_head.norm", self["model.norm.weight"])]:
            self[f"{at}{name}.weight"] = (near + 0.03 * self.random(self.hidden)).bfloat16()
        self.matrix(at + "eh_proj", self.hidden, 2 * self.hidden, 0.1)
        self[at + "eh_proj.weight"] += torch.eye(self.hidden, 2 * self.hidden)

    def random(self, *shape):
        return torch.randn(*shape, generator=self.generator)

    def gain(self, name, size):
        self[name + ".weight"] = (1 + 0.2 * self.random(size)).bfloat16()

    def matrix(self, name, rows, columns, gain=1.0, bias=False):
        self[name + ".weight"] = (self.random(rows, columns) * gain / columns**0.5).bfloat16()
        if bias:
            self[name + ".bias"] = (0.3 * self.random(rows)).bfloat16()

    def latent(self, at):
        c = self.config
        heads, rank, latent = c["num_attention_heads"], c["q_lora_rank"], c["kv_lora_rank"]
        nope, rope, value = c["qk_nope_head_dim"], c["qk_rope_head_dim"], c["v_head_dim"]
        if rank:
            self.matrix(at + "q_a_proj", rank, self.hidden)
            self.gain(at + "q_a_layernorm", rank)
        self.matrix(
            at + ("q_b_proj" if rank else "q_proj"), heads * (nope + rope), rank or self.hidden
        )
        self.matrix(at + "kv_a_proj_with_mqa", latent + rope, self.hidden)
        self.gain(at + "kv_a_layernorm", latent)
        self.matrix(at + "kv_b_proj", heads * (nope + value), latent)
        self.matrix(at + "o_proj", self.hidden, heads * value)

    def indexer(self, at):
        heads, width = self.config["index_n_heads"], self.config["index_head_dim"]
        self.matrix(at + "wq_b", heads * width, self.config["q_lora_rank"])
        self.matrix(at + "wk", width, self.hidden)
        self.gain(at + "k_norm", width)
        self[at + "k_norm.bias"] = (0.3 * self.random(width)).bfloat16()
        self.matrix(at + "weights_proj", heads, self.hidden)

    def grouped(self, at):
        c = self.config
        width, biased = c["head_dim"], c.get("attention_bias", False)
        for name, heads in [("q", "attention"), ("k", "key_value"), ("v", "key_value")]:
            rows = c[f"num_{heads}_heads"] * width
            self.matrix(
                f"{at}{name}_proj", rows, self.hidden, 1.2, biased or c["model_type"] == "qwen2"
            )
        self.matrix(at + "o_proj", self.hidden, c["num_attention_heads"] * width, bias=biased)
        if c["model_type"].startswith("qwen3"):
            self.gain(at + "q_norm", width)
            self.gain(at + "k_norm", width)
        if c["model_type"] == "minimax_m2":
            for name in ["q", "k"]:
                rows = len(self[f"{at}{name}_proj.weight"])
                self.gain(f"{at}{name}_norm", rows)
                # Heads differ in size, or a norm of each, or of one rank's, would be much the same.
                self[f"{at}{name}_proj.weight"] *= torch.linspace(0.5, 2, rows)[:, None]

    def block_sparse_moe(self, at):
        """MiniMax's, whose router is in FP32."""
        experts, width = self.config["num_local_experts"], self.config["intermediate_size"]
        self[at + "gate.weight"] = self.random(experts, self.hidden) * 1.5 / self.hidden**0.5
        self[at + "e_score_correction_bias"] = 0.3 * self.random(experts) - 0.8
        for expert in range(experts):
            self.matrix(f"{at}experts.{expert}.w1", width, self.hidden)
            self.matrix(f"{at}experts.{expert}.w3", width, self.hidden)
            self.matrix(f"{at}experts.{expert}.w2", self.hidden, width)

    def ffn(self, at, width, gain=1.0):
        self.matrix(at + ".gate_proj", width, self.hidden)
        self.matrix(at + ".up_proj", width, self.hidden)
        self.matrix(at + ".down_proj", self.hidden, width, gain)

    def mlp(self, at, layer):
        c = self.config
        experts = c.get("n_routed_experts") or c.get("num_experts")
        if (
            not experts
            or layer < c.get("first_k_dense_replace", 0)
            or layer in c.get("mlp_only_layers", [])
        ):
            self.ffn(at, c["intermediate_size"])
            return
        self.matrix(at + ".gate", experts, self.hidden, 1.5)
        if c.get("topk_method") == "noaux_tc":
            self[at + ".gate.e_score_correction_bias"] = 0.3 * self.random(experts) - 0.8
        for expert in range(experts):
            self.ffn(f"{at}.experts.{expert}", c["moe_intermediate_size"], 0.6)
        if shared := c.get("n_shared_experts"):
            self.ffn(at + ".shared_experts", shared * c["moe_intermediate_size"])


def quantize(weight, generator):
    """Gives FP8 values, a different scale for each 128 x 128 block, and what the two stand for."""
    rows, columns = weight.shape
    spread = 1 + 3 * torch.rand(-(-rows // 128), -(-columns // 128), generator=generator)
    scales = weight.float().abs().max() / 448 * spread
    each = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
    values = (weight.float() / each).to(torch.float8_e4m3fn)
    return values, scales, values.float() * each


def wrapped(config, tensors):
    """Kimi-K2.5's layout, with one tensor to stand for its vision tower."""
    wrapper = {
        "model_type": "kimi_k25",
        "text_config": config | {"model_type": "kimi_k2"},
        "vision_config": VISION,
        "projection_hidden_size": VISION["hidden_size"],
        "tie_word_embeddings": False,
    }
    vision = {"vision_tower.encoder.blocks.0.norm0.weight": torch.ones(VISION["hidden_size"])}
    return wrapper, vision | {"language_model." + name: value for name, value in tensors.items()}


def save(folder, config, tensors):
    if config["model_type"] == "kimi_k25" and "text_config" not in config:
        config, tensors = wrapped(config, tensors)
    if config["model_type"] in hybrid_checkpoints.TYPES and "text_config" not in config:
        config, tensors = hybrid_checkpoints.published(config, tensors)
    folder.mkdir(parents=True, exist_ok=True)
    if config["model_type"] == "deepseek_v41" and "text_config" not in config:
        config = v41_checkpoints.published(folder, config)
    (folder / "config.json").write_text(json.dumps(config))
    files = {name: f"model-0000{i % 3 + 1}-of-00003.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        shard = {name: tensor for name, tensor in tensors.items() if files[name] == file}
        save_file(shard, folder / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def with_mxfp4_experts(weights):
    """Gives the tensors to store, and leaves in `weights` the values that they stand for."""
    from float_checkpoints import compressed  # It takes a second to import.

    stored = dict(weights)
    for name in [name for name in weights if ".experts." in name]:
        parts, weights[name] = compressed("MXFP4A16", stored.pop(name))
        stored |= {name.removesuffix("weight") + part: x for part, x in parts.items()}
    return stored


def write_checkpoint(folder, family):
    """Writes a family's checkpoint, or a config's, and gives the true values of its weights."""
    config = FAMILIES[family] if isinstance(family, str) else family
    weights = Weights(config)
    description = config.get("quantization_config", {})
    if description == MXFP4_EXPERTS:
        save(folder, config, with_mxfp4_experts(weights))
        return weights
    if description.get("quant_method") == "compressed-tensors":
        save(folder, config, compress_weights(weights, description))
        return weights
    if description and config["model_type"].startswith("deepseek_v4"):
        save(folder, config, v4_checkpoints.quantized(weights))
        return weights
    stored = dict(weights)
    quantized = re.compile(r"(?<!weights)(?<!eh)_proj|\.wq_b|\.wk|\.w\d")
    left = [f".{module}." for module in description.get("modules_to_not_convert", [])]
    projections = [
        name
        for name in filter(quantized.search, weights)
        if not any(module in "." + name for module in left)
    ]
    for name in projections if description else []:
        stored[name], stored[name + "_scale_inv"], weights[name] = quantize(
            weights[name], weights.generator
        )
    save(folder, config, stored)
    return weights


def with_mtp(family):
    config = FAMILIES[family] if isinstance(family, str) else family
    if config["model_type"] == "deepseek_v41":
        return config | BUNDLED_DSPARK | OWN_EXPERTS
    is_qwen = config["model_type"].startswith("qwen")
    return config | {"mtp_num_hidden_layers" if is_qwen else "num_nextn_predict_layers": 1}


def load_oracle(folder, weights):
    """Transformers in FP32. It needs a GPU for FP8, so it gets the values that those stand for."""
    config = {key: value for key, value in weights.config.items() if key != "quantization_config"}
    if config["model_type"] == "deepseek_v41" or "dspark_block_size" in config:
        return DeepSeekV41(weights)
    if config["model_type"] == "kimi_k3":
        return KimiK3(weights).eval()
    if config["model_type"] == "kimi_k2":
        config["model_type"] = "deepseek_v3"
    if "rotary_dim" in config:  # Transformers 5.27 does this itself, and 5.17 ignores the key.
        config["partial_rotary_factor"] = config["rotary_dim"] / config["head_dim"]
    config.pop("expert_dtype", None)
    widened = {name: x.float() if x.is_floating_point() else x for name, x in weights.items()}
    save(folder, config, widened)
    sees = config["model_type"] in ["kimi_k25", "glm5_next"]
    kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    model, report = kind.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    # Transformers looks for the MTP layer under the number that it has in the published models.
    mtp = f".layers.{config['num_hidden_layers']}."
    model._keys_to_ignore_on_load_unexpected = {"model" + mtp}
    report["unexpected_keys"] = [key for key in report["unexpected_keys"] if mtp not in key]
    unread = ("model.vision_tower.", "model.mm_projector.", "model.visual.")
    report["missing_keys"] = [key for key in report["missing_keys"] if not key.startswith(unread)]
    assert not any(report.values()), report
    return model.eval()


@torch.no_grad()
def oracle_logprobs(model, tokens):
    """Row i is the distribution of the token after position i."""
    return model(torch.tensor([tokens], device=model.device)).logits[0].log_softmax(-1).cpu()
