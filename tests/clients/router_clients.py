"""SGLang's routers, unmodified, in front of Shoal's servers: `make test-clients`."""

import contextlib
import os
import subprocess
import sys
import urllib.error

import pytest
from mock_worker import MockWorker
from nodes import free_port
from raw_http import ENDLESS, IDLE, send
from reported_clusters import CLUSTERS, expect_one_servers_answers
from router_process import Router
from scrape import Scrape
from shoal_process import DEFAULT_MODEL, Client, Server, eventually, tiny_server

SHORT = {"input_ids": [1, 2, 3], "sampling_params": {"max_new_tokens": 6, "temperature": 0}}
SAME_BITS = ["--random-seed", 1, "--enable-deterministic-inference"]


class SglangRouter(Client):
    module = "sglang_router.launch_router"

    def __init__(self, *flags):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        command = [sys.executable, "-m", self.module, *flags]
        command += ["--host", "127.0.0.1", "--port", self.port, "--log-level", "warn"]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        env = os.environ | {"NO_PROXY": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
        self.process = subprocess.Popen(list(map(str, command)), env=env)

    def healthy_workers(self):
        with contextlib.suppress(urllib.error.URLError):
            return sum(worker["is_healthy"] for worker in self.call("/workers")["workers"])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()


class Smg(SglangRouter):
    """Today's router."""

    module = "smg.launch_router"


@pytest.fixture(params=[Smg, SglangRouter])
def kind(request):
    return request.param


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def worker(stack, tmp_path):
    return lambda *flags: stack.enter_context(tiny_server(tmp_path, *SAME_BITS, *flags))


def test_it_spreads_requests_and_passes_on_hang_ups(stack, worker, kind):
    workers = [worker("--weight-version", name) for name in "ab"]
    urls = [w.url for w in workers]
    router = stack.enter_context(kind("--worker-urls", *urls, "--policy", "round_robin"))
    eventually(lambda: router.healthy_workers() == 2)
    expected = workers[0].call("/generate", SHORT)["output_ids"]
    replies = [router.call("/generate", SHORT), router.stream("/generate", SHORT)[-1]]
    assert [reply["output_ids"] for reply in replies] == [expected] * 2
    assert {reply["meta_info"]["weight_version"] for reply in replies} == {"a", "b"}

    with send(router, ENDLESS | {"stream": True}):
        eventually(lambda: any(w.call("/get_load")[0]["num_reqs"] for w in workers))
    for server in workers:
        server.wait_for_load(**IDLE)


@pytest.mark.parametrize("name", CLUSTERS)
def test_it_serves_the_reported_clusters(tmp_path, name, kind):
    @contextlib.contextmanager
    def start(*flags):
        with kind(*flags) as router:
            eventually(lambda: router.healthy_workers() == 2)
            yield router

    expect_one_servers_answers(tmp_path, name, start)


@pytest.mark.parametrize("apart", [False, True])
def test_it_relays_chat(stack, chat_server, kind, apart):
    flags = ["--worker-urls", chat_server.url]
    if apart:
        port = free_port()
        common = [
            "--disaggregation-bootstrap-port",
            port,
            "--enable-metrics",
            "--context-length",
            256,
        ]
        prefill, decode = (
            stack.enter_context(Server(DEFAULT_MODEL, "--disaggregation-mode", role, *common))
            for role in ["prefill", "decode"]
        )
        flags = ["--pd-disaggregation", "--prefill", prefill.url, port, "--decode", decode.url]
    router = stack.enter_context(kind(*flags))
    eventually(lambda: router.healthy_workers() == 1 + apart)
    ask = {"model": DEFAULT_MODEL, "messages": [{"role": "user", "content": "Hi!"}]}
    ask |= {"temperature": 0, "max_tokens": 4}
    [expected] = chat_server.call("/v1/chat/completions", ask)["choices"]
    assert router.call("/v1/chat/completions", ask)["choices"] == [expected]
    chunks = router.stream("/v1/chat/completions", ask)
    text = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
    assert text == expected["message"]["content"]
    if apart:
        assert Scrape(decode)("kv_transfer_latency_ms") > 0


def test_smg_reads_each_workers_load_and_avoids_the_busy_one(stack, worker):
    busy, idle = (worker("--weight-version", name) for name in ["busy", "idle"])
    flags = ["--policy", "least_load", "--load-monitor-interval", 1]
    router = stack.enter_context(Smg("--worker-urls", busy.url, idle.url, *flags))
    eventually(lambda: router.healthy_workers() == 2)
    with send(busy, ENDLESS):
        eventually(lambda: router.call("/get_loads").get("aggregate", {}).get("total_reqs") == 1)
        for _ in range(4):
            assert router.call("/generate", SHORT)["meta_info"]["weight_version"] == "idle"


@pytest.mark.parametrize("apart", [False, True])
def test_smg_picks_the_dp_rank(stack, worker, apart):
    def running():
        return sorted(load["num_running_reqs"] for load in server.call("/v1/loads")["loads"])

    ranks = [
        "--tp",
        2,
        "--dp",
        2,
        "--enable-dp-attention",
        "--load-balance-method",
        "total_requests",
    ]
    if apart:
        port = free_port()
        ranks += ["--disaggregation-bootstrap-port", port, "--disaggregation-mode"]
        prefill, server = worker(*ranks, "prefill"), worker(*ranks, "decode")
        flags = ["--pd-disaggregation", "--prefill", prefill.url, port, "--decode", server.url]
    else:
        server = worker(*ranks)
        flags = ["--worker-urls", server.url]
    router = stack.enter_context(Smg(*flags, "--dp-aware", "--policy", "round_robin"))
    eventually(lambda: router.healthy_workers() == 2 + 2 * apart)
    with send(router, ENDLESS):
        eventually(lambda: running() == [0, 1])
        assert len(router.call("/generate", SHORT)["output_ids"]) == 6
        with send(router, ENDLESS):  # The server alone would give it to the idle rank.
            eventually(lambda: running() == [0, 2])


@pytest.mark.parametrize("kind", [SglangRouter, Router])
def test_one_script_manages_the_workers_of_either_router(stack, kind):
    prefill, decode = (stack.enter_context(MockWorker(lambda c: c.reply(c.body))) for _ in "ab")
    router = stack.enter_context(
        kind("--pd-disaggregation", "--prefill", prefill.url, 9001, "--decode", decode.url)
    )
    eventually(lambda: SglangRouter.healthy_workers(router) == 2)
    seen = router.call("/generate", {"input_ids": [[1], [2]]})
    assert (seen["bootstrap_host"], seen["bootstrap_port"]) == (["127.0.0.1"] * 2, [9001] * 2)
    assert len(set(seen["bootstrap_room"])) == 2

    spec = {"url": stack.enter_context(MockWorker()).url, "worker_type": "prefill"}
    added = router.call("/workers", spec | {"bootstrap_port": 9002}, 202)
    assert (added["status"], added["location"]) == ("accepted", f"/workers/{added['worker_id']}")
    eventually(lambda: SglangRouter.healthy_workers(router) == 3)
    assert router.call(added["location"]).items() >= (spec | {"bootstrap_port": 9002}).items()
    router.call(added["location"], status=202, method="DELETE")
    counts = {"prefill_count": 1, "decode_count": 1, "regular_count": 0}
    eventually(lambda: router.call("/workers")["stats"] == counts)
