"""Parallel layouts through the server, against transformers and against one rank."""

import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from breadth import TEST_ALL, combinations
from nodes import Cluster, TwoHosts
from shoal_process import Server, run
from small_checkpoints import save

DRAW = random.Random(0)
PROMPTS = [[DRAW.randrange(509) for _ in range(n)] for n in [150, 1, 7, 3, 40]]
SMALL = ["--skip-tokenizer-init", "--max-total-tokens", 1024, "--context-length", 256]
SCORED = {
    "input_ids": PROMPTS,
    "sampling_params": {"sampling_seed": 5, "max_new_tokens": 6, "ignore_eos": True},
    "return_logprob": True,
    "logprob_start_len": 0,
}
OVERLAP = "--enable-two-batch-overlap --tbo-min-tokens 1"
REBALANCE = "--enable-eplb --eplb-rebalance-num-iterations 2"
WHOLE_SUMS = "--tp 4 --dp 4 --enable-dp-attention --moe-dense-tp-size 1"
MORE_LAYOUTS = [
    ("kimi_k25", "--tp 2"),
    ("minimax_m2", f"--tp 4 --attn-dp-size 2 --moe-a2a-backend deepep {OVERLAP}"),
]

# The flags of two public SGLang bug reports: one of wrong answers, and one of a crash.
WRONG_ANSWERS = "--tp 8 --ep-size 8 --moe-dense-tp-size 1 --enable-dp-attention --dp-size 8 "
WRONG_ANSWERS += "--trust-remote-code --enable-torch-compile --disable-cuda-graph "
LONG_PROMPT_CRASH = (
    "--trust-remote-code --tp 8 --dp 2 --enable-dp-attention --mem-fraction-static 0.7 "
    "--chunked-prefill-size 65536 --max-prefill-tokens 32768 --dist-init-addr 127.0.0.1:5000 "
    "--nnodes 1 --node-rank 0 --attention-backend flashinfer --disable-radix-cache "
    "--disable-cuda-graph --disable-custom-all-reduce"
)


def every_layout_of_four():
    groups = [f"--dp {dp} --enable-dp-attention" for dp in [2, 4]]
    attention = ["", *groups, *(f"{flags} --enable-dp-lm-head" for flags in groups)]
    experts = [f"--ep {ep}" for ep in [1, 2, 4]]
    experts += [f"--moe-a2a-backend deepep --deepep-mode {m}" for m in ["normal", "low_latency"]]
    experts += [f"--moe-a2a-backend deepep --ep-num-redundant-experts 8 {OVERLAP} {REBALANCE}"]
    for parts in combinations(attention, experts, ["", "--moe-dense-tp-size 1"]):
        yield " ".join(["--tp 4", *filter(None, parts)])


def scores(replies):
    """Each request's tokens, and the log-probabilities of all but the first."""
    for reply in replies:
        meta = reply["meta_info"]
        entries = meta["input_token_logprobs"] + meta["output_token_logprobs"]
        yield tuple(token for _, token, _ in entries), [value for value, _, _ in entries[1:]]


def largest_error(model, replies):
    assert [len(reply["output_ids"]) for reply in replies] == [6] * len(PROMPTS)
    return max(
        abs(actual - expected)
        for tokens, logprobs in scores(replies)
        for actual, expected in zip(logprobs, model.logprobs(tokens), strict=True)
    )


def serve_scored(model, flags, device="reference"):
    with Server(
        model.folder, *SMALL, "--chunked-prefill-size", 140, *flags.split(), device=device
    ) as server:
        return server.call("/generate", SCORED)


@pytest.mark.parametrize("flags", list(every_layout_of_four()))
def test_every_layout_agrees_with_transformers_in_process(checkpoint, flags):
    model = checkpoint("v3")
    assert largest_error(model, serve_scored(model, flags + " --ranks-in-process")) < 0.001


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("v3", "--tp 2"),
        ("v3", "--dp 3"),
        ("v3", "--tp 2 --dp 2 --enable-ep-moe"),
        ("v3", "--tp 4 --dp 2 --enable-dp-attention --enable-dp-lm-head --ep 2"),
        ("v3", "--tp 4 --enable-deepep-moe --deepep-mode low_latency --cuda-graph-bs 2 8"),
        ("v3", f"{WHOLE_SUMS} --moe-a2a-backend deepep --ep-num-redundant-experts 4"),
        ("v3", f"--tp 4 --dp 2 --enable-dp-attention --enable-deepep-moe {OVERLAP} {REBALANCE}"),
        ("v3_fp8", "--tp 2"),
        (
            "v3_fp8",
            f"--tp 4 --dp 2 --enable-dp-attention --ep 2 --ep-num-redundant-experts 4 {REBALANCE}",
        ),
        ("v3_fp8", "--tp 4 --dp 2 --enable-dp-attention --ep 2"),
        ("minimax_m2", "--tp 4"),  # Each KV head is on two ranks.
        ("llama", "--tp 4"),
        ("llama", "--tp 4 --dp 2 --enable-dp-attention"),
        *(MORE_LAYOUTS if TEST_ALL else []),
    ],
)
def test_layouts_agree_with_transformers_as_processes(checkpoint, name, flags):
    model = checkpoint(name)
    assert largest_error(model, serve_scored(model, flags)) < 0.001


@pytest.mark.parametrize("flags", ["--tp 2", f"{WHOLE_SUMS} --moe-a2a-backend deepep"])
def test_two_hosts_agree_with_transformers_over_tcp(checkpoint, two_hosts, flags):
    model = checkpoint("v3")
    common = ["--model-path", model.folder, "--device", "reference", *SMALL, *flags.split()]
    with Cluster(*common, leader=TwoHosts.ADDRESSES[0]) as cluster:
        leader, _ = (
            cluster.start(host, wrapper=two_hosts.on(host), env={"UCX_TLS": "tcp,self"})
            for host in range(2)
        )
        replies = two_hosts.within(0, leader.await_ready().call)("/generate", SCORED)
    assert largest_error(model, replies) < 0.001


@pytest.mark.parametrize(
    "flags",
    [WRONG_ANSWERS + "--enable-ep-moe", WRONG_ANSWERS + "--enable-deepep-moe --deepep-mode normal"],
    ids=["ep-moe", "deepep"],
)
def test_with_reported_flags_1400_requests_at_once_get_one_ranks_solo_bits(checkpoint, flags):
    common = [checkpoint("v3").folder, "--skip-tokenizer-init", "--enable-deterministic-inference"]
    draw = random.Random(1)
    prompts = [[draw.randrange(509) for _ in range(draw.randint(1, 24))] for _ in range(1400)]

    def answers(server, batch):
        sampling = {"max_new_tokens": 5, "ignore_eos": True}
        replies = server.generate(batch, sampling, return_logprob=True)
        return [reply["meta_info"]["output_token_logprobs"] for reply in replies]

    with Server(*common, "--disable-radix-cache", "--cpu-threads", 1) as one_rank:
        alone = [answers(one_rank, [prompt])[0] for prompt in prompts]
    with Server(*common, *flags.split()) as eight_ranks:
        assert answers(eight_ranks, prompts) == alone


def test_with_reported_flags_four_long_prompts_agree_with_one_rank(checkpoint):
    draw = random.Random(2)
    prompts = [[draw.randrange(509) for _ in range(3000)] for _ in range(4)]

    def last_logprobs(*flags):
        with Server(checkpoint("v3").folder, "--skip-tokenizer-init", *flags) as server:
            fields = {"return_logprob": True, "logprob_start_len": 2936}
            replies = server.generate(prompts, {"max_new_tokens": 0}, **fields)
        return [logprobs for _, logprobs in scores(replies)]

    for many, one in zip(last_logprobs(*LONG_PROMPT_CRASH.split()), last_logprobs(), strict=True):
        errors = sorted(abs(a - b) for a, b in zip(many, one, strict=True))
        assert errors[len(errors) // 2] < 0.05


def test_verify_catches_two_experts_swapped_on_one_rank(checkpoint, tmp_path):
    model = checkpoint("v3")
    weights = dict(model.weights)
    for name in [name for name in weights if ".experts.12." in name]:
        other = name.replace(".12.", ".13.")
        weights[name], weights[other] = weights[other], weights[name]
    save(tmp_path / "swapped", model.weights.config, weights)
    shutil.copytree(model.folder, tmp_path / "sound")

    with Server(model.folder, "--skip-tokenizer-init", "--cpu-threads", 1) as one_rank:
        for copy, code in [("sound", 0), ("swapped", 1)]:
            with Cluster("--tp", 2, "--dp", 2, "--enable-dp-attention", "--ep", 2) as cluster:
                cluster.start(1, "--model-path", tmp_path / copy)
                leader = cluster.start(0, "--model-path", tmp_path / copy).await_ready()
                result = run("verify", "--url", leader.url, "--against", one_rank.url)
            assert result.returncode == code, result.stdout + result.stderr


@pytest.mark.parametrize("attention", [[], ["--tp", 2, "--enable-dp-attention"]])
def test_a_request_can_name_its_rank_and_others_go_to_the_least_loaded(checkpoint, attention):
    flags = ["--dp", 2, *attention, "--load-balance-method", "total_requests"]
    endless = {"max_new_tokens": 16_000, "ignore_eos": True}
    with (
        ThreadPoolExecutor() as pool,
        Server(checkpoint("v3").folder, "--skip-tokenizer-init", *flags) as server,
    ):

        def submit(**fields):
            before = sum(load["num_reqs"] for load in server.call("/get_load"))
            pool.submit(server.generate, [1], endless, **fields)
            for _ in range(200_000):
                if sum(counts := [load["num_reqs"] for load in server.call("/get_load")]) > before:
                    return counts
            raise AssertionError("the request never arrived")

        assert submit(data_parallel_rank=1) == [0, 1]
        assert submit(routed_dp_rank=1) == [0, 2]
        assert [submit(), submit()] == [[1, 2], [2, 2]]
        refusal = server.call("/generate", {"input_ids": [1], "data_parallel_rank": 2}, status=400)
        assert "data_parallel_rank" in refusal["message"]
        assert len(server.call("/server_info")["internal_states"]) == 2
