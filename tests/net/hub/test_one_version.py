"""A server reads one version of its model, however many processes it has."""

import json
import os
from pathlib import Path

import pytest
from mock_hub import REPO, running_hub
from shoal_process import TINY_CONFIG, Server, run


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
