"""Small random checkpoints in the published layout, and the same weights in transformers."""

import json
import re

import hybrid_checkpoints
import torch
import transformers
import v4_checkpoints
import v41_checkpoints
from integer_checkpoints import (
    MXFP4_EXPERTS,
    compress_weights,
)
from k3_oracle import KimiK3
from safetensors.torch import save_file
from small_configs import FAMILIES, VISION
from v41_oracle import DeepSeekV41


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
