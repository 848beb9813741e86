"""One run tells all that is wrong with a launch command, the model's part first."""

import re
import shlex

import pytest
from full_size_configs import MODELS, R1
from shoal_process import TINY_CONFIG, run, write_config

CONFIGS = MODELS | {
    "new": R1 | {"model_type": "newer", "quantization_config": {"quant_method": "awq"}},
    "tiny": TINY_CONFIG,
}
DRAFTS = "--speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4"


@pytest.fixture
def causes(tmp_path):
    def call(model, flags, command="plan"):
        result = run(command, write_config(tmp_path, CONFIGS[model]), *shlex.split(flags))
        found = re.findall(r"^(?:error:| +also,) (.*)", result.stderr, re.MULTILINE)
        assert (result.returncode, result.stdout == "") == ((2, True) if found else (0, False))
        return found

    return call


def check(found, expected):
    assert len(found) == len(expected), found
    for cause, words in zip(found, expected, strict=True):
        assert words in cause


@pytest.mark.parametrize(
    ("model", "flags", "expected"),
    [
        (
            "v32",
            f"""--gpu h200 --tp 8 --attn-dp-size 8 --moe-a2a-backend deepep_v2 {DRAFTS}
            --speculative-algorithm EAGLE --mem-fraction-static 0.85 --chunked-prefill-size 32768
            --max-running-requests 256 --context-length 128K --tool-call-parser auto""",
            [],
        ),
        (
            "v32",
            """--gpu h20-141g --tp 8 --ep 8 --kv-cache-dtype fp8_e4m3 --quantization awq
            --enable-hierarchical-cache --hicache-ratio 2 --schedule-policy lpm""",
            ["awq is not supported: that weight format"],
        ),
        (
            "v32",
            """--gpu h100 --nnodes 2 --node-rank 0 --dist-init-addr 127.0.0.1:20000 --tp-size 8
            --moe-dp-size 2 --dense-dwdp-size 2 --page-size 64""",
            ["never grows", "fetches none", "without the refused flags, the model"],
        ),
        (
            "v32",
            """--gpu h200 --tp 8 --kt-weight-path x --kt-enable-dynamic-expert-update
            --kt-gpu-prefill-token-threshold 1024""",
            ["--kt-weight-path x is refused"],
        ),
        (
            "new",
            """--gpu b200 --tp 4 --speculative-algorithm DFLASH --speculative-dflash-block-size 5
            --enable-decoder-swa-bounded-replay --reasoning-parser gemma4""",
            [
                '"newer", but that family',
                '"awq"',
                "gemma4 is not supported: that family",
                "DFLASH is not supported: that drafter",
                "b200",
            ],
        ),
    ],
    ids=["plans", "weight format", "parallelism", "offloading", "family, drafter and card"],
)
def test_a_current_launch_command_plans_or_names_what_is_not_built(causes, model, flags, expected):
    check(causes(model, flags), expected)


@pytest.mark.parametrize("command", ["plan --gpu h200", "serve --port 0"])
def test_the_model_comes_before_flags_the_layout_and_limits(causes, command):
    name, own = command.split(" ", 1)
    flags = """--context-length 1M --speculative-algorithm NEXTN --tp 8 --ep 3 --enable-watermark
        --quantization compressed-tensors --dtype half"""
    check(
        causes("k2", f"{own} {flags}", name),
        ["the checkpoint is", "--dtype half", "watermark", "3 expert groups", "MTP", "1000000"],
    )


def test_the_fit_is_checked_without_a_refused_limit(causes):
    found = causes("r1", "--gpu h200 --tp 2 --context-length 1M --chat-template /no/such.jinja")
    check(found, ["/no/such.jinja", "--context-length 1000000", "does not fit"])


def test_a_misread_word_has_no_echo_and_shows_no_value(causes):
    found = causes(
        "r1", "--gpu h200 --tpp 8 --api-kye sesame --nnodes two --node-rank 1 --dwdp-size 2"
    )
    check(found, ["--tpp", "--api-kye", '--nnodes is "two"', "never grows"])
    assert "sesame" not in str(found)


@pytest.mark.parametrize(
    ("files", "flags", "expected"),
    [
        ({}, "--tokenizer-path {folder}", []),
        ({"t.jinja": "{{ messages[0].content }}"}, "--chat-template {folder}/t.jinja", []),
        ({"t.jinja": "{% if %}"}, "--chat-template {folder}/t.jinja", ["t.jinja"]),
        ({"tokenizer.json": "{"}, "", ["tokenizer.json"]),
        ({"model.safetensors": ""}, "", ["neither tokenizer.json"]),
        ({"model.safetensors": ""}, "--skip-tokenizer-init", []),
        ({}, "--tokenizer-path {folder}/gone", ["there is no folder"]),
        ({}, "--ssl-certfile {folder}/gone.pem", ["gone.pem"]),
    ],
)
def test_plan_reads_the_files_that_serve_would(causes, tmp_path, files, flags, expected):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    check(causes("tiny", "--device cpu " + flags.format(folder=tmp_path)), expected)
