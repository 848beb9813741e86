"""Prefill and decode apart give one server's bits, and outlive each other."""

import os
import random
import signal
import socket

import pytest
from breadth import TEST_ALL
from gpus import skip_without_a_gpu
from nodes import freeze
from pairs import Pair, is_empty, poll
from scrape import Scrape
from shoal_process import TINY_CONFIG, Server, run, write_config
from small_checkpoints import save, write_checkpoint
from small_configs import FAMILIES

DRAW = random.Random(4)
PROMPTS = [[DRAW.randrange(509) for _ in range(n)] for n in [150, 1, 16, 33, 150]]
PROMPTS[-1][:100] = PROMPTS[0][:100]
SCORED = {
    "input_ids": PROMPTS,
    "sampling_params": [
        {"sampling_seed": 5, "max_new_tokens": count, "ignore_eos": True, "repetition_penalty": 1.5}
        for count in [20, 9, 1, 0, 6]
    ],
    "return_logprob": True,
    "logprob_start_len": [0, 0, 3, 0, -1],
    "top_logprobs_num": 2,
}
WHOLE_SUMS = "--tp 2 --dp 2 --enable-dp-attention --moe-dense-tp-size 1 --enable-deepep-moe"
DRAFTS = "--speculative-algorithm NEXTN --kv-cache-dtype fp8_e4m3"
QUICK = {"SGLANG_DISAGGREGATION_HEARTBEAT_INTERVAL": "1.5"}
TCP = {"UCX_TLS": "tcp,self"}


def essence(reply, ahead=None):
    """Joins the prompt's scores as SGLang's router does."""
    meta = reply["meta_info"]
    first = ahead["meta_info"]["input_token_logprobs"] if ahead else []
    keys = ["output_token_logprobs", "output_top_logprobs", "input_top_logprobs", "finish_reason"]
    return [reply["output_ids"], first + meta["input_token_logprobs"], *map(meta.get, keys)]


def scored_apart(pair):
    ahead, replies = pair.call(SCORED)
    assert [reply["meta_info"]["finish_reason"] for reply in ahead] == [
        {"type": "length", "length": 0}
    ] * 5
    assert [reply["output_ids"] for reply in ahead] == [
        reply["output_ids"][:1] for reply in replies
    ]
    poll(lambda: is_empty(pair.prefill) and is_empty(pair.decode))
    assert Scrape(pair.decode)("kv_transfer_speed_gb_s") > 0
    return list(map(essence, replies, ahead))


def scored_whole(*flags):
    with Server(*flags[1:], "--skip-tokenizer-init", "--cpu-threads", 1) as server:
        return list(map(essence, server.call("/generate", SCORED)))


@pytest.mark.parametrize(
    ("name", "common", "prefill", "decode", "env"),
    [
        ("v3", "", "", "", {}),
        ("v3", "--page-size 1", WHOLE_SUMS, "--dp 2", TCP),
        ("v32", DRAFTS, "", WHOLE_SUMS, {}),
    ],
)
def test_the_two_give_one_servers_bits(checkpoint, name, common, prefill, decode, env):
    flags = ["--model-path", checkpoint(name).folder, "--enable-deterministic-inference"]
    flags += ["--chunked-prefill-size", 48, *common.split()]
    with Pair(*flags, env=env) as pair:
        pair.start_both(prefill, decode)
        expected = scored_whole(*flags)
        assert scored_apart(pair) == expected
        assert scored_apart(pair) == expected  # Now from the prefix cache.


@pytest.mark.parametrize(("name", "env"), [("v3", {}), ("v32", {"UCX_TLS": "tcp,cuda_copy"})])
def test_two_processes_on_one_cuda_card_give_one_servers_bits(tmp_path, name, env):
    skip_without_a_gpu()
    write_checkpoint(tmp_path / name, FAMILIES[name])
    flags = ["--model-path", tmp_path / name, "--enable-deterministic-inference"]
    flags += ["--chunked-prefill-size", 64, "--max-total-tokens", 8192, "--device", "cuda"]
    with Pair(*flags, env=env) as pair:
        assert scored_apart(pair.start_both()) == scored_whole(*flags)


@pytest.mark.parametrize(
    ("name", "common", "prefill", "decode"),
    [
        ("v32", "--speculative-algorithm NEXTN", "--tp 2", "--tp 4"),
        ("llama", "", "--tp 2", ""),
        ("llama", "", "", "--tp 4"),
        *([("minimax_m2", "", "--tp 2", "")] if TEST_ALL else []),
        ("llama", "--kv-cache-dtype fp8_e4m3", "--tp 4", ""),
    ],
)
def test_heads_may_be_split_differently(checkpoint, name, common, prefill, decode):
    flags = ["--model-path", checkpoint(name).folder, "--device", "reference", *common.split()]
    with Pair(*flags) as pair:
        pair.start_both(prefill, decode)
        for apart, whole in zip(scored_apart(pair), scored_whole(*flags), strict=True):
            assert apart[0] == whole[0]
            expected = [score for score, *_ in whole[2]]
            assert [score for score, *_ in apart[2]] == pytest.approx(expected, abs=0.001)


@pytest.fixture
def tiny(tmp_path):
    model = write_config(tmp_path, TINY_CONFIG)
    return ["--model-path", model, "--load-format", "dummy", "--enable-deterministic-inference"]


SHORT = {
    "input_ids": [3, 1, 4, 1, 5] * 9,
    "sampling_params": {"max_new_tokens": 9, "sampling_seed": 1},
}
LONG = {"input_ids": [7] * 90_000, "sampling_params": {"max_new_tokens": 1}}
CHUNKS = ["--chunked-prefill-size", 64, "--disable-radix-cache"]


def await_some_chunks(pair):
    """The next wait ends in the middle of LONG's transfer."""
    pair.await_gauge(pair.decode, "num_decode_transfer_queue_reqs", 1)
    poll(lambda: Scrape(pair.prefill)("num_running_reqs") == 1)
    pair.prefill.await_line(r"1 running")


@pytest.mark.parametrize("env", [{}, TCP], ids=["shared memory", "tcp"])
@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("lost", ["prefill", "decode"])
def test_a_side_lost_in_mid_transfer_costs_no_page_and_may_come_back(tiny, lost, blow, env):
    with Pair(*tiny, *CHUNKS, env=QUICK | env) as pair:
        expected = pair.start_both().call(SHORT)[1]["output_ids"]
        victim, survivor = (pair.prefill, pair.decode)[:: 1 if lost == "prefill" else -1]
        body = pair.addressed(LONG)
        pair.send(victim, body)
        reply = pair.send(survivor, body, 500)
        await_some_chunks(pair)
        victim.process.send_signal(blow)
        assert f"{lost} server at 127.0.0.1" in reply.result()["message"]
        poll(lambda: is_empty(survivor))
        assert Scrape(survivor)("num_transfer_failed_reqs_total") == 1

        if blow == signal.SIGSTOP:
            victim.process.send_signal(signal.SIGCONT)
            poll(lambda: is_empty(victim))
        else:
            pair.start(lost).await_ready()
        assert pair.call(SHORT)[1]["output_ids"] == expected


def test_a_partition_in_mid_transfer_fails_both_halves_and_costs_no_page(tiny, two_hosts):
    with Pair(*tiny, *CHUNKS, env=QUICK | TCP) as pair:
        pair.bootstrap["bootstrap_host"] = two_hosts.ADDRESSES[0]
        for host, role in enumerate(["prefill", "decode"]):
            node = pair.start(role, "--host", "0.0.0.0", wrapper=two_hosts.on(host))
            node.open = two_hosts.within(host, node.open)
        servers = [pair.prefill.await_ready(), pair.decode.await_ready()]
        expected = pair.call(SHORT)[1]["output_ids"]
        body = pair.addressed(LONG)
        replies = [pair.send(server, body, 500) for server in servers]
        await_some_chunks(pair)
        two_hosts.cut_cable()
        for reply, other in zip(replies, ["decode", "prefill"], strict=True):
            assert f"the {other} server at 192.0.2." in reply.result()["message"]
        poll(lambda: all(map(is_empty, servers)))
        for server in servers:  # A failed read can end the request before the link is given up.
            server.await_line("was lost")
        two_hosts.mend_cable()
        assert pair.call(SHORT)[1]["output_ids"] == expected


def test_a_frozen_rank_that_was_being_read_fails_the_request_and_returns_its_pages(tiny):
    with Pair(*tiny, "--dist-timeout", 3600, env=QUICK | TCP) as pair:
        pair.start_both("--tp 2", "--tp 2").call(SHORT)
        body = pair.addressed(SHORT)
        # The reader is held back until the pages have been announced and their owner is frozen.
        freeze(pair.decode.pid_of(1))
        replies = [pair.send(server, body, 500) for server in [pair.prefill, pair.decode]]
        poll(lambda: Scrape(pair.prefill)("realtime_tokens_total", mode="decode") == 2)
        freeze(pair.prefill.pid_of(1))
        os.kill(pair.decode.pid_of(1), signal.SIGCONT)
        assert all("nothing came for 3 s" in reply.result()["message"] for reply in replies)
        poll(lambda: is_empty(pair.prefill) and is_empty(pair.decode))
        os.kill(pair.prefill.pid_of(1), signal.SIGCONT)
        assert len(pair.call(SHORT)[1]["output_ids"]) == 9


def abort_message(reply):
    finish = reply["meta_info"]["finish_reason"]
    assert finish["type"] == "abort"
    return finish["message"]


@pytest.mark.parametrize("leaver", ["prefill", "decode"])
def test_a_hang_up_on_one_side_frees_the_other(tiny, leaver):
    with Pair(*tiny, *CHUNKS) as pair:
        pair.start_both()
        left, other = (pair.prefill, pair.decode)[:: 1 if leaver == "prefill" else -1]
        body = pair.addressed(LONG)
        reply = pair.send(other, body)
        with left.open("/generate", body | {"stream": True}):
            await_some_chunks(pair)
        assert "its client hung up" in abort_message(reply.result())
        poll(lambda: is_empty(left) and is_empty(other))

        # The same, before the other side has heard of the request.
        body = pair.addressed(SHORT)
        left.open("/generate", body | {"stream": True}).close()
        poll(lambda: is_empty(left))
        assert "its client hung up" in abort_message(other.call("/generate", body))


def test_prefill_waits_for_decodes_pages_and_a_crowd_gets_its_solo_tokens(tiny):
    bodies = [
        {"input_ids": [i] * (10 + i), "sampling_params": {"max_new_tokens": 60, "temperature": 0}}
        for i in range(30)
    ]
    with Pair(*tiny) as pair:
        pair.start_both(decode="--max-total-tokens 256 --schedule-conservativeness 0")
        alone = [pair.call(body)[1]["output_ids"] for body in bodies]
        bodies = list(map(pair.addressed, bodies))
        ahead = [pair.send(pair.prefill, body) for body in bodies]
        pair.await_gauge(pair.prefill, "num_prefill_prealloc_queue_reqs", 30)
        assert Scrape(pair.prefill)("num_used_tokens") == 0
        replies = [pair.send(pair.decode, body) for body in bodies]
        assert [reply.result()["output_ids"] for reply in replies] == alone
        assert all(reply.result() for reply in ahead)
        assert Scrape(pair.decode)("num_retracted_requests_total") > 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--kv-cache-dtype fp8_e4m3", "--kv-cache-dtype"),
        ("--page-size 8", "--page-size is"),
        ('--json-model-override-args {"rope_theta":5}', "model.rope."),
    ],
)
def test_a_different_model_or_cache_is_named_by_both(tiny, flags, cause):
    with Pair(*tiny) as pair:
        for reply in pair.start_both(decode=flags).call(SHORT, 500):
            assert "do not match" in reply["message"]
            assert cause in reply["message"]


@pytest.mark.parametrize("change", ["shards", "one expert", "dummy"])
def test_a_fine_tune_is_named_by_both_however_the_files_are_cut(checkpoint, tmp_path, change):
    model = checkpoint("v3")
    weights = dict(reversed(model.weights.items()))
    name = "model.layers.2.mlp.experts.9.up_proj.weight"
    if change == "one expert":
        weights[name] = weights[name] * 1.01
    save(tmp_path, model.weights.config, weights)
    with Pair() as pair:
        flags = f"--model-path {tmp_path}" + (" --load-format dummy" if change == "dummy" else "")
        pair.start_both(f"--model-path {model.folder} --tp 2 --ep 2", flags)
        if change == "shards":
            assert len(pair.call(SHORT)[1]["output_ids"]) == 9
            return
        cause = "--load-format dummy" if change == "dummy" else f"{name} differs from that on"
        assert all(cause in reply["message"] for reply in pair.call(SHORT, 500))


def test_requests_that_cannot_meet_are_told_why(tiny):
    with Pair(*tiny, env={"SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT": "2"}) as pair:
        servers = pair.start_both().prefill, pair.decode
        alone = [pair.send(server, pair.addressed(SHORT), 500) for server in servers]
        for server, reply, missing in zip(servers, alone, ["decode", "prefill"], strict=True):
            assert f"the {missing} server did not get" in reply.result()["message"]
            assert "bootstrap_room" in server.call("/generate", SHORT, 400)["message"]
            probe = SHORT | {"bootstrap_host": "2.2.2.2", "bootstrap_room": 0}
            assert server.call("/generate", probe)["output_ids"]

        body = pair.addressed(SHORT)
        pair.send(pair.prefill, body | {"input_ids": [9] * 45}, 500)
        assert "different prompts" in pair.decode.call("/generate", body, 500)["message"]
        with socket.socket() as unused:
            unused.bind(("127.0.0.1", 0))
            body = pair.addressed(SHORT) | {"bootstrap_port": unused.getsockname()[1]}
            assert "cannot reach" in pair.decode.call("/generate", body, 500)["message"]
        poll(lambda: all(map(is_empty, servers)))


def test_a_missing_card_and_a_taken_port_end_start_up(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [*tiny, "--port", 0, "--disaggregation-mode", "prefill", "--device", "cpu"]
        port = ["--disaggregation-bootstrap-port", taken.getsockname()[1]]
        assert "choose another --disaggregation-bootstrap" in run("serve", *flags, *port).stderr
    card = ["--disaggregation-bootstrap-port", 0, "--disaggregation-ib-device", "no_such_0"]
    assert "names no_such_0" in run("serve", *flags, *card).stderr
