import contextlib
import http.server
import itertools
import json
import math
import re
import socket
import threading

import pytest
from shoal_process import Server, run, tiny_server
from small_checkpoints import Weights, save, write_checkpoint
from small_configs import FAMILIES

SMALL = ["--skip-tokenizer-init", "--cpu-threads", 1, "--context-length", 96]
ONE_AT_A_TIME = ["--max-running-requests", 1]
PROMPTS = 12


def verify(url, *flags):
    return run("verify", "--url", url, *flags)


def checks(result):
    return {(c["load"], c["phase"]): c for c in json.loads(result.stdout)["checks"]}


def failed_checks(result):
    assert result.returncode == 1, result.stderr
    return {name for name, check in checks(result).items() if not check["agrees"]}


def assert_error(result, code, *parts):
    assert (result.returncode, result.stdout) == (code, ""), result.stderr
    assert all(part in result.stderr for part in parts), result.stderr


@contextlib.contextmanager
def mock_server(answer):
    """Serves `answer(path, body)`, which gives a status and JSON or bytes."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, reply = answer(self.path, json.loads(sent) if sent else None)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

        def do_POST(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    class Listener(http.server.ThreadingHTTPServer):
        request_queue_size = 64

    with Listener(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{listener.server_port}"
        finally:
            listener.shutdown()


def tampered(server, change):
    """The server, with `change(meta_info, count)` applied to each reply of /generate."""
    counter = itertools.count()

    def answer(path, body):
        with server.open(path, body) as response:
            reply = json.load(response)
        if path == "/generate":
            change(reply["meta_info"], next(counter))
        return response.status, reply

    return mock_server(answer)


def shift(positions, nats):
    for entry in itertools.chain.from_iterable(positions):
        entry[0] -= nats


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    with tiny_server(tmp_path_factory.mktemp("tiny"), *SMALL, *ONE_AT_A_TIME) as server:
        yield server


@pytest.fixture(scope="module")
def record(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("record") / "tiny.json"
    result = verify(tiny.url, "--save", path)
    assert result.returncode == 0, result.stderr
    assert list(path.parent.iterdir()) == [path]
    return path


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("v3")
    write_checkpoint(folder, "v3")
    return folder


@pytest.fixture(scope="module")
def healthy(checkpoint):
    with Server(checkpoint, *SMALL) as server:
        yield server


def test_the_cpu_agrees_with_the_reference_but_not_to_the_bit(checkpoint, healthy):
    with Server(checkpoint, *SMALL, device="reference") as reference:
        result = verify(healthy.url, "--against", reference.url, "--json")
    assert result.returncode == 0, result.stdout
    assert len(checks(result)) == 4
    assert all(c["positions"] > 100 and c["distance"] > 0 for c in checks(result).values())


@pytest.mark.parametrize("layer", [1, 2])
def test_two_swapped_experts_are_caught(healthy, tmp_path, layer):
    weights = Weights(FAMILIES["v3"])
    for part in ["gate", "up", "down"]:
        a, b = (f"model.layers.{layer}.mlp.experts.{e}.{part}_proj.weight" for e in [0, 1])
        weights[a], weights[b] = weights[b], weights[a]
    save(tmp_path, weights.config, weights)
    with Server(tmp_path, *SMALL) as faulty:
        result = verify(faulty.url, "--against", healthy.url)
    assert result.returncode == 1
    assert result.stdout.count("DIFFERS") == 4
    assert re.search(r"First token that differs: prompt \d+, position \d+", result.stdout)
    assert f'it serves "{tmp_path}"' in result.stderr


def test_a_fault_in_decode_alone_is_caught(tiny, record):
    with tampered(tiny, lambda meta, _: shift(meta["output_top_logprobs"][1:], 0.1)) as url:
        result = verify(url, "--record", record, "--json")
    assert failed_checks(result) == {("alone", "decode"), ("under load", "decode")}


def test_one_wrong_request_under_load_is_caught(tiny, record):
    wrong = json.loads(record.read_text())["answers"][3]["prompt"]
    sightings = itertools.count()

    def change(meta, _):
        if [entry[1] for entry in meta["input_token_logprobs"]] == wrong and next(sightings) == 2:
            shift(meta["input_top_logprobs"][1:], 1)

    with tampered(tiny, change) as url:
        result = verify(url, "--record", record, "--json")
    assert failed_checks(result) == {("under load", "prefill")}
    assert checks(result)["under load", "prefill"]["distance"] == 0


def test_a_sampler_that_passes_over_the_likeliest_token_is_caught(tiny, record):
    def change(meta, _):
        meta["output_token_logprobs"][1] = [-30.0, meta["output_top_logprobs"][1][-1][1], None]

    with tampered(tiny, change) as url:
        result = verify(url, "--record", record, "--json")
    assert failed_checks(result) == {("alone", "decode"), ("under load", "decode")}
    assert checks(result)["alone", "decode"]["positions"] == PROMPTS


def test_no_tolerance_demands_equal_bits(tiny, record):
    def change(meta, count):
        if count == 2:
            entry = meta["input_top_logprobs"][7][4]
            entry[0] = math.nextafter(entry[0], -math.inf)

    assert verify(tiny.url, "--record", record, "--tolerance", 0).returncode == 0
    with tampered(tiny, change) as url:
        result = verify(url, "--record", record, "--tolerance", 0, "--json")
    assert failed_checks(result) == {("alone", "prefill")}
    first = checks(result)["alone", "prefill"]["first_difference"]
    assert (first["prompt"], first["position"]) == (2, 7)
    assert first["found"]["logprob"] < first["expected"]["logprob"]


def test_deterministic_servers_give_equal_bits_whatever_the_chunking(checkpoint):
    flags = [*SMALL, "--enable-deterministic-inference"]
    with (
        Server(checkpoint, *flags) as whole,
        Server(checkpoint, *flags, "--chunked-prefill-size", 32) as chunked,
    ):
        result = verify(chunked.url, "--against", whole.url, "--tolerance", 0)
    assert result.returncode == 0, result.stdout


def test_the_load_is_concurrent(tiny, record):
    together = threading.Barrier(8, timeout=60)

    def change(_, count):
        if PROMPTS <= count < PROMPTS + together.parties:
            together.wait()

    with tampered(tiny, change) as url:
        assert verify(url, "--record", record).returncode == 0


def test_a_server_that_differs_from_itself_leaves_the_old_record(tiny, record, tmp_path):
    path = tmp_path / "kept.json"
    path.write_bytes(record.read_bytes())

    def change(meta, count):
        shift(meta["input_top_logprobs"][1:], count / 10)

    with tampered(tiny, change) as url:
        result = verify(url, "--save", path)
    assert result.returncode == 1
    assert "no record was saved" in result.stderr
    assert path.read_bytes() == record.read_bytes()


def test_a_tiny_vocabulary_and_a_short_context_are_enough(tmp_path):
    flags = ["--json-model-override-args", '{"vocab_size": 7}', "--context-length", 12]
    with tiny_server(tmp_path, *flags) as server:
        result = verify(server.url, "--against", server.url, "--json")
    assert result.returncode == 0, result.stderr
    assert checks(result)["alone", "decode"]["positions"] >= PROMPTS


def test_prompts_are_text_where_the_server_has_a_tokenizer(tiny, tmp_path):
    def answer(path, body):
        if path == "/tokenize":
            return 200, {"tokens": [byte % 97 for byte in body["prompt"].upper().encode()]}
        return 200, tiny.call(path, body)

    with mock_server(answer) as url:
        assert verify(url, "--save", tmp_path / "text.json").returncode == 0
    first = json.loads((tmp_path / "text.json").read_text())["answers"][0]
    assert bytes(first["prompt"]).startswith(b"A HARBOUR PILOT")


def test_a_version_1_record_with_its_own_prompts_is_read(tiny, tmp_path):
    prompt = [5, 80, 13, 2]
    scores = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 5}
    meta = tiny.generate(prompt, {"max_new_tokens": 3, "ignore_eos": True}, **scores)["meta_info"]
    actual = meta["input_token_logprobs"][1:] + meta["output_token_logprobs"]
    top = meta["input_top_logprobs"][1:] + meta["output_top_logprobs"]
    saved = {
        "format": "shoal-verify-record",
        "version": 1,
        "model_path": "moved/since",
        "model_type": "deepseek_v3",
        "answers": [
            {
                "prompt": prompt,
                "new_tokens": 3,
                "logprobs": [entry[:2] for entry in actual],
                "top_logprobs": [[entry[:2] for entry in entries] for entries in top],
            }
        ],
    }
    path = tmp_path / "edited on Windows.json"
    path.write_text(json.dumps(saved, indent=1), encoding="utf-8-sig", newline="\r\n")
    result = verify(tiny.url, "--record", path, "--tolerance", 0, "--json")
    assert result.returncode == 0, result.stderr
    assert [check["positions"] for check in checks(result).values()] == [4, 2, 12, 6]


def edited(**keys):
    return lambda text: json.dumps(json.loads(text) | keys).encode()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2].encode(), "is cut short"),
        (lambda text: b"", "is cut short"),
        (lambda text: text.encode("utf-16"), "save it as UTF-8"),
        (lambda text: b'{"model_type": "llama"}', "is not a record"),
        (lambda text: b"[]", "is not a record"),
        (lambda text: text.replace('"new_tokens":8', '"new_tokens":9').encode(), "9 new ones"),
        (edited(version=2), "upgrade Shoal"),
        (edited(answers=[]), "holds no answers"),
        (edited(model_type="llama"), "another model"),
    ],
)
def test_a_record_that_cannot_be_used_is_explained(tiny, record, tmp_path, damage, message):
    (tmp_path / "bad.json").write_bytes(damage(record.read_text()))
    assert_error(verify(tiny.url, "--record", tmp_path / "bad.json"), 2, message)


def test_saving_replaces_a_record_and_no_other_file(tiny, record, tmp_path):
    path = tmp_path / "config.json"
    path.write_text("{}")
    assert_error(verify(tiny.url, "--save", path), 2, "is not a record")
    assert path.read_text() == "{}"
    assert_error(verify(tiny.url, "--save", tmp_path / "absent" / "a.json"), 2, "cannot write")
    path.write_bytes(edited(answers=[])(record.read_text()))
    assert verify(tiny.url, "--save", path).returncode == 0
    assert path.read_bytes() == record.read_bytes()


@pytest.mark.parametrize(
    "spelling", ["127.0.0.1:{}", " HTTP://localhost:{}/\r", "http://127.0.0.1:{}/v1/"]
)
def test_urls_are_taken_as_people_type_them(tiny, record, spelling):
    result = run("verify", spelling.format(tiny.port), "--record", record)
    assert result.returncode == 0, result.stderr
    assert "No token differs" in result.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--against {url}", "--url is required"),
        ("--url {url}", "exactly one of"),
        ("--url {url} --against {url} --record a", "exactly one of"),
        ("--url {url} --against {url} --tolerance -1", "from 0 to"),
        ("--url {url} --against {url} --tolerence 1", "did you mean --tolerance"),
        ("--url {url} --against {url} --seed 1", "see --help"),
        ("--url {url} --against ftp://127.0.0.1:{port}", "neither HTTP nor HTTPS"),
        ("--url {url} --against 127.0.0.1:99999", "needs a port"),
        ("--url {url} --against ::1:{port}", "in brackets"),
        ("--url {url} --against me:secret@127.0.0.1:{port}", "holds a user name"),
    ],
)
def test_bad_usage_is_explained(tiny, words, message):
    result = run("verify", *words.format(url=tiny.url, port=tiny.port).split())
    assert_error(result, 2, message)
    assert "secret" not in result.stderr


def test_the_api_key_is_sent_or_asked_for(record, tmp_path):
    with tiny_server(tmp_path, "--api-key", "sesame") as server:
        assert_error(verify(server.url, "--record", record), 1, "401", "--api-key")
        assert verify(server.url, "--record", record, "--api-key", "sesame").returncode == 0


@pytest.mark.parametrize(
    ("flags", "message"), [([], "--context-length"), (["--allow-auto-truncate"], "are scored")]
)
def test_a_context_too_short_for_the_record_is_explained(record, tmp_path, flags, message):
    with tiny_server(tmp_path, "--context-length", 32, *flags) as server:
        assert_error(verify(server.url, "--record", record), 1, message)


def test_a_closed_port_and_a_silent_server_are_named(record):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{port.getsockname()[1]}"
        assert_error(verify(url, "--record", record), 1, f"cannot connect to {url}")
        port.listen()
        result = verify(url, "--record", record, "--timeout", 0.5)
    assert_error(result, 1, "did not answer within 0.5 s", "--timeout")


@pytest.mark.parametrize(
    ("status", "body", "parts"),
    [
        (503, {"error": {"message": "loading weights"}}, ['"loading weights"', "/health"]),
        (500, b"\x1b[2Jgone\xff", [r"\x1b[2Jgone\xff", "log"]),
        (200, b"<html>", ["cannot be used", "Shoal or SGLang"]),
    ],
)
def test_a_servers_refusal_is_quoted_as_text(record, status, body, parts):
    with mock_server(lambda *_: (status, body)) as url:
        assert_error(verify(url, "--record", record), 1, url, *parts)


def test_a_value_that_is_not_finite_under_load_fails(tiny, record):
    def change(meta, count):
        if count == PROMPTS + 5:
            meta["output_token_logprobs"][-1][0] = None

    with tampered(tiny, change) as url:
        assert_error(verify(url, "--record", record), 1, "not a finite number")
