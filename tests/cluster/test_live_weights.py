"""After an update, a server gives the bits of one that started on the new weights."""

import functools
import os
import random
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from breadth import TEST_ALL
from draft_checkpoints import DRAFTS, write_draft
from exact_serving import EXACT, MTP, SCORED, WHOLE_SUMS, bits, each_alone, serve, total
from gguf_checkpoints import write_gguf
from live_weights import OPEN, UPDATE, go_on, pause, release, resume, retrained, update, with_nan
from narrow_models import MODELS
from nodes import Cluster, freeze
from pairs import Pair
from router_process import Router
from scrape import Scrape
from shoal_process import eventually
from test_recovery import BALANCES, REGROUPS, await_serving, started
from test_tiers import DISK, HIT, PROMPT, ask, await_written, in_folder, sources

DRAW = random.Random(1)
PROMPTS = [[DRAW.randrange(90) for _ in range(length)] for length in (70, 9)]
SAVER = "--enable-memory-saver"


@pytest.fixture(scope="session")
def versions(checkpoint, tmp_path_factory):
    @functools.cache
    def make(name):
        old = checkpoint(name).folder
        return old, retrained(old, tmp_path_factory.mktemp(name) / "new")

    return make


def replies(server):
    groups = len(server.call("/get_load"))
    return [
        server.call("/generate", SCORED | {"input_ids": ids, "data_parallel_rank": i % groups})
        for i, ids in enumerate(PROMPTS)
    ]


def fresh(folder, flags=""):
    return each_alone(folder, flags, PROMPTS)


# A model, the flags that may change bits, and those that may not.
CASES = [
    ("llama", "--tp 2 --quantization int4", "--dp 2"),
    ("v3", "--device reference --quantization fp8", ""),
    ("v41", "--tp 2", "--speculative-algorithm DSPARK"),
    ("v32", "", f"--pp-size 2 {MTP}"),
    ("v3", "", f"{WHOLE_SUMS} {BALANCES} --ep-num-redundant-experts 4"),
]
if TEST_ALL:
    CASES += [
        ("kimi_k25", "--tp 2", ""),
        ("v3_fp8", "--tp 2 --ep 2", "--disable-overlap-schedule"),
        ("v3", "--quantization w8a8_int8", ""),
        ("qwen3_5_moe", "", MTP),
        ("glm5_next", "--tp 2", MTP),
        ("kimi_k3", "", ""),
        ("v3", "--tp 2", "--dcp-size 2"),
        ("llama", "--tp 2 --enable-prefill-cp", "--pp-size 2"),
    ]


@pytest.mark.parametrize(("model", "rounding", "flags"), CASES)
def test_an_update_and_a_release_keep_the_bits_of_a_fresh_start(versions, model, rounding, flags):
    old, new = versions(model)
    with serve(old, f"{rounding} {flags} {OPEN} {SAVER}") as server:
        before = bits(replies(server))
        update(server, new, weight_version="2")
        after = replies(server)
        assert before != bits(after) == fresh(new, rounding)
        assert total(after, "cached_tokens") == 0
        assert {reply["meta_info"]["weight_version"] for reply in after} == {"2"}
        if "speculative" in flags:
            assert total(after, "spec_verify_ct") > 0
        if "eplb" in flags:
            assert Scrape(server)("eplb_moved_experts_total") > 0

        release(server)
        resume(server)
        assert bits(replies(server)) == bits(after)
        release(server)
        resume(server, "weights")
        update(server, old)
        resume(server, "kv_cache", "cuda_graph")
        assert bits(replies(server)) == before


def test_the_mtp_layer_is_updated_too(versions):
    old, new = versions("v32")
    with serve(new, f"{MTP} {OPEN}") as server:
        expected = total(replies(server), "spec_num_correct_drafts")
        update(server, old)
        assert total(replies(server), "spec_num_correct_drafts") != expected
        update(server, new)
        assert total(replies(server), "spec_num_correct_drafts") == expected


def test_a_draft_model_comes_back_from_its_own_folder(folder_of, tmp_path):
    old = folder_of("llama")
    new = retrained(old, tmp_path / "new")
    write_draft(tmp_path / "draft", DRAFTS["eagle3"])
    flags = "--speculative-algorithm EAGLE3 --disable-adaptive-speculation "
    flags += f"--speculative-draft-model-path {tmp_path / 'draft'}"
    with serve(old, f"{flags} {OPEN} {SAVER}") as server, serve(new, flags) as other:
        release(server)
        update(server, new)
        resume(server)
        found, expected = replies(server), replies(other)
        assert bits(found) == bits(expected)
        counted = "spec_num_correct_drafts"
        assert total(found, counted) == total(expected, counted)


def test_a_gguf_file_replaces_dummy_weights(tmp_path):
    file = tmp_path / "model.gguf"
    write_gguf(file, MODELS["v3"] | {"moe_intermediate_size": 32}, ["Q8_0", "Q4_1", "IQ4_NL"])
    with serve(file, f"--load-format dummy {OPEN}") as server:
        update(server, file)
        assert bits(replies(server)) == fresh(file)


def test_no_tier_keeps_what_the_old_weights_made(versions, tmp_path):
    old, new = versions("v3")
    with serve(old, f"{DISK} {OPEN}", env=in_folder(tmp_path)) as server:
        before = ask(server)
        await_written(server)
        update(server, new)
        after = ask(server)
        assert sources(after) == {}
        assert bits([after]) == each_alone(new, "", [PROMPT])
        await_written(server, 2 * HIT)
        update(server, old)
        again = ask(server)
        assert (sources(again), bits([again])) == ({"storage": HIT}, bits([before]))
    with serve(new, DISK, env=in_folder(tmp_path)) as server:
        shared = ask(server)
        assert (sources(shared), bits([shared])) == ({"storage": HIT}, bits([after]))


def test_one_rank_s_fault_leaves_every_rank_on_the_old_weights(versions, tmp_path):
    old, _ = versions("v3")
    bad = with_nan(old, tmp_path / "bad", "model.layers.2.mlp.experts.15.up_proj.weight")
    with serve(old, f"{WHOLE_SUMS} {OPEN}") as server:
        message = update(server, bad, 400)["message"]
        assert message.startswith("rank 1: ")
        assert "old weights have been read again" in message
        assert bits(replies(server)) == fresh(old)


def test_nodes_that_see_different_files_change_nothing(versions, tmp_path):
    old, new = versions("v3")
    with Cluster("--model-path", old, *EXACT, *WHOLE_SUMS.split(), OPEN) as cluster:
        nodes = []
        for node, folder in enumerate([old, new]):
            (tmp_path / str(node)).mkdir()
            (tmp_path / str(node) / "latest").symlink_to(folder)
            nodes.append(cluster.start(node, wrapper=["env", "-C", tmp_path / str(node)]))
        server = nodes[0].await_ready()
        assert "give every node the same" in update(server, "./latest", 400)["message"]
        assert bits(replies(server)) == fresh(old)


@pytest.mark.parametrize("flags", ["--dp 2", REGROUPS])
def test_a_rank_that_starts_again_gets_the_current_weights(versions, tmp_path, flags):
    old, new = versions("v3")
    first = shutil.copytree(old, tmp_path / "first")
    ranks = 2 if "--dp 2" in flags else 4
    with started(first, f"{flags} {OPEN} {SAVER}") as (_, server):
        update(server, new)
        shutil.rmtree(first)
        for lost in [1, 3][: ranks // 2]:  # Two of four have the only copies of some experts.
            os.kill(server.pid_of(lost), signal.SIGKILL)
        server.await_line("goes on without")
        assert bits(replies(server)) == fresh(new)
        await_serving(server, ranks)
        assert bits(replies(server)) == fresh(new)

        # This one is lost while the memory is released, and has loaded before the next update.
        release(server)
        lost = server.pid_of(1)
        os.kill(lost, signal.SIGKILL)
        eventually(lambda: server.pid_of(1) != lost)
        server.await_line(r"(?s)goes on without.*goes on without")
        update(server, old)
        resume(server)
        await_serving(server, ranks)
        assert bits(replies(server)) == fresh(old)


def test_a_rank_that_was_starting_during_an_update_catches_up(versions):
    old, new = versions("v3")
    with Cluster("--model-path", old, *EXACT, "--dp", 2, OPEN, nodes=1) as cluster:
        server = cluster.start(0, "--enable-metrics").await_ready()
        lost = server.pid_of(1)
        os.kill(lost, signal.SIGKILL)
        late = eventually(lambda: server.pid_of(1) != lost and server.pid_of(1))

        def has_its_device():  # It has heard which weights to load by then.
            return len(os.listdir(f"/proc/{late}/task")) > 2

        eventually(has_its_device)
        freeze(late)
        update(server, new)
        os.kill(late, signal.SIGCONT)
        server.await_line("was starting during an update")
        await_serving(server, 2)
        assert bits(replies(server)) == fresh(new)


def test_kv_moves_only_between_servers_with_the_same_weights(versions):
    old, new = versions("v3")
    body = SCORED | {"input_ids": PROMPTS[0]}
    with Pair("--model-path", old, *EXACT, OPEN, SAVER) as pair:
        pair.start_both(decode="--disaggregation-decode-enable-radix-cache")
        assert bits(pair.call(body)[1:]) == fresh(old)[:1]
        for first, second, folder in [
            (pair.prefill, pair.decode, new),
            (pair.decode, pair.prefill, old),
        ]:
            update(first, folder)
            assert all("do not match" in reply["message"] for reply in pair.call(body, 500))
            update(second, folder)
            assert bits(pair.call(body)[1:]) == fresh(folder)[:1]
        assert '["weights"]' in release(pair.decode, status=400)["message"]

        # A half whose other half has not come does not hold up an update.
        alone = pair.send(pair.prefill, pair.addressed(body), 503)
        pair.prefill.wait_for_load(num_reqs=1)
        update(pair.prefill, new)
        assert "send the request again" in alone.result()["message"]


def test_the_router_checks_its_caller_and_then_tells_every_worker(versions, tmp_path):
    old, new = versions("v3")
    admin = {"Authorization": "Bearer sesame"}
    with serve(old, OPEN) as one, serve(old, OPEN) as two:
        workers = ["--worker-urls", one.url, two.url, "--policy", "round_robin"]
        with Router(*workers) as router:
            assert "--allow-weight-updates" in router.call(UPDATE, {}, 403)["message"]
        with Router(*workers, "--admin-api-key", "sesame") as router:
            router.call(UPDATE, {"model_path": str(new)}, 401)
            refused = update(router, tmp_path / "absent", 400, admin)
            assert "there is no folder" in refused["message"]
            assert {one.call("/model_info")["weight_version"]} == {"default"}
        with Router(*workers, OPEN) as router, ThreadPoolExecutor(2) as pool:
            pause(router, "retract")
            sent = [
                pool.submit(router.call, "/generate", SCORED | {"input_ids": ids})
                for ids in PROMPTS
            ]
            for worker in [one, two]:
                worker.wait_for_load(num_waiting_reqs=1)
            reply = update(router, new, weight_version="2")
            assert reply["num_paused_requests"] == 2
            assert [worker["status"] for worker in reply["workers"]] == [200, 200]
            go_on(router)
            assert bits(reply.result() for reply in sent) == fresh(new)
