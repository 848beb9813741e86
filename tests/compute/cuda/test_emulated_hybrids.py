"""Qwen3.5, GLM-5.3-Flash, Kimi-K3 and DeepSeek-V4.1 through `shoal serve` on emulated GPUs."""

import functools
import random
import statistics

import pytest
from breadth import TEST_ALL
from gpus import EMULATED_PROGRAM, GPU_CONFIG, machine
from shoal_process import SANITIZED, Server, write_config

pytestmark = pytest.mark.skipif(SANITIZED, reason="the emulator takes minutes under sanitizers")
slow = pytest.mark.skipif(not TEST_ALL, reason="`make test-all` runs it")

FAMILIES = ["qwen3_5_moe_fp8", "glm5_next_fp8", "kimi_k3_mxfp4"]
# Under FP8 inputs V4.1's oracle itself moves by 0.14, which would hide an error. So it is scored
# with BF16 weights.
SCORED = [*FAMILIES, "v41"]
SMALL = ["--skip-tokenizer-init", "--max-running-requests", 4, "--max-total-tokens", 1024]
SMALL += ["--cuda-graph-bs", 1, 4, "--page-size", 16, "--context-length", 256]
SAME_BITS = ["--enable-deterministic-inference", "--skip-self-check"]


def serve(model, *flags, chunk=64, device="cuda", nodes=1):
    """A chunk of 64 tokens goes through the scan, and one of 16 does not."""
    flags = [*SMALL, "--chunked-prefill-size", chunk, *flags]
    env = machine(f"nodes={nodes}")
    return Server(model, *flags, device=device, program=EMULATED_PROGRAM, env=env)


def prompt_of(length):
    draw = random.Random(length)
    return [draw.randrange(3, 97) for _ in range(length)]


def scores(server, prompts, new_tokens, start=0, **sampling):
    """Each request's tokens, the log-probabilities of those after `start`, and its meta_info."""
    sampling |= {"max_new_tokens": new_tokens, "ignore_eos": True, "sampling_seed": 5}
    replies = server.generate(prompts, sampling, return_logprob=True, logprob_start_len=start)
    found = []
    for prompt, reply in zip(prompts, replies, strict=True):
        meta = reply["meta_info"]
        rows = meta["input_token_logprobs"][1:] + meta["output_token_logprobs"]
        found.append((prompt + reply["output_ids"], [row[0] for row in rows], meta))
    return found


def bound_of(family):
    """Of a median error, as in tests/model/oracle. FP8 weights take FP8 inputs."""
    return 0.15 if family.endswith("fp8") else 0.05


def test_qwen_passes_the_self_check_and_scores_as_the_reference_does(tmp_path):
    config = GPU_CONFIG | {
        "model_type": "qwen3_5",
        "layer_types": ["linear_attention", "full_attention"],
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    }
    model = write_config(tmp_path, config)

    def run(*flags, device):
        with serve(model, "--load-format", "dummy", *flags, device=device) as server:
            [(_, found, _)] = scores(server, [prompt_of(79)], 4, logit_bias={"9": 100})
            return found, "".join(server.log)

    found, log = run(device="cuda")
    assert "self-check: kernels compared" in log
    assert "warning" not in log
    assert found == pytest.approx(run("--skip-self-check", device="reference")[0], abs=0.05)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    import small_checkpoints  # It takes seconds to import.
    import small_configs

    @functools.cache
    def make(family, drafts=False):
        folder = tmp_path_factory.mktemp(family)
        config = small_configs.V41 if family == "v41" else family
        config = small_configs.with_mtp(config) if drafts else config
        return folder, small_checkpoints.write_checkpoint(folder, config)

    return make


@slow
@pytest.mark.parametrize("family", SCORED)
def test_log_probabilities_agree_with_the_oracle(checkpoint, tmp_path, family):
    import torch
    from oracle_rounding import reindex
    from small_checkpoints import load_oracle, oracle_logprobs

    folder, weights = checkpoint(family)
    oracle = load_oracle(tmp_path, weights)
    reindex(oracle, rounded=True)
    with serve(folder) as server:
        [(tokens, found, _)] = scores(server, [prompt_of(150)], 24, temperature=1)
        assert "warning" not in "".join(server.log)
    expected = oracle_logprobs(oracle, tokens)[range(len(tokens) - 1), tokens[1:]]
    errors = (torch.tensor(found) - expected).abs()
    medians = [errors[:-24].median().item(), errors[-24:].median().item()]
    print(family, medians)
    assert max(medians) <= bound_of(family)


@slow
@pytest.mark.parametrize("family", [*FAMILIES, "v41_fp8"])
def test_no_bit_depends_on_chunks_batches_prefixes_drafts_or_where_experts_are(checkpoint, family):
    drafts = not family.startswith("kimi")
    folder, _ = checkpoint(family, drafts)
    prompt = prompt_of(141)
    with serve(folder, *SAME_BITS) as server:
        [(tokens, alone, _)] = scores(server, [prompt], 8, temperature=0)
        [(_, prefilled, _)] = scores(server, [tokens[:-1]], 1, temperature=0)
        assert prefilled == alone
        [(_, resumed, meta)] = scores(server, [prompt], 8, start=140, temperature=0)
        assert meta["cached_tokens"] > 0
        assert resumed == alone[-8:]
    flags = ["--tp", 2, "--dp", 2, "--enable-dp-attention", "--moe-a2a-backend", "deepep"]
    flags += ["--moe-dense-tp-size", 1]
    flags += ["--speculative-algorithm", "DSPARK" if family == "v41_fp8" else "NEXTN"] * drafts
    with serve(folder, *SAME_BITS, *flags, chunk=32, nodes=2) as server:
        prompts = [prompt_of(5), prompt, prompt_of(19)]
        assert scores(server, prompts, 8, temperature=0)[1][1] == alone


@slow
@pytest.mark.parametrize("family", SCORED)
def test_two_ranks_with_an_fp8_cache_score_as_the_reference_does(checkpoint, family):
    def run(*flags, device):
        folder, _ = checkpoint(family)
        with serve(folder, "--kv-cache-dtype", "fp8_e4m3", *flags, device=device) as server:
            return scores(server, [prompt_of(70)], 12, logit_bias={"9": 100})[0][1]

    found = run("--tp", 2, "--ep", 2, "--moe-dense-tp-size", 1, device="cuda")
    errors = [abs(a - b) for a, b in zip(found, run(device="reference"), strict=True)]
    print(family, statistics.median(errors))
    assert statistics.median(errors) <= bound_of(family)
