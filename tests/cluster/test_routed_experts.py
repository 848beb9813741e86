"""`return_routed_experts` gives the experts that transformers chooses for the same tokens."""

import base64
import functools
import json
import random

import numpy
import pytest
import torch
from breadth import TEST_ALL
from exact_serving import EXACT, FEW_TOKENS, MTP, NGRAM, serve
from live_weights import OPEN, go_on, pause
from pairs import Pair
from router_process import Router
from shoal_process import run, tiny_server
from small_checkpoints import load_oracle
from test_recovery import BALANCES
from test_tiers import DISK, HIT, OTHER, await_written, flush, in_folder, sources

DRAW = random.Random(2)
PROMPT = [DRAW.randrange(90) for _ in range(300)]
RECORDS = "--enable-return-routed-experts --chunked-prefill-size 128"
SAMPLING = {"sampling_seed": 1, "max_new_tokens": 30, "ignore_eos": True, "logit_bias": FEW_TOKENS}
SAMPLING["temperature"] = 0.1  # The weights, and not the noise alone, decide if a draft is right.
ASKED = {"input_ids": PROMPT, "sampling_params": SAMPLING, "return_routed_experts": True}


@pytest.fixture(scope="session")
def oracle_of(checkpoint, tmp_path_factory):
    """Gives [positions, layers, top_k], with each layer's experts in rising order."""

    @functools.cache
    def load(name):
        weights = checkpoint(name).weights
        model = load_oracle(tmp_path_factory.mktemp(name), weights)
        layers = model.model.layers
        chosen = {}
        for index, layer in enumerate(layers):

            def note(_, arguments, index=index):
                chosen[index] = arguments[1]

            if hasattr(layer.mlp, "experts"):
                layer.mlp.experts.register_forward_pre_hook(note)

        @torch.no_grad()
        def experts(tokens):
            model(torch.tensor([tokens[:-1]]))
            none = torch.zeros_like(chosen[len(layers) - 1])
            each = [chosen.get(index, none) for index in range(len(layers))]
            return torch.stack(each, 1).sort().values.numpy()

        return experts

    return load


def assert_routes(text, expected):
    found = numpy.frombuffer(base64.b64decode(text, validate=True), numpy.int32)
    assert numpy.sort(found.reshape(expected.shape)).tolist() == expected.tolist()


def check(reply, oracle, prompt=PROMPT, start=0):
    expected = oracle(prompt + reply["output_ids"])[start:]
    assert_routes(reply["meta_info"]["routed_experts"], expected)
    return reply


DISPATCH = "--tp 4 --attn-dp-size 2 --moe-a2a-backend deepep"
OVERLAP = "--enable-two-batch-overlap --tbo-min-tokens 2"
LAYOUTS = [
    ("qwen3_5_moe", MTP),  # It has no indexer, whose ties transformers breaks its own way.
    ("v3", "--tp 2 --attn-dp-size 2"),
    ("v3", f"{DISPATCH} {BALANCES} --ep-num-redundant-experts 4 {OVERLAP}"),
    ("v3", f"--pp-size 2 {NGRAM}"),
]
if TEST_ALL:
    LAYOUTS += [
        ("v3", "--device reference"),
        ("v3", "--tp 2 --dcp-size 2"),
        ("v3", "--tp 2 --ep 2 --enable-prefill-cp"),
    ]


@pytest.mark.parametrize(("model", "flags"), LAYOUTS)
def test_every_layout_gives_them_for_computed_and_cached_tokens(
    checkpoint, oracle_of, model, flags
):
    oracle = oracle_of(model)
    with serve(checkpoint(model).folder, f"{RECORDS} {flags}") as server:
        group = {"data_parallel_rank": len(server.call("/get_load")) - 1}
        server.call("/generate", ASKED | group | {"return_routed_experts": False})
        cached = check(server.call("/generate", ASKED | group), oracle)["meta_info"]
        assert cached["cached_tokens"] == HIT
        if "speculative" in flags:
            assert 0 < cached["spec_accept_rate"] < 1
        flush(server)
        prompts = [PROMPT, OTHER[:7], OTHER[:200]]
        replies = server.call("/generate", ASKED | {"input_ids": prompts})
        for reply, prompt in zip(replies, prompts, strict=True):
            check(reply, oracle, prompt)


def test_they_come_back_from_each_tier(checkpoint, oracle_of, tmp_path):
    flags = f"{RECORDS} {DISK} --tp 2"  # The two keep one copy, and only the first answers.
    with serve(checkpoint("v3").folder, flags, env=in_folder(tmp_path)) as server:
        server.call("/generate", ASKED)
        await_written(server)
        server.call("/generate", ASKED | {"input_ids": OTHER})
        assert sources(check(server.call("/generate", ASKED), oracle_of("v3"))) == {"host": HIT}
        flush(server)
        server.call("/generate", ASKED | {"input_ids": OTHER})
        assert sources(check(server.call("/generate", ASKED), oracle_of("v3"))) == {"storage": HIT}


def test_a_decode_server_gives_the_prompt_s_too(checkpoint, oracle_of):
    with Pair("--model-path", checkpoint("v3").folder, *EXACT, *RECORDS.split()) as pair:
        pair.start_both("--pp-size 2", "--disaggregation-decode-enable-radix-cache")
        for _ in range(2):
            check(pair.call(ASKED)[1], oracle_of("v3"))


def test_starts_streams_openai_s_routes_and_prompts_alone(checkpoint, oracle_of):
    oracle = oracle_of("v3")
    with serve(checkpoint("v3").folder, RECORDS) as server:
        for start in [17, len(PROMPT)]:
            asked = ASKED | {"routed_experts_start_len": start}
            check(server.call("/generate", asked), oracle, start=start)
        too_far = server.call("/generate", ASKED | {"routed_experts_start_len": 301}, 400)
        assert too_far["param"] == "routed_experts_start_len"
        check(server.call("/generate", ASKED | {"sampling_params": {"max_new_tokens": 0}}), oracle)
        *earlier, last = server.stream("/generate", ASKED)
        check(last, oracle)
        assert not any("routed_experts" in event["meta_info"] for event in earlier)

        asked = {"prompt": PROMPT, "max_tokens": 5, "seed": 1, "return_routed_experts": True}
        whole = server.call("/v1/completions", asked | {"return_token_ids": True})
        expected = oracle(PROMPT + whole["choices"][0]["token_ids"])
        assert_routes(whole["sglext"]["routed_experts"], expected)
        assert server.stream("/v1/completions", asked)[-1]["sglext"] == whole["sglext"]


@pytest.mark.parametrize("event", ["retract", "abort", "lost worker"])
def test_an_interrupted_request_has_one_row_for_each_position(checkpoint, event):
    flags = f"{RECORDS} {OPEN} --context-length 4096"
    sampling = SAMPLING | {"max_new_tokens": 3000, "stream_interval": 500}
    asked = ASKED | {"input_ids": PROMPT[:20], "sampling_params": sampling, "stream": True}
    with (
        serve(checkpoint("v3").folder, flags) as one,
        serve(checkpoint("v3").folder, flags) as two,
        Router("--worker-urls", one.url, two.url, OPEN) as router,
        router.open("/generate", asked) as stream,
    ):
        stream.readline()
        if event == "lost worker":
            busy, other = sorted([one, two], key=lambda w: -w.call("/get_load")[0]["num_reqs"])
            busy.stop()
        else:
            pause(router, event)
            go_on(router)
            other = one
        last = json.loads(stream.read().decode().split("\n\n")[-3].split("data: ")[1])
        tokens = last["output_ids"]
        assert (len(tokens) < 3000) == (event == "abort")
        assert last["meta_info"]["total_retractions"] == (event == "retract")
        # In deterministic mode, the same tokens as a prompt go the same way.
        again = ASKED | {
            "input_ids": PROMPT[:20] + tokens,
            "sampling_params": {"max_new_tokens": 0},
        }
        expected = other.call("/generate", again)["meta_info"]["routed_experts"]
        assert last["meta_info"]["routed_experts"] == expected


def test_the_field_needs_the_flag_and_the_flag_needs_experts(checkpoint, tmp_path):
    with tiny_server(tmp_path) as server:
        assert "--enable-return-routed-experts" in server.call("/generate", ASKED, 400)["message"]
    result = run("plan", checkpoint("llama").folder, "--device", "cpu", *RECORDS.split())
    assert (result.returncode, "no experts to return" in result.stderr) == (2, True)
