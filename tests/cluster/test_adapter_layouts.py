"""An adapter gives the same bits whatever is beside it, and wherever its state has been."""

import functools
import os
import random
import shutil
import signal

import pytest
from exact_serving import EXACT, MTP, SCORED, WHOLE_SUMS, bits, serve, total
from live_weights import OPEN, go_on, pause, release, resume, retrained, update
from lora_adapters import ROOM, load, unload, write_adapter
from pairs import Pair
from router_process import Router
from scrape import Scrape
from test_recovery import BALANCES, REGROUPS, await_serving, started, streams, undisturbed
from test_tiers import DISK, HIT, ask, await_written, flush, in_folder, sources

DRAW = random.Random(2)
PROMPT = [DRAW.randrange(90) for _ in range(70)]
NAMES = ["a", None, "b"]
MIXED = SCORED | {"input_ids": [PROMPT] * len(NAMES), "lora_path": NAMES}


@pytest.fixture(scope="session")
def adapted(checkpoint, tmp_path_factory):
    """A model's folder, that of its adapters, the flags to load them, and MIXED's bits."""

    @functools.cache
    def make(name):
        model, folder = checkpoint(name), tmp_path_factory.mktemp("adapters")
        write_adapter(model.weights, folder / "a")
        write_adapter(model.weights, folder / "b", 1, rank=3, only="o_proj|down_proj")
        flags = f"--lora-paths a={folder}/a b={folder}/b"
        with serve(model.folder, f"{flags} --disable-radix-cache") as server:
            alone = [ask(server, PROMPT, lora_path=adapter) for adapter in NAMES]
        assert len({str(found) for found in bits(alone)}) == len(NAMES)
        return model.folder, folder, flags, bits(alone)

    return make


def mixed(server, **fields):
    return bits(server.call("/generate", MIXED | fields))


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("v32", f"--pp-size 2 {MTP} --chunked-prefill-size 48"),
        ("v3_fp8", WHOLE_SUMS),
        ("v3", f"{WHOLE_SUMS} {BALANCES} --ep-num-redundant-experts 4"),
        ("qwen3_5_moe", "--dp 2"),
    ],
)
def test_neighbours_layouts_and_the_cache_change_no_bit(adapted, model, flags):
    folder, _, adapters, alone = adapted(model)
    with serve(folder, f"{adapters} {flags}") as server:
        first, again = (server.call("/generate", MIXED | {"data_parallel_rank": 0}) for _ in "12")
        assert bits(first) == bits(again) == alone
        assert total(first, "cached_tokens") == 0 < total(again, "cached_tokens")
        if "eplb" in flags:
            assert Scrape(server)("eplb_moved_experts_total") > 0


def test_room_for_adapters_changes_no_bit_of_the_base_model(adapted):
    folder, _, _, alone = adapted("v3")
    with serve(folder, "") as server:
        assert bits([ask(server, PROMPT)]) == alone[1:2]


def test_every_tier_knows_an_adapter_by_its_weights(adapted, tmp_path):
    folder, adapters, _, _ = adapted("v3")
    with serve(folder, f"{ROOM} {OPEN} {DISK}", env=in_folder(tmp_path)) as server:
        load(server, "policy", adapters / "a")
        computed = ask(server, lora_path="policy")
        await_written(server)
        unload(server, "policy")
        load(server, "policy", adapters / "b")
        other = ask(server, lora_path="policy")
        assert sources(other) == sources(ask(server)) == {}
        assert bits([other]) != bits([computed])
        await_written(server, 3 * HIT)
        flush(server)
        load(server, "renamed", shutil.copytree(adapters / "a", tmp_path / "copy"))
        stored = ask(server, lora_path="renamed")
        assert sources(stored) == {"storage": HIT}
        assert bits([stored]) == bits([computed])


def test_prefill_and_decode_apart_agree_on_the_adapter_and_not_on_its_slot(adapted):
    folder, adapters, flags, alone = adapted("v3")
    with Pair("--model-path", folder, *EXACT, OPEN) as pair:
        pair.start_both(f"{flags} {WHOLE_SUMS}", f"--lora-paths b={adapters}/b a={adapters}/a")
        assert bits(pair.call(MIXED)[1]) == alone
        unload(pair.decode, "a")
        load(pair.decode, "a", adapters / "b")
        refused = pair.call(SCORED | {"input_ids": PROMPT, "lora_path": "a"}, 500)
        assert all("LoRA adapters" in reply["message"] for reply in refused)


@pytest.mark.parametrize("layout", [WHOLE_SUMS, "--pp-size 2"])
def test_streams_go_on_through_a_load(adapted, layout):
    folder, adapters, _, alone = adapted("v3")
    with serve(folder, f"{ROOM} {OPEN} {layout}") as server:
        with streams(server, undisturbed(server)):
            pause(server, "in_place")
            load(server, "a", adapters / "a")
            go_on(server)
            load(server, "b", adapters / "b")
        assert mixed(server) == alone


def test_adapters_outlast_an_update_and_a_release(adapted, tmp_path):
    folder, adapters, flags, alone = adapted("v3")
    new = retrained(folder, tmp_path / "new")
    with serve(new, f"{flags} {WHOLE_SUMS} {OPEN} --enable-memory-saver") as server:
        unload(server, "a")
        release(server)
        load(server, "a", adapters / "a")
        resume(server)
        assert mixed(server) != alone
        update(server, folder)
        assert mixed(server) == alone


@pytest.mark.parametrize(("layout", "ranks"), [("--dp 2", 2), (REGROUPS, 4)])
def test_ranks_that_regroup_or_start_again_get_the_adapters(adapted, tmp_path, layout, ranks):
    folder, adapters, _, alone = adapted("v3")
    own = shutil.copytree(adapters, tmp_path / "own")
    with started(folder, f"{layout} {OPEN} --lora-paths a={own}/a") as (_, server):
        load(server, "b", own / "b")
        load(server, "deleted", shutil.copytree(own / "a", own / "deleted"))
        shutil.rmtree(own / "deleted")
        os.kill(server.pid_of(1), signal.SIGKILL)
        server.await_line("goes on without")
        assert mixed(server) == alone
        server.await_line('the adapter "deleted" was unloaded')
        await_serving(server, ranks)
        assert mixed(server, data_parallel_rank=1) == alone
        server.call("/generate", MIXED | {"lora_path": "deleted"}, 400)


def test_the_router_loads_an_adapter_on_every_worker(adapted):
    folder, adapters, _, alone = adapted("v3")
    with serve(folder, f"{ROOM} {OPEN}") as one, serve(folder, f"{ROOM} {OPEN}") as two:
        workers = ["--worker-urls", one.url, two.url, "--policy", "round_robin"]
        with Router(*workers, OPEN) as router:
            for name in "ab":
                load(router, name, adapters / name)
            assert mixed(router) == mixed(router) == alone
            load(router, "a", adapters / "a")
            assert "already loaded" in load(router, "a", adapters / "b", 400)["error_message"]
            unload(two, "a")
            assert (
                f"succeeded on {two.url}" in load(router, "a", adapters / "b", 400)["error_message"]
            )
            assert list(unload(router, "a")["loaded_adapters"]) == ["b"]
        with Router(*workers) as router:
            router.call("/unload_lora_adapter", {"lora_name": "b"}, 403)
