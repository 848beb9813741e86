"""The forms in which DeepSeek-V4 is published, converted and saved, and those that are wrong."""

import json
import random

import pytest
import torch
from shoal_process import Server, run, write_config
from small_checkpoints import Weights, load_oracle, oracle_logprobs, save
from small_configs import FAMILIES
from v4_checkpoints import quantized

V4 = FAMILIES["v4_fp8"] | {
    "num_hidden_layers": 2,
    "compress_ratios": [128, 4, 0],
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "index_topk": 8,
}
PROMPT = random.Random(0).choices(range(509), k=140)
DRAFTS = ["--speculative-algorithm", "EAGLE"]


def scores(folder, *flags):
    with Server(folder, "--skip-tokenizer-init", *flags, device="reference") as server:
        reply = server.generate(
            PROMPT, {"max_new_tokens": 0}, return_logprob=True, logprob_start_len=0
        )
    return [value for value, *_ in reply["meta_info"]["input_token_logprobs"][1:]]


def expected(oracle):
    logprobs = oracle_logprobs(oracle, PROMPT)[range(len(PROMPT) - 1), PROMPT[1:]]
    return pytest.approx(logprobs.tolist(), abs=0.001)


def refusal(folder, *flags):
    result = run("serve", "--model-path", folder, "--skip-tokenizer-init", "--port", 0, *flags)
    assert result.returncode != 0
    return result.stderr


def widen_output_groups(stored, values):
    for name in [name for name in stored if name.endswith("wo_a.weight")]:
        stored[name] = values[name].bfloat16()
        del stored[name.removesuffix("weight") + "scale"]


def test_nvidias_conversion_has_nvfp4_experts_but_for_the_mtp_layers(tmp_path):
    added = {"moe_quant_algo": "NVFP4", "ignore": ["*.attn.*", "head", "mtp.*"]}
    config = V4 | {"quantization_config": V4["quantization_config"] | added}
    weights = Weights(config | {"num_nextn_predict_layers": 1})
    save(tmp_path / "nvfp4", weights.config, quantized(weights))
    served = scores(tmp_path / "nvfp4", *DRAFTS, "--quantization", "modelopt_fp4")
    assert served == expected(load_oracle(tmp_path / "oracle", weights))


def test_an_all_fp8_conversion_may_store_the_output_groups_as_bf16(tmp_path):
    weights = Weights(V4 | {"expert_dtype": None})
    stored = quantized(weights)
    widen_output_groups(stored, weights)
    save(tmp_path / "fp8", weights.config, stored)
    assert scores(tmp_path / "fp8") == expected(load_oracle(tmp_path / "oracle", weights))


def test_output_groups_that_fp8_would_change_are_refused_with_a_remedy_that_works(tmp_path):
    weights = Weights(V4)
    exact = {name: value for name, value in weights.items() if "wo_a" in name}
    stored = quantized(weights)
    widen_output_groups(stored, exact)
    save(tmp_path / "mixed", V4, stored)
    assert "wo_a.weight is BF16, with values that FP8 cannot hold" in refusal(tmp_path / "mixed")
    listed = V4["quantization_config"] | {"ignored_layers": ["wo_a"]}
    write_config(tmp_path / "mixed", V4 | {"quantization_config": listed})
    weights.update(exact)
    assert scores(tmp_path / "mixed") == expected(load_oracle(tmp_path / "oracle", weights))


def test_what_transformers_saves_loads_whether_it_was_read_or_made_there(tmp_path):
    read = load_oracle(tmp_path / "oracle", Weights(V4))
    made = type(read)(read.config)
    made.load_state_dict(read.state_dict())
    for name, model in [("read", read), ("made", made)]:
        model.save_pretrained(tmp_path / name)
        assert (
            "compress"
            in json.loads((tmp_path / name / "config.json").read_text())["rope_parameters"]
        )
        assert scores(tmp_path / name) == expected(read)
    same = json.dumps(
        {"rope_parameters": {"compress": {"factor": 40}}, "num_nextn_predict_layers": 1}
    )
    said = refusal(tmp_path / "made", *DRAFTS, "--json-model-override-args", same)
    assert "has no tensor mtp.0.enorm.weight\n       drop --speculative-algorithm" in said


@pytest.mark.parametrize(("stored", "listed"), [("fp4", None), ("fp8", "fp4")])
def test_a_wrong_expert_dtype_is_named_with_the_right_one(tmp_path, stored, listed):
    tensors = quantized(Weights(V4 | {"expert_dtype": stored}))
    unsigned = {name: x.view(torch.uint8) for name, x in tensors.items() if x.dtype == torch.int8}
    save(tmp_path, V4 | {"expert_dtype": listed}, tensors | unsigned)
    override = json.dumps({"expert_dtype": stored})
    assert f"add --json-model-override-args '{override}'" in refusal(tmp_path)
    assert len(scores(tmp_path, "--json-model-override-args", override)) == len(PROMPT) - 1


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (
            lambda ids: ids.index_fill(0, torch.tensor(7), 4),
            "holds the id 4, and config.json allows 0 to 3",
        ),
        (lambda ids: ids.int() - 1, "holds the id -1"),
        (lambda ids: ids.bfloat16(), "tid2eid is BF16, but its ids must be I32 or I64"),
    ],
)
def test_a_table_of_experts_is_checked(tmp_path, table, message):
    stored = quantized(Weights(V4))
    stored["layers.0.ffn.gate.tid2eid"] = table(stored["layers.0.ffn.gate.tid2eid"])
    save(tmp_path, V4, stored)
    assert message in refusal(tmp_path)
