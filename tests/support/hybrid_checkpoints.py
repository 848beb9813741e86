"""The tensors of models with linear attention: Qwen3.5, GLM-5.3-Flash and Kimi-K3."""

import re

import torch

TYPES = ["qwen3_5", "qwen3_5_moe", "glm5_next", "kimi_k3"]
VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
STREAM_LOGITS = 4 * (4 + 2)


def is_linear(config, layer):
    if config["model_type"] == "kimi_k3":
        return layer + 1 in config["linear_attn_config"]["kda_layers"]
    return config["layer_types"][layer:][:1] == ["linear_attention"]


def decay(w, at, heads, channels):
    """Some channels forget within a few tokens, and others remember for hundreds."""
    w[at + "A_log"] = 0.5 * w.random(heads)
    w[at + "dt_bias"] = torch.linspace(-7, 0, channels)[torch.arange(channels) * 7 % channels]


def convolution(w, name, channels):
    w[name + ".weight"] = (0.6 * w.random(channels, 1, 4)).bfloat16()


def gated_delta_net(w, at):
    c = w.config
    heads = c["linear_num_value_heads"]
    values = heads * c["linear_value_head_dim"]
    channels = 2 * c["linear_num_key_heads"] * c["linear_key_head_dim"] + values
    for name, rows in [("qkv", channels), ("z", values), ("a", heads), ("b", heads)]:
        w.matrix(f"{at}in_proj_{name}", rows, w.hidden)
    convolution(w, at + "conv1d", channels)
    decay(w, at, heads, heads)
    w.gain(at + "norm", c["linear_value_head_dim"])
    w.matrix(at + "out_proj", w.hidden, values)


def kda(w, at):
    sizes = w.config["linear_attn_config"]
    heads, width = sizes["num_heads"], sizes["head_dim"]
    for name in "qkv":
        w.matrix(f"{at}{name}_proj", heads * width, w.hidden)
        convolution(w, f"{at}{name}_conv1d", heads * width)
    if sizes.get("use_full_rank_gate"):
        w.matrix(at + "g_proj", heads * width, w.hidden)
    for name in "f" if sizes.get("use_full_rank_gate") else "fg":
        w.matrix(f"{at}{name}_a_proj", width, w.hidden)
        w.matrix(f"{at}{name}_b_proj", heads * width, width)
    w.matrix(at + "b_proj", heads, w.hidden)
    decay(w, at, heads, heads * width)
    w.gain(at + "o_norm", width)
    w.matrix(at + "o_proj", w.hidden, heads * width)


def qwen_layer(w, at, layer):
    c = w.config
    if is_linear(c, layer):
        gated_delta_net(w, at + "linear_attn.")
    else:
        w.grouped(at + "self_attn.")
        rows = 2 * c["num_attention_heads"] * c["head_dim"]
        w.matrix(at + "self_attn.q_proj", rows, w.hidden, 1.2)
    w.mlp(at + "mlp", layer)
    if "num_experts" in c:
        w.ffn(at + "mlp.shared_expert", c["shared_expert_intermediate_size"])
        w.matrix(at + "mlp.shared_expert_gate", 1, w.hidden, 1.5)


def glm_layer(w, at, layer):
    c = w.config
    if is_linear(c, layer):
        kda(w, at + "self_attn.")
    else:
        w.latent(at + "self_attn.")
        w.indexer(at + "self_attn.indexer.")
        pool, width = at + "self_attn.indexer.index_kpool_compress_", c["index_head_dim"]
        w[pool + "gate"] = (w.random(width, w.hidden) / w.hidden**0.5).bfloat16()
        w[pool + "ape"] = w.random(c["index_kpool"], width)
    w.mlp(at + "mlp", layer)
    for name in ["attn", "ffn"] if layer < c["num_hidden_layers"] else []:
        w[f"{at}hc_{name}_fn"] = w.random(STREAM_LOGITS, 4 * w.hidden) / (4 * w.hidden) ** 0.5
        w[f"{at}hc_{name}_base"] = 0.5 * w.random(STREAM_LOGITS)
        w[f"{at}hc_{name}_scale"] = torch.tensor([0.7, 0.5, 1.2])


def scorer(w, name):
    w.gain(name + "_res_norm", w.hidden)
    w.matrix(name + "_res_proj", 1, w.hidden)


def kimi_layer(w, at, layer):
    c = w.config
    if is_linear(c, layer):
        kda(w, at + "self_attn.")
        rates = w[at + "self_attn.A_log"]  # The published one is padded to a head's width.
        w[at + "self_attn.A_log"] = torch.cat([rates, w.random(3)])
    else:
        w.latent(at + "self_attn.")
        w.matrix(at + "self_attn.g_proj", c["num_attention_heads"] * c["v_head_dim"], w.hidden)
    scorer(w, at + "self_attention")
    scorer(w, at + "mlp")
    if layer < c["first_k_dense_replace"]:
        w.ffn(at + "mlp", c["intermediate_size"])
        return
    at += "block_sparse_moe."
    latent, width = c["routed_expert_hidden_size"], c["moe_intermediate_size"]
    w.matrix(at + "gate", c["num_experts"], w.hidden, 1.5)
    w[at + "gate.e_score_correction_bias"] = 0.3 * w.random(c["num_experts"]) - 0.8
    w.matrix(at + "routed_expert_down_proj", latent, w.hidden)
    w.gain(at + "routed_expert_norm", latent)
    w.matrix(at + "routed_expert_up_proj", w.hidden, latent, 0.3)
    w.ffn(at + "shared_experts", c["num_shared_experts"] * width)
    for expert in range(c["num_experts"]):
        w.matrix(f"{at}experts.{expert}.w1", width, latent)
        w.matrix(f"{at}experts.{expert}.w3", width, latent)
        w.matrix(f"{at}experts.{expert}.w2", latent, width)


def as_qwen(w):
    """Renames the MTP layer's tensors, and takes 1 from the gains that Qwen adds it to."""
    last = f"model.layers.{w.config['num_hidden_layers']}."
    own = {
        "enorm": "pre_fc_norm_embedding",
        "hnorm": "pre_fc_norm_hidden",
        "eh_proj": "fc",
        "shared_head.norm": "norm",
    }
    for name in list(w):
        value = w.pop(name)
        if name.endswith("norm.weight") and "linear_attn" not in name:
            value = value - 1
        if name.startswith(last):
            module = name.removeprefix(last).removesuffix(".weight")
            name = (
                f"mtp.{own[module]}.weight"
                if module in own
                else name.replace(last, "mtp.layers.0.")
            )
        w[name] = value


def fill(w):
    c = w.config
    kind, layers = c["model_type"], c["num_hidden_layers"]
    has_mtp = c.get("num_nextn_predict_layers") or c.get("mtp_num_hidden_layers")
    tied = c["tie_word_embeddings"]
    w.matrix("model.embed_tokens", c["vocab_size"], w.hidden, 2 if tied else 16)
    for layer in range(layers + bool(has_mtp)):
        at = f"model.layers.{layer}."
        w.gain(at + "input_layernorm", w.hidden)
        w.gain(at + "post_attention_layernorm", w.hidden)
        {"glm5_next": glm_layer, "kimi_k3": kimi_layer}.get(kind, qwen_layer)(w, at, layer)
    w.gain("model.norm", w.hidden)
    if not tied:
        w.matrix("lm_head", c["vocab_size"], w.hidden, 1.5)
    if has_mtp:
        w.mtp(f"model.layers.{layers}.")
    if kind == "kimi_k3":
        scorer(w, "model.output_attn")
    if kind.startswith("qwen"):
        as_qwen(w)


def stacked(tensors):
    """Each layer's experts as two tensors, as Qwen publishes them in BF16."""
    tensors = dict(tensors)
    for first in [name for name in tensors if name.endswith(".experts.0.up_proj.weight")]:
        at = first.removesuffix("0.up_proj.weight")
        experts = range(len(tensors[at.replace("experts.", "gate.weight")]))
        for name, parts in [("gate_up_proj", ["gate", "up"]), ("down_proj", ["down"])]:
            tensors[at + name] = torch.stack(
                [
                    torch.cat([tensors.pop(f"{at}{e}.{x}_proj.weight") for x in parts])
                    for e in experts
                ]
            )
    return tensors


def published(config, tensors):
    """The text model inside its wrapper."""
    kind = config["model_type"]
    text = config | {"model_type": "kimi_linear" if kind == "kimi_k3" else kind + "_text"}
    wrapper = {"model_type": kind, "tie_word_embeddings": config["tie_word_embeddings"]}
    if kind == "kimi_k3":
        return wrapper | {"text_config": text}, {
            "language_model." + k: x for k, x in tensors.items()
        }
    if "quantization_config" in text:
        wrapper["quantization_config"] = text.pop("quantization_config")
    elif kind == "qwen3_5_moe":
        tensors = stacked(tensors)
    vision = VISION | {"out_hidden_size": 8, "projection_intermediate_size": 8}
    renamed = {re.sub(r"^model\.", "model.language_model.", k): x for k, x in tensors.items()}
    return wrapper | {"text_config": text, "vision_config": vision}, renamed
