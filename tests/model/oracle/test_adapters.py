"""Log-probabilities with LoRA adapters, against PEFT and against merged weights."""

import functools
import random

import pytest
import torch
from breadth import TEST_ALL
from lora_adapters import with_peft, write_adapter
from narrow_models import MODELS
from shoal_process import Server
from small_checkpoints import load_oracle, oracle_logprobs, write_checkpoint
from small_configs import FAMILIES

DRAW = random.Random(0)
# Chunks of 256 give both of MLA's forms, and the shorter prompts share their steps.
PROMPTS = [[DRAW.randrange(90) for _ in range(length)] for length in (300, 20, 9)]
SAMPLING = {"max_new_tokens": 12, "ignore_eos": True, "sampling_seed": 5}
CONFIGS = FAMILIES | MODELS
CONFIGS["v32"] = MODELS["v32"] | {"index_n_heads": 16}  # With few, keys tie at a score of 0.


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def make(family):
        folder = tmp_path_factory.mktemp(family)
        weights = write_checkpoint(folder / "published", CONFIGS[family])
        return folder / "published", weights, load_oracle(folder / "oracle", weights)

    return make


def served(folder, adapters, names, flags="", device="reference"):
    """Each request's tokens, and the log-probabilities of all but the first."""
    paths = [f"{name}={path}" for name, path in adapters.items()]
    flags = ["--skip-tokenizer-init", "--chunked-prefill-size", 256, *flags.split()]
    flags += ["--context-length", 512, "--cpu-threads", 1, "--lora-paths", *paths]
    with Server(folder, *flags, device=device) as server:
        asked = {"lora_path": names, "return_logprob": True, "logprob_start_len": 0}
        replies = server.generate(PROMPTS, SAMPLING, **asked)
    found = [reply["meta_info"] for reply in replies]
    found = [meta["input_token_logprobs"] + meta["output_token_logprobs"] for meta in found]
    return [([row[1] for row in rows], [row[0] for row in rows[1:]]) for rows in found]


def errors(oracle, result):
    tokens, logprobs = result
    expected = oracle_logprobs(oracle, tokens)[range(len(tokens) - 1), tokens[1:]]
    return (torch.tensor(logprobs) - expected).abs()


@pytest.mark.parametrize(
    "family", ["v3", "moonlight", "v32", "llama", "minimax_m2", "qwen3_5_moe", "glm5_next"]
)
def test_a_mixed_batch_agrees_with_peft(checkpoint, tmp_path, family):
    folder, _, base = checkpoint(family)
    one = with_peft(base, tmp_path / "one")
    patterns = {"rank_pattern": {"o_proj": 3}, "alpha_pattern": {r".*\.1\..*o_proj": 5}}
    few = {"target_modules": ["o_proj", "down_proj"], "use_rslora": True, "r": 2, **patterns}
    two = with_peft(base, tmp_path / "two", 1, **few)
    adapters = {name: tmp_path / name for name in ["one", "two"]}
    results = served(folder, adapters, ["one", "two", None])
    for oracle, result in zip([one, two, base], results, strict=True):
        assert errors(oracle, result).max() < 0.001
    assert all(errors(base, result).median() > 0.01 for result in results[:2])


def test_deepseek_v4_agrees_with_peft(checkpoint, tmp_path):
    folder, _, base = checkpoint("v4_fp8")
    names = ["q_a_proj", "q_b_proj", "kv_proj", "o_b_proj", "gate_proj", "up_proj", "down_proj"]
    adapted = with_peft(base, tmp_path, target_modules=[*names, "weights_proj"])
    for result in served(folder, {"a": tmp_path}, "a"):
        assert errors(adapted, result).max() < 0.001 < errors(base, result).median()


# Each splits every kind of projection in some way of its own.
LAYOUTS = [
    ("v3", "--tp 4"),
    ("v3", "--tp 4 --attn-dp-size 2 --ep 2"),
    ("v3", "--tp 2 --attn-dp-size 2 --moe-a2a-backend deepep --enable-two-batch-overlap"),
    ("v32", "--tp 2 --dcp-size 2 --pp-size 2"),
    ("llama", "--tp 4 --attn-cp-size 2 --enable-prefill-cp"),
    ("qwen3_5_moe", "--tp 2"),
    ("kimi_k3", "--tp 2"),
    ("v41", "--tp 2"),
]
if TEST_ALL:
    LAYOUTS += [(family, "") for family in FAMILIES if family not in MODELS]


@pytest.mark.parametrize(("family", "layout"), LAYOUTS)
def test_every_projection_agrees_with_merged_weights(checkpoint, tmp_path, family, layout):
    folder, weights, base = checkpoint(family)
    # Seed 0 leaves two of V4.1's keys tied, with merged weights too.
    merged = load_oracle(tmp_path / "merged", write_adapter(weights, tmp_path / "all", seed=1))
    results = served(folder, {"all": tmp_path / "all"}, ["all", None, "all"], layout)
    for oracle, result in zip([merged, base, merged], results, strict=True):
        assert errors(oracle, result).max() < 0.001
    assert errors(base, results[0]).median() > 0.01


@pytest.mark.parametrize("family", ["v3", "v3_fp8", "kimi_k25"])
def test_the_cpu_agrees_with_peft_over_bf16_fp8_and_int4(checkpoint, tmp_path, family):
    folder, _, base = checkpoint(family)
    adapted = with_peft(base, tmp_path, lora_alpha=4)
    for result in served(folder, {"a": tmp_path}, "a", device="cpu"):
        assert errors(adapted, result).median() < 0.05 < errors(base, result).median()
