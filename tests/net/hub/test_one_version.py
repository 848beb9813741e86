"""A server reads one version of its model, however many processes it has."""

import json
import os
from pathlib import Path

import pytest
import torch
from lora_adapters import save_adapter
from mock_hub import REPO, running_hub
from shoal_process import TINY_CONFIG, Server, run, tiny_server


def environment(url: str, home: Path) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    return inherited | {"HF_ENDPOINT": url, "HF_HOME": str(home), "HF_HUB_CACHE": str(home)}


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_revision_is_resolved_once(tmp_path: Path, ranks: int) -> None:
    flags = ["--load-format", "dummy", "--skip-tokenizer-init", "--cpu-threads", 1, "--tp", ranks]
    with running_hub({"config.json": json.dumps(TINY_CONFIG).encode()}) as hub:
        with Server(REPO, *flags, env=environment(hub.url, tmp_path)):
            pass
        assert sum("/tree/" in path for path, _ in hub.requests) == 1


def test_a_plan_fetches_the_file_that_names_a_format(tmp_path: Path) -> None:
    files = {"config.json": json.dumps(TINY_CONFIG).encode()}
    files["hf_quant_config.json"] = b'{"quantization": {"quant_algo": "NVFP4_AWQ"}}'
    with running_hub(files) as hub:
        result = run("plan", "--model-path", REPO, env=environment(hub.url, tmp_path))
    assert (result.returncode, "NVFP4_AWQ" in result.stderr) == (2, True)


def test_an_adapter_comes_from_the_hub(tmp_path: Path) -> None:
    module, hidden = "model.layers.0.mlp.up_proj", TINY_CONFIG["hidden_size"]
    shapes = {"A": (8, hidden), "B": (TINY_CONFIG["intermediate_size"], 8)}
    tensors = {f"{module}.lora_{side}.weight": torch.ones(shape) for side, shape in shapes.items()}
    save_adapter(tmp_path / "adapter", tensors)
    with running_hub({file.name: file.read_bytes() for file in tmp_path.glob("adapter/*")}) as hub:
        env = environment(hub.url, tmp_path / "cache")
        with tiny_server(tmp_path, "--lora-paths", REPO, env=env) as server:
            assert server.call("/v1/models")["data"][1]["id"] == REPO
