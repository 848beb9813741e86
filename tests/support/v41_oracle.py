"""DeepSeek-V4.1 and its DSpark drafter in FP32 and plain PyTorch, since transformers lacks them.

It follows SGLang's source and the makers' description, and rounds no activation. Given a V4 with
only windowed layers it must equal transformers, which tests all that the two families share."""

import itertools
from types import SimpleNamespace

import numpy as np
import torch
from v41_checkpoints import token_classes


def primes_from(first):
    return (n for n in itertools.count(first) if all(n % d for d in range(2, int(n**0.5) + 1)))


def best(scores, count):
    """A mask of each row's largest, among those that are not minus infinity."""
    chosen = scores.topk(min(count, scores.shape[-1])).indices
    return torch.zeros_like(scores, dtype=torch.bool).scatter(-1, chosen, True) & (
        scores > -torch.inf
    )


def unchanged(values):
    return values


class DeepSeekV41(torch.nn.Module):
    device = "cpu"

    def __init__(self, weights):
        super().__init__()
        self.config = SimpleNamespace(**weights.config)
        self.is_v4 = self.config.model_type == "deepseek_v4"
        self.tensors = {
            name: x.float() if x.is_floating_point() else x for name, x in weights.items()
        }
        # A back end's own rounding can be put in.
        self.round_input = self.round_routed = self.round_entry = self.round_index = unchanged

    def project(self, values, name):
        rounding = self.round_routed if ".experts." in name else unchanged
        return rounding(self.round_input(values)) @ self.tensors[name + ".weight"].T

    def norm(self, values, name=None):
        gain = self.tensors[name + ".weight"] if name else None
        return torch.rms_norm(values, values.shape[-1:], gain, self.config.rms_norm_eps)

    def rotate(self, values, positions, scaled):
        """`values` is [positions, ..., width]."""
        c = self.config
        width, theta = c.qk_rope_head_dim, c.compress_rope_theta if scaled else c.rope_theta
        pairs = torch.arange(width // 2)
        rates = theta ** (-2 * pairs / width)
        if scaled:
            yarn = c.rope_scaling
            turns = torch.tensor([yarn["beta_fast"], yarn.get("beta_slow", 1)]) * 2 * torch.pi
            ends = (
                width
                * (yarn["original_max_position_embeddings"] / turns).log()
                / (2 * np.log(theta))
            )
            low, high = ends[0].floor().clamp(min=0), ends[1].ceil().clamp(max=width - 1)
            rates = rates.lerp(rates / yarn["factor"], ((pairs - low) / (high - low)).clamp(0, 1))
        angles = (positions[:, None] * rates).view(
            len(values), *[1] * (values.dim() - 2), width // 2
        )
        turned = torch.view_as_complex(values[..., -width:].unflatten(-1, (-1, 2)).contiguous())
        turned = torch.view_as_real(turned * torch.polar(torch.ones_like(angles), angles))
        return torch.cat([values[..., :-width], turned.flatten(-2)], -1)

    def pool(self, hidden, at, ratio, lent):
        groups = hidden[: len(hidden) // ratio * ratio].unflatten(0, (-1, ratio))
        values = self.project(groups, at + "compressor.wkv")
        if ratio > 1:
            values = values * self.project(groups, at + "compressor.wgate").softmax(1)
        entries = self.norm(values.sum(1), at + "compressor.norm")
        keys = self.norm(self.project(entries, at + "indexer.wk"), at + "indexer.k_norm")
        positions = torch.arange(len(groups)) * ratio
        lent.entries = self.round_entry(self.rotate(entries, positions, True))
        lent.keys = self.round_index(self.rotate(keys, positions, True))

    def select(self, hidden, latent, layer, lent):
        c, at = self.config, f"layers.{layer}.attn.indexer."
        positions, numbers = torch.arange(len(hidden)), torch.arange(len(lent.keys))
        query = self.project(latent, at + "wq_b").unflatten(-1, (c.index_n_heads, -1))
        matches = (self.round_index(self.rotate(query, positions, True)) @ lent.keys.T).relu()
        scores = (self.project(hidden, at + "weights_proj")[..., None] * matches).sum(1)
        complete = (positions[:, None] + 1) // c.compress_ratios[layer]
        scores = scores.where(numbers < complete, -torch.inf)
        if layer == c.candidate_source_layer_id:
            size = c.candidate_block_size
            blocks = torch.max_pool1d(scores, size, ceil_mode=True)
            blocks[torch.arange(blocks.shape[1]) == (complete - 1) // size] = torch.inf
            lent.listed = best(blocks, c.candidate_topk_blocks)[:, numbers // size]
        elif layer > c.candidate_source_layer_id >= 0:
            scores = scores.where(lent.listed, -torch.inf)
        lent.chosen = best(scores, c.index_topk)

    def entries(self, hidden, at, positions, scaled):
        normed = self.norm(self.project(hidden, at + "wkv"), at + "kv_norm")
        return self.round_entry(self.rotate(normed, positions, scaled))

    def attention(self, hidden, at, layer, lent, context):
        """With a context, `hidden` is a drafter's block, which sees all of itself."""
        c = self.config
        ratio, first = (c.compress_ratios[layer], 0) if context is None else (0, len(context))
        positions = first + torch.arange(len(hidden))
        latent = self.norm(self.project(hidden, at + "wq_a"), at + "q_norm")
        query = self.project(latent, at + "wq_b").unflatten(-1, (-1, c.head_dim))
        query = self.rotate(self.norm(query) if self.is_v4 else query, positions, ratio)
        keys = self.entries(hidden, at, positions, ratio)
        behind = positions[:, None] - positions
        seen = (behind >= 0) & (behind < c.sliding_window)
        if context is not None:
            window = self.entries(context, at, torch.arange(first), False)[-c.sliding_window :]
            keys = torch.cat([window, keys])
            seen = torch.ones(len(hidden), len(keys), dtype=torch.bool)
        if ratio:
            if layer in c.kv_source_layer_ids:
                self.pool(hidden, at, ratio, lent)
            if layer in c.index_source_layer_ids:
                self.select(hidden, latent, layer, lent)
            keys, seen = torch.cat([keys, lent.entries]), torch.cat([seen, lent.chosen], 1)
        logits = (query @ keys.T / c.head_dim**0.5).where(seen[:, None], -torch.inf)
        sinks = self.tensors[at + "attn_sink"].expand(len(hidden), -1)[..., None]
        out = torch.cat([logits, sinks], -1).softmax(-1)[..., :-1] @ keys
        groups = self.round_input(self.rotate(out, -positions, ratio)).view(
            len(hidden), c.o_groups, -1
        )
        down = self.tensors[at + "wo_a.weight"].unflatten(0, (c.o_groups, -1))
        return self.project(torch.einsum("tgi,gri->tgr", groups, down).flatten(1), at + "wo_b")

    def ffn(self, values, at):
        limit = self.config.swiglu_limit
        gate = torch.nn.functional.silu(self.project(values, at + ".w1").clamp(max=limit))
        return self.project(
            gate * self.project(values, at + ".w3").clamp(-limit, limit), at + ".w2"
        )

    def experts(self, hidden, at, count):
        scores = torch.nn.functional.softplus(self.project(hidden, at + "gate")).sqrt()
        shares = scores * best(scores + self.tensors[at + "gate.bias"], count)
        shares = shares / shares.sum(-1, keepdim=True) * self.config.routed_scaling_factor
        total = self.ffn(hidden, at + "shared_experts")
        for expert, share in enumerate(shares.T):
            rows = share > 0
            total[rows] += share[rows, None] * self.ffn(hidden[rows], f"{at}experts.{expert}")
        return total

    def connection(self, streams, at):
        """The weights with which to read the streams, and any to write and to mix them with."""
        count, epsilon = streams.shape[1], 1e-6
        logits = self.norm(streams.flatten(1)) @ self.tensors[at + "fn"].T
        part = (torch.arange(logits.shape[1]) // count).clamp(max=2)
        logits = logits * self.tensors[at + "scale"][part] + self.tensors[at + "base"]
        read, write, mix = logits.tensor_split([count, 2 * count], 1)
        if mix.numel():
            mix = mix.unflatten(1, (count, count)).softmax(-1) + epsilon
            for axis in ([-2, -1] * self.config.hc_sinkhorn_iters)[:-1]:
                mix = mix / (mix.sum(axis, keepdim=True) + epsilon)
        return read.sigmoid() + epsilon, 2 * write.sigmoid(), mix

    def hashes(self, tokens, layer):
        c, classes = self.config, token_classes()
        longest, heads = c.engram_max_ngram_size, c.engram_n_heads
        count = (longest - 1) * heads
        skipped = c.engram_layer_ids.index(layer) * count
        sizes = [*itertools.islice(primes_from(c.engram_vocab_size), skipped, skipped + count)]
        bound = (2**63 - 1) // (int(classes.max()) + 1) // 2
        odd = 2 * np.random.default_rng(10007 * layer).integers(bound, size=longest) + 1
        padded = classes[[c.engram_pad_token_id] * (longest - 1) + tokens.tolist()]
        products = padded.unfold(0, longest, 1).flip(1) * torch.from_numpy(odd)
        mixed = [*itertools.accumulate(products.T, torch.bitwise_xor)]
        rows = [sum(sizes[:i]) + mixed[1 + i // heads] % size for i, size in enumerate(sizes)]
        return torch.stack(rows, 1)

    def engram(self, streams, tokens, layer):
        at, rows = f"layers.{layer}.engram.", self.hashes(tokens, layer)
        scales = self.tensors[at + "embed.scale"][rows].repeat_interleave(32, -1)
        looked_up = (self.tensors[at + "embed.weight"][rows] * scales).flatten(1)
        parts = self.project(looked_up, at + "wkv").unflatten(1, (-1, streams.shape[-1]))
        gains = self.tensors[at + "q_weight"] * self.tensors[at + "k_weight"]
        match = (self.norm(streams) * self.norm(parts[:, :-1]) * gains).sum(-1, keepdim=True)
        root = (match.abs() / streams.shape[-1] ** 0.5).clamp(min=1e-6).sqrt()
        return streams + root.copysign(match).sigmoid() * parts[:, -1:]

    def run(self, tokens, context=None):
        """The final normed states and each layer's mean input: the model's, or with a context the
        drafter's."""
        c, lent, inputs = self.config, SimpleNamespace(), []
        stack, layers, last, count = "layers", c.num_hidden_layers, "", c.num_experts_per_tok
        if context is not None:
            stack, layers = "mtp", len(c.dspark_target_layer_ids)
            last, count = f"mtp.{layers - 1}.", getattr(c, "dspark_num_experts_per_tok", count)
        streams = self.tensors["embed.weight"][tokens][:, None].repeat(1, c.hc_mult, 1)
        earlier = torch.eye(1, c.hc_mult)
        for layer, part in itertools.product(range(layers), ["attn", "ffn"]):
            at = f"{stack}.{layer}."
            if part == "attn" and at + "engram.wkv.weight" in self.tensors:
                streams = self.engram(streams, tokens, layer)
            inputs += [streams.mean(1)] * (part == "attn")
            read, write, mix = self.connection(streams, f"{at}hc_{part}_")
            hidden = ((read if self.is_v4 else earlier)[..., None] * streams).sum(1)
            hidden, earlier = self.norm(hidden, f"{at}{part}_norm"), read
            if part == "attn":
                out = self.attention(hidden, at + "attn.", layer, lent, context)
            else:
                out = self.experts(hidden, at + "ffn.", count)
            streams = write[..., None] * out[:, None] + mix.mT @ streams
        read = self.connection(streams, last + "hc_head_")[0] if self.is_v4 else earlier
        return self.norm((read[..., None] * streams).sum(1), last + "norm"), [
            *inputs,
            streams.mean(1),
        ]

    def forward(self, tokens):
        return SimpleNamespace(logits=self.project(self.run(tokens[0])[0], "head")[None])

    def logits(self, _, text, drafts):
        """DSpark's for each draft, given those before it."""
        c, inputs = self.config, self.run(torch.tensor(text[:-1]))[1]
        read = torch.cat([inputs[layer + self.is_v4] for layer in c.dspark_target_layer_ids], 1)
        context = self.norm(self.project(read, "mtp.0.main_proj"), "mtp.0.main_norm")
        block = torch.tensor(text[-1:] + [c.dspark_noise_token_id] * (len(drafts) - 1))
        markov = f"mtp.{len(c.dspark_target_layer_ids) - 1}.markov_head."
        previous = self.tensors[markov + "embed.weight"][text[-1:] + drafts[:-1]]
        plain = self.project(self.run(block, context)[0], "head")
        return plain + self.project(previous, markov + "head")
