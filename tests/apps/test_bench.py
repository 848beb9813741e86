"""`shoal bench`."""

import json
import os
import pty
import statistics
import subprocess
import threading
import time
from xml.etree import ElementTree

import pytest
from mock_worker import MockWorker
from scrape import Scrape
from shoal_process import PROGRAM, run, tiny_server

SMALL = ["--input-len", 20, "--output-len", 5, "--vocab-size", 97]
NO_WARM_UP = ["--warmup-requests", 0]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with tiny_server(tmp_path_factory.mktemp("model"), "--enable-metrics") as server:
        yield server


def bench(*flags, status=0):
    result = run("bench", *flags, "--json")
    assert result.returncode == status, result.stderr
    return json.loads(result.stdout)["runs"]


def token(count, finish=None):
    return {"meta_info": {"prompt_tokens": 3, "completion_tokens": count, "finish_reason": finish}}


def two_tokens(call):
    call.stream(token(1), token(2, {"type": "length"}))


def counted_tokens(server):
    scrape = Scrape(server)
    return [scrape("prompt_tokens_total"), scrape("generation_tokens_total")]


def test_its_counts_are_the_servers(server):
    before = counted_tokens(server)
    runs = bench(server.url, *SMALL, *NO_WARM_UP, "--range-ratio", 0.4, "--concurrency", 1, 5)
    assert [(r["max_concurrency"], r["completed"]) for r in runs] == [(1, 16), (5, 20)]
    ours = [sum(r[key] for r in runs) for key in ["input_tokens", "output_tokens"]]
    assert ours == [now - then for now, then in zip(counted_tokens(server), before, strict=True)]
    assert 36 * 8 < ours[0] < 36 * 20
    assert runs[0]["output_throughput"] == runs[0]["output_tokens"] / runs[0]["seconds"]


def test_only_a_shared_prefix_is_found_in_the_cache(server):
    flags = [server.url, *SMALL, "--num-prompts", 8, "--max-concurrency", 1, 1]
    assert [r["cached_tokens"] for r in bench(*flags)] == [0, 0]
    shared = bench(*flags, "--prefix-len", 64, "--prefix-groups", 2)
    assert [(r["input_tokens"], r["cached_tokens"]) for r in shared] == [(8 * 84, 6 * 64)] * 2


@pytest.mark.parametrize("backend", ["openai", "openai-chat"])
def test_openais_routes(chat_server, backend):
    flags = ["--input-len", 12, "--output-len", 3, "--num-prompts", 2, *NO_WARM_UP]
    [figures] = bench(chat_server.url + "/v1", "--backend", backend, *flags)
    assert (figures["completed"], figures["output_tokens"]) == (2, 6)
    empty = {"messages": [{"role": "user", "content": ""}], "max_tokens": 1}
    template = chat_server.call("/v1/chat/completions", empty)["usage"]["prompt_tokens"]
    assert figures["input_tokens"] == 2 * (12 + template * backend.endswith("chat"))


def test_times_are_shared_among_an_events_tokens():
    def answer(call):
        call.open_stream()
        time.sleep(0.1)
        call.event(token(1))
        time.sleep(0.3)
        call.event(token(4, {"type": "length"}))
        call.end_stream()

    with MockWorker(answer) as mock:
        [figures] = bench(mock.url, "--num-prompts", 1, *NO_WARM_UP)
    first, gap, whole = (figures[key] for key in ["ttft_ms", "itl_ms", "e2e_latency_ms"])
    assert first["p50"] >= 100
    assert 400 <= first["p50"] + 3 * gap["max"] <= whole["p50"] + 0.001
    assert figures["user_speed"] == pytest.approx(3000 / (whole["p50"] - first["p50"]))


def test_percentiles_lie_between_the_nearest_values():
    with MockWorker(two_tokens) as mock:
        [figures] = bench(mock.url, "--num-prompts", 2)
    spread = figures["ttft_ms"]
    both = [2 * spread["mean"] - spread["max"], spread["max"]]
    expected = statistics.quantiles(both, n=100, method="inclusive")
    assert [spread[f"p{n}"] for n in (50, 90, 99)] == pytest.approx(
        [expected[n - 1] for n in (50, 90, 99)]
    )


def test_a_plain_openai_server_is_counted_by_its_chunks():
    def answer(call):
        call.open_stream()
        for text, finish in [("", None), ("a", None), ("b", None), ("c", "stop")]:
            event = json.dumps({"choices": [{"text": text, "finish_reason": finish}]}).encode()
            call.chunk(b": ping\r\n\r\ndata:" + event[:9])
            call.chunk(event[9:] + b"\r\n\r\n")
        call.end_stream()

    with MockWorker(answer) as mock:
        mock.answer_get = lambda call: call.reply({}, 404)
        extra = ["--extra-request-body", '{"stream_options": null, "top_k": 1}']
        [figures] = bench(mock.url, "--model", "m", "--disable-ignore-eos", *extra)
    assert (figures["route"], figures["output_tokens"]) == ("/v1/completions", 16 * 3)
    assert set(mock.calls[0][1]) == {
        "model",
        "prompt",
        "max_tokens",
        "temperature",
        "stream",
        "top_k",
    }


def test_the_concurrency_is_reached_and_never_passed():
    def answer(call):
        open_now.append(call)
        seen.append(len(open_now))
        everyone.wait()
        open_now.remove(call)
        two_tokens(call)

    everyone, open_now, seen = threading.Barrier(4, timeout=30), [], []
    with MockWorker(answer) as mock:
        [figures] = bench(mock.url, "--max-concurrency", 4, *NO_WARM_UP)
    assert (figures["completed"], max(seen)) == (16, 4)


def test_poisson_arrivals_wait_for_their_time_and_not_for_replies():
    everyone = threading.Barrier(100, timeout=30)
    with MockWorker(lambda call: (everyone.wait(), two_tokens(call))) as mock:
        flags = ["--request-rate", 200, "--num-prompts", 100, "--seed", 1, *NO_WARM_UP]
        [figures] = bench(mock.url, *flags)
    assert figures["completed"] == 100
    assert figures["seconds"] > 0.35  # 99 gaps sum to 0.495 s, give or take 0.05.


def test_failures_are_counted_shown_and_left_out():
    fates = [
        two_tokens,
        lambda call: call.reply({"message": "full\x1b[2J"}, 503),
        lambda call: call.reply({"message": "full\x1b[2J"}, 503),
        lambda call: call.stream(token(1), {"error": {"message": "a rank died"}}),
        lambda call: call.stream(token(1), token(2, {"type": "abort", "message": "stopping"})),
        lambda call: call.stream(token(1)),
        lambda call: call.await_hang_up(),
    ]
    with MockWorker(lambda call: fates[(len(mock.calls) - 1) % 7](call)) as mock:
        flags = [mock.url, "--num-prompts", 7, "--timeout", 1, *NO_WARM_UP]
        table = run("bench", *flags)
        [figures] = bench(*flags, status=1)
    assert (figures["completed"], figures["failed"], figures["output_tokens"]) == (1, 6, 2)
    assert (table.returncode, "6 requests failed" in table.stderr) == (1, True)
    assert table.stdout.splitlines()[3] == r'  2 failed: the server answered 503: "full\x1b[2J"'
    for reason in ["a rank died", "stopping", "ended early", "did not answer within 1 s"]:
        assert reason in table.stdout


def test_a_workload_that_the_server_refuses_stops_at_the_warm_up(server):
    result = run("bench", server.url)
    assert (result.returncode, result.stdout) == (1, "")
    assert "--vocab-size" in result.stderr


def test_a_file_of_requests_is_sent_as_it_was_saved(tmp_path):
    rows = ['{"prompt": "é", "max_tokens": 7.0}', "", '{"input_ids": [1, 2], "other": 1}']
    file = tmp_path / "requests.jsonl"
    file.write_text("\n".join(rows), encoding="utf-8-sig", newline="\r\n")
    with MockWorker(two_tokens) as mock:
        bench(mock.url, "--dataset-path", file, "--output-len", 9, *NO_WARM_UP)
    sent = [
        (body.get("text") or body["input_ids"], body["sampling_params"]["max_new_tokens"])
        for _, body in mock.calls
    ]
    assert sent == [("é", 7), ([1, 2], 9)]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ('{"prompt": "a"', "line 2"),
        ('{"question": "a"}', "line 2: it has no prompt"),
        ('{"input_ids": [-1]}', "line 2: a token id"),
        ('{"prompt": "a", "max_tokens": 0}', "line 2: its output length"),
        ('{"prompt": "a", "sampling_params": [1]}', "line 2: its sampling_params"),
        ('{"prompt": "a", "sampling_params": {"n": 2}}', "line 2: its n"),
        ('{"conversations": [{"from": "human"}, {}]}', "line 2: a turn has no text"),
        ('{"messages": ' + "[" * 99, "nested too deeply"),
        ('{"messages": [{"role": "user"}]}', "cannot take token ids"),
    ],
)
def test_a_bad_line_is_named(server, tmp_path, line, reason):
    (tmp_path / "requests").write_text('{"input_ids": [1]}\n' + line)
    result = run("bench", server.url, "--dataset-path", tmp_path / "requests")
    assert (result.returncode, reason in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize("backend", ["sglang", "openai"])
def test_a_lines_sampling_params_are_sent(tmp_path, backend):
    sampling = {"temperature": 0.5, "ignore_eos": False, "sampling_seed": 3, "max_new_tokens": 7}
    (tmp_path / "requests").write_text(json.dumps({"text": "a", "sampling_params": sampling}))
    end = token(1, {"type": "stop"}) | {"choices": [{"text": "b", "finish_reason": "stop"}]}
    with MockWorker(lambda call: call.stream(end)) as mock:
        bench(mock.url, "--dataset-path", tmp_path / "requests", "--backend", backend)
    _, body = mock.calls[-1]
    if backend == "sglang":
        assert body["sampling_params"] == sampling
    else:
        del body["model"], body["stream"], body["stream_options"]
        named = {"temperature": 0.5, "ignore_eos": False, "seed": 3, "max_tokens": 7}
        assert body == named | {"prompt": "a"}


def conversation(*turns):
    return {"id": "x", "conversations": [{"from": who, "value": text} for who, text in turns]}


CONVERSATIONS = [
    conversation(("human", "é?"), ("gpt", "a" * 40), ("human", "later"), ("gpt", "b")),
    conversation(("system", "s"), ("gpt", "cut off"), ("human", "second"), ("gpt", "a" * 400)),
    conversation(("human", "unanswered")),
    conversation(),
]


@pytest.mark.parametrize(
    "text",
    [json.dumps(CONVERSATIONS, indent=2), "\n\n".join(map(json.dumps, CONVERSATIONS))],
    ids=["array", "lines"],
)
def test_sharegpt_gives_each_conversations_first_question(tmp_path, text):
    def sent(*flags):
        with MockWorker(two_tokens) as mock:
            bench(mock.url, "--dataset-path", file, *NO_WARM_UP, *flags)
        return [(b["text"], b["sampling_params"]["max_new_tokens"]) for _, b in mock.calls]

    file = tmp_path / "sharegpt.json"
    file.write_text(f"\n{text}\n\n", encoding="utf-8-sig", newline="\r\n")
    assert sorted(sent("--dataset-name", "sharegpt")) == [("second", 100), ("é?", 10)]
    assert sorted(sent("--sharegpt-output-len", 5)) == [("second", 5), ("é?", 5)]
    assert sent("--sharegpt-context-len", 50) == [("é?", 10)]
    assert len({sent("--num-prompts", 1, "--seed", seed)[0] for seed in range(6)}) == 2


def test_a_cut_sharegpt_file_is_refused(server, tmp_path):
    (tmp_path / "cut.json").write_text(json.dumps(CONVERSATIONS)[:-30])
    result = run("bench", server.url, "--dataset-path", tmp_path / "cut.json")
    assert (result.returncode, "entry 4" in result.stderr) == (2, True), result.stderr


AGENTS = ["--sessions", 3, "--turns", 4, "--prefix-len", 64, "--prefix-groups", 1]
AGENTS += ["--first-input-len", 32, "--pause", 0, *SMALL, *NO_WARM_UP]


def test_an_agents_turns_find_their_whole_history_in_the_cache(server):
    page = server.call("/server_info")["page_size"]
    [figures] = bench(server.url, *AGENTS, "--output-len", 44, "--max-concurrency", 1)
    first, later = figures["first_turns"], figures["later_turns"]
    assert (first["completed"], first["input_tokens"], first["cached_tokens"]) == (3, 3 * 96, 128)
    prompts = [96 + 64 * turn for turn in (1, 2, 3)]
    assert (later["completed"], later["input_tokens"]) == (9, 3 * sum(prompts))
    # All but the new message and the reply's last token, which no step has read.
    assert later["cached_tokens"] == 3 * sum((length - 21) // page * page for length in prompts)
    assert later["cached_share"] == later["cached_tokens"] / later["input_tokens"]
    assert figures["cached_share"] == figures["cached_tokens"] / figures["input_tokens"]
    assert max(first["ttft_ms"]["max"], later["ttft_ms"]["max"]) == figures["ttft_ms"]["max"]
    table = run("bench", server.url, *AGENTS, "--max-concurrency", 1).stdout.splitlines()
    assert table[3].startswith("  first turns: 96 tokens in on average, 44.4% cached; first token")
    assert table[4].startswith("  later turns: 146 tokens in on average")


@pytest.mark.parametrize("backend", ["sglang", "openai", "openai-chat"])
def test_each_turn_extends_its_own_session_with_the_real_reply(backend):
    def answer(call):
        number = len(mock.calls)
        if backend == "sglang":  # Only the new tokens, as with --incremental-streaming-output.
            last = token(2, {"type": "length"}) | {"output_ids": [number]}
            return call.stream(token(1) | {"output_ids": [100]}, last)
        parts = [('"é\n', None), (str(number), "length")]
        choices = [
            {"finish_reason": end}
            | ({"text": text} if backend == "openai" else {"delta": {"content": text}})
            for text, end in parts
        ]
        call.stream(*({"choices": [choice]} for choice in choices))

    flags = [*AGENTS, "--backend", backend, "--max-concurrency", 1, "--seed", 5]
    with MockWorker(answer) as mock:
        [figures] = bench(mock.url, *flags)
        calls = [body for _, body in mock.calls]
        mock.calls.clear()
        bench(mock.url, *flags)
    assert calls == [body for _, body in mock.calls]
    assert (figures["completed"], figures["later_turns"]["cached_share"]) == (12, None)
    # Sessions take turns, so each request follows the third before it.
    for number, (before, after) in enumerate(zip(calls, calls[3:], strict=False), 1):
        if backend == "sglang":
            assert after["input_ids"][:-20] == [*before["input_ids"], 100, number]
        elif backend == "openai":
            assert after["prompt"].rsplit(" ", 20)[0] == f'{before["prompt"]}"é\n{number}'
        else:
            reply = {"role": "assistant", "content": f'"é\n{number}'}
            assert after["messages"][:-1] == [*before["messages"], reply]
            assert len(after["messages"][-1]["content"].split()) == 20


def test_a_session_pauses_between_turns_and_ends_with_a_failed_one():
    def answer(call):
        if len(mock.calls) == 101:
            return call.reply({"message": "full"}, 503)
        call.stream(token(1, {"type": "length"}) | {"output_ids": [1]})

    with MockWorker(answer) as mock:
        flags = ["--sessions", 1, "--turns", 103, "--pause", 0.005, "--seed", 1]
        [figures] = bench(mock.url, *AGENTS, *flags, status=1)
    assert (len(mock.calls), figures["failures"]["an earlier turn failed"]) == (101, 2)
    busy = figures["e2e_latency_ms"]["mean"] * 100 / 1000
    assert figures["seconds"] - busy > 0.35  # 100 pauses sum to 0.5 s, give or take 0.05.


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--turns 2 --num-prompts 3", "use --sessions"),
        ("--turns 2 --dataset-name random", "--turns is for the agent"),
        ("--sessions 1000 --turns 2000", "over the limit"),
        ("--sessions 1000 --first-input-len 1000000 --warmup-requests 0", "over the limit"),
        ("--dataset-name sharegpt", "nothing is downloaded"),
        ("--port 1", "give one or the other"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(server, flags, reason):
    result = run("bench", server.url, *flags.split())
    assert (result.returncode, reason in result.stderr) == (2, True), result.stderr


def test_every_tool_takes_a_host_a_port_and_openais_key(tmp_path):
    with tiny_server(tmp_path, "--api-key", "sesame") as server:
        tools = [["bench", *SMALL], ["verify", "--save", tmp_path / "record.json"], ["chat"]]
        for tool, host in zip(tools, ["127.0.0.1", "http://127.0.0.1/", None], strict=True):
            words = [PROGRAM, *tool, "--port", server.port, *(["--host", host] if host else [])]
            for flags, status in [([], 0), (["--api-key", ""], 1)]:
                result = subprocess.run(
                    list(map(str, words + flags)),
                    input=b"",
                    capture_output=True,
                    env={"OPENAI_API_KEY": "sesame\r\n"},
                )
                assert result.returncode == status, result.stderr
            assert b"OPENAI_API_KEY" in result.stderr
        assert "--host holds a port" in run("bench", "--host", server.url).stderr


def test_a_sweep_of_two_servers_is_drawn_and_can_be_drawn_again(tmp_path):
    def pausing(seconds):
        def answer(call):
            call.open_stream()
            call.event(token(1))
            time.sleep(seconds)
            call.event(token(2, {"type": "length"}))
            call.end_stream()

        return MockWorker(answer)

    saved, chart, again = (tmp_path / name for name in ["runs.json", "a.svg", "b.svg"])
    with pausing(0.05) as first, pausing(0.2) as mock:
        runs = bench(
            *["--url", first.url, mock.url, "--label", "<b>&\x07", "mock", *SMALL],
            *["--concurrency", 1, 4, "--output-file", saved, "--chart", chart, "--title", "T"],
        )
    report = json.loads(saved.read_text())
    assert (report["format"], report["version"], report["runs"]) == ("shoal-bench", 1, runs)

    svg = ElementTree.parse(chart).getroot()
    assert {r"<b>&\x07", "mock"} <= {text.text for text in svg.iterfind("{*}text")}
    dots = list(svg.iterfind("{*}circle"))
    drawn = [runs[i] for i in (0, 2, 1, 3)]
    for axis, figure, sign in [("cx", "user_speed", 1), ("cy", "output_throughput", -1)]:
        places = [float(dot.get(axis)) for dot in dots]
        assert statistics.correlation(places, [r[figure] for r in drawn]) == pytest.approx(sign)

    assert run("bench", "--compare", saved, "--chart", again, "--title", "T").returncode == 0
    assert again.read_text() == chart.read_text()
    assert run("bench", "--compare", saved, "--chart", saved).returncode == 2
    assert json.loads(saved.read_text()) == report


def test_a_terminal_gets_a_progress_bar():
    screen, terminal = pty.openpty()
    with MockWorker(lambda call: (time.sleep(0.2), two_tokens(call))) as mock:
        command = [PROGRAM, "bench", mock.url, "--num-prompts", "2", "--warmup-requests", "0"]
        subprocess.run(command, stdout=subprocess.DEVNULL, stderr=terminal, check=True)
    assert b"[============             ]  50%  1 of 2 requests" in os.read(screen, 9999)
    os.close(screen)
    os.close(terminal)
