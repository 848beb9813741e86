"""A prefix that comes back from host memory or from disk gives the bits that computing it gives."""

import json
import os
import random
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from breadth import TEST_ALL
from exact_serving import EXACT, MTP, SCORED, WHOLE_SUMS, bits, each_alone, serve
from nodes import Cluster
from pairs import Pair
from scrape import Scrape
from shoal_process import eventually, run

DRAW = random.Random(0)
PROMPT, OTHER = ([DRAW.randrange(90) for _ in range(length)] for length in (300, 480))
HIT = 288
HOST = "--max-total-tokens 512 --enable-hierarchical-cache --hicache-ratio 4"
DISK = f"{HOST} --hicache-storage-backend file"

# A model, the flags that may change bits, and those that may not.
CASES = [
    ("v32", "--tp 2", MTP),
    ("llama", "--tp 2", ""),
    ("qwen3_5_moe", "", ""),
    ("v41", "", ""),
    ("v3", "--tp 2", "--dcp-size 2"),
]
if TEST_ALL:
    CASES += [
        ("v32", "--tp 2", "--pp-size 2"),
        ("v32", "--tp 2 --attn-cp-size 2", ""),
        ("qwen3_5_moe", "--tp 2", "--pp-size 2"),
        ("v32", "", MTP),
        ("v3", "--tp 4 --attn-dp-size 2", ""),
        ("v3", "", WHOLE_SUMS),
        ("v3", "", "--dp 2"),
        ("v3", "--device reference", "--disable-overlap-schedule"),
        ("v3_fp8", "--kv-cache-dtype fp8_e4m3", ""),
        ("v41", "--tp 2", "--speculative-algorithm DSPARK"),
        ("glm5_next", "--tp 2", MTP),
        ("kimi_k3", "", ""),
    ]


def in_folder(folder):
    return os.environ | {"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(folder)}


def ask(server, prompt=PROMPT, **fields):
    return server.call(
        "/generate", SCORED | {"input_ids": prompt, "data_parallel_rank": 0} | fields
    )


def sources(reply):
    details = reply["meta_info"]["cached_tokens_details"]
    assert sum(details.values()) == reply["meta_info"]["cached_tokens"]
    return {tier: tokens for tier, tokens in details.items() if tokens}


def await_written(server, tokens=HIT):
    eventually(lambda: Scrape(server)("backuped_tokens_total") >= tokens)


def flush(server):
    eventually(lambda: server.status("/flush_cache") == 200)


@pytest.mark.parametrize(("model", "rounding", "flags"), CASES)
def test_no_tier_changes_a_bit(checkpoint, tmp_path, model, rounding, flags):
    folder = checkpoint(model).folder
    with serve(folder, f"{rounding} {flags} {DISK}", env=in_folder(tmp_path)) as server:
        computed = ask(server)
        await_written(server)
        ask(server, OTHER)
        from_host = ask(server)
        flush(server)
        assert Scrape(server)("hicache_host_used_tokens") == 0
        from_disk, from_device = ask(server), ask(server)
        metrics = Scrape(server)
    replies = [computed, from_host, from_disk, from_device]
    assert bits(replies) == each_alone(folder, rounding, [PROMPT]) * 4
    assert list(map(sources, replies)) == [{}, {"host": HIT}, {"storage": HIT}, {"device": HIT}]
    for source in ["device", "host", "storage"]:
        assert metrics("cached_tokens_total", cache_source=source) == HIT
    assert metrics("load_back_tokens_total") == 2 * HIT
    assert metrics("prefetched_tokens_total") == HIT
    assert metrics("hicache_storage_failures_total") == 0


@pytest.mark.parametrize(("model", "rounding"), [("v3", "--tp 2"), ("qwen3_5_moe", "")])
def test_writing_back_stores_only_what_is_evicted_and_changes_no_bit(checkpoint, model, rounding):
    folder = checkpoint(model).folder
    flags = f"{rounding} {HOST} --hicache-write-policy write_back --max-mamba-cache-size 64"
    with serve(folder, flags) as server:
        computed = ask(server)
        assert Scrape(server)("hicache_backup_tokens_total") == 0
        ask(server, OTHER)
        from_host = ask(server)
    assert sources(from_host) == {"host": HIT}
    assert bits([computed, from_host]) == each_alone(folder, rounding, [PROMPT]) * 2


def test_files_outlive_a_server_and_damaged_ones_are_computed_again(checkpoint, tmp_path):
    folder = checkpoint("v3").folder
    with serve(folder, DISK, env=in_folder(tmp_path)) as server:
        replies = [ask(server)]
        await_written(server)
    with serve(folder, f"{DISK} --cpu-threads 2", env=in_folder(tmp_path)) as server:
        replies.append(ask(server))
        assert sources(replies[-1]) == {"storage": HIT}
        assert sources(ask(server, cache_salt="another")) == {}
        await_written(server)
    # A later page's file has an earlier time.
    files = sorted(tmp_path.glob("*/*/*"), key=lambda file: file.stat().st_mtime_ns)
    tenth = files[len(files) // 2 - 10]
    tenth.write_bytes(tenth.read_bytes()[:-1] + b"?")
    with serve(folder, DISK, env=in_folder(tmp_path)) as server:
        replies.append(ask(server))
        assert sources(replies[-1]) == {"storage": 9 * 16}
        assert Scrape(server)("hicache_storage_failures_total") == 1
    assert bits(replies) == each_alone(folder, "", [PROMPT]) * 3


def test_one_recomputation_replaces_all_damaged_files_and_a_removed_folder(checkpoint, tmp_path):
    parent = tmp_path / "parent"

    def empty_each_file():
        for file in parent.glob("*/*/*"):
            file.write_bytes(b"")

    with serve(checkpoint("v3").folder, DISK, env=in_folder(parent)) as server:
        ask(server)
        await_written(server)
        for damage in [empty_each_file, lambda: shutil.rmtree(parent)]:
            written = Scrape(server)("backuped_tokens_total")
            damage()
            flush(server)
            assert sources(ask(server)) == {}
            await_written(server, written + HIT)
        flush(server)
        assert sources(ask(server)) == {"storage": HIT}


def test_a_hub_model_that_has_moved_on_does_not_read_the_old_commits_files(checkpoint, tmp_path):
    repository = tmp_path / "hub/models--org--model"
    (repository / "refs").mkdir(parents=True)
    env = in_folder(tmp_path) | {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}

    def hit(commit):
        snapshot = repository / "snapshots" / commit
        shutil.copytree(checkpoint("v3").folder, snapshot, dirs_exist_ok=True)
        (repository / "refs/main").write_text(commit)
        with serve("org/model", DISK, env=env) as server:
            cached = ask(server)["meta_info"]["cached_tokens"]
            await_written(server, HIT - cached)
        return cached

    assert [hit(digit * 40) for digit in "aab"] == [0, HIT, 0]


def test_a_flush_does_not_make_requests_wait_for_a_stuck_disk(checkpoint, tmp_path):
    with serve(checkpoint("v3").folder, DISK, env=in_folder(tmp_path)) as server:
        ask(server)
        await_written(server)
        flush(server)
        pipe = max(tmp_path.glob("*/*/*"), key=lambda file: file.stat().st_mtime_ns)  # Page 0.
        pipe.unlink()
        os.mkfifo(pipe)  # Opening it blocks the reader.
        body = {"input_ids": PROMPT, "rid": "stuck"}
        with ThreadPoolExecutor() as pool:
            stuck = pool.submit(server.status, "/generate", body)
            eventually(lambda: server.call("/get_load")[0]["num_reqs"] == 1)
            ask(server, PROMPT[:8])
            server.status("/abort_request", {"rid": "stuck"})
            stuck.result()
        flush(server)
        assert ask(server, PROMPT[:8])["output_ids"]


def test_only_servers_that_would_cache_the_same_values_share_files(checkpoint, tmp_path):
    folder = checkpoint("v3").folder
    edited = shutil.copytree(folder, tmp_path / "edited")

    def hit(model, flags=""):
        with serve(model, f"{DISK} {flags}", env=in_folder(tmp_path)) as server:
            cached = ask(server)["meta_info"]["cached_tokens"]
            await_written(server, HIT - cached)
        return cached

    assert [hit(folder), hit(edited), hit(folder, WHOLE_SUMS)] == [0, HIT, HIT]
    next(edited.glob("*.safetensors")).touch()
    assert hit(edited) == 0
    overrides = '--json-model-override-args {"rms_norm_eps":0.001}'
    for flags in [overrides, "--tp 2", "--device reference"]:
        assert hit(folder, flags) == 0, flags


def test_a_prefill_server_loads_what_it_sends(checkpoint):
    folder = checkpoint("v3").folder
    with Pair("--model-path", folder, "--skip-tokenizer-init", *EXACT, *HOST.split()) as pair:
        pair.start_both()
        replies = [pair.call(SCORED | {"input_ids": ids}) for ids in [PROMPT, OTHER, PROMPT]]
        assert Scrape(pair.prefill)("cached_tokens_total", cache_source="host") > 0
        assert "there is no prefix cache on a decode server without" in "".join(pair.decode.log)
    assert bits([replies[2][1]]) == each_alone(folder, "", [PROMPT])


# A model, the prefill server's layout, and the decode server's.
APART = [("v32", "", "--tp 2"), ("qwen3_5_moe", "", ""), ("v41", "", "")]
if TEST_ALL:
    APART += [("v3", "--tp 2", "--tp 2 --pp-size 2"), ("llama", "", "--tp 2")]


@pytest.mark.parametrize(("model", "prefill", "decode"), APART)
def test_only_what_a_decode_server_lacks_moves_to_it(checkpoint, model, prefill, decode):
    flags = ["--model-path", checkpoint(model).folder, "--skip-tokenizer-init", *EXACT]
    with Pair(*flags) as pair:
        pair.start_both(prefill, f"{decode} {HOST} --disaggregation-decode-enable-radix-cache")

        def move(prompt):
            reply = pair.call(SCORED | {"input_ids": prompt})[1]
            return reply, Scrape(pair.decode)("kv_transfer_total_mb")

        (first, whole), (from_device, rest) = move(PROMPT), move(PROMPT)
        move(OTHER)
        from_host, rest_again = move(PROMPT)
        assert Scrape(pair.decode)("load_back_tokens_total") == HIT
        next_turn = PROMPT + first["output_ids"] + OTHER[:20]
        cached = move(next_turn)[0]
        flush(pair.decode)
        uncached = move(next_turn)[0]
        # One whole page less, with the same window and state.
        page = whole - move(OTHER[: len(PROMPT) - 16])[1]
    assert rest == rest_again == pytest.approx(whole - HIT // 16 * page)
    assert page > 0
    assert bits([from_device, from_host, cached]) == bits([first, first, uncached])


def test_a_decode_server_keeps_its_own_output_unless_told_not_to(checkpoint):
    flags = ["--model-path", checkpoint("v3").folder, "--skip-tokenizer-init"]
    with Pair(*flags, "--disaggregation-decode-enable-radix-cache") as pair:
        pair.start_both()

        def moved_for_next_turn():
            reply = pair.call(SCORED | {"input_ids": PROMPT})[1]
            pair.call(SCORED | {"input_ids": PROMPT + reply["output_ids"]})
            return Scrape(pair.decode)("kv_transfer_total_mb")

        last_page = moved_for_next_turn()
        pair.decode.process.kill()
        pair.start("decode", "--disaggregation-decode-radix-cache-prompt-only").await_ready()
        assert moved_for_next_turn() == pytest.approx(3 * last_page)


def test_a_replica_that_starts_again_has_lost_its_host_tier_and_not_its_files(checkpoint, tmp_path):
    flags = ["--model-path", checkpoint("v3").folder, "--dp", 2, *EXACT, *DISK.split()]
    with Cluster(*flags, nodes=1) as cluster:
        server = cluster.start(0, "--enable-metrics", env=in_folder(tmp_path))
        server.await_ready()
        first = ask(server)
        await_written(server)
        os.kill(server.pid_of(0), signal.SIGKILL)
        server.await_line("goes on without rank 0")
        eventually(lambda: Scrape(server)("rank_serving") == 2, 60)
        again = ask(server)
    assert sources(again) == {"storage": HIT}
    assert bits([again]) == bits([first])


def test_ranks_that_regroup_keep_their_host_tiers(checkpoint, tmp_path):
    layout = "--tp 4 --attn-dp-size 4 --moe-a2a-backend deepep --max-lost-ranks 1"
    flags = ["--model-path", checkpoint("v3").folder, *EXACT, *f"{layout} {DISK}".split()]
    with Cluster(*flags, nodes=1) as cluster:
        server = cluster.start(0, env=in_folder(tmp_path)).await_ready()
        first = ask(server)
        long = {"input_ids": OTHER[:200], "data_parallel_rank": 0, "stream": True}
        long["sampling_params"] = {"max_new_tokens": 300, "ignore_eos": True}
        with server.open("/generate", long) as stream:
            stream.readline()
            os.kill(server.pid_of(1), signal.SIGKILL)
            assert stream.read().endswith(b"data: [DONE]\n\n")
        server.await_line("goes on without rank 1")
        again = ask(server)
    assert sources(again) == {"host": HIT}
    assert bits([again]) == bits([first])


def test_groups_of_two_ranks_read_their_files_after_a_loss_and_a_return(checkpoint, tmp_path):
    layout = "--tp 4 --attn-dp-size 2 --moe-a2a-backend deepep --max-lost-ranks 2"
    flags = ["--model-path", checkpoint("v3").folder, *EXACT, *f"{layout} {DISK}".split()]
    with Cluster(*flags, nodes=1) as cluster:
        server = cluster.start(0, "--enable-metrics", env=in_folder(tmp_path)).await_ready()
        replies = [ask(server)]
        await_written(server)
        os.kill(server.pid_of(1), signal.SIGKILL)
        server.await_line("goes on without rank")
        eventually(lambda: Scrape(server)("rank_serving") == 4, 60)
        replies += [ask(server, data_parallel_rank=group) for group in [0, 1]]
    assert list(map(sources, replies)) == [{}, {"storage": HIT}, {"storage": HIT}]
    assert bits(replies) == bits(replies[:1]) * 3


def test_a_nodes_ranks_keep_one_copy_of_equal_entries(checkpoint):
    def tier(model, flags):
        common = ["--model-path", checkpoint(model).folder, "--device", "cpu", "--json"]
        result = run("plan", *common, "--skip-tokenizer-init", *f"{HOST} {flags}".split())
        return json.loads(result.stdout)["host_tier"]

    alone = tier("v3", "")
    for flags, ranks in [("--tp 4", 4), ("--tp 4 --nnodes 2", 2), ("--tp 4 --attn-dp-size 2", 2)]:
        shared = tier("v3", flags)
        assert shared["ranks_per_kv_copy"] == ranks
        assert shared["bytes_per_rank"] * ranks == alone["bytes_per_rank"]
        assert shared["kv_tokens_per_rank"] == alone["kv_tokens_per_rank"]
    assert tier("llama", "--tp 2")["ranks_per_kv_copy"] == 1


def test_the_plan_sizes_the_host_tier(checkpoint):
    def plan(flags):
        model = checkpoint("qwen3_5_moe").folder
        common = ["--device", "cpu", "--skip-tokenizer-init", "--json"]
        return run("plan", "--model-path", model, *common, *flags.split())

    planned = json.loads(plan(HOST).stdout)
    tier = planned["host_tier"]
    assert tier["kv_tokens_per_rank"] == 4 * 512
    assert tier["state_checkpoints_per_rank"] == 4 * planned["state_checkpoints_per_rank"] > 0
    sized = json.loads(plan(f"{HOST} --hicache-size 0.05").stdout)["host_tier"]
    assert 0.049e9 < sized["bytes_per_rank"] <= 0.05e9
    assert json.loads(plan(f"{HOST} --disable-radix-cache").stdout)["host_tier"] is None
    assert "the host tier does not fit" in plan(f"{HOST} --hicache-size 1e6").stderr
    assert "less than one page" in plan(f"{HOST} --hicache-size 1e-9").stderr


def test_a_folder_that_cannot_be_made_stops_the_start(checkpoint, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(RuntimeError, match=r"the disk tier cannot use .*: Not a directory"):
        serve(checkpoint("v3").folder, DISK, env=in_folder(tmp_path / "file"))
