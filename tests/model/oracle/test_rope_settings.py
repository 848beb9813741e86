"""RoPE's settings, however they are spelt and overridden, against transformers."""

import json
import math
from pathlib import Path
from typing import Any

import pytest
import torch
from shoal_process import Server, write_config
from small_checkpoints import Weights, load_oracle, oracle_logprobs, save
from small_configs import FAMILIES

Json = dict[str, Any]
THETA = {"rope_theta": 500_000}
LENGTH = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, LENGTH: 64}
OLD_YARN = {"type": "yarn", "factor": 4.0, LENGTH: 64}
PLAIN = {"rope_parameters": THETA | {"rope_type": "default"}}
BASE = {key: value for key, value in FAMILIES["qwen2"].items() if "rope" not in key}
BASE |= {"num_hidden_layers": 1}


@pytest.mark.parametrize(
    ("config", "overrides", "meant"),
    [
        (PLAIN, {"rope_parameters": YARN}, {"rope_scaling": YARN}),
        (PLAIN, {"rope_scaling": OLD_YARN}, {"rope_scaling": YARN}),
        (
            THETA | {"rope_scaling": OLD_YARN},
            {"rope_parameters": {"factor": 16.0}},
            {"rope_scaling": YARN | {"factor": 16.0}},
        ),
        ({"rope_parameters": THETA | YARN}, {"rope_scaling": None}, {}),
        (THETA | {"rope_scaling": YARN, LENGTH: 512}, {}, {"rope_scaling": YARN, LENGTH: 512}),
        (
            THETA | {"rope_scaling": YARN | {"attn_factor": 0.8}},
            {},
            {"rope_scaling": YARN | {"attention_factor": 0.8 * (1 + 0.1 * math.log(4))}},
        ),
    ],
    ids=["theta stays", "older spelling", "one key", "off", "top-level length", "attn_factor"],
)
def test_rope_agrees(tmp_path: Path, config: Json, overrides: Json, meant: Json) -> None:
    weights = Weights(BASE | THETA | json.loads(json.dumps(meant)))
    tokens = [(7 * i * i + i) % 509 for i in range(100)]
    expected = oracle_logprobs(load_oracle(tmp_path / "oracle", weights), tokens)
    save(tmp_path, BASE, weights)
    flags = ["--skip-tokenizer-init", "--json-model-override-args", json.dumps(overrides)]
    with Server(write_config(tmp_path, BASE | config), *flags, device="reference") as server:
        reply = server.generate(
            tokens, {"max_new_tokens": 0}, return_logprob=True, logprob_start_len=0
        )
    found = torch.tensor([entry[0] for entry in reply["meta_info"]["input_token_logprobs"][1:]])
    assert (found - expected[range(99), tokens[1:]]).abs().max() < 0.001
