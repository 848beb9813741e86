"""Kimi-K3's channels, with and without a grammar, from a model whose replies are dictated."""

import json

import pytest
from call_formats import block, xtml
from openai_chat import Reply, ask, client_of, tool
from scripted_model import TEMPLATE, TOKENIZER, cue, scripted_server

THINK, RESPONSE = "<|open|>think<|sep|>", "<|open|>response<|sep|>"
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
OSLO, NOW = ("weather", '{"city": "Oslo"}'), ("now", "{}")
TOOLS = [tool("weather", CITY), tool("now")]
STRICT_TOOLS = [tool("weather", CITY, strict=True), tool("now", strict=True)]
AS_CITY = {"response_format": {"type": "json_schema", "json_schema": {"name": "c", "schema": CITY}}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its template writes calls and opens a channel as the model's encoder does."""
    template = TEMPLATE.replace(
        "({{ call.id }})", block("kimi_k3", ("{{ call.function.name }}", "{}"))
    )
    template = template.replace(
        "'<think>' if thinking", f"'{RESPONSE}' if thinking is false else '{THINK}'"
    )
    with scripted_server(tmp_path_factory.mktemp("k3"), template=template) as server:
        server.client = client_of(server)
        yield server


def answer(server, thinks, content, *calls, is_allowed=True, **fields):
    text = xtml("think", "Hm.") * thinks + xtml("response", content)
    text += (block("kimi_k3", *calls) if calls else "") + "<|close|>message<|sep|>"
    opened = THINK if thinks else RESPONSE
    text = text.removeprefix(opened)
    prompt = cue(text, len(TOKENIZER.encode(opened)))
    fields |= {"chat_template_kwargs": {"thinking": thinks}, "max_tokens": 600}
    whole = ask(server.client, prompt, **fields)
    assert ask(server.client, prompt, stream=True, **fields) == whole
    assert not is_allowed or whole.usage.completion_tokens == len(TOKENIZER.encode(text)) + 1
    return whole


@pytest.mark.parametrize("thinks", [True, False])
@pytest.mark.parametrize(
    ("content", "calls", "fields"),
    [
        ("Ok.", [], {}),
        ("Ok.", [OSLO, NOW], {"tools": TOOLS}),
        ("Ok.", [OSLO, NOW], {"tools": STRICT_TOOLS}),
        ("a < b", [], {"tools": STRICT_TOOLS}),
        ("", [OSLO, NOW], {"tools": TOOLS, "tool_choice": "required"}),
        (OSLO[1], [], AS_CITY),
        (OSLO[1], [], AS_CITY | {"tools": TOOLS}),
        ("", [NOW], AS_CITY | {"tools": TOOLS}),
    ],
)
def test_the_models_own_form_passes_and_shows_no_markup(server, thinks, content, calls, fields):
    reply = answer(server, thinks, content, *calls, **fields)
    assert reply == Reply(content, calls, "Hm." * thinks, "tool_calls" if calls else "stop")


def test_a_grammar_holds_a_model_that_wants_otherwise(server):
    reply = answer(
        server, True, "", ("weather", '{"city": "Orly"}'), is_allowed=False, tools=STRICT_TOOLS
    )
    assert reply.calls[0] == OSLO
    assert json.loads(
        answer(server, True, '{"city": "Orly"}', is_allowed=False, **AS_CITY).content
    ) == {"city": "Oslo"}


def test_the_parsers_are_chosen_and_read_a_clients_text(server):
    info = server.call("/server_info")
    assert info["tool_call_parser"] == info["reasoning_parser"] == "kimi_k3"
    text = xtml("response", "Ok.") + block("kimi_k3", OSLO) + "<|close|>message<|sep|>"
    parts = server.call("/separate_reasoning", {"text": xtml("think", "Hm.") + text})
    assert parts == {"reasoning_text": "Hm.", "text": "Ok." + block("kimi_k3", OSLO)}
    assert server.call("/parse_function_call", {"text": text, "tools": TOOLS}) == {
        "normal_text": "Ok.",
        "calls": [{"tool_index": 0, "name": "weather", "parameters": OSLO[1]}],
    }
