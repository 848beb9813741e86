"""Counting the experts' load, and moving them while serving."""

import json
import os
import random
from pathlib import Path

import pytest
import torch
from scrape import Scrape
from shoal_process import Server, run, tiny_server
from small_checkpoints import load_oracle, save

DRAW = random.Random(3)
PROMPTS = [[DRAW.randrange(509) for _ in range(n)] for n in [90, 5, 33, 60]]
FOUR_RANKS = "--tp 4 --dp 4 --enable-dp-attention --moe-dense-tp-size 1 --enable-deepep-moe"


def serve(model, flags, dumps, **options):
    env = os.environ | {"SGLANG_EXPERT_DISTRIBUTION_RECORDER_DIR": str(dumps)}
    common = ["--skip-tokenizer-init", "--disable-radix-cache", "--enable-metrics"]
    return Server(model, *common, *flags.split(), env=env, **options)


def tell(server, verb, status=200):
    with server.open(f"/{verb}_expert_distribution_record", b"") as response:
        assert response.status == status
        return response.read().decode()


def dump(server):
    return Path(tell(server, "dump").removeprefix("Wrote ").strip())


@pytest.mark.parametrize("layout", ["", "--dp 2", "--tp 4 --ep 2", FOUR_RANKS])
def test_a_dump_counts_what_transformers_routes_while_recording(checkpoint, tmp_path, layout):
    model = checkpoint("v3")
    oracle = load_oracle(tmp_path / "oracle", model.weights)
    expected = torch.zeros(3, 16, dtype=torch.int64)
    for layer in [1, 2]:

        def count(_, arguments, layer=layer):
            expected[layer] += arguments[1].flatten().bincount(minlength=16)

        oracle.model.layers[layer].mlp.experts.register_forward_pre_hook(count)
    for prompt in PROMPTS:
        oracle(torch.tensor([prompt]))

    flags = f"{layout} --expert-distribution-recorder-mode stat"
    with serve(model.folder, flags, tmp_path, device="reference") as server:
        assert "/start_expert" in tell(server, "dump", 400)
        for verb, prompts in [("stop", [[1, 2, 3]]), ("start", PROMPTS), ("stop", [[4, 5]])]:
            tell(server, verb)
            server.generate(prompts, {"max_new_tokens": 1})
        assert json.loads(dump(server).read_text())["logical_count"] == expected.tolist()


def test_skewed_load_is_evened_out_and_a_dump_starts_the_next_server_so(checkpoint, tmp_path):
    weights = checkpoint("v3").weights
    skewed = dict(weights)
    for name in [name for name in weights if name.endswith("correction_bias")]:
        skewed[name] = torch.tensor([9.0] * 2 + [0.0] * 14)
    save(tmp_path / "skewed", weights.config, skewed)
    flags = f"{FOUR_RANKS} --ep-num-redundant-experts 8 --enable-deterministic-inference "
    flags += "--ep-dispatch-algorithm dynamic "

    def round_of(server):
        """The replies, and the balancedness that the ranks measured."""
        tell(server, "start")
        replies = server.generate(PROMPTS, {"max_new_tokens": 1}, return_logprob=True)
        tell(server, "stop")
        scores = [reply["meta_info"]["output_token_logprobs"] for reply in replies]
        return scores, Scrape(server)("eplb_balancedness")

    live = flags + "--enable-eplb --eplb-rebalance-num-iterations 8 --eplb-algorithm deepseek"
    with serve(tmp_path / "skewed", live, tmp_path) as server:
        scores, before = round_of(server)
        later = [round_of(server) for _ in range(5)]
        assert Scrape(server)("eplb_moved_experts_total") > 0
        record = dump(server)
    assert all(again == scores for again, _ in later)
    assert before < 0.8 < 0.9 <= later[-1][1]

    flags += f"--expert-distribution-recorder-mode stat --init-expert-location {record}"
    with serve(tmp_path / "skewed", flags, tmp_path) as server:
        again, at_once = round_of(server)
    assert again == scores
    assert at_once >= 0.9


def test_what_cannot_be_counted_or_balanced_is_refused(checkpoint, tmp_path):
    with tiny_server(tmp_path) as server:
        assert "--expert-distribution-recorder-mode" in tell(server, "start", 400)
    for flags, words in [
        ("--tp 2 --enable-eplb", "add --ep-size"),
        ("--tp 4 --ep 2 --enable-eplb --enable-deterministic-inference", "partial sums"),
        ("--tp 2 --enable-two-batch-overlap", "--moe-a2a-backend deepep"),
        ('--init-expert-location {"logical_count":[[1]]}', "layers"),
    ]:
        result = run("plan", "--model-path", checkpoint("v3").folder, *flags.split())
        assert (result.returncode, words in result.stderr) == (2, True), result.stderr


def test_only_large_enough_steps_are_halved(checkpoint, tmp_path):
    flags = "--tp 2 --dp 2 --enable-dp-attention --enable-deepep-moe --enable-two-batch-overlap"
    with serve(checkpoint("v3").folder, flags, tmp_path) as server:
        for length, halved in [(63, 0), (64, 1)]:
            server.generate([7] * length, {"max_new_tokens": 3})
            assert Scrape(server)("num_overlapped_steps_total") == halved
