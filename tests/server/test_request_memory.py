"""Every request has a price. Servers here have 2 GiB, and so 512 MiB for requests."""

import contextlib
import json
import os
import random
import select
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from default_model import download_tokenizer, text_server
from raw_http import IDLE, send
from router_process import Router
from scrape import Scrape
from scripted_model import TEMPLATE, VOCAB, write_tokenizer
from shoal_process import CAPPED, SANITIZED, TINY_CONFIG, Server, eventually, run, write_config
from tokenizers import Tokenizer

MIB = 2**20
CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True}
FLAGS = ["--enable-metrics", *(["--request-memory-gib", 0.5] if SANITIZED else [])]


def byte_server(folder, *flags):
    """Its vocabulary is small, so it makes log-probabilities fast."""
    write_config(folder, TINY_CONFIG | {"vocab_size": VOCAB})
    write_tokenizer(folder, chat_template=TEMPLATE)
    flags = ["--load-format", "dummy", "--cpu-threads", 1, *FLAGS, *flags]
    return Server(folder, *flags, wrapper=CAPPED)


@pytest.fixture(scope="module")
def fast(tmp_path_factory):
    with byte_server(tmp_path_factory.mktemp("fast"), "--enable-deterministic-inference") as server:
        yield server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with text_server(tmp_path_factory.mktemp("text"), *FLAGS, wrapper=CAPPED) as server:
        yield server


def claimed(server):
    return Scrape(server)("request_memory_used_bytes")


def many_scores(choices, tokens):
    return HELLO | {"n": choices, "max_tokens": tokens, "logprobs": True, "top_logprobs": 128}


def bytes_in_reply(server, body, route=CHAT):
    with server.open(route, body) as response:
        assert response.status == 200, response.read()
        return sum(map(len, iter(lambda: response.read(MIB), b"")))


@pytest.mark.parametrize("relayed", [False, True])
def test_a_huge_reply_is_never_held_whole(fast, relayed):
    with contextlib.ExitStack() as stack:
        front = stack.enter_context(Router("--worker-urls", fast.url)) if relayed else fast
        with front.growing_under(48):
            assert bytes_in_reply(front, many_scores(128, 64)) > 55 * MIB


def test_scores_that_could_never_fit_are_refused_before_any_work(fast):
    reply = fast.call(CHAT, many_scores(128, 90_000) | {"stream": True}, 413)
    assert "log-probabilities" in reply["message"]
    assert "--request-memory-gib" in reply["message"]
    assert fast.call("/get_load")[0]["num_reqs"] == 0


def test_lists_that_are_written_in_slices_equal_a_streams(fast):
    body = many_scores(3, 40) | {"seed": 1}
    streamed = [[], [], []]
    for event in fast.stream(CHAT, body):
        [choice] = event["choices"]
        streamed[choice["index"]] += (choice["logprobs"] or {"content": []})["content"]
    assert [c["logprobs"]["content"] for c in fast.call(CHAT, body)["choices"]] == streamed

    body = {"prompt": "ab" * 2100, "echo": True, "logprobs": 2, "max_tokens": 3, "seed": 1}
    parts = [event["choices"][0]["logprobs"] for event in fast.stream("/v1/completions", body)]
    [choice] = fast.call("/v1/completions", body)["choices"]
    assert choice["logprobs"] == {key: sum((part[key] for part in parts), []) for key in parts[0]}
    assert choice["logprobs"]["text_offset"][1:4201] == list(range(4200))

    sampling = {"max_new_tokens": 30, "sampling_seed": 1, "ignore_eos": True}
    body = {"text": "a", "sampling_params": sampling, "return_logprob": True}
    body["top_logprobs_num"] = 128
    whole, last = fast.call("/generate", body), fast.stream("/generate", body)[-1]
    assert len(whole["meta_info"]["output_top_logprobs"]) == 30
    assert whole["meta_info"]["output_top_logprobs"] == last["meta_info"]["output_top_logprobs"]


def filled(start, item, end, mib):
    return start + item * int(mib * MIB // len(item)) + end


ASKED = b'{"max_tokens": 1, "messages": [{"role": '
CALL = b'"assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{\\"x\\": ['
SCHEMA = b'{"text": "a", "sampling_params": {"max_new_tokens": 1e9, "json_schema": {"enum": ['
LARGE_BODIES = {
    "token ids": ("/generate", b'{"input_ids": [', b"1,", b"1]}"),
    "empty objects": ("/generate", b'{"text": "a", "x": [', b"{},", b"1]}"),
    "a schema": ("/generate", SCHEMA, b'"a",', b"1]}}}"),
    "a message's extras": (CHAT, ASKED + b'"user", "content": "a", "x": [', b"[],", b"1]}]}"),
    "a call's arguments": (CHAT, ASKED + CALL, b"[],", b'1]}"}}]}]}'),
    "short words": ("/tokenize", b'{"prompt": "', b"a.", b'"}'),
    "one word": ("/tokenize", b'{"prompt": "', b"the", b'"}'),
    "long tokens": ("/detokenize", b'{"tokens": [', b"16299,", b"1]}"),
}


@pytest.mark.parametrize("kind", LARGE_BODIES)
def test_a_large_body_takes_no_more_than_the_budget(server, kind):
    route, *parts = LARGE_BODIES[kind]
    with server.growing_under(512):
        assert server.status(route, filled(*parts, 0.6)) in (200, 400)
        assert server.status(route, filled(*parts, 63)) == 413
    eventually(lambda: claimed(server) == 0)


def test_a_long_document_is_well_within_the_limits(server):
    draw = random.Random(0)
    text = " ".join(draw.choices(['f(x, "y"):', "total", "[0]", "深", "\n"], k=200_000))
    expected = Tokenizer.from_file(str(download_tokenizer() / "tokenizer.json")).encode(text).ids
    assert server.call("/tokenize", {"prompt": text})["tokens"] == expected
    chat = {"messages": [{"role": "user", "content": text * 3}]}
    assert server.call(CHAT, chat, 400)["error"]["code"] == "context_length_exceeded"


def test_objects_that_parse_in_quadratic_time_are_limited(server):
    body = {"text": "a", "x": [dict.fromkeys(map(str, range(4096)), 0)] * 40}
    assert "hundreds of keys" in server.call("/generate", body, 400)["message"]


def start_upload(server, announced_mib, sent_mib, key=""):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    head = f"POST /generate HTTP/1.1\r\nContent-Length: {announced_mib * MIB}\r\n{key}\r\n"
    connection.sendall(head.encode() + b" " * int(sent_mib * MIB))
    return connection


@pytest.mark.parametrize("kind", ["server", "router"])
def test_an_upload_with_no_key_is_refused_unread(tmp_path, kind):
    flags = ["--api-key", "k"]
    with byte_server(tmp_path, *flags) if kind == "server" else Router(*flags) as front:
        with front.growing_under(16):
            for connection in [start_upload(front, 63, 8) for _ in range(16)]:
                with connection:
                    assert connection.recv(12) == b"HTTP/1.1 401"
            assert front.status("/generate", b" " * 63 * MIB) == 401
        assert front.status("/health", b" " * MIB) == 413


def test_large_requests_fill_the_budget_only_for_other_large_ones(fast):
    eventually(lambda: fast.status("/flush_cache") == 200)  # The tokens of earlier tests.
    with contextlib.ExitStack() as stack:
        for announced_mib in [1, 2, 63] * 10:
            stack.enter_context(start_upload(fast, announced_mib, 0))
        assert fast.status("/tokenize", {"prompt": "a"}) == 200
        assert claimed(fast) < MIB  # To announce a body holds nothing.
        for _ in range(7):
            stack.enter_context(start_upload(fast, 63, 20))
        eventually(lambda: claimed(fast) > 7 * 60 * MIB)
        assert "try again later" in fast.call("/generate", b" " * 63 * MIB, 503)["message"]
        assert fast.call(CHAT, HELLO | {"max_tokens": 4})["usage"]["completion_tokens"] == 4
    eventually(lambda: claimed(fast) == 0)


def test_stalled_uploads_give_way_once_memory_is_short(tmp_path):
    with byte_server(tmp_path, "--request-memory-gib", 0.0625) as server:
        uploads = [start_upload(server, 4, 1.1) for _ in range(12)]
        eventually(lambda: claimed(server) > 40 * MIB)
        eventually(lambda: claimed(server) <= 32 * MIB)
        answered, _, _ = select.select(uploads, [], [], 60)
        assert {connection.recv(12) for connection in answered} == {b"HTTP/1.1 408"}
        for connection in uploads:
            connection.close()


def test_scores_are_not_charged_for_a_whole_context_that_no_one_asked_for(fast):
    body = HELLO | {"n": 8, "top_logprobs": 20, "stop": list("aeiou")}
    with ThreadPoolExecutor(16) as clients:
        assert set(clients.map(lambda _: fast.status(CHAT, body), range(16))) == {200}


def test_large_tool_results_and_batches_of_ids_are_read(fast):
    result = json.dumps({"rows": [{"id": i, "tags": ["a", "b"]} for i in range(50_000)]})
    chat = {"messages": [{"role": "user", "content": result}]}
    assert fast.call(CHAT, chat, 400)["error"]["code"] == "context_length_exceeded"
    batch = {"prompt": [[1] * 2000] * 1000, "max_tokens": 10**6}
    assert fast.call("/v1/completions", batch, 400)["param"] == "max_tokens"


def test_grammars_that_are_only_kept_give_way_to_a_request(tmp_path):
    with byte_server(tmp_path) as server:
        server.generate("Hi", {"max_new_tokens": 1, "json_schema": {"const": 1}})
        assert claimed(server) > 0
        with contextlib.ExitStack() as stack:
            for _ in range(5):
                stack.enter_context(start_upload(server, 63, 20))
            eventually(lambda: claimed(server) > 5 * 60 * MIB)
            assert server.status(CHAT, many_scores(128, 512) | {"stop": "x" * 4000}) == 503
        eventually(lambda: claimed(server) == 0, 5)


def test_a_reply_that_outgrows_the_budget_fails_alone(tmp_path):
    body = {"input_ids": [1], "stream": True}
    body["sampling_params"] = {"max_new_tokens": 90_000, "n": 128, "ignore_eos": True}
    with byte_server(tmp_path, "--request-memory-gib", 0.0625) as server:
        with send(server, body) as stalled:
            eventually(lambda: claimed(server) > 25 * MIB, 120)
            assert server.call(CHAT, HELLO | {"max_tokens": 200})["choices"]
            with stalled.makefile("rb") as file:
                error = next(line for line in file if b'"object":"error"' in line)
        assert b"the reply would take" in error
        server.wait_for_load(**IDLE)


def test_the_plan_shows_the_budget_and_leaves_room_for_it(tmp_path):
    plan = ["plan", "--model-path", write_config(tmp_path, TINY_CONFIG), "--device", "cpu"]
    assert "host memory for requests 3.00 GiB" in run(*plan, "--request-memory-gib", 3).stdout
    assert json.loads(run(*plan, "--json").stdout)["request_memory_bytes"] >= 512 * MIB
    assert "does not fit" in run(*plan, "--request-memory-gib", 65536).stderr


def costly_request(server, draw):
    """Whatever answer it gets is an orderly one."""
    kind = draw.choice(["scores", "stalled", "body", "upload", "schema", "ambiguous"])
    if kind == "scores":
        with server.open(CHAT, many_scores(draw.choice([32, 128]), draw.choice([8, 24]))) as reply:
            assert reply.status in (200, 503)
            while reply.read(MIB):
                pass
    elif kind == "body":
        route, *parts = LARGE_BODIES[draw.choice(sorted(LARGE_BODIES))]
        body = filled(*parts, draw.choice([1, 16, 63]))
        assert server.status(route, body) in (200, 400, 413, 503)
    elif kind == "upload":
        start_upload(server, 63, draw.choice([1, 30])).close()
    else:
        names = {f"p{draw.random()}"[:9]: {} for _ in range(4000)}
        body = {
            "stalled": many_scores(128, 400),
            "schema": HELLO | {"json_schema": {"properties": names, "maxProperties": 2000}},
            "ambiguous": HELLO | {"ebnf": "root ::= w\nw ::= w w | [a-z ]", "n": 64},
        }[kind]
        with send(server, body | {"stream": True}, CHAT) as connection:
            connection.settimeout(0.5)  # It then hangs up.
            with contextlib.suppress(TimeoutError):
                connection.recv(1000, socket.MSG_WAITALL)


def test_ordinary_requests_all_succeed_among_costly_ones(tmp_path):
    """COSTLY_REQUESTS makes it longer. With -s it prints the worst wait for /health."""
    seeds = range(int(os.environ.get("COSTLY_REQUESTS", 24)))
    done = threading.Event()

    def ordinary():
        served = 0
        while not done.is_set():
            schema = {"json_schema": {"const": served % 5}} if served % 2 else {}
            assert server.call(CHAT, HELLO | schema | {"max_tokens": 8})["choices"]
            assert "error" not in server.stream("/generate", {"text": "Hi"})[-1]
            served += 1
        return 2 * served

    def probe():
        waits = []
        while not done.wait(0.02):
            start = time.monotonic()
            assert server.status("/health") == 200
            waits.append(time.monotonic() - start)
        return waits

    with byte_server(tmp_path) as server, ThreadPoolExecutor(6) as pool:
        served, waits = pool.submit(ordinary), pool.submit(probe)
        try:
            list(pool.map(lambda seed: costly_request(server, random.Random(seed)), seeds))
        finally:
            done.set()
        assert served.result() > 0
        print(
            f"{served.result()} ordinary requests; peak {server.memory_mib('VmHWM'):.0f} MiB; "
            f"/health's worst wait of {len(waits.result())}: {max(waits.result()):.3f} s"
        )
        server.wait_for_load(**IDLE)
