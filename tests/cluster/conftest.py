import contextlib
import functools
import subprocess
from types import SimpleNamespace

import pytest
from narrow_models import MODELS
from nodes import TwoHosts
from shoal_process import TINY_CONFIG, write_config
from small_checkpoints import load_oracle, oracle_logprobs, write_checkpoint
from small_configs import with_mtp


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        weights = write_checkpoint(folder / "published", MODELS[name])
        oracle = load_oracle(folder / "oracle", weights)

        @functools.cache
        def logprobs(tokens):
            return oracle_logprobs(oracle, tokens)[range(len(tokens) - 1), tokens[1:]].tolist()

        return SimpleNamespace(folder=folder / "published", weights=weights, logprobs=logprobs)

    return make


@pytest.fixture
def tiny(tmp_path):
    return ["--model-path", write_config(tmp_path, TINY_CONFIG), "--load-format", "dummy"]


@pytest.fixture
def two_hosts():
    with contextlib.ExitStack() as stack:
        try:
            hosts = stack.enter_context(TwoHosts())
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"network namespaces need root and iproute2: {error}")
        yield hosts


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """A family's small checkpoint at real widths, with its MTP layer if it has one."""

    @functools.cache
    def write(family):
        folder = tmp_path_factory.mktemp(family)
        write_checkpoint(folder, family if "k3" in family else with_mtp(family))
        return folder

    return write
