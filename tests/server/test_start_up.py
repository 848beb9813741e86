"""What start-up says about a checkpoint that is missing, cut or not what its config describes."""

import http.client
import json
import os
import shutil
import socket
import subprocess

import pytest
import torch
from nodes import free_port
from safetensors.torch import load_file, save_file
from shoal_process import PROGRAM, Server, run, write_config
from small_checkpoints import write_checkpoint
from small_configs import FAMILIES

SHARD = "model-00002-of-00003.safetensors"
INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    folder = tmp_path_factory.mktemp("intact")
    write_checkpoint(folder, "v3_fp8")
    return folder


@pytest.fixture
def folder(intact, tmp_path):
    return shutil.copytree(intact, tmp_path / "model")


def refusal(folder, *flags):
    result = run("serve", "--model-path", folder, "--device", "cpu", "--port", 0, *flags)
    assert result.returncode == 2, result.stderr
    cause, *remedy = result.stderr[result.stderr.index("error: ") :].splitlines()
    assert remedy
    return cause


@pytest.mark.parametrize(
    ("file", "damage", "words"),
    [
        (SHARD, None, "is missing"),
        (SHARD, lambda data: data[:-1], "is cut short"),
        (SHARD, lambda data: data[:100], "is cut short"),
        (SHARD, lambda data: b"", "is cut short"),
        (SHARD, lambda data: b"<html>Sign in to download</html>", "no safetensors header"),
        (SHARD, lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (SHARD, lambda data: data.replace(b'"shape"', b'"shope"', 1), "malformed"),
        (SHARD, lambda data: data + data[-64:], "64 bytes follow its last tensor"),
        (SHARD, lambda data: data.replace(b":[0,", b":[4,", 1), "does not start where"),
        (INDEX, None, "has neither"),
        (INDEX, lambda data: data[:50], "not valid JSON"),
        (INDEX, lambda data: data.replace(b"00001-of", b"00002-of"), "lacks"),
        ("config.json", None, "cannot read"),
    ],
)
def test_a_damaged_file_is_named(folder, file, damage, words):
    if damage:
        (folder / file).write_bytes(damage((folder / file).read_bytes()))
    else:
        (folder / file).unlink()
    cause = refusal(folder, "--skip-tokenizer-init")
    assert file in cause
    assert words in cause


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"vocab_size": 600}, "has shape [509, 256], but config.json calls for [600, 256]"),
        ({"num_hidden_layers": 4}, "has no tensor model.layers.3."),
        ({"quantization_config": None}, "is F8_E4M3, but config.json"),
    ],
)
def test_a_config_for_other_weights_is_named(folder, change, words):
    write_config(folder, FAMILIES["v3_fp8"] | change)
    cause = refusal(folder, "--skip-tokenizer-init")
    assert words in cause
    assert ".safetensors" in cause


def test_both_spellings_of_rope_mean_the_same_and_can_be_overridden(folder):
    def score(*flags):
        with Server(folder, "--skip-tokenizer-init", *flags) as server:
            reply = server.generate(list(range(30)), {"max_new_tokens": 1}, return_logprob=True)
        return reply["meta_info"]["output_token_logprobs"]

    override = ["--json-model-override-args", '{"rope_theta": 300}']
    older = score(), score(*override)
    config = dict(FAMILIES["v3_fp8"])
    rope = config.pop("rope_scaling") | {"rope_theta": config.pop("rope_theta")}
    write_config(folder, config | {"rope_parameters": {"rope_type": rope.pop("type")} | rope})
    assert (score(), score(*override)) == older
    assert older[0] != older[1]


def test_a_missing_tokenizer_is_named(folder):
    assert "tokenizer.json" in refusal(folder)


def test_health_gives_the_phase_while_starting(tmp_path):
    os.mkfifo(tmp_path / "config.json")  # Start-up waits here for as long as the test likes.
    port = free_port()
    command = [PROGRAM, "serve", "--model-path", tmp_path, "--port", str(port)]
    with subprocess.Popen(command) as process, (tmp_path / "config.json").open("w"):
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("GET", "/health")
        response = connection.getresponse()
        answer = response.status, json.load(response)["message"]
        process.terminate()
        assert process.wait() == 0
    assert answer == (503, "the server is planning")


def test_a_taken_port_is_named(intact):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run("serve", "--model-path", intact, "--port", port)
    assert result.returncode == 1
    assert f"cannot listen on 127.0.0.1:{port}" in result.stderr


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_a_non_finite_value_fails_its_own_request_alone(folder, device):
    name = "model.embed_tokens.weight"
    shard = folder / json.loads((folder / INDEX).read_text())["weight_map"][name]
    tensors = {key: tensor.clone() for key, tensor in load_file(shard).items()}
    tensors[name][13] = torch.nan
    save_file(tensors, shard)
    sampling = {"max_new_tokens": 4, "logit_bias": {"13": -100}}
    with Server(folder, "--skip-tokenizer-init", device=device) as server:
        before = server.generate([5, 6], sampling)["output_ids"]
        assert "NaN" in server.call("/generate", {"input_ids": [5, 13] * 9}, 500)["message"]
        [event] = server.stream("/generate", {"input_ids": [13]})
        assert "NaN" in event["error"]["message"]
        assert server.generate([5, 6], sampling)["output_ids"] == before


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_serve_allocates_what_plan_says(intact, device):
    """The server has checked its allocations against this plan, to the byte, before it is ready."""
    flags = ["--skip-tokenizer-init", "--json-model-override-args", '{"num_hidden_layers": 2}']
    planned = json.loads(
        run("plan", "--model", intact, "--device", device, "--json", *flags).stdout
    )
    with Server(intact, *flags, device=device) as server:
        served = server.call("/server_info")["plan"]
    assert served["bytes_per_rank"] == planned["bytes_per_rank"]
