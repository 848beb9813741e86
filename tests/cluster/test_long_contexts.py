"""Pipeline stages, shared prefills and split KV, for every family."""

import os
import random
import signal

import pytest
from breadth import TEST_ALL
from draft_checkpoints import DRAFTS, method_of, write_draft
from exact_serving import EXACT, MTP, NGRAM, SCORED, bits, each_alone, serve, total
from narrow_models import NARROW
from nodes import Cluster
from pairs import Pair
from scrape import Scrape
from shoal_process import Server, run

DRAW = random.Random(0)
COMMON = [DRAW.randrange(90) for _ in range(100)]
PROMPTS = [COMMON[:n] + [DRAW.randrange(90) for _ in range(n)] for n in [1, 20, 100]]
PENALISED = SCORED["sampling_params"] | {"repetition_penalty": 1.1}
TOGETHER = SCORED | {"input_ids": PROMPTS}
CHUNKS = "--chunked-prefill-size 80"
DSPARK = "--speculative-algorithm DSPARK --disable-adaptive-speculation"
SHARED = "--tp 2 --enable-prefill-cp --ep 2 --moe-dense-tp-size 1"
SPLIT = f"{SHARED} --enable-dsa-cache-layer-split"

# A model, a layout that splits no sum, and a drafter.
EXACT_CASES = [
    ("v32", f"--pp-size 2 {SPLIT}", MTP),
    ("llama", "--pp-size 2", NGRAM),
    ("minimax_m2", SPLIT, NGRAM),
    ("qwen3_5_moe", "--pp-size 3", "eagle3"),
    ("glm5_next", "--pp-size 2", MTP),
    ("kimi_k3", "--pp-size 2", "dspark"),
    ("v41", f"--pp-size 2 {SPLIT}", DSPARK),
]
ORACLE_CASES = [
    ("llama", "--tp 4 --attn-cp-size 2"),
    ("v3", "--tp 4 --dcp-size 4"),
    ("qwen3_5_moe", "--tp 4 --dcp-size 2 --pp-size 2"),
    ("glm5_next", "--tp 2 --enable-kv-cache-sharding"),
    ("minimax_m2", "--tp 4 --attn-cp-size 2"),
]
if TEST_ALL:
    EXACT_CASES += [("v3_fp8", SPLIT, NGRAM), ("v41", "--pp-size 3", DSPARK)]
    ORACLE_CASES += [
        ("kimi_k3", "--tp 4 --attn-cp-size 2 --dcp-size 2"),
        ("glm5_next", "--tp 2 --enable-prefill-cp --pp-size 2"),
        ("v41", "--tp 4 --dcp-size 2"),
    ]


@pytest.mark.parametrize(("model", "layout", "drafter"), EXACT_CASES)
def test_they_give_one_ranks_bits(checkpoint, tmp_path, model, layout, drafter):
    if drafter in DRAFTS:
        config = DRAFTS[drafter] | NARROW | {"head_dim": 8}
        write_draft(tmp_path, config)
        drafter = f"--speculative-algorithm {method_of(config)} --disable-adaptive-speculation"
        drafter += f" --speculative-draft-model-path {tmp_path}"
    folder = checkpoint(model).folder
    with serve(folder, f"{layout} {CHUNKS} {drafter}") as server:
        first, again = (server.call("/generate", TOGETHER) for _ in range(2))
    assert bits(first) == bits(again) == each_alone(folder, "", PROMPTS)
    assert total(again, "cached_tokens") > total(first, "cached_tokens")
    assert total(first, "spec_num_correct_drafts") > 0


def test_a_draft_model_reads_the_states_of_earlier_stages(checkpoint, tmp_path):
    """Without them it would only be right less often."""
    write_draft(tmp_path, DRAFTS["eagle3"] | NARROW | {"head_dim": 8})
    flags = "--speculative-algorithm EAGLE3 --disable-adaptive-speculation"
    flags += f" --speculative-draft-model-path {tmp_path}"
    body = SCORED | {"input_ids": PROMPTS[1:], "sampling_params": PENALISED | {"temperature": 0.3}}
    seen = []
    for layout in ["", "--pp-size 3"]:
        with serve(checkpoint("qwen3_5_moe").folder, f"{flags} {layout}") as server:
            replies = server.call("/generate", body)
        seen.append((bits(replies), total(replies, "spec_num_correct_drafts")))
    assert seen[0] == seen[1]


@pytest.mark.parametrize(("model", "layout"), ORACLE_CASES)
def test_with_split_matrices_they_agree_with_the_oracle(checkpoint, model, layout):
    made = checkpoint(model)
    flags = f"--skip-tokenizer-init --context-length 256 --ranks-in-process {CHUNKS} {layout}"
    with Server(made.folder, *flags.split(), device="reference") as server:
        replies = server.call("/generate", TOGETHER)
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        expected = made.logprobs(tuple(prompt + reply["output_ids"]))[len(prompt) - 1 :]
        scores = [value for value, *_ in reply["meta_info"]["output_token_logprobs"]]
        assert scores == pytest.approx(expected, abs=0.001)


@pytest.mark.parametrize(
    ("model", "prefill", "decode"),
    [
        ("qwen3_5_moe", "--pp-size 3", "--pp-size 2"),
        ("v32", SPLIT, "--pp-size 2"),
        ("v41", "--pp-size 2", SPLIT),
    ],
)
def test_prefill_and_decode_may_divide_their_layers_differently(checkpoint, model, prefill, decode):
    folder = checkpoint(model).folder
    with Pair("--model-path", folder, *EXACT, "--skip-tokenizer-init") as pair:
        _, replies = pair.start_both(f"{prefill} {CHUNKS}", decode).call(TOGETHER)
    assert bits(replies) == each_alone(folder, "", PROMPTS)


def test_every_stage_counts_and_moves_its_own_experts(checkpoint):
    folder = checkpoint("v32").folder
    layout = "--pp-size 2 --tp 2 --attn-dp-size 2 --moe-dense-tp-size 1 --moe-a2a-backend deepep"
    moving = "--enable-eplb --eplb-rebalance-num-iterations 4 --enable-two-batch-overlap"
    with serve(folder, f"{layout} {moving} --tbo-min-tokens 2") as server:
        assert bits(server.call("/generate", TOGETHER)) == each_alone(folder, "", PROMPTS)
        assert Scrape(server)("num_overlapped_steps_total") > 0


def test_stages_on_two_nodes_serve_and_a_lost_one_is_named(checkpoint):
    flags = ["--model-path", checkpoint("llama").folder, "--skip-tokenizer-init", "--pp-size", 2]
    with Cluster(*flags, "--dist-timeout", 3600) as cluster:
        leader, follower = cluster.start_both()
        info = leader.call("/server_info")
        assert (info["pp_size"], info["tp_size"], info["nnodes"]) == (2, 1, 2)
        assert len(leader.generate([1, 2], {"max_new_tokens": 3})["output_ids"]) == 3
        os.kill(follower.pid_of(1), signal.SIGKILL)
        for node in [leader, follower]:
            code, line = node.last_words()
            assert code > 0
            assert "rank 1 " in line


@pytest.mark.parametrize(
    ("model", "flags", "partition", "words"),
    [
        ("llama", "--pp-size 64", None, "stages, not 64"),
        ("v41", "--pp-size 2", "3,1", "there are"),
        ("v3", "--pp-size 2", "1,2", "none of them has experts"),
        ("llama", "--pp-size 2", "1;1", "SGLANG_PP_LAYER_PARTITION"),
        ("llama", "--pp-size 2 --tp 3 --nnodes 3", None, "2 stages on 3 nodes"),
        ("v3", "--tp 4 --attn-cp-size 3", None, "use --attn-cp-size 1, 2 or 4"),
        ("v3", "--tp 4 --attn-cp-size 2 --dcp-size 4", None, "one value"),
        ("v3", "--pp-size 2 --max-lost-ranks 1", None, "pipeline cannot regroup"),
    ],
)
def test_what_cannot_be_divided_so_is_refused(checkpoint, model, flags, partition, words):
    env = {"SGLANG_PP_LAYER_PARTITION": partition} if partition else {}
    result = run("plan", "--model-path", checkpoint(model).folder, *flags.split(), env=env)
    assert result.returncode == 2
    assert words in result.stderr
