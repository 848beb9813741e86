"""Transformers keeps its caches and its index unrounded. These give it DeepSeek's FP8 rules."""

import functools

import torch
import transformers
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as v32


def through_fp8(values):
    """Each run of up to 128 values gets the least power-of-two scale that fits it."""
    runs = []
    for run in values.split(128, -1):
        scale = (run.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448).log2().ceil().exp2()
        runs.append((run / scale).to(torch.float8_e4m3fn).float() * scale)
    return torch.cat(runs, -1)


def hadamard(values):
    matrix = torch.ones(1, 1)
    while len(matrix) < values.shape[-1]:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return values @ matrix / len(matrix) ** 0.5


def is_v41(model):
    return model.config.model_type == "deepseek_v41"


def indexers(model):
    if is_v41(model):
        return [model]
    return [module for name, module in model.named_modules() if name.endswith(".indexer")]


def pools_keys(model):
    return model.config.model_type == "deepseek_v4"


def round_pooled_index(indexer):
    def pooled(owner, packed_states):
        keys, *rest = type(owner).get_pooled_states(owner, packed_states)
        return through_fp8(hadamard(keys)), *rest

    def query(_, __, heads):
        return through_fp8(hadamard(heads.unflatten(-1, (-1, indexer.head_dim)))).flatten(-2)

    indexer.get_pooled_states = functools.partial(pooled, indexer)
    indexer.wq_b.register_forward_hook(query)


def reindex(model, *, rounded=False, other_pairing=False, relu=True):
    """Replaces each indexer's forward pass. With no option it chooses what transformers does."""
    if is_v41(model):
        model.round_index = lambda values: through_fp8(hadamard(values))
        return
    if pools_keys(model):
        for indexer in indexers(model) if rounded else []:
            indexer.scorer.register_forward_pre_hook(
                lambda _, given: (*(through_fp8(hadamard(x)) for x in given[:2]), given[2])
            )
        return
    if model.config.model_type == "glm5_next":
        for indexer in indexers(model) if rounded else []:
            round_pooled_index(indexer)
        return
    interleaved = (model.config.model_type == "glm_moe_dsa") != other_pairing

    def prepare(values, cos, sin):
        turned, rest = values.tensor_split([cos.shape[-1]], -1)
        if interleaved:
            halves, _ = v32.apply_rotary_pos_emb_interleave(turned, turned, cos, sin, None, 2)
            turned = torch.stack(halves.chunk(2, -1), -1).flatten(-2)
        else:
            turned, _ = v32.apply_rotary_pos_emb(turned, turned, cos, sin, 2)
        values = torch.cat([turned, rest], -1)
        return through_fp8(hadamard(values)) if rounded else values

    def forward(indexer, hidden, latent_query, angles, mask, *_, **__):
        query = prepare(indexer.wq_b(latent_query).unflatten(-1, (indexer.n_heads, -1)), *angles)
        key = prepare(indexer.k_norm(indexer.wk(hidden))[:, :, None], *angles)[:, :, 0]
        matches = torch.einsum("bthd,bjd->bthj", query, key)
        weights = indexer.weights_proj(hidden)[..., None]
        scores = (weights * (matches.relu() if relu else matches)).sum(2) + mask
        return scores.topk(min(indexer.index_topk, scores.shape[-1])).indices

    for indexer in indexers(model):
        indexer.forward = functools.partial(forward, indexer)


class RoundingCache(transformers.DynamicCache):
    """Serves whole prompts only, since it keeps nothing."""

    def __init__(self, rounding):
        super().__init__()
        self.rounding = rounding

    def update(self, keys, values, *_, **__):
        return self.rounding(keys), self.rounding(values)


def through_bf16(values):
    return values.bfloat16().float()


def through_int8(values):
    """As a CPU rounds the inputs of MXFP4 weights."""
    groups = values.unflatten(-1, (-1, 32))
    scale = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return ((groups / scale).round() * scale).flatten(-2)


def round_inputs(model):
    """Gives each projection BF16 inputs, as CUDA and the CPU's BF16 dot products do."""
    if is_v41(model):
        model.round_input = through_bf16
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, inputs: through_bf16(inputs[0]))


def round_pooled_cache(model, rounding):
    def entries(values):
        plain, rotated = values.tensor_split([-model.config.qk_rope_head_dim], -1)
        return torch.cat([rounding(plain), through_bf16(rotated)], -1)

    if is_v41(model):
        model.round_entry = entries
        return
    cache = {"past_key_values": RoundingCache(entries)}
    for layer in model.model.layers:
        attention = layer.self_attn
        attention.register_forward_pre_hook(lambda _, a, k: (a, k | cache), with_kwargs=True)
        if attention.compressor:  # It needs no cache for a whole prompt.
            attention.compressor.register_forward_pre_hook(lambda _, a: (*a[:3], None, a[4]))
            attention.compressor.register_forward_hook(lambda _, __, o: (entries(o[0]), o[1]))


def round_cache(model, rounding):
    """The rotated values of MLA and of V4 are BF16 under either rounding."""
    if pools_keys(model) or is_v41(model):
        round_pooled_cache(model, rounding)
        return
    if not hasattr(model.config.get_text_config(), "kv_lora_rank"):
        model.forward = functools.partial(model.forward, past_key_values=RoundingCache(rounding))
        return

    def expand(attention, latent, rotated):
        return type(attention).expand_kv(attention, rounding(latent), through_bf16(rotated))

    for module in model.modules():
        if hasattr(module, "expand_kv"):
            module.expand_kv = functools.partial(expand, module)
