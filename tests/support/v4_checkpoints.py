"""DeepSeek-V4's tensors, under their published names."""

import functools
import re

import torch

KINDS = {4: "compressed_sparse_attention", 128: "heavily_compressed_attention"}


def fill(weights):
    c, hidden = weights.config, weights.hidden
    weights.matrix("embed", c["vocab_size"], hidden, 16)
    for index in range(c["num_hidden_layers"]):
        layer(
            weights, f"layers.{index}.", c["compress_ratios"][index], index < c["num_hash_layers"]
        )
    ending(weights, "")
    weights.matrix("head", c["vocab_size"], hidden, 1.5)
    if c.get("num_nextn_predict_layers") and "dspark_block_size" not in c:
        mtp(weights, "mtp.0.")


def mtp(weights, at):
    """As with the other families, its drafts are often right, and often wrong."""
    layer(weights, at, 0, False)
    ending(weights, at)
    for name in weights:
        if name.endswith(("wo_b.weight", "w2.weight")):
            weights[name] /= 8
    weights.gain(at + "hnorm", weights.hidden)
    for name, near in [("enorm", 1), ("norm", weights["norm.weight"])]:
        weights[f"{at}{name}.weight"] = (near + 0.03 * weights.random(weights.hidden)).bfloat16()
    for name in ["e_proj", "h_proj"]:
        weights.matrix(at + name, weights.hidden, weights.hidden, 0.07)
    weights[at + "e_proj.weight"] += torch.eye(weights.hidden)


def connection(weights, at, logits, scales):
    width = weights.config["hc_mult"] * weights.hidden
    weights[at + "fn"] = weights.random(logits, width) / width**0.5
    weights[at + "base"] = weights.random(logits)
    weights[at + "scale"] = torch.tensor(scales)


def ending(weights, at):
    connection(weights, at + "hc_head_", weights.config["hc_mult"], [0.8])
    weights.gain(at + "norm", weights.hidden)


def layer(weights, at, ratio, hashed):
    streams = weights.config["hc_mult"]
    for name in ["attn", "ffn"]:
        connection(weights, f"{at}hc_{name}_", streams * (streams + 2), [0.7, 0.4, 1.3])
        weights.gain(f"{at}{name}_norm", weights.hidden)
    attention(weights, at + "attn.", ratio)
    experts(weights, at + "ffn.", hashed)


def attention(weights, at, kind):
    c, hidden = weights.config, weights.hidden
    heads, width, rank = c["num_attention_heads"], c["head_dim"], c["q_lora_rank"]
    grouped = c["o_groups"] * c["o_lora_rank"]
    weights.matrix(at + "wq_a", rank, hidden)
    weights.gain(at + "q_norm", rank)
    weights.matrix(at + "wq_b", heads * width, rank, 3)
    weights.matrix(at + "wkv", width, hidden)
    weights.gain(at + "kv_norm", width)
    weights[at + "attn_sink"] = 4 + weights.random(heads)  # Enough to matter beside 128 keys.
    weights.matrix(at + "wo_a", grouped, heads * width // c["o_groups"], 2)
    weights.matrix(at + "wo_b", hidden, grouped, 2)
    if not kind:
        return
    ratio = c.get("compress_rates", {}).get(KINDS[kind], kind)
    compressor(weights, at + "compressor.", ratio, width, 2 if kind == 4 else 1)
    if kind == 4:
        compressor(weights, at + "indexer.compressor.", ratio, c["index_head_dim"], 2)
        weights.matrix(at + "indexer.wq_b", c["index_n_heads"] * c["index_head_dim"], rank)
        weights.matrix(at + "indexer.weights_proj", c["index_n_heads"], hidden)


def compressor(weights, at, ratio, width, series):
    weights.matrix(at + "wkv", series * width, weights.hidden)
    weights.matrix(at + "wgate", series * width, weights.hidden)
    weights[at + "ape"] = weights.random(ratio, series * width)
    weights.gain(at + "norm", width)


def experts(weights, at, hashed):
    c, hidden = weights.config, weights.hidden
    count, width = c["n_routed_experts"], c["moe_intermediate_size"]
    weights.matrix(at + "gate", count, hidden, 1.5)
    if hashed:  # Some rows repeat an expert.
        shape = (c["vocab_size"], c["num_experts_per_tok"])
        weights[at + "gate.tid2eid"] = torch.randint(count, shape, generator=weights.generator)
    else:
        weights[at + "gate.bias"] = 0.3 * weights.random(count) - 0.8
    for name in [*(f"experts.{expert}" for expert in range(count)), "shared_experts"]:
        weights.matrix(f"{at}{name}.w1", width, hidden)
        weights.matrix(f"{at}{name}.w3", width, hidden)
        weights.matrix(f"{at}{name}.w2", hidden, width)


def writer_of(name, config):
    # It imports compressed-tensors, which takes a second, and most tests do not need that.
    from float_checkpoints import deepseek_fp8, deepseek_mxfp4, modelopt_nvfp4

    conversion = config["quantization_config"]
    if ".experts." not in name:
        return functools.partial(deepseek_fp8, size=conversion["weight_block_size"][0])
    if "moe_quant_algo" in conversion and not name.startswith("mtp."):
        return modelopt_nvfp4
    return deepseek_mxfp4 if (config | conversion).get("expert_dtype") == "fp4" else deepseek_fp8


def quantized(weights):
    """The tensors to store. `weights` then has the values that they stand for."""
    stored = dict(weights)
    coded = re.compile(r"((attn|engram)\.wkv|main_proj|\.w[qo]_[ab]|\.w\d|\.[eh]_proj)\.weight")
    for name in filter(coded.search, list(weights)):
        tensors, weights[name] = writer_of(name, weights.config)(weights[name])
        stored |= {name.removesuffix("weight") + key: value for key, value in tensors.items()}
    return stored
