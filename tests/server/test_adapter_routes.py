"""How requests name LoRA adapters, and what loading one accepts and refuses."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from live_weights import OPEN, go_on, pause
from lora_adapters import LOAD, load, save_adapter, unload, with_peft, write_adapter
from narrow_models import MODELS
from openai_chat import client_of
from safetensors.torch import load_file
from scripted_model import TEMPLATE, write_tokenizer
from shoal_process import Server, run
from small_checkpoints import load_oracle, write_checkpoint
from test_weight_routes import LONG, begin, body, scores

FLAGS = ["--cpu-threads", 1, "--enable-deterministic-inference", "--served-model-name", "m:Q4"]
OUT = "base_model.model.model.layers.0.self_attn.o_proj"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    weights = write_checkpoint(folder / "model", MODELS["v3"])
    write_tokenizer(folder / "model", chat_template=TEMPLATE)
    for seed, name in enumerate("ab"):
        write_adapter(weights, folder / name, seed, only="o_proj|layers.0.mlp")
    return folder, weights


def serve(files, *flags):
    return Server(files[0] / "model", *FLAGS, "--lora-paths", f"a={files[0]}/a", *flags)


@pytest.fixture(scope="module")
def server(files):
    as_json = json.dumps({"lora_name": "b:1", "lora_path": str(files[0] / "b"), "pinned": True})
    with serve(files, as_json, OPEN) as server:
        yield server


def answer(server, name, tokens=20):
    return scores(server.call("/generate", body(tokens) | {"lora_path": name}))


def test_openai_s_client_lists_adapters_and_names_them_in_each_way(server, files):
    client = client_of(server)
    listed = [(card.id, card.parent, card.root) for card in client.models.list()]
    assert listed[1:] == [("a", "m:Q4", f"{files[0]}/a"), ("b:1", "m:Q4", f"{files[0]}/b")]
    assert client.models.retrieve("m:Q4:a").id == "a"

    def completed(model, **fields):
        asked = {"prompt": [3, 4, 5], "max_tokens": 1, "logprobs": 0, "temperature": 0}
        reply = client.completions.create(model=model, extra_body=fields, **asked)
        assert reply.model == model
        return reply.choices[0].logprobs.token_logprobs

    base, a, b = (completed("m:Q4", lora_path=name) for name in [None, "a", "b:1"])
    assert base != a != b != base == completed("default")
    for unknown in ["A", "m:Q4:"]:
        server.call("/v1/completions", {"model": unknown, "prompt": [1]}, 400)
    assert completed("m:Q4:a") == completed("other:a") == completed("a") == a
    assert completed("m:Q4:b:1") == completed("b:1", lora_path="a") == b


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}),
        ("/v1/messages", {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}),
        ("/v1/responses", {"input": "a", "max_output_tokens": 1}),
    ],
)
def test_every_api_refuses_an_adapter_that_is_not_loaded(server, route, fields):
    server.call(route, fields | {"model": "m:Q4:a"})
    assert r"or one of [\"a\", \"b:1\"]" in json.dumps(
        server.call(route, fields | {"model": "m:Q4:c"}, 400)
    )


def test_a_batch_needs_a_name_for_each_prompt(server):
    asked = {"input_ids": [[1], [2], [3]], "lora_path": ["a", None]}
    assert "a list of 3" in server.call("/generate", asked, 400)["message"]


def changed(tensors=None, **config):
    def write(files, folder):
        own = load_file(files[0] / "a/adapter_model.safetensors") | (tensors or {})
        own = {name: x for name, x in own.items() if x is not None}
        save_adapter(folder, own, **{"r": 4, "lora_alpha": 8} | config)

    return write


def cut(files, folder):
    shutil.copytree(files[0] / "a", folder)
    os.truncate(folder / "adapter_model.safetensors", 3000)


def pickled(files, folder):
    shutil.copytree(files[0] / "a", folder)
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")


def pair_at(module):
    return {
        f"{module}.lora_A.weight": torch.ones(4, 32),
        f"{module}.lora_B.weight": torch.ones(32, 4),
    }


def stacked_by_an_old_peft(files, folder):
    with_peft(load_oracle(folder.parent / "oracle", files[1]), folder, target_modules=["down_proj"])
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"peft_version": "0.18.1"}))


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (changed(use_dora=True, bias="all"), "sets bias, use_dora"),
        (changed(modules_to_save=["lm_head"]), "sets modules_to_save"),
        (changed(an_option_of_tomorrow={"on": 1}), "sets an_option_of_tomorrow"),
        (changed(init_lora_weights="pissa"), "changes the base model's weights too"),
        (changed(peft_type="IA3"), "only LORA"),
        (changed(target_modules=["o_proj"]), "down_proj, which adapter_config.json leaves out"),
        (changed(layers_to_transform=0), "layers.1.self_attn.o_proj, which"),
        (lambda files, to: changed()(files, to / "named"), "bad/named"),
        (changed(r=2), "rank 4, and its adapter_config.json says 2"),
        (changed(rank_pattern={"(": 4}), "no regular expression"),
        (changed(pair_at("base_model.model.lm_head")), "without lm_head"),
        (changed(pair_at("model.layers.9.self_attn.o_proj")), "not one of this model's"),
        (changed({f"{OUT}.lora_A.weight": torch.ones(4, 8)}), "the model's weight is [32, 64]"),
        (changed({f"{OUT}.lora_B.weight": None}), "no lora_A and lora_B"),
        (changed({f"{OUT}.lora_B.weight": torch.full((32, 4), torch.nan)}), "NaN"),
        (lambda files, to: write_adapter(files[1], to, rank=5, only="o_proj"), "--max-lora-rank 5"),
        (lambda files, to: write_adapter(files[1], to, only="q_b"), "these: self_attn.q_b_proj"),
        (stacked_by_an_old_peft, "before 0.19"),
        (cut, "adapter_model.safetensors"),
        (pickled, "safe_serialization"),
        (lambda *_: None, "there is no folder"),
    ],
)
def test_a_bad_adapter_is_named_and_changes_nothing(server, files, tmp_path, write, words):
    before = answer(server, "a")
    write(files, tmp_path / "bad")
    reply = load(server, "bad", tmp_path / "bad", 400)
    assert words in reply["error_message"]
    assert list(reply["loaded_adapters"]) == ["a", "b:1"]
    assert answer(server, "a") == before


def test_a_vision_tower_and_pefts_own_spellings_change_nothing(server, files, tmp_path):
    tower = pair_at("base_model.model.model.visual.blocks.0.attn.proj")
    changed(tower, bias="none", use_dora=False, modules_to_save=None, loftq_config={})(
        files, tmp_path
    )
    load(server, "same", tmp_path / "adapter_config.json")
    assert answer(server, "same") == answer(server, "a")
    unload(server, "same")


def test_an_unloaded_adapter_serves_its_requests_and_then_gives_up_its_slot(files):
    with serve(files, OPEN, "--max-loaded-loras", 1) as server, ThreadPoolExecutor(1) as pool:
        expected = answer(server, "a", LONG)
        assert "--max-loaded-loras" in load(server, "b", files[0] / "b", 400)["error_message"]
        running = begin(server, pool, lora_path="a")
        pause(server, "in_place")
        assert unload(server, "a")["loaded_adapters"] == {}
        server.call("/v1/completions", {"model": "a", "prompt": [1]}, 400)
        assert "still hold" in load(server, "a", files[0] / "b", 400)["error_message"]
        go_on(server)
        load(server, "a", files[0] / "b")
        assert scores(running.result()) == expected
        assert answer(server, "a") != expected[:20]
        assert "no adapter named" in unload(server, "b", 400)["error_message"]


def test_loading_needs_the_admin_key_and_room(files):
    asked = {"lora_name": "b", "lora_path": str(files[0] / "b")}
    with serve(files) as server:
        assert "--admin-api-key" in server.call(LOAD, asked, 403)["message"]
    with Server(files[0] / "model", *FLAGS, "--admin-api-key", "sesame") as server:
        server.call(LOAD, asked, 401)
        refused = load(server, "b", files[0] / "b", 400, headers={"Authorization": "Bearer sesame"})
        assert "--enable-lora" in refused["error_message"]


@pytest.mark.parametrize("paths", ["{a: ./lr=1}", "[{lora_name: a, lora_path: ./lr=1}]", "./lr=1"])
def test_a_config_file_gives_adapters_in_each_form(files, tmp_path, paths):
    shutil.copytree(files[0] / "a", tmp_path / "lr=1")
    (tmp_path / "serve.yaml").write_text(f"lora-paths: {paths}")
    with Server(files[0] / "model", *FLAGS, "--config", "serve.yaml", cwd=tmp_path) as server:
        assert server.call("/v1/models")["data"][1]["root"] == "./lr=1"


def test_the_plan_counts_the_slots(files):
    def plan(*flags):
        done = run("plan", "--model-path", files[0] / "model", "--device", "cpu", "--json", *flags)
        return json.loads(done.stdout) if done.returncode == 0 else done.stderr

    room = ["--enable-lora", "--max-lora-rank", 64, "--lora-target-modules"]
    few, many = (plan(*room, "o_proj", "--max-loras-per-batch", n) for n in [8, 16])
    each = 3 * 64 * (32 + 64) * 2  # Layers, the rank, o_proj's two sides, and BF16.
    assert many["bytes_per_rank"]["adapters"] - few["bytes_per_rank"]["adapters"] == 8 * each
    assert plan("--lora-paths", files[0] / "a")["lora_slots"] == 8
    assert "none of the LoRA targets c_attn" in plan(*room, "o_proj", "c_attn")["warnings"][0]
    assert "self_attn.kv_b_proj" in plan(*room, "c_attn")
    assert "lm_head is not supported" in plan(*room, "lm_head")
