"""Every family's log-probabilities against transformers in FP32."""

import copy
import functools
import random
from types import SimpleNamespace

import pytest
import torch
from gpus import skip_without_a_gpu
from instruction_sets import EVERY_CPU, FASTEST_CPU, FP32_CPU, rounds_inputs
from oracle_rounding import (
    indexers,
    reindex,
    round_cache,
    round_inputs,
    through_bf16,
    through_fp8,
    through_int8,
)
from shoal_process import Server
from small_checkpoints import Weights, load_oracle, oracle_logprobs, write_checkpoint
from small_configs import FAMILIES, R1_WIDTHS, V4
from v41_oracle import DeepSeekV41

WINDOW = 64
PROMPT_LENGTHS = [600, 3, 150, 41]  # Chunks of 256 give both of MLA's forms, over a cached prefix.


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def make(family):
        folder = tmp_path_factory.mktemp(family)
        weights = write_checkpoint(folder / "published", FAMILIES.get(family, R1_WIDTHS))
        oracle = load_oracle(folder / "oracle", weights)
        return SimpleNamespace(folder=folder / "published", oracle=oracle)

    return make


@pytest.fixture(scope="module")
def served(checkpoint):
    """Each request's tokens, and Shoal's log-probabilities for all but the first of them."""

    @functools.cache
    def serve(family, device, cache="auto"):
        folder = checkpoint(family).folder
        if device == "cuda":
            if family.startswith("odd_sizes"):
                pytest.skip("CUDA takes only sizes that suit tensor cores")
            skip_without_a_gpu()
        draw = random.Random(0)
        prompts = [[draw.randrange(509) for _ in range(length)] for length in PROMPT_LENGTHS]
        sampling = {
            "temperature": 1,
            "max_new_tokens": WINDOW,
            "ignore_eos": True,
            "sampling_seed": 5,
        }
        flags = ["--skip-tokenizer-init", "--chunked-prefill-size", 256, "--max-total-tokens", 4096]
        with Server(folder, *flags, "--kv-cache-dtype", cache, device=device) as server:
            # The later, shorter prompts are computed while the first is decoding.
            replies = server.generate(prompts, sampling, return_logprob=True, logprob_start_len=0)
        results = []
        for prompt, reply in zip(prompts, replies, strict=True):
            meta = reply["meta_info"]
            entries = meta["input_token_logprobs"] + meta["output_token_logprobs"]
            assert [token for _, token, _ in entries] == prompt + reply["output_ids"]
            assert len(reply["output_ids"]) == WINDOW
            results.append((prompt + reply["output_ids"], [value for value, _, _ in entries[1:]]))
        return results

    return serve


def errors(oracle, tokens, logprobs):
    expected = oracle_logprobs(oracle, tokens)[range(len(tokens) - 1), tokens[1:]]
    return (torch.tensor(logprobs) - expected).abs()


def oracle_for(checkpoint, family, device, cache="auto", **index_mistake):
    """A copy that rounds to FP8 where the back end does."""
    oracle = copy.deepcopy(checkpoint(family).oracle)
    rounded = device != "reference" or cache != "auto"
    if rounded or index_mistake:
        reindex(oracle, rounded=rounded, **index_mistake)
    if cache != "auto":
        round_cache(oracle, through_fp8)
    elif rounded and indexers(oracle):  # Any error can change which keys later layers choose.
        round_cache(oracle, through_bf16)
    if family == "v41_fp8" and device.startswith("cpu"):  # It has three indexers in a row.
        oracle.round_routed = through_int8
    return oracle


def medians(error):
    found = {
        "decoded median": error[-WINDOW:].median(),
        "worst window": error.unfold(0, WINDOW, 1).median(-1).values.max(),
    }
    return found | ({"prompt median": error[:-WINDOW].median()} if len(error) >= 2 * WINDOW else {})


def movement_under_bf16(oracle, tokens, device):
    """How far transformers is from itself with BF16 inputs. A random indexer's last key matters as
    much as its first, so the few keys that rounding swaps move the result a long way."""
    rounded = copy.deepcopy(oracle)
    round_inputs(rounded)
    if device == "cuda" and isinstance(rounded, DeepSeekV41):  # FP8 weights take FP8 inputs.
        rounded.round_input = through_fp8
    logprobs = oracle_logprobs(rounded, tokens)[range(len(tokens) - 1), tokens[1:]]
    return medians(errors(oracle, tokens, logprobs.tolist()))


def violations(oracle, results, family, device):
    """What is past the bounds, as text. Empty if all is well."""
    median = 0.15 if device == "cuda" and family.endswith("fp8") else 0.05
    found = []
    for tokens, logprobs in results:
        error = errors(oracle, tokens, logprobs)
        if device == "reference":
            checks = {"largest": (error.max(), 0.001)}
        else:
            bounds = {"decoded median": median, "worst window": 2 * median, "prompt median": median}
            if rounds_inputs(device) and indexers(oracle):
                moved = movement_under_bf16(oracle, tokens, device)
                bounds = {name: max(bounds[name], 2 * x) for name, x in moved.items()}
            checks = {name: (x, bounds[name]) for name, x in medians(error).items()}
        print(
            family, device, len(tokens), {k: f"{x:.2g} of {b:.2g}" for k, (x, b) in checks.items()}
        )
        found += [f"{name} {x:.4f}" for name, (x, bound) in checks.items() if not x <= bound]
    return found


@pytest.mark.parametrize("device", ["reference", *EVERY_CPU, "cuda"])
@pytest.mark.parametrize("family", FAMILIES)
def test_log_probabilities_agree_with_transformers(checkpoint, served, family, device):
    oracle = oracle_for(checkpoint, family, device)
    assert violations(oracle, served(family, device), family, device) == []


def test_r1s_own_widths_agree_with_transformers_on_cuda(checkpoint, served):
    skip_without_a_gpu()
    if not torch.cuda.is_available():
        pytest.skip("this size needs a real GPU")
    results = served("r1_fp8", "cuda")
    assert violations(checkpoint("r1_fp8").oracle.cuda(), results, "r1_fp8", "cuda") == []


@pytest.mark.parametrize("device", ["reference", *EVERY_CPU, "cuda"])
@pytest.mark.parametrize("family", ["v3", "v32", "v4_fp8", "llama", "qwen3", "odd_sizes_fp8"])
def test_an_fp8_cache_agrees_with_transformers_given_its_rounding(
    checkpoint, served, family, device
):
    """A value between two codes may take either, so `reference` has the CPU's bounds."""
    results = served(family, device, "fp8_e4m3")
    oracle = oracle_for(checkpoint, family, device, "fp8_e4m3")
    assert violations(oracle, results, family, device.replace("reference", FP32_CPU)) == []
    if not rounds_inputs(device):  # BF16 inputs move many values to other codes.
        unrounded = errors(checkpoint(family).oracle, *results[0])
        assert errors(oracle, *results[0]).median() < unrounded.median() / 2


def attend_densely(model):
    for indexer in indexers(model):
        indexer.index_topk = model.config.max_position_embeddings


@pytest.mark.parametrize("device", ["reference", FP32_CPU])
@pytest.mark.parametrize("family", ["v32", "glm5_fp8"])
@pytest.mark.parametrize("mistake", ["dense attention", "the other RoPE pairing", "no ReLU"])
def test_a_mistake_in_the_indexer_fails_the_comparison(checkpoint, served, mistake, family, device):
    planted = {"other_pairing": "pairing" in mistake, "relu": mistake != "no ReLU"}
    oracle = oracle_for(checkpoint, family, device, **planted)
    if mistake == "dense attention":
        attend_densely(oracle)
    assert violations(oracle, served(family, device)[:1], family, device) != []


@pytest.mark.parametrize("family", ["v32", "glm5_fp8"])
def test_the_planted_indexer_is_right_when_given_no_mistake(checkpoint, served, family):
    oracle = oracle_for(checkpoint, family, "reference", relu=True)
    assert violations(oracle, served(family, "reference")[:1], family, "reference") == []


def routers(model):
    return [layer.mlp.gate for layer in model.model.layers[1:]]


def reroute(model, *, bias_in_weights=False, group_by_max=False, excluded=-torch.inf):
    def forward(gate, hidden):
        logits = hidden.view(-1, hidden.shape[-1]) @ gate.weight.T
        biased = logits.sigmoid() + gate.e_score_correction_bias
        groups = biased.view(len(biased), gate.num_group, -1)
        group_scores = groups.topk(1 if group_by_max else 2).values.sum(-1)
        kept = group_scores >= group_scores.topk(gate.topk_group).values[:, -1:]
        chosen = groups.where(kept[..., None], excluded).flatten(1).topk(gate.top_k).indices
        weights = (biased if bias_in_weights else logits.sigmoid()).gather(1, chosen)
        return logits, weights / weights.sum(-1, keepdim=True) * gate.routed_scaling_factor, chosen

    for gate in routers(model):
        gate.forward = functools.partial(forward, gate)


def scale_twice(model):
    for gate in routers(model):
        gate.routed_scaling_factor **= 2


def drop_yarn_correction(model):
    for layer in model.model.layers:
        layer.self_attn.scaling = 192**-0.5


def pair_halves_in_rope(model):
    model.config.rope_interleave = False


MISTAKES = {
    "bias in the experts' weights": functools.partial(reroute, bias_in_weights=True),
    "groups scored by their maximum": functools.partial(reroute, group_by_max=True),
    "excluded groups set to zero": functools.partial(reroute, excluded=0.0),
    "routed scale applied twice": scale_twice,
    "no mscale in the softmax scale": drop_yarn_correction,
    "half-split RoPE": pair_halves_in_rope,
}


@pytest.mark.parametrize("device", ["reference", FASTEST_CPU])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_known_mistake_fails_the_comparison(checkpoint, served, mistake, device):
    """A distance is the same from either side, so each mistake is planted in the oracle."""
    oracle = copy.deepcopy(checkpoint("v3").oracle)
    MISTAKES[mistake](oracle)
    assert violations(oracle, served("v3", device)[:1], "v3", device) != []


def test_the_planted_router_is_right_when_given_no_mistake(checkpoint, served):
    oracle = copy.deepcopy(checkpoint("v3").oracle)
    reroute(oracle)
    assert violations(oracle, served("v3", "reference")[:1], "v3", "reference") == []


def norm_each_head(model):
    def forward(norm, values):
        heads = values.unflatten(-1, (-1, model.config.head_dim))
        return norm.weight * torch.rms_norm(
            heads, heads.shape[-1:], eps=norm.variance_epsilon
        ).flatten(-2)

    for layer in model.model.layers:
        for norm in [layer.self_attn.q_norm, layer.self_attn.k_norm]:
            norm.forward = functools.partial(forward, norm)


def rotate_whole_heads(model):
    model.config.rope_parameters["partial_rotary_factor"] = 1.0
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)


def drop_router_bias(model):
    for layer in model.model.layers:
        layer.mlp.e_score_correction_bias.zero_()


@pytest.mark.parametrize("mistake", [norm_each_head, rotate_whole_heads, drop_router_bias])
def test_a_mistake_in_minimax_fails_the_comparison(checkpoint, served, mistake):
    family = "minimax_m2_fp8"
    oracle = copy.deepcopy(checkpoint(family).oracle)
    mistake(oracle)
    assert violations(oracle, served(family, FASTEST_CPU)[2:3], family, FASTEST_CPU) != []


def change(suffix, how):
    def mistake(model):
        for name, tensor in model.state_dict().items():
            if name.endswith(suffix):
                tensor.copy_(how(tensor))

    return mistake


def set_everywhere(attribute, value):
    def mistake(model):
        for owner in [model.config, *model.modules()]:
            if hasattr(owner, attribute):
                setattr(owner, attribute, value)

    return mistake


V4_MISTAKES = {
    "no sinks": change("sinks", lambda sinks: sinks - 100),
    "no position bias": change("position_bias", torch.zeros_like),
    "series swapped": change("compressor.kv_proj.weight", lambda rows: rows.roll(512, 0)),
    "another token's experts": change("tid2eid", lambda table: table.roll(1, 0)),
    "a window of one token less": set_everywhere("sliding_window", 127),
    "every entry read": set_everywhere("index_topk", 2560),
    "one Sinkhorn round": set_everywhere("hc_sinkhorn_iters", 1),
    "no limit in SwiGLU": set_everywhere("limit", 1e9),
    "plain RoPE in layers that pool": set_everywhere("rope_layer_type", "main"),
}


@pytest.mark.parametrize("mistake", V4_MISTAKES)
def test_a_mistake_in_v4_fails_the_comparison(checkpoint, served, mistake):
    oracle = copy.deepcopy(checkpoint("v4_fp8").oracle)
    V4_MISTAKES[mistake](oracle)
    assert violations(oracle, served("v4_fp8", "reference")[:1], "v4_fp8", "reference") != []


def sum_snapshots(model):
    model.mixture = lambda candidates, _: sum(candidates)


def forget_old_tokens(model):
    """A state that is lost between steps would look like this."""
    change("dt_bias", lambda bias: bias.clamp(min=-3))(model)


def scale_tensors(suffix, factor):
    def mistake(model):
        model.tensors |= {k: x * factor for k, x in model.tensors.items() if k.endswith(suffix)}

    return mistake


LATER_MISTAKES = {
    "no n-grams": ("v41_fp8", scale_tensors("engram.wkv.weight", 0)),
    "another padding token": ("v41_fp8", set_everywhere("engram_pad_token_id", 3)),
    "no shortlist": ("v41_fp8", set_everywhere("candidate_source_layer_id", -1)),
    "a borrowed choice": ("v41_fp8", set_everywhere("index_source_layer_ids", [0, 2])),
    "pairs averaged": ("v41_fp8", scale_tensors("wgate.weight", 0)),
    "taps reversed": ("qwen3_5_moe_fp8", change("conv1d.weight", lambda taps: taps.flip(-1))),
    "a short memory": ("qwen3_5_moe_fp8", forget_old_tokens),
    "no shared gate": ("qwen3_5_moe_fp8", change("shared_expert_gate.weight", torch.zeros_like)),
    "a short memory in KDA": ("glm5_next_fp8", forget_old_tokens),
    "no position bias": ("glm5_next_fp8", change("compress_ape", torch.zeros_like)),
    "no unfinished group": (
        "glm5_next_fp8",
        set_everywhere("index_kpool_always_select_tail", False),
    ),
    "no limit in SwiGLU": ("glm5_next_fp8", set_everywhere("swiglu_limit", 1e9)),
    "a plain residual": ("kimi_k3_mxfp4", sum_snapshots),
    "no bound on up": ("kimi_k3_mxfp4", set_everywhere("activation_situ_linear_beta", 1e3)),
}


@pytest.mark.parametrize("mistake", LATER_MISTAKES)
def test_a_mistake_in_a_hybrid_or_in_v41_fails_the_comparison(checkpoint, served, mistake):
    family, plant = LATER_MISTAKES[mistake]
    oracle = copy.deepcopy(checkpoint(family).oracle)
    plant(oracle)
    assert violations(oracle, served(family, "reference")[2:3], family, "reference") != []


def test_v41s_oracle_is_transformers_in_what_v4_shares(tmp_path):
    config = V4 | {"compress_ratios": [0, 0], "num_hidden_layers": 2, "num_hash_layers": 0}
    weights, tokens = Weights(config), list(range(150))
    expected = oracle_logprobs(load_oracle(tmp_path, weights), tokens)
    assert (oracle_logprobs(DeepSeekV41(weights), tokens) - expected).abs().max() < 0.001


@pytest.fixture(scope="module")
def llama(checkpoint):
    with Server(checkpoint("llama").folder, "--skip-tokenizer-init", device="reference") as server:
        yield server


def test_top_and_requested_log_probabilities_are_the_oracles(checkpoint, llama):
    prompt, asked = list(range(7, 47)), [3, 500]
    llama.generate(prompt, {"max_new_tokens": 1})  # Fills the cache, which scoring must not use.
    reply = llama.generate(
        prompt,
        {"max_new_tokens": 3, "temperature": 0.5, "ignore_eos": True},
        return_logprob=True,
        logprob_start_len=20,
        top_logprobs_num=4,
        token_ids_logprob=asked,
    )
    meta = reply["meta_info"]
    expected = oracle_logprobs(checkpoint("llama").oracle, prompt + reply["output_ids"])[20:-1]
    assert meta["cached_tokens"] == 16
    assert meta["input_token_logprobs"][0] == [None, prompt[20], None]
    tops = meta["input_top_logprobs"][1:] + meta["output_top_logprobs"]
    chosen = meta["input_token_ids_logprobs"][1:] + meta["output_token_ids_logprobs"]
    for row, top, requested in zip(expected, tops, chosen, strict=True):
        assert [token for _, token, _ in top + requested] == row.topk(4).indices.tolist() + asked
        for value, token, _ in top + requested:
            assert value == pytest.approx(row[token].item(), abs=0.001)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"repetition_penalty": 1.8}, {"repetition_penalty": 1.8}),
        ({"logit_bias": {"9": 6.5, "11": -3}}, {"sequence_bias": [[[9], 6.5], [[11], -3.0]]}),
        (
            {"logit_bias": {"1": 50}, "min_new_tokens": 5},
            {"sequence_bias": [[[1], 50.0]], "min_new_tokens": 5},
        ),
    ],
)
def test_logit_changes_give_the_tokens_that_transformers_gives(checkpoint, llama, ours, theirs):
    prompt = [5, 9, 200, 31, 9, 77]
    generate = functools.partial(
        checkpoint("llama").oracle.generate, torch.tensor([prompt]), max_new_tokens=24
    )
    expected = generate(**theirs)[0, len(prompt) :].tolist()
    assert expected != generate()[0, len(prompt) :].tolist()
    assert llama.generate(prompt, {"max_new_tokens": 24} | ours)["output_ids"] == expected


def test_frequency_and_presence_penalties_follow_openais_formula(checkpoint, llama):
    prompt, output = [5, 9, 200, 31], []
    for _ in range(40):
        counts = torch.bincount(torch.tensor(output, dtype=torch.long), minlength=509)
        logprobs = oracle_logprobs(checkpoint("llama").oracle, prompt + output)[-1]
        output.append((logprobs - 1.5 * counts + 0.4 * (counts > 0)).argmax().item())
    sampling = {"frequency_penalty": 1.5, "presence_penalty": -0.4, "ignore_eos": True}
    assert llama.generate(prompt, sampling | {"max_new_tokens": 40})["output_ids"] == output
