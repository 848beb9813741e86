"""A model with window pages gives the same bits in every way of serving it."""

import itertools
import random

import pytest
from breadth import TEST_ALL
from exact_serving import (
    EXACT,
    LONG_DRAFTS,
    MTP,
    NGRAM,
    SCORED,
    WHOLE_SUMS,
    bits,
    each_alone,
    serve,
    total,
)
from pairs import Pair, poll
from scrape import Scrape

PAGES = {"v4_fp8": 128, "odd_sizes_v4": 12}
DRAW = random.Random(0)
COMMON = [DRAW.randrange(509) for _ in range(270)]
# Their outputs cross the ends of pages, and the first is past the indexer's top-k.
PROMPTS = [
    COMMON[:common] + [DRAW.randrange(509) for _ in range(length - common)]
    for common, length in [(270, 375), (140, 250), (129, 129), (0, 117)]
]
TOGETHER = SCORED | {"input_ids": PROMPTS}

FP8 = "--kv-cache-dtype fp8_e4m3"
LEAST_POOL = "--swa-full-tokens-ratio 0.001"

# A family, the flags that may change bits, and those that may not.
CRAMPED = [("v4_fp8", "", LONG_DRAFTS)]
APART = [("v4_fp8", "", f"{WHOLE_SUMS} {MTP}")]
if TEST_ALL:
    ROUNDINGS = [("v4_fp8", FP8), ("v4_fp8", "--tp 2 --ep 2"), ("odd_sizes_v4", "")]
    for (family, rounding), drafts in itertools.product(ROUNDINGS, [LONG_DRAFTS, NGRAM]):
        CRAMPED.append((family, rounding, drafts))
        APART.append((family, rounding, f"{drafts} {LEAST_POOL}"))
    APART.append(("odd_sizes_v4", "", WHOLE_SUMS))


@pytest.mark.parametrize(("family", "rounding", "drafts"), CRAMPED)
def test_batch_chunks_cache_drafts_and_preemption_change_no_bit(
    folder_of, family, rounding, drafts
):
    folder = folder_of(family)
    tokens = 512 if PAGES[family] == 128 else 504
    cramped = f"--max-total-tokens {tokens} --swa-full-tokens-ratio 1 --schedule-conservativeness 0"
    with serve(folder, f"{rounding} {drafts} {cramped} --chunked-prefill-size 90") as server:
        first, again = (server.call("/generate", TOGETHER) for _ in range(2))
    assert bits(first) == bits(again) == each_alone(folder, rounding, PROMPTS)
    assert total(first, "cached_tokens") > 0
    assert total(first, "total_retractions") > 0
    assert 0 < total(first, "spec_num_correct_drafts") < total(first, "spec_num_proposed_drafts")


def test_the_least_pool_serves_all_and_a_next_turn_reuses_the_last(folder_of):
    folder = folder_of("v4_fp8")
    with serve(folder, f"{NGRAM} {LEAST_POOL}") as server:
        assert bits(server.call("/generate", TOGETHER)) == each_alone(folder, "", PROMPTS)
        reply = server.call("/generate", SCORED | {"input_ids": PROMPTS[0]})
        turn = PROMPTS[0] + reply["output_ids"] + [1, 2, 3]
        assert server.generate(turn, {"max_new_tokens": 1})["meta_info"]["cached_tokens"] == 384
        poll(lambda: Scrape(server)("swa_used_tokens") == 0)
        metrics = Scrape(server)
    assert metrics("max_total_num_tokens_swa") == 256
    assert metrics("swa_evictable_tokens") == metrics("swa_available_tokens") == 128


@pytest.mark.parametrize(("family", "rounding", "flags"), APART)
def test_prefill_and_decode_apart_give_one_servers_bits(folder_of, family, rounding, flags):
    folder = folder_of(family)
    flags = f"{rounding} {flags} --max-total-tokens 2048 --chunked-prefill-size 180"
    with Pair("--model-path", folder, *EXACT) as pair:
        pair.start_both(flags, flags)
        (_, first), (sent, again) = (pair.call(TOGETHER) for _ in range(2))
        for server in [pair.prefill, pair.decode]:
            pair.await_gauge(server, "swa_used_tokens", 0)
    assert bits(first) == bits(again) == each_alone(folder, rounding, PROMPTS)
    assert total(sent, "cached_tokens") > 0 or LEAST_POOL in flags
