"""Each key of a model's files that changes the arithmetic is applied or refused."""

import json
from pathlib import Path
from typing import Any

import pytest
from shoal_process import TINY_CONFIG, run, write_config

Json = dict[str, Any]
YARN = {"rope_type": "yarn", "factor": 4}
MINIMAX = {"model_type": "minimax_m2", "head_dim": 8, "num_local_experts": 4}


def plan(folder: Path, config: Json, overrides: Json) -> tuple[int, str]:
    flags = ["--device", "cpu", "--json", "--json-model-override-args", json.dumps(overrides)]
    result = run("plan", "--model-path", write_config(folder, TINY_CONFIG | config), *flags)
    if result.returncode != 0:
        return result.returncode, result.stderr
    return 0, str(json.loads(result.stdout)["bytes_per_rank"]["weights"])


@pytest.mark.parametrize(
    ("config", "overrides", "words"),
    [
        ({}, {"num_hiden_layers": 1}, "did you mean num_hidden_layers?"),
        ({"model_type": "qwen4_exp"}, {}, "Qwen3.8-Flash-Next is not supported"),
        ({"model_type": "minimax_m3_vl"}, {}, "MiniMax-M3 is not supported"),
        ({"model_type": "kimi_k3", "dsa_config": {}}, {}, "Kimi-K3.1"),
        ({"model_type": "kimi_k3", "linear_attn_config": {}}, {}, "needs a bound"),
        ({"model_type": "qwen3_5", "linear_conv_kernel_dim": 3}, {}, "only 4 is supported"),
        ({"model_type": "qwen3_5", "layer_types": ["linear_attention"]}, {}, "cover 2 layers"),
        ({}, {"rope_paramters": YARN}, "did you mean rope_parameters?"),
        ({}, {"text_config": {"rope_scaling": YARN}}, '"text_config"'),
        ({}, {"index_topk": 8}, "a deepseek_v3 model does not read"),
        ({}, {"rope_scaling": YARN | {"beta_fats": 8}}, "did you mean beta_fast?"),
        (
            {"rope_parameters": {"rope_type": "default"}},
            {"rope_scaling": {"factor": 4}},
            "needs one",
        ),
        ({"rope_scaling": YARN | {"long_factor": [1, 1, 2]}}, {}, "long_factor"),
        ({"rope_scaling": YARN | {"extrapolation_factor": 0.5}}, {}, "extrapolation_factor"),
        ({"partial_rotary_factor": 0.5}, {"rope_scaling": None}, "partial_rotary_factor"),
        (MINIMAX, {"rotary_dim": 3}, "an even number of a head's 8"),
        (MINIMAX, {"partial_rotary_factor": 1.5}, "an even number of a head's 8"),
        (MINIMAX | {"partial_rotary_factor": 0.5}, {"rotary_dim": 2}, "makes it 4"),
        (MINIMAX, {"qk_norm_type": "per_head"}, "only per_layer"),
        (MINIMAX, {"use_routing_bias": False}, "use_routing_bias"),
        (MINIMAX, {"shared_intermediate_size": 16}, "shared_intermediate_size"),
        (MINIMAX, {"attn_type_list": [1, 0]}, "only full attention"),
        ({"swiglu_limit": 10.0}, {}, "swiglu_limit"),
        ({"llama_4_scaling": {"beta": 0.1}}, {}, "llama_4_scaling"),
        ({"is_causal": False}, {}, "is_causal"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, {}, "sliding_attention"),
        ({"mlp_layer_types": ["dense"]}, {}, "mlp_layer_types"),
        ({"compression_config": {"quant_method": "awq"}}, {}, "quant_method"),
    ],
)
def test_a_key_that_would_be_ignored_is_refused(
    tmp_path: Path, config: Json, overrides: Json, words: str
) -> None:
    code, error = plan(tmp_path, config, overrides)
    assert (code, words in error) == (2, True), error


def test_a_list_of_layers_counts_unless_an_override_says_otherwise(tmp_path: Path) -> None:
    listed = {"mlp_layer_types": ["sparse", "sparse"]}
    usual, all_sparse = plan(tmp_path, {}, {}), plan(tmp_path, {"first_k_dense_replace": 0}, {})
    assert usual != all_sparse
    assert plan(tmp_path, listed, {}) == all_sparse
    assert plan(tmp_path, listed, {"first_k_dense_replace": 1}) == usual


def test_a_refused_key_can_be_overridden(tmp_path: Path) -> None:
    assert (
        plan(tmp_path, {"swiglu_limit": 10}, {"swiglu_limit": None, "torch_dtype": "float16"})[0]
        == 0
    )


@pytest.mark.parametrize(
    ("name", "contents", "code"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4_AWQ"}}, 2),
        ("hf_quant_config.json", {"quantization": {"kv_cache_quant_algo": "FP8"}}, 0),
        ("quantize_config.json", {"bits": 4}, 2),
    ],
)
def test_a_format_named_beside_the_config_is_refused(
    tmp_path: Path, name: str, contents: Json, code: int
) -> None:
    (tmp_path / name).write_text(json.dumps(contents))
    found, text = plan(tmp_path, {}, {})
    assert (found, name in text) == (code, code != 0)


def test_flags_that_would_read_other_files_are_refused(tmp_path: Path) -> None:
    command = ["plan", "--model-path", write_config(tmp_path, TINY_CONFIG), "--device", "cpu"]
    for flag in ["--tokenizer-mode", "--model-config-parser"]:
        assert run(*command, flag, "auto").returncode == 0
        assert f"{flag} mistral is refused" in run(*command, flag, "mistral").stderr


def plan_wrapped(folder: Path, wrapper: Json, overrides: Json) -> tuple[int, str]:
    wrapper = {"model_type": "kimi_k25", "text_config": TINY_CONFIG} | wrapper
    return plan(folder, dict.fromkeys(TINY_CONFIG) | wrapper, overrides)


def test_a_wrapped_text_model_is_read_and_overridden_key_by_key(tmp_path: Path) -> None:
    cut, tied = {"num_hidden_layers": 1}, {"tie_word_embeddings": True}
    assert plan_wrapped(tmp_path, {"hidden_size": 8}, {}) == plan(tmp_path, {}, {})
    assert plan_wrapped(tmp_path, {}, cut) == plan(tmp_path, cut, {}) != plan(tmp_path, {}, {})
    assert plan_wrapped(tmp_path, {}, {"text_config": cut}) == plan(tmp_path, cut, {})
    untied = {"text_config": TINY_CONFIG | {"tie_word_embeddings": False}}
    assert plan_wrapped(tmp_path, untied | tied, {}) == plan(tmp_path, tied, {})


@pytest.mark.parametrize(
    ("wrapper", "overrides", "words"),
    [
        ({"text_config": [1]}, {}, "must be an object"),
        ({"text_config": TINY_CONFIG | {"index_topk": 8}}, {}, "no sparse attention"),
        ({}, {"text_config": {"num_hiden_layers": 1}}, "did you mean num_hidden_layers?"),
    ],
)
def test_a_wrapper_of_something_else_is_refused(
    tmp_path: Path, wrapper: Json, overrides: Json, words: str
) -> None:
    code, error = plan_wrapped(tmp_path, wrapper, overrides)
    assert (code, words in error) == (2, True), error
