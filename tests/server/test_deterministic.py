"""--enable-deterministic-inference gives the same bits whatever else the server is doing."""

import random

import pytest
from instruction_sets import EVERY_CPU
from shoal_process import Server
from small_checkpoints import write_checkpoint

SAMPLING = {"temperature": 0.8, "sampling_seed": 1, "max_new_tokens": 12, "ignore_eos": True}
DRAW = random.Random(0)
COMMON = [DRAW.randrange(509) for _ in range(70)]
PROMPTS = [COMMON[:n] + [DRAW.randrange(509) for _ in range(n)] for n in [1, 20, 90, 1100]]


def logprobs(server, prompts, **fields):
    replies = server.generate(prompts, SAMPLING, return_logprob=True, top_logprobs_num=2, **fields)
    return [reply["meta_info"]["output_top_logprobs"] for reply in replies]


def results_in_every_setting(folder, *flags, device="cpu"):
    flags = ["--skip-tokenizer-init", *flags]
    with Server(
        folder, *flags, "--cpu-threads", 1, "--disable-radix-cache", device=device
    ) as server:
        results = {"alone": [logprobs(server, [prompt])[0] for prompt in PROMPTS]}
        results["together"] = logprobs(server, PROMPTS)
    other = ["--cpu-threads", 3, "--chunked-prefill-size", 49, "--page-size", 7]
    with Server(folder, *flags, *other, device=device) as server:
        results["in small chunks"] = logprobs(server, PROMPTS[::-1])[::-1]
        results["from the prefix cache"] = logprobs(server, PROMPTS)
    return results


@pytest.mark.parametrize("device", EVERY_CPU)
@pytest.mark.parametrize(
    ("family", "cache"), [("v3_fp8", "auto"), ("qwen3_moe", "auto"), ("v32", "fp8_e4m3")]
)
def test_batch_chunks_cache_and_threads_change_no_bit(tmp_path, family, cache, device):
    write_checkpoint(tmp_path, family)
    results = results_in_every_setting(
        tmp_path, "--enable-deterministic-inference", "--kv-cache-dtype", cache, device=device
    )
    assert [setting for setting in results if results[setting] != results["alone"]] == []


def test_without_the_flag_mlas_two_forms_round_differently(tmp_path):
    write_checkpoint(tmp_path, "v3_fp8")
    results = results_in_every_setting(tmp_path)
    assert results["in small chunks"] != results["alone"]
