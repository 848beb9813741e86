import contextlib
import functools
import subprocess
from types import SimpleNamespace

import pytest
from nodes import TwoHosts
from small_checkpoints import FP8, GROUPED, V3, load_oracle, oracle_logprobs, write_checkpoint

NARROW = {"hidden_size": 32, "intermediate_size": 48, "moe_intermediate_size": 16}
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 8}
MODELS = {
    "v3": V3
    | NARROW
    | HEADS
    | {
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 4,
        "v_head_dim": 8,
        "max_position_embeddings": 16384,
    },
    # Wide enough to split into whole blocks of scales.
    "v3_fp8": V3
    | FP8
    | {"num_attention_heads": 4, "num_key_value_heads": 4, "kv_lora_rank": 128}
    | {"intermediate_size": 512, "moe_intermediate_size": 256, "n_routed_experts": 8},
    # Biases, tied embeddings, and fewer KV heads than ranks.
    "llama": GROUPED
    | NARROW
    | {"model_type": "llama", "head_dim": 8, "attention_bias": True, "tie_word_embeddings": True},
}
MODELS["kimi"] = MODELS["v3"] | {"model_type": "kimi_k2", "n_group": 1, "topk_group": 1}
MODELS["v32"] = MODELS["v3"] | {
    "model_type": "deepseek_v32",
    "index_n_heads": 2,
    "index_head_dim": 16,
    "index_topk": 16,
    "num_nextn_predict_layers": 1,
}


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        weights = write_checkpoint(folder / "published", MODELS[name])
        oracle = load_oracle(folder / "oracle", weights)

        @functools.cache
        def logprobs(tokens):
            return oracle_logprobs(oracle, tokens)[range(len(tokens) - 1), tokens[1:]].tolist()

        return SimpleNamespace(folder=folder / "published", weights=weights, logprobs=logprobs)

    return make


@pytest.fixture
def two_hosts():
    with contextlib.ExitStack() as stack:
        try:
            hosts = stack.enter_context(TwoHosts())
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"network namespaces need root and iproute2: {error}")
        yield hosts
