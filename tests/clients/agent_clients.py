"""Tool loops of several turns through real agents' clients, unmodified: `make test-clients`.

The server's template dictates each turn's reply. Each loop runs against a server, and against a
router with prefill and decode apart.
"""

import asyncio
import contextlib
import json
import os
import subprocess

os.environ.update(LITELLM_LOCAL_MODEL_COST_MAP="True", OPENAI_AGENTS_DISABLE_TRACING="1")

import agents
import anthropic
import litellm
import openai
import pytest
from agent_apis import CITY, agent_server, anthropic_client, call
from codex_cli_bin import bundled_codex_path
from nodes import free_port
from openai_chat import client_of
from router_process import Router
from scripted_model import cue

QUESTION = "How warm is it? " * 200
WEATHER_REPLIES = [
    "<think>Oslo first.</think>Looking.\n" + call("weather", city="Oslo"),
    "<think>Again, and more.</think>"
    + call("weather", city="北京")
    + "\n"
    + call("weather", city="Oslo"),
    "<think>Enough.</think>It is mild.",
]
ASKED, ANSWER = ["Oslo", "北京", "Oslo"], "It is mild."
litellm.telemetry = False
pytestmark = pytest.mark.filterwarnings("ignore:Pydantic serializer")  # LiteLLM's, on any API.


@contextlib.contextmanager
def deployment(kind, folders, replies):
    flags = ["--default-chat-template-kwargs", json.dumps({"cues": list(map(cue, replies))})]
    with contextlib.ExitStack() as stack:

        def start(*more):
            server = agent_server(folders.mktemp("model"), *flags, *more, positions=65536)
            return stack.enter_context(server)

        if kind == "server":
            yield start()
            return
        port = free_port()
        prefill = start("--disaggregation-mode", "prefill", "--disaggregation-bootstrap-port", port)
        decode = start("--disaggregation-mode", "decode")
        yield stack.enter_context(Router("--prefill", prefill.url, port, "--decode", decode.url))


@pytest.fixture(scope="module", params=["server", "apart"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def server(kind, tmp_path_factory):
    with deployment(kind, tmp_path_factory, WEATHER_REPLIES) as server:
        yield server


@pytest.fixture
def asked():
    return []


@pytest.fixture
def weather(asked):
    def weather(city: str) -> str:
        """Gives a city's temperature."""
        asked.append(city)
        return "12 degrees"

    return weather


streams = pytest.mark.parametrize("stream", [False, True])


@streams
def test_anthropics_tool_runner(server, weather, asked, stream):
    tools = [anthropic.beta_tool(weather), {"type": "web_search_20250305", "name": "web_search"}]
    last = (
        anthropic_client(server)
        .beta.messages.tool_runner(
            model="any",
            max_tokens=2048,
            thinking={"type": "enabled", "budget_tokens": 1024},
            system=[{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
            messages=[{"role": "user", "content": QUESTION}],
            tools=tools,
            stream=stream,
        )
        .until_done()
    )
    assert (asked, last.content[0].thinking, last.content[1].text) == (ASKED, "Enough.", ANSWER)
    assert last.usage.cache_read_input_tokens > 3 * last.usage.input_tokens


@streams
@pytest.mark.parametrize("stored", [False, True])
def test_openais_responses(server, weather, asked, stream, stored):
    responses = client_of(server).responses
    ask = {"model": "any", "tools": [{"type": "function", "name": "weather", "parameters": CITY}]}
    ask["input"] = [{"role": "user", "content": QUESTION}]
    for _ in WEATHER_REPLIES:
        if stream:
            with responses.stream(**ask) as events:
                last = events.get_final_response()
        else:
            last = responses.create(**ask)
        results = [
            {
                "type": "function_call_output",
                "call_id": item.call_id,
                "output": weather(**json.loads(item.arguments)),
            }
            for item in last.output
            if item.type == "function_call"
        ]
        if stored:
            ask |= {"input": results, "previous_response_id": last.id}
        else:
            ask["input"] += last.output + results
    assert (asked, last.output_text) == (ASKED, ANSWER)
    assert last.usage.input_tokens_details.cached_tokens > 0.75 * last.usage.input_tokens


@streams
@pytest.mark.parametrize("stored", [False, True])
def test_openais_agents(server, weather, asked, stream, stored):
    async def run():
        async with openai.AsyncOpenAI(base_url=server.url + "/v1", api_key="unused") as client:
            agents.set_default_openai_client(client, use_for_tracing=False)
            tools = [agents.function_tool(weather), agents.WebSearchTool()]
            ask = [agents.Agent(name="A", instructions="Be brief.", tools=tools), QUESTION]
            if not stream:
                return await agents.Runner.run(*ask, auto_previous_response_id=stored)
            result = agents.Runner.run_streamed(*ask, auto_previous_response_id=stored)
            assert [event async for event in result.stream_events()]
            return result

    assert (asyncio.run(run()).final_output, sorted(asked)) == (ANSWER, sorted(ASKED))


@streams
@pytest.mark.parametrize(
    ("model", "suffix"),
    [("anthropic/any", ""), ("openai/responses/any", "/v1"), ("openai/any", "/v1")],
)
def test_litellm(server, weather, asked, stream, model, suffix):
    messages = [{"role": "user", "content": QUESTION}]
    ask = {"model": model, "api_base": server.url + suffix, "api_key": "unused", "stream": stream}
    ask["tools"] = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
    for _ in WEATHER_REPLIES:
        reply = litellm.completion(messages=messages, **ask)
        reply = litellm.stream_chunk_builder(list(reply)) if stream else reply
        messages.append(last := reply.choices[0].message)
        for each in last.tool_calls or []:
            result = weather(**json.loads(each.function.arguments))
            messages.append({"role": "tool", "tool_call_id": each.id, "content": result})
    assert (asked, last.content) == (ASKED, ANSWER)


CODEX_CONFIG = """
model = "{model}"
model_provider = "shoal"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel = {{ exporter = "none", metrics_exporter = "none" }}
features.plugins = false
model_providers.shoal = {{ name = "Shoal", base_url = "{url}/v1" }}
"""
PATCH = '*** Begin Patch\n*** Add File: made.txt\n+"北京"\n*** End Patch\n'
# Codex chooses its default tools by the model's name.
READ = call("exec_command", cmd="cat made.txt")
CLOSE = call("multi_agent_v1.close_agent", target="none")
CODEX_REPLIES = {
    "any": [call("exec_command", cmd="echo '\"北京\"' > made.txt"), CLOSE, READ],
    "gpt-5.5": [
        call("apply_patch", input=PATCH),
        call("tool_search", query="close agent"),
        CLOSE,
        READ,
    ],
    "gpt-6.2-sol": [  # Its default.
        call("functions.exec", input=f"await tools.apply_patch({json.dumps(PATCH)})"),
        call("collaboration.list_agents"),
        call("functions.exec", input='await tools.exec_command({cmd: "cat made.txt"})'),
    ],
}


@pytest.mark.parametrize("model", CODEX_REPLIES)
def test_codex(kind, model, tmp_path, tmp_path_factory):
    replies = ["<think>Next.</think>" + reply for reply in [*CODEX_REPLIES[model], "Done."]]
    home = tmp_path_factory.mktemp("codex")
    nowhere = f"http://127.0.0.1:{free_port()}"  # For any call but those to the server.
    env = {"CODEX_HOME": home, "HOME": home, "PATH": "/usr/bin:/bin", "NO_PROXY": "127.0.0.1"}
    env |= {"HTTP_PROXY": nowhere, "HTTPS_PROXY": nowhere}
    command = [bundled_codex_path(), "exec", "--json", "--skip-git-repo-check"]
    command += ["--sandbox", "workspace-write", "Make a file."]
    with deployment(kind, tmp_path_factory, replies) as server:
        (home / "config.toml").write_text(CODEX_CONFIG.format(model=model, url=server.url))
        options = {"env": env, "cwd": tmp_path, "stdin": subprocess.DEVNULL, "timeout": 300}
        ran = subprocess.run(command, capture_output=True, text=True, **options)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert "unsupported call" not in ran.stderr
    *events, end = map(json.loads, ran.stdout.splitlines())
    last = {event["item"]["type"]: event["item"] for event in events if "item" in event}
    assert last["command_execution"]["aggregated_output"] == '"北京"\n'
    assert last["agent_message"]["text"] == "Done."
    assert end["usage"]["cached_input_tokens"] > 0.65 * end["usage"]["input_tokens"]
