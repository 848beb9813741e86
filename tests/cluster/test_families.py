"""What a family adds holds in every way of serving it."""

import itertools
import json
import random

import pytest
from breadth import TEST_ALL
from pairs import Pair
from safetensors.torch import load_file
from scripted_model import TEMPLATE, write_tokenizer
from shoal_process import Server
from small_checkpoints import load_oracle, save

FAMILIES = ["kimi_k25", "minimax_m2"]
LAYOUTS = [("kimi_k25", "--tp 2"), ("minimax_m2", "--tp 4")]  # Two sums add alike in any order.
if TEST_ALL:
    LAYOUTS += itertools.product(
        FAMILIES, ["", "--tp 4 --attn-dp-size 2 --ep 2 --moe-dense-tp-size 1"]
    )
DRAW = random.Random(0)
COMMON = [DRAW.randrange(509) for _ in range(70)]
PROMPTS = [COMMON[:n] + [DRAW.randrange(509) for _ in range(n)] for n in [1, 20, 70]]
FEW_TOKENS = {"5": 12, "6": 12, "7": 11}  # So the text repeats, and some drafts are right.
SAMPLING = {"sampling_seed": 1, "max_new_tokens": 24, "ignore_eos": True, "logit_bias": FEW_TOKENS}
SCORED = {"sampling_params": SAMPLING, "return_logprob": True, "top_logprobs_num": 2}
EXACT = ["--enable-deterministic-inference", "--max-total-tokens", 2048, "--context-length", 256]
CRAMPED = "--chunked-prefill-size 42 --page-size 7"
DRAFTS = "--speculative-algorithm NGRAM --disable-adaptive-speculation"
WHOLE_SUMS = "--tp 2 --attn-dp-size 2 --moe-dense-tp-size 1 --moe-a2a-backend deepep"
TOGETHER = SCORED | {"input_ids": PROMPTS}


def serve(folder, flags=""):
    return Server(folder, "--skip-tokenizer-init", "--cpu-threads", 1, *EXACT, *flags.split())


def bits(replies):
    keys = ["output_token_logprobs", "output_top_logprobs"]
    return [[reply["meta_info"][key] for key in keys] for reply in replies]


def total(replies, key):
    return sum(reply["meta_info"].get(key, 0) for reply in replies)


def each_alone(folder, flags=""):
    with serve(folder, flags + " --disable-radix-cache") as server:
        return bits(server.call("/generate", SCORED | {"input_ids": ids}) for ids in PROMPTS)


@pytest.mark.parametrize(("family", "layout"), LAYOUTS)
def test_batch_chunks_cache_and_drafts_change_no_bit(checkpoint, family, layout):
    folder = checkpoint(family).folder
    with serve(folder, f"{layout} {CRAMPED} {DRAFTS}") as server:
        first, again = (server.call("/generate", TOGETHER) for _ in range(2))
    assert bits(first) == bits(again) == each_alone(folder, layout)
    assert total(again, "cached_tokens") > total(first, "cached_tokens")
    assert 0 < total(first, "spec_num_correct_drafts") < total(first, "spec_num_proposed_drafts")


@pytest.mark.parametrize("family", FAMILIES)
def test_prefill_and_decode_apart_on_several_ranks_give_one_ranks_bits(checkpoint, family):
    folder = checkpoint(family).folder
    with Pair("--model-path", folder, *EXACT) as pair:
        _, replies = pair.start_both(f"{WHOLE_SUMS} {CRAMPED}", f"{WHOLE_SUMS} {CRAMPED}").call(
            TOGETHER
        )
    assert bits(replies) == each_alone(folder)


def test_kimis_tensors_load_under_each_of_their_names(checkpoint, tmp_path):
    model = checkpoint("kimi_k25")
    config = json.loads((model.folder / "config.json").read_text())
    tensors = {}
    for file in model.folder.glob("*.safetensors"):
        tensors |= load_file(file)
    expected = each_alone(model.folder)
    for prefix, head in [("model.language_model.", ""), ("language_model.", "language_model.")]:
        renamed = {
            name.replace("language_model.lm_", head + "lm_").replace(
                "language_model.model.", prefix
            ): value
            for name, value in tensors.items()
        }
        # A quantizer may list each module that it leaves, under the name that it knows.
        left = [name.removesuffix(".weight") for name in renamed if name.endswith(".weight")]
        listed = config["text_config"]["quantization_config"] | {"ignore": left}
        save(tmp_path / prefix, config | {"quantization_config": listed}, renamed)
        assert each_alone(tmp_path / prefix) == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_what_transformers_saves_agrees_with_it(checkpoint, tmp_path, family):
    model = checkpoint(family)
    load_oracle(tmp_path / "oracle", model.weights).save_pretrained(tmp_path)
    with Server(tmp_path, "--skip-tokenizer-init", device="reference") as server:
        reply = server.generate(
            COMMON, {"max_new_tokens": 0}, return_logprob=True, logprob_start_len=0
        )
    scores = [value for value, *_ in reply["meta_info"]["input_token_logprobs"][1:]]
    assert scores == pytest.approx(model.logprobs(tuple(COMMON)), abs=0.001)


def test_kimis_vision_tower_is_not_read_and_media_is_refused(checkpoint, tmp_path):
    model = checkpoint("kimi_k25")
    text = {
        key: value for key, value in model.weights.config.items() if key != "quantization_config"
    }
    save(tmp_path, text, model.weights)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    index["weight_map"]["mm_projector.proj.0.weight"] = "absent.safetensors"
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    write_tokenizer(tmp_path, chat_template=TEMPLATE)
    with Server(tmp_path) as server:
        assert server.call("/model_info")["has_image_understanding"] is False
        for kind in ["image_url", "video_url"]:
            parts = [{"type": "text", "text": "Look:"}, {"type": kind, kind: {"url": "data:,"}}]
            body = {"messages": [{"role": "user", "content": parts}]}
            refusal = str(server.call("/v1/chat/completions", body, status=400))
            assert f"messages[0].content[1].type is {kind}, and only text is served" in refusal
        body = {"text": "Look:", "image_data": "data:,"}
        assert "only text is served" in str(server.call("/generate", body, status=400))
