"""Speculation changes a server's speed and its reports, and nothing else."""

import collections
import random

import pytest
from scrape import Scrape
from shoal_process import DEFAULT_MODEL, TINY_CONFIG, Server, run, write_config
from small_checkpoints import load_oracle, oracle_logprobs, write_checkpoint
from small_configs import with_mtp

NEXTN = ["--speculative-algorithm", "NEXTN"]
NGRAM = ["--speculative-algorithm", "NGRAM"]
ALWAYS = "--disable-adaptive-speculation"
EXACT = "--enable-deterministic-inference"
DRAW = random.Random(0)
COMMON = [DRAW.randrange(509) for _ in range(140)]
FEW_TOKENS = {"logit_bias": {"5": 12, "6": 12, "7": 11}, "temperature": 1}  # So the text repeats.
SETTINGS = [
    {},
    {"temperature": 0.8, "top_k": 40, "top_p": 0.9},
    FEW_TOKENS,
    FEW_TOKENS | {"frequency_penalty": 0.2, "presence_penalty": 0.3, "repetition_penalty": 1.2},
    FEW_TOKENS | {"stop_token_ids": [7], "min_new_tokens": 18},
    FEW_TOKENS | {"max_new_tokens": 2},
]


def without_reports(reply):
    kept = ["finish_reason", "completion_tokens", "output_token_logprobs", "output_top_logprobs"]
    return reply["text"], reply["output_ids"], [reply["meta_info"].get(key) for key in kept]


def total(replies, key):
    return sum(reply["meta_info"].get(key, 0) for reply in replies)


def assert_some_drafts_were_kept_and_some_not(replies):
    kept = total(replies, "spec_num_correct_drafts")
    assert 0 < kept < total(replies, "spec_num_proposed_drafts")


def answer_every_setting(folder, *flags):
    """Twice, the second time from the prefix cache."""
    body = {
        "input_ids": [[*COMMON[: 140 - 25 * i], i] for i in range(len(SETTINGS))],
        "sampling_params": [
            {"temperature": 0, "max_new_tokens": 48, "sampling_seed": 3} | s for s in SETTINGS
        ],
        "return_logprob": True,
        "top_logprobs_num": 2,
    }
    with Server(folder, "--skip-tokenizer-init", EXACT, *flags) as server:
        return server.call("/generate", body) + server.call("/generate", body)


@pytest.mark.parametrize(
    ("family", "common"),
    [
        ("v3_fp8", ""),
        ("v32", "--kv-cache-dtype fp8_e4m3"),
        ("v3", "--tp 2 --dp 2 --enable-dp-attention --ep 2 --cuda-graph-bs 1 2"),
    ],
)
def test_in_deterministic_mode_no_bit_changes(tmp_path, family, common):
    write_checkpoint(tmp_path, with_mtp(family))
    expected = answer_every_setting(tmp_path, *common.split())
    assert total(expected, "spec_verify_ct") == 0
    cramped = ["--page-size", 3, "--chunked-prefill-size", 48, "--max-total-tokens", 192]
    cramped += ["--schedule-conservativeness", 0, ALWAYS]
    for flags in [NEXTN + cramped, NGRAM + cramped, NEXTN]:
        replies = answer_every_setting(tmp_path, *common.split(), *flags)
        assert [*map(without_reports, replies)] == [*map(without_reports, expected)]
        if ALWAYS in flags:
            assert_some_drafts_were_kept_and_some_not(replies)
            assert total(replies, "cached_tokens") > 0
            assert total(replies, "total_retractions") > 0


def test_sampled_output_has_the_models_distribution(tmp_path):
    weights = write_checkpoint(tmp_path / "published", with_mtp("v3"))
    oracle = load_oracle(tmp_path / "oracle", weights)
    prompt, length, samples = [3, 1, 4], 4, 1000
    chances = {(): 1.0}
    for _ in range(length):
        longer = {}
        for output, chance in chances.items():
            top = oracle_logprobs(oracle, [*prompt, *output])[-1].topk(2)
            for share, token in zip(top.values.softmax(-1), top.indices.tolist(), strict=True):
                longer[(*output, token)] = chance * share.item()
        chances = longer

    sampling = {"temperature": 1, "top_k": 2, "max_new_tokens": length, "ignore_eos": True}
    body = {
        "input_ids": [prompt] * samples,
        "sampling_params": [sampling | {"sampling_seed": seed} for seed in range(samples)],
    }
    flags = ["--skip-tokenizer-init", "--max-running-requests", 100, *NEXTN, ALWAYS]
    with Server(tmp_path / "published", *flags) as server:
        replies = server.call("/generate", body)
    assert_some_drafts_were_kept_and_some_not(replies)
    counts = collections.Counter(tuple(reply["output_ids"]) for reply in replies)
    assert counts.keys() <= chances.keys()
    chi_squared = sum((counts[o] - samples * p) ** 2 / (samples * p) for o, p in chances.items())
    assert chi_squared < 37.7  # The 99.9th percentile, at 15 degrees of freedom.


@pytest.fixture(scope="module")
def drafting_server():
    flags = [*NGRAM, ALWAYS, "--enable-metrics", "--decode-log-interval", 1]
    with Server(DEFAULT_MODEL, *flags) as server:
        yield server


CYCLE = "red green blue yellow pink black white, " * 3 + "red green"


@pytest.mark.parametrize(
    "sampling",
    [
        {"stop": ["pink bl"]},
        {"stop": ["pink"], "min_new_tokens": 6},
        {"regex": "( (red|green|blue|yellow|pink|white),?){12}"},
        {"regex": " blue yellow pink( black white)?", "min_new_tokens": 4},
        {"json_schema": '{"type": "array", "items": {"enum": ["red green blue"]}, "minItems": 4}'},
    ],
)
def test_stops_and_grammars_cut_in_among_the_drafts(chat_server, drafting_server, sampling):
    expected, reply = (
        server.generate(CYCLE, {"max_new_tokens": 30} | sampling, return_logprob=True)
        for server in [chat_server, drafting_server]
    )
    assert without_reports(reply) == without_reports(expected)
    assert reply["meta_info"]["spec_num_correct_drafts"] > 0


def test_a_grammar_that_leads_nowhere_ends_where_it_does_without_drafts(
    chat_server, drafting_server
):
    # The vocabulary has no token for the last byte.
    sampling = {"temperature": 0, "regex": ", red green blue\x04"}
    prompt = CYCLE + " blue yellow pink black white"

    def streamed(server):
        *events, last = server.stream("/generate", {"text": prompt, "sampling_params": sampling})
        return [event["output_ids"] for event in [*events, last] if "output_ids" in event][-1], last

    (expected, _), (tokens, last) = streamed(chat_server), streamed(drafting_server)
    assert tokens == expected
    assert "allows no token" in str(last)


def test_the_mtp_layers_drafts_obey_a_grammar(tmp_path):
    config = TINY_CONFIG | {"vocab_size": 49152, "num_nextn_predict_layers": 1}
    common = [write_config(tmp_path, config), "--load-format", "dummy", EXACT]
    common += ["--tokenizer-path", DEFAULT_MODEL]
    sampling = {"temperature": 2, "sampling_seed": 1, "regex": "[a-z ]*", "max_new_tokens": 60}
    replies = []
    for flags in [[], [*NEXTN, ALWAYS]]:
        with Server(*common, *flags) as server:
            replies.append(server.generate("a", sampling))
    assert without_reports(replies[1]) == without_reports(replies[0])
    assert_some_drafts_were_kept_and_some_not(replies[1:])


def test_acceptance_is_reported_as_sglang_reports_it(drafting_server):
    sampling = {"max_new_tokens": 26, "logit_bias": {"700": 100}}
    events = drafting_server.stream(
        "/generate", {"input_ids": [700] * 3, "sampling_params": sampling}
    )
    assert events[-1]["output_ids"] == [700] * 26
    # The prefill gives one token, and so does the step that was queued behind it. Each of two more
    # keeps its 11 drafts and adds one.
    assert {k: v for k, v in events[-1]["meta_info"].items() if k.startswith("spec_")} == {
        "spec_verify_ct": 3,
        "spec_accept_length": 26 / 3,
        "spec_accept_rate": 1,
        "spec_num_correct_drafts": 22,
        "spec_num_proposed_drafts": 22,
    }
    info = drafting_server.call("/server_info")
    assert (info["speculative_algorithm"], info["speculative_num_draft_tokens"]) == ("NGRAM", 12)
    assert 1 < info["internal_states"][0]["avg_spec_accept_length"] <= 12
    scrape = Scrape(drafting_server)
    assert (scrape("spec_accept_length"), scrape("spec_accept_rate")) == (12, 1)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (NEXTN, "this model has none"),
        ([*NEXTN, "--speculative-eagle-topk", 4], "not trees"),
        ([*NGRAM, "--speculative-ngram-max-bfs-breadth", 10], "not trees"),
        (["--speculative-algorithm", "EAGLE3"], "add --speculative-draft-model-path"),
        ([*NGRAM, "--speculative-num-draft-tokens", 17], "--speculative-num-draft-tokens"),
    ],
)
def test_what_cannot_work_is_refused_at_start_up(tmp_path, flags, reason):
    folder = write_config(tmp_path, TINY_CONFIG)
    result = run("serve", "--model-path", folder, "--skip-tokenizer-init", "--port", 0, *flags)
    assert result.returncode == 2
    assert reason in result.stderr


def test_a_checkpoint_stripped_of_its_mtp_layer_is_refused_by_a_tensors_name(tmp_path):
    write_checkpoint(tmp_path, "v3")
    write_config(tmp_path, with_mtp("v3"))
    result = run("serve", "--model-path", tmp_path, "--skip-tokenizer-init", "--port", 0, *NEXTN)
    assert result.returncode == 2
    assert "model.layers.3.enorm.weight" in result.stderr
