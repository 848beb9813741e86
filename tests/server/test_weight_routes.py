"""What updates, pauses and releases do to requests, and who may ask for them."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from live_weights import OPEN, UPDATE, go_on, pause, release, resume, retrained, update, with_nan
from narrow_models import MODELS
from shoal_process import SANITIZED, TINY_CONFIG, Server, tiny_server, write_config
from small_checkpoints import write_checkpoint

FLAGS = ["--skip-tokenizer-init", "--cpu-threads", 1, "--enable-deterministic-inference"]
FLAGS += ["--enable-memory-saver", OPEN]
PROMPT = list(range(3, 43))
LONG = 4000  # A second or two, in which a test acts.
ROUTES = [UPDATE, "/pause_generation", "/continue_generation"]
ROUTES += ["/release_memory_occupation", "/resume_memory_occupation"]


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights") / "old"
    write_checkpoint(folder, MODELS["v3"])
    return folder


@pytest.fixture(scope="module")
def new(old):
    return retrained(old, old.parent / "new")


@pytest.fixture
def server(old):
    with Server(old, *FLAGS, "--weight-version", "1") as server:
        yield server


@pytest.fixture(scope="module")
def undisturbed(old):
    with Server(old, *FLAGS) as server:
        return answer(server, LONG)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as pool:
        yield pool


def body(tokens=20, prompt=PROMPT):
    sampling = {"max_new_tokens": tokens, "ignore_eos": True, "sampling_seed": 5}
    return {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}


def scores(reply):
    return reply["meta_info"]["output_token_logprobs"]


def answer(server, tokens=20, prompt=PROMPT):
    return scores(server.call("/generate", body(tokens, prompt)))


def begin(server, pool, tokens=LONG, **fields):
    """Gives the future of a request's last event, once it has drawn a token."""
    asked = body(tokens) | {"stream": True} | fields
    asked["sampling_params"]["stream_interval"] = tokens
    stream = server.open("/generate", asked)
    stream.readline()

    def last_event():
        with stream:
            return json.loads(stream.read().decode().split("\n\n")[-3].split("data: ")[1])

    return pool.submit(last_event)


def spans(reply):
    found = reply["meta_info"]["weight_versions"]
    return [(span["version"], span["start"], span["end"]) for span in found]


@pytest.mark.parametrize(
    ("flags", "key", "status"),
    [
        ([], "", 403),
        (["--api-key", "user"], "user", 403),
        (["--api-key", "user", OPEN], "", 401),
        (["--api-key", "user", "--admin-api-key", "admin", OPEN], "user", 401),
        (["--admin-api-key", "admin"], "admin", None),
    ],
)
def test_the_routes_need_the_admin_key_or_the_flag(tmp_path, flags, key, status):
    with tiny_server(tmp_path, *flags) as server:
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        found = [server.status(route, {}, headers=headers) for route in ROUTES]
        assert found == ([status] * 5 if status else [400, 200, 200, 400, 200])


def test_every_reply_and_the_information_name_the_weights(server, new):
    assert update(server, new, weight_version="2") == {
        "success": True,
        "message": "Succeeded to update model weights.",
        "num_paused_requests": 0,
    }
    for route in ["/model_info", "/server_info"]:
        info = server.call(route)
        assert (info["model_path"], info["weight_version"]) == (str(new), "2")
    events = server.stream("/generate", body(5))
    assert {event["meta_info"]["weight_version"] for event in events} == {"2"}
    metadata = {"weight_version": "2", "weight_versions": [{"version": "2", "start": 0, "end": 4}]}
    asked = {"prompt": PROMPT, "max_tokens": 4, "ignore_eos": True}
    assert server.call("/v1/completions", asked)["metadata"] == metadata
    assert server.stream("/v1/completions", asked)[-1]["metadata"] == metadata
    update(server, new)
    assert server.call("/model_info")["weight_version"] == "2"


def test_a_wrong_or_cut_checkpoint_changes_nothing(server, new, tmp_path):
    def broken(name):
        return shutil.copytree(new, tmp_path / name)

    cut, lacking, other = broken("cut"), broken("lacking"), broken("other")
    last = sorted(cut.glob("*.safetensors"))[-1]
    last.write_bytes(last.read_bytes()[:-1])
    (lacking / last.name).unlink()
    write_config(other, MODELS["v3"] | {"rms_norm_eps": 0.5})
    narrow = retrained(new, tmp_path / "narrow", lambda name, x: x[1:] if "lm_head" in name else x)

    before = server.call("/generate", body())
    for folder, cause in [
        (cut, "cut short"),
        (lacking, "is missing"),
        (other, "norm_epsilon is 0.5"),
        (narrow, "lm_head"),
        (tmp_path / "absent", "there is no folder"),
    ]:
        assert cause in update(server, folder, 400, weight_version="2")["message"]
    for field, value in [("flush_cache", False), ("load_format", "dummy"), ("version", "2")]:
        assert update(server, new, 400, **{field: value})["message"].startswith(field)
    after = server.call("/generate", body())
    assert (scores(after), spans(after)) == (scores(before), [("1", 0, 20)])
    assert after["meta_info"]["cached_tokens"] > 0


@pytest.mark.parametrize("tensor", ["model.layers.2.self_attn.o_proj.weight", "lm_head.weight"])
def test_a_late_failure_goes_back_to_the_old_weights(server, old, tmp_path, tensor):
    before = answer(server)
    message = update(server, with_nan(old, tmp_path / "bad", tensor), 400)["message"]
    assert f"{tensor} holds a NaN" in message
    assert answer(server) == before


def test_with_no_way_back_nothing_is_served_until_an_update(old, new, tmp_path, pool):
    first = shutil.copytree(old, tmp_path / "first")
    with Server(first, *FLAGS) as server, Server(new, *FLAGS) as expected:
        shutil.copytree(new, first, dirs_exist_ok=True)
        pause(server, "retract")
        held = pool.submit(server.call, "/generate", body(), 503)
        server.wait_for_load(num_waiting_reqs=1)
        bad = with_nan(old, tmp_path / "bad", "lm_head.weight")
        assert "serves nothing until" in update(server, bad, 400)["message"]
        assert "no whole weights" in held.result()["message"]
        assert server.status("/continue_generation", {}) == 503
        assert server.status("/health") == server.status("/generate", body()) == 503
        update(server, first)
        assert (server.status("/health"), answer(server)) == (200, answer(expected))


def test_an_update_lets_running_requests_end_on_the_old_weights(server, new, pool, undisturbed):
    running = begin(server, pool)
    update(server, new, weight_version="2")
    assert (scores(running.result()), spans(running.result())) == (undisturbed, [("1", 0, LONG)])


def test_an_update_may_abort_them_and_stay_paused(server, new, pool):
    running = begin(server, pool, 15_000)
    update(server, new, abort_all_requests=True, keep_pause=True)
    assert running.result()["meta_info"]["finish_reason"]["type"] == "abort"
    held = pool.submit(answer, server)
    server.wait_for_load(num_waiting_reqs=1)
    go_on(server)
    assert len(held.result()) == 20


@pytest.mark.parametrize(("mode", "flushes"), [("retract", 200), ("in_place", 400)])
def test_a_pause_changes_no_bit(server, pool, undisturbed, mode, flushes):
    running = begin(server, pool)
    pause(server, mode)
    assert (server.status("/flush_cache"), server.status("/health")) == (flushes, 200)
    assert not running.done()
    go_on(server)
    assert scores(running.result()) == undisturbed
    assert running.result()["meta_info"]["total_retractions"] == (mode == "retract")


@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_a_paused_request_goes_on_as_a_new_one_would_on_the_new_weights(
    server, new, pool, undisturbed, mode
):
    running = begin(server, pool)
    pause(server, mode)
    assert update(server, new, weight_version="2")["num_paused_requests"] == 1
    go_on(server)
    reply = running.result()
    cut = spans(reply)[0][2]
    assert spans(reply) == [("1", 0, cut), ("2", cut, LONG)]
    assert reply["meta_info"]["weight_version"] == "2"
    assert server.status("/flush_cache") == 200
    on_new = answer(server, LONG - cut, PROMPT + reply["output_ids"][:cut])
    assert scores(reply) == undisturbed[:cut] + on_new


def test_a_pause_aborts_by_default_and_held_requests_can_be_aborted(server, pool):
    running = begin(server, pool, 15_000)
    assert server.status("/pause_generation", b"") == 200
    assert running.result()["meta_info"]["finish_reason"]["type"] == "abort"
    held = pool.submit(server.call, "/generate", body() | {"rid": "held"})
    server.wait_for_load(num_waiting_reqs=1)
    server.status("/abort_request", {"rid": "held"})
    assert held.result()["output_ids"] == []
    server.wait_for_load(num_reqs=0)
    assert (
        "abort, retract or in_place"
        in server.call("/pause_generation", {"mode": "x"}, 400)["message"]
    )


def test_a_paused_server_stops_when_it_is_told_to(server, pool):
    running = begin(server, pool, 15_000)
    pause(server, "in_place")
    server.process.send_signal(signal.SIGTERM)
    assert running.result()["meta_info"]["finish_reason"]["type"] == "abort"
    assert server.process.wait(30) == 0


def test_a_release_waits_for_a_pause_and_loses_no_request(server, pool, undisturbed):
    running = begin(server, pool)
    assert "/pause_generation" in release(server, status=400)["message"]
    pause(server, "in_place")
    assert release(server) is None
    go_on(server)
    server.wait_for_load(num_waiting_reqs=1)
    assert resume(server) is None
    assert scores(running.result()) == undisturbed


def test_released_weights_whose_files_have_changed_are_not_read(old, new, tmp_path):
    folder = shutil.copytree(old, tmp_path / "latest")
    with Server(folder, *FLAGS) as server:
        release(server)
        shutil.copytree(new, folder, dirs_exist_ok=True)
        resume(server)
        assert "have changed" in server.call("/generate", body(), 503)["message"]
        update(server, folder)
        assert len(answer(server)) == 20


@pytest.mark.skipif(SANITIZED, reason="a sanitizer keeps memory of its own")
def test_a_release_gives_the_memory_back(tmp_path):
    wide = TINY_CONFIG | {"vocab_size": 65536, "hidden_size": 512}  # 128 MiB of weights
    with Server(write_config(tmp_path, wide), *FLAGS, "--load-format", "dummy") as server:
        before, held = answer(server, 2), server.memory_mib("VmRSS")
        release(server, "weights")
        assert held - server.memory_mib("VmRSS") > 120
        resume(server)
        assert answer(server, 2) == before
