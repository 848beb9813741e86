"""Checkpoints in FP4, in FP8's other forms and in mixtures, and rounding to FP8 at load."""

import json
import re
from functools import partial
from typing import NamedTuple

import float_checkpoints as written
import pytest
import torch
from breadth import TEST_ALL
from damage import spoil
from full_size_configs import MODELS
from gpus import skip_without_a_gpu
from instruction_sets import EVERY_CPU, FASTEST_CPU
from prompt_errors import errors, worst_cpu_median
from shoal_process import Server, run, write_config
from small_checkpoints import Weights, save, write_checkpoint
from small_configs import FAMILIES, FP8

TP = "--tp 2 --moe-dense-tp-size 1"
EP = TP + " --ep 2 --attn-dp-size 2"
PROJECTIONS = r"(?<!weights)_proj|\.wq_b|\.wk"
EXPERTS = r"\.experts\."
NOT_IN_V32_NVFP4 = ["indexer*", "kv_a_proj_with_mqa", "kv_b_proj", "q_a_proj", "q_b_proj"]


def nvfp4_file(layers):
    """As NVIDIA publishes DeepSeek-V3.2."""
    kept = [f"model.layers.{n}.self_attn.{end}" for n in range(layers) for end in NOT_IN_V32_NVFP4]
    keys = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16}
    return {"quantization": keys | {"exclude_modules": ["lm_head", *kept, "model.layers.61*"]}}


W4AFP8_FILE = {"quantization": {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": None}}


class Scheme(NamedTuple):
    family: str
    writers: dict  # A matrix has the first whose pattern is in its name.
    flag: str
    layout: str
    config: dict | None = None
    side_file: dict | None = None


def of_library(family, preset, flag, layout, kept="lm_head"):
    config = {"quantization_config": written.description(preset, ["lm_head", f"re:.*{kept}"])}
    writers = {kept: None, PROJECTIONS: partial(written.compressed, preset)}
    return Scheme(family, writers, flag, layout, config)


SCHEMES = {
    "V3.2 in NVFP4": Scheme(
        "v32",
        {r"o_proj|mlp\..*_proj": written.modelopt_nvfp4},
        "modelopt_fp4",
        TP,
        side_file=nvfp4_file(3),
    ),
    "R1 in W4AFP8": Scheme(
        "v3",
        {EXPERTS: written.trtllm_int4, PROJECTIONS: written.block_fp8},
        "w4afp8",
        EP,
        side_file=W4AFP8_FILE,
    ),
    "MXFP4 beside FP8": Scheme(
        "v3",
        {EXPERTS: written.deepseek_mxfp4, PROJECTIONS: written.deepseek_fp8},
        "fp8",
        EP,
        FP8 | {"expert_dtype": "fp4"},
    ),
    # Its exception shares a matrix with q_a_proj.
    "MXFP4": of_library("v3", "MXFP4A16", "mxfp4", TP, "kv_a_proj_with_mqa"),
    "NVFP4": of_library("qwen3_moe", "NVFP4A16", "compressed-tensors", TP),
    "FP8 channels": of_library("v3", "FP8_DYNAMIC", "w8a8_fp8", TP),
    "FP8 tensors": of_library("v3", "FP8", "compressed-tensors", TP),
    "FP8 blocks": of_library("v3", "FP8_BLOCK", "compressed-tensors", EP),
    "ModelOpt's FP8": Scheme(
        "qwen2",
        {PROJECTIONS: written.modelopt_fp8},
        "modelopt",
        TP,
        {"quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8"}},
    ),
    "W4AFP8 in config.json": Scheme(
        "kimi_k2_fp8",
        {EXPERTS: written.trtllm_int4, PROJECTIONS: written.block_fp8},
        "w4afp8",
        EP,
        {"quantization_config": {"quant_method": "w4afp8"}},
    ),
}
QUICK = ["V3.2 in NVFP4", "R1 in W4AFP8", "MXFP4"]


def write(folder, name, layers=2):
    """Writes the checkpoint, and gives the values that it stands for."""
    scheme = SCHEMES[name]
    weights = Weights(FAMILIES[scheme.family] | {"num_hidden_layers": layers})
    stored = dict(weights)
    for tensor in [tensor for tensor in weights if tensor.endswith("weight")]:
        writers = (write for pattern, write in scheme.writers.items() if re.search(pattern, tensor))
        if writer := next(writers, None):
            parts, weights[tensor] = writer(stored.pop(tensor))
            stored |= {tensor.removesuffix("weight") + part: parts[part] for part in parts}
    save(folder, weights.config | (scheme.config or {}), stored)
    if scheme.side_file:
        (folder / "hf_quant_config.json").write_text(json.dumps(scheme.side_file))
    return weights


@pytest.mark.parametrize("name", SCHEMES if TEST_ALL else QUICK)
def test_a_checkpoint_agrees_with_transformers_on_its_decoded_weights(tmp_path, name):
    weights, scheme = write(tmp_path, name), SCHEMES[name]
    flags = [*scheme.layout.split(), "--ranks-in-process", "--quantization", scheme.flag]
    # The conformance suite covers every format's kernels on every instruction set.
    cpus = EVERY_CPU if TEST_ALL else [FASTEST_CPU]
    exact, *rounded = errors(tmp_path, weights, *flags, devices=["reference", *cpus])
    assert exact.max() < 0.001
    assert max(each.median() for each in rounded) < 0.05


@pytest.mark.parametrize("name", SCHEMES)
def test_a_checkpoint_agrees_with_transformers_on_cuda(tmp_path, name):
    """The bounds are those of test_small_checkpoints.py. FP8 weights take FP8 inputs there."""
    skip_without_a_gpu()
    flags = ["--max-total-tokens", 4096]
    bound = 0.15 if "FP8" in name else 0.05
    assert errors(tmp_path, write(tmp_path, name), *flags, devices=["cuda"]).median() < bound


@pytest.mark.parametrize("family", ["v3", "qwen3"][: None if TEST_ALL else 1])
def test_fp8_at_load_rounds_every_projection_but_the_head(tmp_path, family):
    weights = write_checkpoint(tmp_path, family)
    for name in filter(re.compile(PROJECTIONS).search, weights):
        *_, weights[name] = written.rounded_blocks(weights[name], lambda most: most / 448)
    flags = ["--quantization", "fp8"]
    assert errors(tmp_path, weights, *flags).max() < 0.001
    if TEST_ALL:
        assert worst_cpu_median(tmp_path, weights, *flags) < 0.05


def refusal(folder, *flags):
    result = run("serve", folder, "--device", "cpu", "--port", 0, "--skip-tokenizer-init", *flags)
    assert result.returncode == 2
    return result.stderr


AT = "model.layers.0.self_attn.o_proj.weight"


@pytest.mark.parametrize(
    ("name", "tensor", "value", "cause"),
    [
        ("NVFP4", "_scale", -1, "holds a negative scale"),
        ("NVFP4", "_global_scale", 0, "holds a NaN or an infinity"),
        ("NVFP4", "_scale", torch.nan, "holds a NaN"),
        ("MXFP4", "_scale", 255, "holds a NaN"),
    ][: None if TEST_ALL else 1],
)
def test_a_damaged_scale_is_refused_by_name(tmp_path, name, tensor, value, cause):
    write(tmp_path, name, layers=1)
    spoil(tmp_path, AT + tensor, value)
    assert f"{AT}{tensor} {cause}" in refusal(tmp_path)


def test_fp8_at_load_refuses_an_infinity_by_name(tmp_path):
    write_checkpoint(tmp_path, "qwen3")
    spoil(tmp_path, AT, torch.inf)
    assert f"{AT} holds a NaN or an infinity" in refusal(tmp_path, "--quantization", "fp8")


def config_only(folder, config, side_file):
    write_config(folder, config)
    if side_file:
        (folder / "hf_quant_config.json").write_text(json.dumps(side_file))
    return folder


@pytest.mark.parametrize("name", SCHEMES if TEST_ALL else QUICK[:2])
def test_dummy_weights_serve(tmp_path, name):
    scheme = SCHEMES[name]
    config_only(tmp_path, FAMILIES[scheme.family] | (scheme.config or {}), scheme.side_file)
    with Server(tmp_path, "--load-format", "dummy", "--skip-tokenizer-init") as server:
        reply = server.generate([5, 6, 7], {"max_new_tokens": 8, "ignore_eos": True})
    assert len(set(reply["output_ids"])) > 1


def test_nvfp4_plans_at_four_and_a_half_bits(tmp_path):
    config = {key: value for key, value in MODELS["v32"].items() if key != "quantization_config"}

    def weight_bytes(side_file):
        folder = config_only(tmp_path, config, side_file)
        flags = "--device cpu --json --json-model-override-args"
        result = run("plan", folder, *flags.split(), '{"num_hidden_layers": 1}')
        return json.loads(result.stdout)["bytes_per_rank"]["weights"]

    quantised = 7168 * (3 * 18432 + 128 * 128)  # The FFN and o_proj.
    saved = weight_bytes(None) - weight_bytes(nvfp4_file(61))
    assert saved == pytest.approx(quantised * (16 - 4.5) / 8, rel=1e-4)


def modelopt(**keys):
    return {"quant_method": "modelopt", "quant_algo": "NVFP4"} | keys


@pytest.mark.parametrize(
    ("description", "flags", "cause"),
    [
        (modelopt(), "--quantization fp8", "the checkpoint is NVFP4 (modelopt_fp4)"),
        (modelopt(), "--tp 16 --attn-dp-size 16 --ep 1", "whole NVFP4 blocks of 16"),
        (modelopt(group_size=32), "", "only 16 is supported"),
        (modelopt(quant_algo="NVFP4_AWQ"), "", "only NVFP4, "),
        (
            modelopt(quant_algo="MIXED_PRECISION", quantized_layers={"a": {"quant_algo": "NVFP4"}}),
            "",
            "the only mixture that is supported is W4AFP8",
        ),
        (FP8["quantization_config"], "--quantization w4afp8", "the checkpoint is FP8 (fp8)"),
        (written.description("MXFP8"), "", "FP8 must have tensor, channel or block"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, description, flags, cause):
    write_config(tmp_path, FAMILIES["v3"] | {"quantization_config": description})
    result = run("plan", tmp_path, "--device", "cpu", *flags.split())
    assert (result.returncode, cause in result.stderr) == (2, True), result.stderr
