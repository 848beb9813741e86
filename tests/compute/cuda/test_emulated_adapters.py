"""LoRA adapters on emulated GPUs."""

import numpy
import pytest
from gpus import EMULATED_PROGRAM, machine
from lora_adapters import write_adapter
from shoal_process import SANITIZED, Server
from small_checkpoints import write_checkpoint
from test_emulated_serving import ALL_TO_ALL, QUICK, SAME_BITS
from test_emulated_updates import CONFIG, REAL

pytestmark = pytest.mark.skipif(SANITIZED, reason="the emulator takes minutes under sanitizers")


def scores(server):
    """A row for an adapter and one for the base model, from a shared prefill and decode graph."""
    sampling = {"max_new_tokens": 3, "logit_bias": {"9": 100}}
    asked = {"lora_path": ["a", None], "return_logprob": True, "logprob_start_len": 0}
    replies = server.generate([[5, 80, 17, 33, 4]] * 2, sampling, **asked)
    found = [reply["meta_info"] for reply in replies]
    found = [meta["input_token_logprobs"][1:] + meta["output_token_logprobs"] for meta in found]
    return numpy.array([[row[0] for row in rows] for rows in found])


@pytest.mark.parametrize("weights", [[], ["--quantization", "fp8"]], ids=["bf16", "fp8"])
def test_one_gpu_is_near_the_reference_and_two_have_its_bits(tmp_path, weights):
    write_adapter(write_checkpoint(tmp_path / "model", CONFIG), tmp_path / "a")

    def served(*flags, **options):
        flags = [*REAL, *QUICK, *weights, "--lora-paths", f"a={tmp_path}/a", *flags]
        with Server(tmp_path / "model", *flags, **options) as server:
            return scores(server)

    on_gpus = {"device": "cuda", "program": EMULATED_PROGRAM, "env": machine()}
    expected, found = served(device="reference"), served(*SAME_BITS, **on_gpus)
    bound = 0.15 if weights else 0.05  # Those of test_small_checkpoints.py.
    assert numpy.median(abs(found - expected)) < bound < numpy.median(abs(found[0] - expected[1]))
    assert served(*ALL_TO_ALL, **on_gpus).tolist() == found.tolist()
