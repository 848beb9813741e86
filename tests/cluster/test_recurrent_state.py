"""A model with recurrent state gives the same bits in every way of serving it."""

import itertools
import json
import random

import pytest
from breadth import TEST_ALL
from exact_serving import LONG_DRAFTS, NGRAM, SCORED, WHOLE_SUMS, bits, each_alone, serve, total
from pairs import Pair, poll
from scrape import Scrape

PAGE = 16
DRAW = random.Random(0)
COMMON = [DRAW.randrange(509) for _ in range(100)]
# The third is a hit up to its last token, and the fourth never settles its state in prefill.
PROMPTS = [
    COMMON[:common] + [DRAW.randrange(509) for _ in range(length - common)]
    for common, length in [(100, 139), (70, 96), (65, 65), (0, 9)]
]
TOGETHER = SCORED | {"input_ids": PROMPTS}
QWEN = "odd_sizes_qwen3_5"
HALVES = "--enable-two-batch-overlap --tbo-min-tokens 1"

# A family, the flags that may change bits, and those that may not.
CRAMPED = [(QWEN, "", NGRAM)]
APART = [(QWEN, "--tp 2", "")]
if TEST_ALL:
    FAMILIES = ["qwen3_5_moe_fp8", "glm5_next_fp8"]
    CRAMPED += [*itertools.product(FAMILIES, [""], [LONG_DRAFTS]), ("kimi_k3_mxfp4", "", NGRAM)]
    CRAMPED.append((QWEN, "--tp 2", LONG_DRAFTS))
    APART += [
        (QWEN, "", "--tp 2"),
        *itertools.product(FAMILIES, ["--tp 2 --ep 2 --moe-dense-tp-size 1"], [""]),
    ]


@pytest.mark.parametrize(("family", "rounding", "drafts"), CRAMPED)
def test_batch_chunks_cache_drafts_and_preemption_change_no_bit(
    folder_of, family, rounding, drafts
):
    folder = folder_of(family)
    cramped = "--max-total-tokens 224 --schedule-conservativeness 0 --chunked-prefill-size 45"
    with serve(folder, f"{rounding} {drafts} {cramped}") as server:
        first, again = (server.call("/generate", TOGETHER) for _ in range(2))
    assert bits(first) == bits(again) == each_alone(folder, rounding, PROMPTS)
    assert total(first, "cached_tokens") > 0
    assert total(first, "total_retractions") > 0
    assert 0 < total(first, "spec_num_correct_drafts") < total(first, "spec_num_proposed_drafts")


@pytest.mark.skipif(not TEST_ALL, reason="it starts two ranks")
def test_rows_that_are_cut_at_the_middle_of_a_step_change_no_bit(folder_of):
    folder = folder_of("qwen3_5_moe_fp8")
    with serve(folder, f"{WHOLE_SUMS} {HALVES} {LONG_DRAFTS}") as server:
        first, again = (server.call("/generate", TOGETHER) for _ in range(2))
    assert bits(first) == bits(again) == each_alone(folder, "", PROMPTS)
    assert total(again, "cached_tokens") > 0


def test_an_agents_turns_recompute_less_than_two_pages(folder_of):
    folder = folder_of(QWEN)
    # Attention takes up to 1,024 tokens of a row at once, so the longer rows are cut.
    turns, replies, known = [COMMON * 10 + PROMPTS[2]], [], 0
    with serve(folder, "--context-length 2048 --max-mamba-cache-size 9") as server:
        for keeps_reply in [True, False, True, True]:
            replies.append(server.call("/generate", SCORED | {"input_ids": turns[-1]}))
            assert 0 <= known - replies[-1]["meta_info"]["cached_tokens"] < 2 * PAGE
            history = turns[-1] + replies[-1]["output_ids"] if keeps_reply else turns[-1][:-3]
            known = len(history)
            turns.append(history + COMMON[:21])
        poll(lambda: Scrape(server)("mamba_usage") == 0)
        metrics = Scrape(server)
        [state] = server.call("/server_info")["internal_states"]
    assert bits(replies) == each_alone(folder, "--context-length 2048", turns[:-1])
    assert (state["num_state_slots"], state["num_state_checkpoints"]) == (3, 6)
    assert metrics("mamba_evictable_tokens") == state["num_cached_state_checkpoints"] > 0
    assert metrics("mamba_evictable_tokens") + metrics("mamba_available_tokens") == 9


@pytest.mark.parametrize(("family", "prefill", "decode"), APART)
def test_state_travels_between_servers_that_split_heads_differently(
    folder_of, family, prefill, decode
):
    folder = folder_of(family)
    flags = "--device reference --context-length 512 --max-running-requests 2"
    with Pair("--model-path", folder, *flags.split()) as pair:
        pair.start_both(f"{prefill} --chunked-prefill-size 45", decode)
        (_, first), (sent, again) = (pair.call(TOGETHER) for _ in range(2))
        for server in [pair.prefill, pair.decode]:
            pair.await_gauge(server, "mamba_used_tokens", 0)
    assert total(sent, "cached_tokens") > 0
    with serve(folder, "--device reference") as server:
        whole = bits(server.call("/generate", TOGETHER))
    for (apart, _), (expected, _) in zip(bits(first + again), whole * 2, strict=True):
        assert [token for _, token, _ in apart] == [token for _, token, _ in expected]
        assert [x for x, *_ in apart] == pytest.approx([x for x, *_ in expected], abs=0.001)


@pytest.mark.skipif(not TEST_ALL, reason="the same comparison is tested for other settings")
def test_servers_whose_states_differ_name_the_difference(folder_of):
    other = json.dumps({"linear_value_head_dim": 32}, separators=(",", ":"))
    with Pair("--model-path", folder_of(QWEN), "--load-format", "dummy") as pair:
        pair.start_both(decode=f"--json-model-override-args {other}")
        for reply in pair.call(TOGETHER, 500):
            assert "do not match" in reply["message"]
            assert "value_width" in reply["message"]
