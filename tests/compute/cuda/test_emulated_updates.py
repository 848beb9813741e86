"""Updates, releases and routed experts, on emulated GPUs."""

import base64

import numpy
import pytest
from gpus import EMULATED_PROGRAM, GPU_CONFIG, machine
from live_weights import OPEN, release, resume, retrained, update
from shoal_process import SANITIZED, Server
from small_checkpoints import write_checkpoint
from small_configs import V3
from test_emulated_serving import ALL_TO_ALL, QUICK, SAME_BITS, SMALL, scores

pytestmark = pytest.mark.skipif(SANITIZED, reason="the emulator takes minutes under sanitizers")

CONFIG = V3 | GPU_CONFIG | {"num_key_value_heads": 4, "n_group": 1, "topk_group": 1}
CONFIG |= {"rope_scaling": None, "moe_intermediate_size": 128, "n_routed_experts": 4}
REAL = [word for word in SMALL if word not in ["--load-format", "dummy"]]


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    old = tmp_path_factory.mktemp("weights") / "old"
    write_checkpoint(old, CONFIG)
    return old, retrained(old, old.parent / "new")


@pytest.mark.parametrize(
    "flags",
    [
        ALL_TO_ALL,
        ["--quantization", "fp8", *SAME_BITS],
        ["--quantization", "int4", "--kt-num-gpu-experts", 2, "--kt-cpuinfer", 1, *SAME_BITS],
    ],
    ids=["two ranks", "fp8", "offloaded int4"],
)
def test_graphs_give_a_fresh_start_s_bits_after_an_update_and_a_release(versions, flags):
    def serve(folder, *more):
        options = {"device": "cuda", "program": EMULATED_PROGRAM, "env": machine()}
        return Server(folder, *REAL, *QUICK, *flags, *more, **options)

    old, new = versions
    with serve(new) as server:
        expected = scores(server)
    with serve(old, OPEN, "--enable-memory-saver") as server:
        assert scores(server) != expected
        update(server, new)
        assert scores(server) == expected
        release(server)
        resume(server)
        assert scores(server) == expected


def test_graphs_and_exchanges_record_the_reference_s_experts(versions):
    def experts(*flags, **options):
        flags = [*REAL, *QUICK, "--enable-return-routed-experts", *flags]
        with Server(versions[0], *flags, **options) as server:
            sampling = {"max_new_tokens": 3, "logit_bias": {"9": 100}}
            replies = [
                server.generate([5, 80, 17, 33, 4, 61], sampling, return_routed_experts=True)
                for _ in range(2)
            ]
        assert replies[1]["meta_info"]["cached_tokens"] == 4
        texts = [reply["meta_info"]["routed_experts"] for reply in replies]
        found = numpy.frombuffer(b"".join(map(base64.b64decode, texts)), numpy.int32)
        return numpy.sort(found.reshape(2, 8, 2, 2)).tolist()

    flags = ["--tp", 2, "--moe-a2a-backend", "deepep"]
    on_gpus = experts(*flags, device="cuda", program=EMULATED_PROGRAM, env=machine())
    assert on_gpus == experts(device="reference")
