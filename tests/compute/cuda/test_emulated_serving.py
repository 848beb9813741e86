"""`shoal serve --device cuda`, with one process for each emulated GPU."""

import json
import os
import re
import signal

import pytest
from breadth import TEST_ALL
from gpus import EMULATED_PROGRAM, GPU_CONFIG, machine
from shoal_process import SANITIZED, Server, run, write_config

pytestmark = pytest.mark.skipif(SANITIZED, reason="the emulator takes minutes under sanitizers")

SMALL = ["--load-format", "dummy", "--skip-tokenizer-init", "--max-running-requests", 4]
SMALL += ["--chunked-prefill-size", 16, "--cuda-graph-bs", 2, "--page-size", 4]
QUICK = ["--skip-self-check", "--max-total-tokens", 1024]
SAME_BITS = ["--enable-deterministic-inference"]
ALL_TO_ALL = ["--tp", 2, "--dp", 2, "--enable-dp-attention", "--moe-a2a-backend", "deepep"]
ALL_TO_ALL += ["--moe-dense-tp-size", 1, *SAME_BITS]


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    model = write_config(tmp_path_factory.mktemp("model"), GPU_CONFIG)

    def start(*flags, env=None, device="cuda"):
        return Server(
            model, *SMALL, *flags, device=device, program=EMULATED_PROGRAM, env=env or machine()
        )

    return start


def scores(server, prompt=(5, 80, 17, 33)):
    """The prompt's log-probabilities, and those of two decode steps."""
    sampling = {"max_new_tokens": 3, "logit_bias": {"9": 100}}
    reply = server.generate(list(prompt), sampling, return_logprob=True, logprob_start_len=0)
    found = reply["meta_info"]
    return [row[0] for row in found["input_token_logprobs"][1:] + found["output_token_logprobs"]]


@pytest.fixture(scope="module")
def one_rank(serve):
    with serve(*QUICK, *SAME_BITS) as server:
        return scores(server)


def refusal(serve, *flags, env):
    with pytest.raises(RuntimeError) as raised:
        serve(*flags, env=env).stop()
    return str(raised.value)[str(raised.value).rindex("error: ") :]


def test_one_gpu_scores_as_the_reference_does(serve, one_rank):
    with serve(*QUICK, device="reference") as server:
        assert one_rank == pytest.approx(scores(server), abs=0.05)


def compressed(form, **weights):
    """compressed-tensors' description of a model with every projection in one format."""
    group = {"targets": ["Linear"], "weights": {"symmetric": True, **weights}}
    keys = {"quant_method": "compressed-tensors", "format": form, "config_groups": {"all": group}}
    return {"quantization_config": keys}


INT4 = compressed("pack-quantized", type="int", num_bits=4, strategy="group", group_size=32)
INT4["quantization_config"]["ignore"] = ["re:.*kv_a_proj_with_mqa"]
CHANNEL_FP8 = compressed("float-quantized", type="float", num_bits=8, strategy="channel")
DRAFTS = ["--speculative-algorithm", "NEXTN", "--disable-cuda-graph"]


@pytest.mark.parametrize(
    ("keys", "flags"),
    [
        (INT4, ["--max-total-tokens", 1024]),
        ({}, [*QUICK, "--quantization", "int4"]),
        ({}, [*QUICK, "--quantization", "fp8", "--tp", 2]),  # Shares start inside blocks.
        (CHANNEL_FP8 | {"num_nextn_predict_layers": 1}, [*QUICK, *DRAFTS]),
    ],
)
def test_quantised_weights_score_as_the_reference_does(serve, keys, flags):
    bound = 0.15 if "fp8" in flags or "NEXTN" in flags else 0.05  # FP8 weights take FP8 inputs.
    flags = [*flags, "--json-model-override-args", json.dumps(keys)]
    with serve(*flags) as gpu, serve(*flags, "--skip-self-check", device="reference") as reference:
        assert scores(gpu) == pytest.approx(scores(reference), abs=bound)


@pytest.mark.parametrize(("quantization", "warns"), [("fp8", False), ("int4", True)])
def test_plan_warns_of_a_flag_that_deep_gemm_cannot_serve(tmp_path, quantization, warns):
    flags = ["--gpu", "h200", "--fp8-gemm-backend", "deep_gemm", "--quantization", quantization]
    result = run("plan", write_config(tmp_path, GPU_CONFIG), *flags)
    assert (result.returncode, "deep_gemm has no effect" in result.stdout) == (0, warns)


LONG_CHUNKS = ["--max-total-tokens", 1024, "--chunked-prefill-size", 256]  # It takes only prefills.


@pytest.mark.parametrize(
    ("flags", "fault", "serving"),
    [
        ([], "", "fa3"),
        ([], "wrong-fa3", "shoal"),
        (["--attention-backend", "shoal"], "faulting-fa3", "shoal"),
    ],
)
def test_flash_attention_serves_unless_it_is_wrong_or_unwanted(
    serve, one_rank, flags, fault, serving
):
    with serve(*LONG_CHUNKS, *flags, env=machine(fault)) as server:
        assert scores(server) == pytest.approx(one_rank, abs=0.05)
        assert server.call("/server_info")["attention_backend"] == serving
        warned = "FlashAttention-3 failed the self-check" in "".join(server.log)
        assert warned == (fault == "wrong-fa3")


def test_a_fault_in_flash_attention_names_the_flag_that_avoids_it(serve):
    error = refusal(serve, *LONG_CHUNKS, env=machine("faulting-fa3"))
    assert re.search(
        r"MlaPrefill \(.*\) in FlashAttention-3, which --attention-backend shoal", error
    )


DEEP_GEMM = {
    "fp8_gemm_backend": "deep_gemm",
    "moe_runner_backend": "deep_gemm",
    "dsa_paged_mqa_logits_backend": "deepgemm",
}
DEEP_GEMM_FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in DEEP_GEMM.items()]
DEEP_GEMM_CONFIG = GPU_CONFIG | {
    "model_type": "deepseek_v32",
    "num_hidden_layers": 1,
    "first_k_dense_replace": 0,
    "hidden_size": 256,
    "num_attention_heads": 1,
    "moe_intermediate_size": 128,
    "n_routed_experts": 2,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 64,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}


def test_deep_gemm_serves_when_chosen_and_ours_take_over_if_it_is_wrong(tmp_path):
    model = write_config(tmp_path, DEEP_GEMM_CONFIG)
    flags = [*SMALL, *DEEP_GEMM_FLAGS, "--chunked-prefill-size", 128, "--page-size", 64]
    flags += ["--max-total-tokens", 1024]

    def run(fault, *more):
        env = machine(fault)
        with Server(
            model, *flags, *more, device="cuda", program=EMULATED_PROGRAM, env=env
        ) as server:
            info = server.call("/server_info")
            found = scores(server, range(3, 73))
            return found, {name: info[name] for name in DEEP_GEMM}, "".join(server.log)

    ours, in_effect, log = run("wrong-deep-gemm")
    assert set(in_effect.values()) == {"shoal"}
    assert "DeepGEMM failed the self-check" in log
    assert "FlashAttention-3 failed" not in log
    theirs, in_effect, log = run("", "--skip-self-check")
    assert in_effect == DEEP_GEMM
    assert "gemm has no effect" not in log
    assert theirs != ours
    assert theirs == pytest.approx(ours, abs=0.05)


def test_a_flag_that_deep_gemm_cannot_serve_gets_a_warning(serve):
    with serve(*QUICK, *DEEP_GEMM_FLAGS, "--moe-runner-backend", "triton") as server:
        info = server.call("/server_info")
        assert {info[name] for name in DEEP_GEMM} == {"shoal"}
        log = "".join(server.log)
        assert "--fp8-gemm-backend deep_gemm has no effect: it needs" in log
        assert "--moe-runner-backend triton is served as shoal" in log


def test_tensor_parallel_groups_pass_the_self_check_and_match_one_rank(serve, one_rank):
    flags = ["--tp", 4, "--dp", 2, "--enable-dp-attention", "--max-total-tokens", 1024]
    with serve(*flags, env=machine("nodes=2 driver=12020")) as server:
        assert scores(server) == pytest.approx(one_rank, abs=0.05)
        log = "".join(server.log)
        assert "dependent launches outside graphs only" in log
        assert "self-check: kernels compared" in log
        assert "warning" not in log
        assert re.search(r"ranks talk by NCCL [\d.]+, over NET/IB/GDRDMA, P2P/CUMEM", log)
        links = server.call("/server_info")["transports"]["ranks"]
        assert [rank["transports"] for rank in links] == [["NET/IB/GDRDMA", "P2P/CUMEM"]] * 4


def test_ranks_share_a_norm_over_all_heads_inside_graphs(serve):
    minimax = {"model_type": "minimax_m2", "num_local_experts": 4, "num_hidden_layers": 1}
    minimax |= {"num_key_value_heads": 1, "head_dim": 128, "rotary_dim": 64}
    flags = [*QUICK, "--json-model-override-args", json.dumps(minimax)]
    with serve(*flags, "--tp", 2) as gpus, serve(*flags, device="reference") as reference:
        assert scores(gpus) == pytest.approx(scores(reference), abs=0.05)


V4 = {
    "model_type": "deepseek_v4",
    "head_dim": 512,
    "o_groups": 2,
    "o_lora_rank": 128,
    "sliding_window": 4,
    "compress_ratios": [4, 128],
    "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4},
    "index_n_heads": 16,
    "index_head_dim": 128,
    "index_topk": 8,
    "num_hash_layers": 1,
    "num_nextn_predict_layers": 1,
}
V4_MODEL = ["--json-model-override-args", json.dumps(V4)]
V4_PROMPT = range(3, 22)  # Two chunks, with more entries than the indexer keeps.
FP8_CACHE = ["--kv-cache-dtype", "fp8_e4m3"]
V4_CASES = [[*FP8_CACHE, "--speculative-algorithm", "NEXTN"]]
if TEST_ALL:
    V4_CASES += [[], ["--tp", 2], ["--tp", 2, "--ep", 2, "--speculative-algorithm", "NEXTN"]]


@pytest.mark.parametrize("flags", V4_CASES)
def test_v4_passes_the_self_check_and_scores_as_the_reference_does(serve, flags):
    with serve("--max-total-tokens", 1024, *V4_MODEL, *flags) as gpu:
        found = scores(gpu, V4_PROMPT)
        assert "self-check: kernels compared" in "".join(gpu.log)
    cache = FP8_CACHE if "fp8_e4m3" in flags else []
    with serve(*QUICK, *V4_MODEL, *cache, device="reference") as reference:
        assert found == pytest.approx(scores(reference, V4_PROMPT), abs=0.05)


@pytest.mark.skipif(not TEST_ALL, reason="`make test-all` runs it")
def test_v4s_experts_on_other_gpus_give_one_ranks_bits(serve):
    with serve(*QUICK, *V4_MODEL, *SAME_BITS) as server:
        alone = scores(server, V4_PROMPT)
    with serve(*QUICK, *V4_MODEL, *ALL_TO_ALL, env=machine("nodes=2")) as server:
        assert scores(server, V4_PROMPT) == alone


def test_a_small_sum_shares_the_norms_kernel_unless_its_trial_fails(serve):
    def run(fault):
        with serve(*QUICK, "--tp", 2, "--disable-cuda-graph", env=machine(fault)) as server:
            found = scores(server)
            server.status("/start_profile", {"activities": ["CUDA_PROFILER"]})
            server.generate([3], {"max_new_tokens": 1})
            server.status("/stop_profile")
        server.reader.join()
        log = "".join(server.log)
        return found, log, set(re.findall(r"profiler: range (\w+)", log))

    fused, log, kernels = run("")
    assert "small sums too" not in log
    assert "AddNorm" in kernels
    assert not kernels & {"Combine", "AllReduce"}
    # NCCL's stand-in adds in rank order too.
    apart, log, kernels = run("unmapped-peers")
    assert "(small sums too: on rank " in log
    assert "Combine" in kernels
    assert fused == apart


@pytest.mark.parametrize("flags", [[], ["--enable-two-batch-overlap", "--tbo-min-tokens", 2]])
def test_the_low_latency_exchange_gives_one_ranks_bits(serve, one_rank, flags):
    with serve(*QUICK, *ALL_TO_ALL, *flags, env=machine("nodes=2")) as server:
        assert scores(server) == one_rank
        info = server.call("/server_info")["transports"]
        assert info["low_latency"] == "kernels write to their peers"


@pytest.mark.parametrize("gpus", ["", "nodes=2 no-gin"])
def test_sums_on_the_experts_ranks_score_as_one_rank_does(serve, one_rank, gpus):
    flags = [flag for flag in ALL_TO_ALL if flag not in SAME_BITS]
    with serve(*QUICK, *flags, env=machine(gpus)) as server:
        assert scores(server) == pytest.approx(one_rank, abs=0.05)


@pytest.mark.parametrize(
    ("fault", "named", "flags"),
    [
        ("no-gin", "no GPU-initiated networking between these nodes; it needs ConnectX", []),
        ("rails-only", "only along rails", ["--enable-two-batch-overlap", "--tbo-min-tokens", 2]),
        ("old-nccl", "and this is 2.28.9", []),
        ("gin-refused", "on rank 1, NCCL failed while connecting the GPUs' kernels", []),
        ("lost-puts", "did not come in 10 s", []),
        ("damaged-puts", "arrived changed", []),
    ],
)
def test_without_a_window_decode_sends_and_receives_and_one_warning_says_why(
    serve, one_rank, fault, named, flags
):
    with serve(*QUICK, *ALL_TO_ALL, *flags, env=machine(f"nodes=2 {fault}")) as server:
        assert scores(server) == one_rank
        [warning] = [line for line in server.log if "warning" in line]
        assert "sends and receives, inside the graph" in warning
        assert named in warning
        assert named in server.call("/server_info")["transports"]["low_latency"]


def test_a_round_too_large_to_pad_trades_counts_outside_any_graph(tmp_path):
    wide = {"hidden_size": 4096, "num_hidden_layers": 1, "first_k_dense_replace": 0}
    model = write_config(tmp_path, GPU_CONFIG | wide | {"num_experts_per_tok": 4})
    flags = [*SMALL, *QUICK, *ALL_TO_ALL, "--max-running-requests", 512, "--cuda-graph-bs", 1, 256]
    env = machine("nodes=2 no-gin", SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK="256")
    # Capturing the larger size would end start-up, since a capture cannot wait for the counts.
    with Server(model, *flags, device="cuda", program=EMULATED_PROGRAM, env=env) as server:
        said = server.call("/server_info")["transports"]["low_latency"]
        assert 1 <= int(re.search(r"up to (\d+) tokens a rank", said)[1]) < 256
        assert len(server.generate([1], {"max_new_tokens": 2})["output_ids"]) == 2


def test_kv_gets_what_nccl_has_left(serve):
    def memory_with(nccl_mib):
        env = machine(f"memory_mib=4096 nccl_mib_per_peer={nccl_mib}")
        with serve("--skip-self-check", "--tp", 2, env=env) as server:
            assert len(server.generate([1], {"max_new_tokens": 2})["output_ids"]) == 2
            return server.call("/server_info")["plan"]["bytes_per_rank"]

    little, much = memory_with(100), memory_with(3000)
    assert much["reserve"] - little["reserve"] == 2900 << 20
    assert little["kv"] - much["kv"] == pytest.approx(2900 << 20, rel=0.01)


def test_no_room_beside_nccl_is_refused_before_the_weights_are_read(serve):
    env = machine("memory_mib=4096 nccl_mib_per_peer=3770")
    assert re.search("trying its links.*does not fit", refusal(serve, *QUICK, "--tp", 2, env=env))


@pytest.mark.parametrize(
    ("fault", "flags", "cause"),
    [
        ("wrong-stride", [], r"rank 0 \(cuda:0.*wrong result: Linear \(128 in.*\n.*shoal check"),
        (
            "short-sum",
            ["--tp", 2, "--disable-custom-all-reduce"],
            r"rank \d .*wrong result: the sum of 1 rows by 2 ranks over NCCL",
        ),
        (
            "swapped-peers",
            ["--tp", 2, *QUICK],
            r"rank 1 .*from the replica's rank 0 arrived changed",
        ),
        (
            "stalled-connect",
            ["--tp", 2, *QUICK, "--watchdog-timeout", 1, "--dist-timeout", 4],
            r"rank \d .* did not end in 5 s; `shoal check`",
        ),
        ("driver=11080", [], "supports CUDA 11.8.*\n.*12.0 or later"),
    ],
)
def test_a_planted_fault_ends_start_up_and_is_named(serve, fault, flags, cause):
    assert re.search(cause, refusal(serve, *flags, env=machine(fault)))


def test_tcp_between_nodes_is_warned_of_and_nccls_own_log_still_comes(serve, capfd):
    with serve(*QUICK, "--tp", 2, env=machine("nodes=2 no-rdma", NCCL_DEBUG="INFO")) as server:
        assert "other nodes over TCP" in "".join(server.log)
    assert "NCCL INFO Channel 00/1 : 0[0] -> 1[1] [send] via NET/Socket/0" in capfd.readouterr().out


@pytest.mark.parametrize("ranks", [1, 2])
def test_ops_have_ranges_only_while_a_profile_is_taken(serve, ranks):
    with serve(*QUICK, "--tp", ranks, "--disable-dependent-launch") as server:
        server.generate([1, 2], {"max_new_tokens": 1})
        assert server.status("/start_profile", {"activities": ["CUDA_PROFILER"]}) == 200
        server.generate([3, 4, 5], {"max_new_tokens": 1})
        assert server.status("/stop_profile") == 200
        server.generate([6, 7, 8, 9], {"max_new_tokens": 1})
        assert "output_dir" in server.call("/start_profile", {"output_dir": "."}, 400)["message"]
    server.reader.join()
    log = "".join(server.log)
    assert "dependent launches off" in log
    assert log.count("profiler: start") == log.count("profiler: stop") == ranks
    assert re.findall(r"profiler: range Embed \((\d) tokens", log) == ["3"] * ranks


def test_a_cpu_server_says_that_it_has_no_profile(serve):
    with serve(*QUICK, device="cpu") as server:
        assert "has no GPU" in server.call("/start_profile", status=400)["message"]


@pytest.mark.parametrize("fault", ["", "nodes=3 no-gin"] if TEST_ALL else [""])
def test_gpus_regroup_without_a_killed_one_and_then_with_it(serve, one_rank, fault):
    layout = ["--tp", 3, "--attn-dp-size", 3, "--moe-a2a-backend", "deepep", "--max-lost-ranks", 1]
    layout += ["--chunked-prefill-size", 24]
    with serve(*QUICK, *SAME_BITS, *layout, env=machine(fault)) as server:
        endless = {"input_ids": [1], "sampling_params": {"max_new_tokens": 200}, "stream": True}
        with server.open("/generate", endless | {"data_parallel_rank": 2}) as stream:
            stream.readline()
            os.kill(int(server.await_line(r"rank 0 is process (\d+)")[1]), signal.SIGKILL)
            server.await_line("[23] of 3 ranks serve")
        assert scores(server) == one_rank
        server.await_line("3 of 3 ranks serve")
        assert [scores(server) for _ in range(3)] == [one_rank] * 3
