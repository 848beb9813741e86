"""Calls /v1/messages and /v1/responses through their makers' SDKs, on the scripted model.

Every reply is checked against the SDK's types, and every request is made whole and as a stream.
"""

import json

import anthropic
import openai
import pydantic
from scripted_model import cue, scripted_server

# It shows every part of a conversation. The reply is the entry of `cues` for this turn.
TEMPLATE = """\
{{- bos_token }}
{%- for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{%- for message in messages if message.role == 'system' %}[system]{{ message.content }}{% endfor %}
{%- for message in messages if message.role != 'system' %}
    {{- '[' + message.role + ']' + message.get('tool_call_id', '') }}
    {%- if message.reasoning_content %}({{ message.reasoning_content }}){% endif %}
    {{- message.content }}
    {%- for call in message.tool_calls %}{{ call.id }}{{ call.function | tojson }}{% endfor %}
{%- endfor %}
{%- if cues is defined %}
    {%- set turn = messages | selectattr('role', 'eq', 'assistant') | list | length %}
    {{- '[' ~ thinking ~ reasoning_effort ~ ']' }}
    {{- cues[turn] if turn < cues | length else cues[-1] }}
{%- endif %}"""
FLAGS = ["--tool-call-parser", "qwen25", "--reasoning-parser", "qwen3", "--page-size", 1]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "北京"]}}, "required": ["city"]}


def agent_server(folder, *flags, template=TEMPLATE, **options):
    flags = [*FLAGS, "--enable-cache-report", *flags]
    return scripted_server(folder, *flags, template=template, **options)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def dictate(*replies):
    return {"temperature": 0, "chat_template_kwargs": {"cues": list(map(cue, replies))}}


def events_of(server, path, body):
    with server.open(path, body | {"stream": True}) as response:
        *events, rest = response.read().decode().split("\n\n")
    assert (response.status, rest) == (200, ""), rest
    named = [event.removeprefix("event: ").split("\ndata: ") for event in events]
    assert all(name == json.loads(data)["type"] for name, data in named)
    return [json.loads(data) for _, data in named]


def unknown_keys(value):
    if isinstance(value, list):
        return {key for item in value for key in unknown_keys(item)}
    if not isinstance(value, pydantic.BaseModel):
        return set()
    return set(value.model_extra or {}) | unknown_keys(list(value.__dict__.values()))


def check(kind, value):
    """OpenAI sends these two keys, though its types lack `store`, and `status` on one item."""
    if kind not in ADAPTERS:
        ADAPTERS[kind] = pydantic.TypeAdapter(kind)
    assert unknown_keys(ADAPTERS[kind].validate_python(value)) <= {"store", "status"}


ADAPTERS = {}


def without(keys, value):
    if isinstance(value, list):
        return [without(keys, item) for item in value]
    if not isinstance(value, dict):
        return value
    return {k: without(keys, v) for k, v in value.items() if k not in keys and v is not None}


def anthropic_client(server, key="unused"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0)


def message(server, reply, messages="Hi", **fields):
    """The whole reply, once a stream has given the same."""
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    body = {"model": "any", "max_tokens": 900, "messages": messages} | dictate(reply) | fields
    whole = server.call("/v1/messages", body)
    check(anthropic.types.Message, whole)
    for event in events_of(server, "/v1/messages", body):
        if event != {"type": "ping"}:
            check(anthropic.types.RawMessageStreamEvent, event)
    client = anthropic_client(server)
    with client.messages.stream(model="", max_tokens=1, messages=[], extra_body=body) as stream:
        streamed = stream.get_final_message().to_dict(warnings=False)
    varying = {"id", "input_tokens", "cache_read_input_tokens", "parsed_output"}
    assert without(varying, streamed) == without(varying, whole)
    return whole


def replayed(events):
    """A response's items, from what its stream adds and not from what it repeats at each end."""
    items = []
    for event in events:
        kind = event["type"].removeprefix("response.")
        place = "summary" if "summary_index" in event else "content"
        if kind == "output_item.added":
            items.append(event["item"])
        elif "item_id" in event:
            item = items[event["output_index"]]
            assert item["id"] == event["item_id"]
            key = {"function_call": "arguments", "custom_tool_call": "input"}.get(item["type"])
            if kind.endswith("part.added"):
                item[place].append(event["part"])
            elif kind.endswith("part.done"):
                assert event["part"] == item[place][0]
            else:
                holder, key = (item, key) if key else (item[place][0], "text")
                holder[key] += event.get("delta", "")
                assert kind.endswith("delta") or holder[key] == event[key]
        elif kind == "output_item.done":
            late = {"status", "encrypted_content"}
            late |= {"arguments"} if event["item"]["type"] == "tool_search_call" else set()
            assert without(late, event["item"]) == without(late, items[event["output_index"]])
            items[event["output_index"]] = event["item"]
    return items


def response(server, reply, input="Hi", **fields):
    """The whole reply, once a stream has given the same."""
    body = {"model": "any", "input": input} | dictate(reply) | fields
    whole = server.call("/v1/responses", body)
    check(openai.types.responses.Response, whole)
    events = events_of(server, "/v1/responses", body)
    for number, event in enumerate(events):
        check(openai.types.responses.ResponseStreamEvent, event)
        assert event["sequence_number"] == number
    ends = [event["type"].removeprefix("response.") for event in [*events[:2], events[-1]]]
    assert ends == ["created", "in_progress", whole["status"]]
    assert replayed(events) == events[-1]["response"]["output"]
    varying = {"id", "call_id", "created_at", "completed_at", "cached_tokens"}
    assert without(varying, events[-1]["response"]) == without(varying, whole)
    return whole


def left_out(server, path, body):
    with server.open(path, body) as reply:
        assert reply.status == 200, reply.read()
        return reply.headers["X-Shoal-Left-Out"]


def function(name, parameters, **more):
    """A tool as a chat's template gets it."""
    return {"type": "function", "function": {"name": name, **more, "parameters": parameters}}


def called(id, name, **arguments):
    details = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": id, "type": "function", "function": details}


def expect_same_prompt(server, path, body, messages, **chat):
    """With pages of one token, only the same prompt is cached up to its last token."""
    common = dictate("") | {"cache_salt": f"{hash(json.dumps(body))}"}
    chat = server.call("/v1/chat/completions", common | {"messages": messages} | chat)
    length = chat["usage"]["prompt_tokens"]
    usage = server.call(path, common | body)["usage"]
    if path == "/v1/messages":
        assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (1, length - 1)
    else:
        cached = usage["input_tokens_details"]["cached_tokens"]
        assert (usage["input_tokens"], cached) == (length, length - 1)
    count = {"/v1/messages": "/count_tokens", "/v1/responses": "/input_tokens"}[path]
    assert server.call(path + count, common | body)["input_tokens"] == length
