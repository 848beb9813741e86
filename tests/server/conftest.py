import contextlib
import functools

import pytest
from openai_chat import client_of
from scripted_model import scripted_server

REASONING_PARSERS = {
    "deepseekv3": "deepseek-r1",
    "deepseekv31": "deepseek-v3",
    "deepseekv32": "deepseek-v3",
    "deepseekv4": "deepseek-v4",
    "deepseekv41": "deepseek-v41",
    "glm45": "glm45",
    "glm47": "glm45",
    "kimi_k2": "kimi_k2",
    "minimax-m2": "minimax",
    "qwen3_coder": "qwen3",
    "qwen25": "qwen3",
}


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """Gives the scripted model's server for a tool-call parser, with that family's reasoning."""
    with contextlib.ExitStack() as servers:

        @functools.cache
        def start(parser):
            flags = ["--tool-call-parser", parser, "--reasoning-parser", REASONING_PARSERS[parser]]
            server = servers.enter_context(scripted_server(tmp_path_factory.mktemp(parser), *flags))
            server.client = client_of(server)
            return server

        yield start


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    from agent_apis import agent_server

    with agent_server(tmp_path_factory.mktemp("agent")) as server:
        yield server
