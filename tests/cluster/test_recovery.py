"""A server outlives a lost replica, rank or node, and its replies keep their bits."""

import contextlib
import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from breadth import TEST_ALL
from exact_serving import EXACT, FEW_TOKENS, MTP
from nodes import Cluster, freeze
from pairs import Pair
from router_process import Router
from scrape import Scrape
from shoal_process import eventually, run
from small_checkpoints import save

REGROUPS = "--tp 4 --attn-dp-size 4 --moe-a2a-backend deepep --max-lost-ranks 2"
BALANCES = "--enable-eplb --eplb-rebalance-num-iterations 4 --eplb-rebalance-layers-per-chunk 1"


def body(seed, tokens=100):
    sampling = {"sampling_seed": seed, "max_new_tokens": tokens, "ignore_eos": True}
    sampling |= {"logit_bias": FEW_TOKENS, "frequency_penalty": 0.3, "repetition_penalty": 1.1}
    prompt = [1 + (seed * 7 + i) % 90 for i in range(5 + 9 * seed)]
    return {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}


def scores(reply):
    return reply["meta_info"]["output_token_logprobs"]


def undisturbed(server, count=4):
    expected = [scores(server.call("/generate", body(seed))) for seed in range(count)]
    eventually(lambda: server.status("/flush_cache") == 200)
    return expected


@contextlib.contextmanager
def streams(server, expected):
    """Each group has one under way in the block, and each must end as `expected`."""
    groups = len(server.call("/get_load"))
    with contextlib.ExitStack() as stack:
        opened = []
        for seed in range(len(expected)):
            asked = body(seed) | {"stream": True, "data_parallel_rank": seed % groups}
            opened.append(stack.enter_context(server.open("/generate", asked)))
        for stream in opened:
            stream.readline()
        yield
        for stream, wanted in zip(opened, expected, strict=True):
            *_, last, done, _ = stream.read().decode().split("\n\n")
            assert done == "data: [DONE]"
            assert scores(json.loads(last.strip().removeprefix("data: "))) == wanted


def await_serving(server, ranks):
    eventually(lambda: Scrape(server)("rank_serving") == ranks, 60)


def assert_all_pages_return(server):
    eventually(lambda: Scrape(server)("num_used_tokens") == 0)


@contextlib.contextmanager
def started(folder, flags, nodes=1):
    with Cluster("--model-path", folder, *EXACT, *flags.split(), nodes=nodes) as cluster:
        every = [cluster.start(node, "--enable-metrics") for node in range(nodes)]
        every[0].await_ready()
        yield cluster, *every


@pytest.mark.parametrize("layout", ["--tp 2", "--pp-size 2"])
def test_a_replica_fails_alone_and_starts_again(checkpoint, layout):
    with started(checkpoint("v3").folder, f"{layout} --dp 2") as (_, server):
        expected = undisturbed(server)
        sibling = server.pid_of(3)
        with streams(server, expected):
            os.kill(server.pid_of(2), signal.SIGKILL)
        server.await_line("rank 2 .* SIGKILL.* goes on without ranks 2 to 3")
        assert Scrape(server)("num_moved_requests_total") > 0
        await_serving(server, 4)
        assert server.pid_of(3) != sibling

        # Only the new replica is left to serve these.
        with streams(server, expected):
            os.kill(server.pid_of(0), signal.SIGKILL)
        assert_all_pages_return(server)


@pytest.mark.parametrize("flags", ["--dp 2", REGROUPS])
def test_weights_that_changed_on_disk_are_never_served(checkpoint, tmp_path, flags):
    weights = checkpoint("v3").weights
    save(tmp_path, weights.config, dict(weights))
    with started(tmp_path, flags) as (_, server):
        save(tmp_path, weights.config, {name: 2 * values for name, values in weights.items()})
        os.kill(server.pid_of(1), signal.SIGKILL)
        if flags == REGROUPS:
            os.kill(server.pid_of(3), signal.SIGKILL)  # It has the only other copies.
            code, line = server.last_words()
            assert (code, "has changed since the server started" in line) == (1, True)
        else:
            server.await_line("differ from those on rank 0 when the server started")
            assert Scrape(server)("rank_serving") == 1


def test_the_last_replica_ends_the_server(tiny):
    with Cluster(*tiny, "--dp", 2, nodes=1) as cluster:
        server = cluster.start(0).await_ready()
        for pid in [server.pid_of(0), server.pid_of(1)]:
            os.kill(pid, signal.SIGKILL)
        code, line = server.last_words()
        assert (code, "killed by SIGKILL" in line, server.leftovers()) == (1, True, [])


CASES = {
    "experts move": ("v3", f"{REGROUPS} {BALANCES} --enable-two-batch-overlap --tbo-min-tokens 2"),
    "drafts": ("v32", f"{REGROUPS} {MTP} --disable-radix-cache"),
}
if TEST_ALL:
    CASES["fp8"] = ("v3_fp8", f"{REGROUPS} --deepep-mode low_latency")
    CASES["groups of two"] = (
        "v3",
        "--tp 6 --attn-dp-size 3 --moe-a2a-backend deepep --max-lost-ranks 3",
    )


@pytest.mark.parametrize("case", CASES)
def test_ranks_regroup_without_a_lost_one_and_then_with_it(checkpoint, case):
    model, flags = CASES[case]
    with started(checkpoint(model).folder, flags) as (_, server):
        expected = undisturbed(server)
        ranks = Scrape(server)("rank_serving")
        survivor = server.pid_of(2)
        for lost in [0, 3] if case != "groups of two" else [0, 5]:
            with streams(server, expected):
                os.kill(server.pid_of(lost), signal.SIGKILL)
            eventually(lambda lost=lost: Scrape(server)("rank_losses_total", rank=str(lost)) == 1)
            await_serving(server, ranks)
        with streams(server, expected):
            assert server.pid_of(2) == survivor
        assert Scrape(server)("num_moved_requests_total") > 0
        assert_all_pages_return(server)


@pytest.mark.parametrize("family", ["v4_fp8", "qwen3_5_moe_fp8"][0 if TEST_ALL else 1 :])
def test_windows_and_recurrent_state_outlive_a_regrouping(folder_of, family):
    flags = "--tp 3 --attn-dp-size 3 --moe-a2a-backend deepep --max-lost-ranks 1"
    with started(folder_of(family), flags) as (_, server):
        with streams(server, undisturbed(server, 3)):
            os.kill(server.pid_of(1), signal.SIGKILL)
        assert Scrape(server)("num_moved_requests_total") == 1


def test_a_node_leaves_or_is_killed_and_joins_again_until_too_few_are_left(checkpoint):
    with started(checkpoint("v3").folder, REGROUPS, nodes=2) as (cluster, leader, follower):
        expected = undisturbed(leader)
        follower.process.send_signal(signal.SIGINT)
        assert follower.last_words()[0] == 0
        await_serving(leader, 2)
        misfit = cluster.start(1, "--enable-metrics", "--page-size", 8)
        assert "--page-size is 8 here" in misfit.last_words()[1]

        follower = cluster.start(1, "--enable-metrics")
        await_serving(leader, 4)
        assert follower.status("/health") == 200
        with streams(leader, expected):
            follower.process.kill()
        await_serving(leader, 2)
        assert leader.status("/health") == 200

        os.kill(leader.pid_of(1), signal.SIGKILL)
        code, line = leader.last_words()
        assert (code, "rank 1 (host" in line, leader.leftovers()) == (1, True, [])
        assert "without ranks 1, 2, 3; raise --max-lost-ranks" in line


def test_a_node_that_thaws_too_late_says_so_and_the_others_serve_on(tiny):
    with Cluster(*tiny, *REGROUPS.split(), "--dist-timeout", 2) as cluster:
        leader, follower = cluster.start_both()
        freeze(follower.process.pid)
        leader.await_line("2 of 4 ranks serve")
        follower.process.send_signal(signal.SIGCONT)
        assert "this process was frozen for over 2 s" in follower.last_words()[1]
        assert len(leader.generate([1], {"max_new_tokens": 2})["output_ids"]) == 2


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_the_only_pair_loses_no_request_with_a_rank_in_mid_transfer(checkpoint, role):
    with Pair("--model-path", checkpoint("v3").folder, *EXACT) as pair:
        layout = "--tp 3 --attn-dp-size 3 --moe-a2a-backend deepep --max-lost-ranks 1"
        layout += " --load-balance-method round_robin"
        server = getattr(pair.start_both(**{role: layout}), role)
        workers = ["--prefill", pair.prefill.url, pair.flags[-1], "--decode", pair.decode.url]
        with Router(*workers) as router:
            asked = [body(seed, 10) for seed in range(6)]
            expected = [scores(router.call("/generate", each)) for each in asked]
            freeze(server.pid_of(1))
            replies = [pair.send(router, each) for each in asked]
            eventually(lambda: server.call("/get_load")[1]["num_reqs"] == 2)
            os.kill(server.pid_of(1), signal.SIGKILL)
            assert [scores(reply.result()) for reply in replies] == expected
            assert router.total("retries_total") > 0
            await_serving(server, 3)
            assert [scores(router.call("/generate", each)) for each in asked] == expected
        for side in [pair.prefill, pair.decode]:
            assert_all_pages_return(side)


def test_sigterm_to_every_node_still_finishes_the_requests(checkpoint):
    with started(checkpoint("v3").folder, REGROUPS, nodes=2) as (_, leader, follower):
        with streams(leader, undisturbed(leader)):
            follower.process.terminate()
            leader.process.terminate()
        assert [node.last_words()[0] for node in [leader, follower]] == [0, 0]
        assert "goes on without" not in "".join(leader.log)


def test_a_frozen_rank_is_named_while_the_others_wait_and_then_replaced(checkpoint):
    with started(checkpoint("v3").folder, f"{REGROUPS} --dist-timeout 6") as (_, server):
        expected = undisturbed(server)
        with streams(server, expected):
            freeze(server.pid_of(1))
            server.await_line(r"rank 1 \(host .*\) keeps the others waiting")
            scrape = Scrape(server)
            assert scrape("rank_straggling") == scrape("rank_straggling", rank="1") == 1
            assert scrape("rank_delay_seconds_total", rank="1") > 1
        server.await_line("rank 1 .* silent for 6 s")
        await_serving(server, 4)


def test_a_rank_that_runs_a_fifth_of_the_time_is_named(tiny):
    with Cluster(*tiny, "--tp", 2, "--enable-metrics", nodes=1) as cluster:
        server = cluster.start(0).await_ready()
        pid, done = server.pid_of(1), threading.Event()

        def throttle():
            while not done.wait(0.005):
                os.kill(pid, signal.SIGSTOP)
                done.wait(0.02)
                os.kill(pid, signal.SIGCONT)

        endless = {"input_ids": [1], "sampling_params": {"max_new_tokens": 90_000}, "stream": True}
        with ThreadPoolExecutor(1) as pool, server.open("/generate", endless):
            pool.submit(throttle)
            try:
                server.await_line(r"rank 1 \(host .*\) keeps the others waiting for \d+%")
            finally:
                done.set()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--tp 2 --max-lost-ranks 1", "add --attn-dp-size and --moe-a2a-backend deepep"),
        ("--tp 2 --attn-dp-size 2 --elastic-ep-backend mooncake --enable-deepep-moe", "--dp-size"),
    ],
)
def test_a_layout_that_cannot_regroup_is_refused(tiny, flags, words):
    result = run("serve", *tiny, "--device", "cpu", *flags.split())
    assert result.returncode == 2
    assert words in result.stderr
