"""OpenAI's Responses API."""

import json

import openai
import pydantic
import pytest
from agent_apis import (
    CITY,
    agent_server,
    call,
    called,
    check,
    dictate,
    events_of,
    expect_same_prompt,
    function,
    left_out,
    response,
    without,
)
from openai_chat import client_of

PATH = "/v1/responses"
WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": False}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
PATCH = {"type": "custom", "name": "patch", "format": GRAMMAR}
SPACE = {"type": "namespace", "name": "sky", "description": "", "tools": [WEATHER]}
HI = {"model": "any", "input": "Hi", "max_output_tokens": 1}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AA=="}


def items(reply):
    return without({"id", "call_id", "status", "annotations", "logprobs"}, reply["output"])


def said(text):
    return {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "output_text", "text": text}],
    }


def test_each_kind_of_item_comes_in_the_order_that_the_model_wrote_it(agent):
    patch = '*** "a"\n+\\ 北京\n'
    calls = [call("weather", city="Oslo"), call("patch", input=patch), call("sky.weather")]
    reply = response(agent, "<think>R</think>A\n" + "\n".join(calls), tools=[WEATHER, PATCH, SPACE])
    assert items(reply) == [
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "R"}]},
        said("A"),
        {"type": "function_call", "name": "weather", "arguments": '{"city": "Oslo"}'},
        {"type": "custom_tool_call", "name": "patch", "input": patch},
        {"type": "function_call", "name": "weather", "namespace": "sky", "arguments": "{}"},
    ]
    assert reply["usage"]["output_tokens_details"]["reasoning_tokens"] == 3
    assert len({item["call_id"] for item in reply["output"][2:]}) == 3


def test_a_response_repeats_its_settings_and_says_when_it_is_cut(agent):
    settings = {"instructions": "S", "metadata": {"a": "b"}, "top_p": 0.7, "max_output_tokens": 3}
    reply = response(agent, "one two", **settings)
    assert settings.items() <= reply.items()
    assert (reply["status"], reply["output"][0]["status"]) == ("incomplete", "incomplete")
    assert reply["incomplete_details"] == {"reason": "max_output_tokens"}
    assert items(reply) == [said("one")]


def test_the_sdk_parses_structured_output_from_a_stream(agent):
    class Place(pydantic.BaseModel):
        height: int

    ask = {
        "model": "any",
        "input": "Hi",
        "text_format": Place,
        "extra_body": dictate('{"hieght": 7}'),
    }
    with client_of(agent).responses.stream(**ask) as stream:
        assert stream.get_final_response().output_parsed == Place(height=7)


@pytest.mark.parametrize(
    "choice",
    [
        "required",
        {"type": "function", "name": "weather"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "web_search"}, WEATHER]},
    ],
)
def test_a_call_can_be_forced(agent, choice):
    tools = [PATCH, WEATHER, {"type": "web_search"}]
    reply = response(agent, call("weather", city="Olso"), tools=tools, tool_choice=choice)
    assert json.loads(reply["output"][0]["arguments"]) == {"city": "Oslo"}


def test_items_make_the_prompt_that_the_same_chat_makes(agent):
    def parts(*texts):
        return [{"type": "input_text", "text": text} for text in texts]

    given = [
        {"role": "developer", "content": parts("T", "U")},
        {"type": "message", "role": "user", "content": "A"},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "R"}]},
        said("B"),
        {
            "type": "function_call",
            "call_id": "1",
            "namespace": "sky",
            "name": "weather",
            "arguments": "",
        },
        {"type": "custom_tool_call", "call_id": "2", "name": "patch", "input": "P"},
        {"type": "function_call_output", "call_id": "1", "output": "C"},
        {"type": "custom_tool_call_output", "call_id": "2", "output": parts("D", "E")},
        {"role": "developer", "content": "V"},
    ]
    calls = [called("1", "sky.weather"), called("2", "patch", input="P")]
    chat = [
        {"role": "system", "content": "S\n\nT\n\nU"},
        {"role": "user", "content": "A"},
        {"role": "assistant", "content": "B", "reasoning_content": "R", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": "C"},
        {"role": "tool", "tool_call_id": "2", "content": "D\nE\n\n<system>V</system>"},
    ]
    body = HI | {
        "input": given,
        "instructions": "S",
        "tools": [SPACE],
        "reasoning": {"effort": "low"},
    }
    tools = [function("sky.weather", CITY)]
    expect_same_prompt(agent, PATH, body, chat, tools=tools, reasoning_effort="low")


THOUGHT = [
    {"role": "user", "content": "A"},
    {"role": "assistant", "content": "B", "reasoning_content": "R"},
    {"role": "user", "content": "C"},
]


@pytest.mark.parametrize("kept", ["summary", "encrypted_content"])
def test_reasoning_comes_back_in_whichever_form_the_client_keeps(agent, kept):
    asked = {"reasoning": {"summary": "auto"}, "include": ["reasoning.encrypted_content"]}
    thought, answer = response(agent, "<think>R</think>B", **asked)["output"]
    given = [THOUGHT[0], {"type": "reasoning", kept: thought[kept]}, answer, THOUGHT[2]]
    expect_same_prompt(agent, PATH, HI | {"input": given}, THOUGHT)


def test_a_search_by_the_client_loads_tools_where_its_result_stands(agent):
    search = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
    first = response(agent, call("tool_search", query="sky"), "U" * 1000, tools=[search])
    [item] = first["output"]
    assert (item["type"], item["arguments"]) == ("tool_search_call", {"query": "sky"})
    found = [{"type": "tool_search_output", "call_id": item["call_id"], "tools": [SPACE]}]
    second = response(
        agent, call("weather"), found, tools=[search], previous_response_id=first["id"]
    )
    assert (second["output"][0]["namespace"], second["output"][0]["name"]) == ("sky", "weather")
    assert second["usage"]["input_tokens_details"]["cached_tokens"] > 1000


def test_tools_that_open_the_input_are_declared_to_the_template(agent):
    given = [{"type": "additional_tools", "role": "developer", "tools": [SPACE]}, THOUGHT[0]]
    tools = [function("sky.weather", CITY)]
    expect_same_prompt(agent, PATH, HI | {"input": given}, THOUGHT[:1], tools=tools)


def test_a_stored_response_is_continued_read_and_deleted(agent):
    client = client_of(agent)
    first = response(agent, "<think>R</think>B", "A", instructions="Not carried over.")
    second = response(agent, "D", "C", previous_response_id=first["id"])
    assert client.responses.retrieve(first["id"]).output_text == "B"
    assert agent.call(f"{PATH}/{first['id']}") == first
    with pytest.raises(openai.BadRequestError, match="stream is not supported"):
        client.responses.retrieve(first["id"], stream=True)
    with pytest.raises(openai.BadRequestError, match="compaction is not supported"):
        client.responses.compact(model="any", input="A")
    client.responses.delete(first["id"])
    chat = [*THOUGHT, {"role": "assistant", "content": "D"}, {"role": "user", "content": "E"}]
    expect_same_prompt(agent, PATH, HI | {"input": "E", "previous_response_id": second["id"]}, chat)
    for gone in [first, response(agent, "", store=False)]:
        with pytest.raises(openai.NotFoundError, match="is not stored here"):
            client.responses.create(**HI, previous_response_id=gone["id"])


def test_the_store_drops_the_least_recently_used(tmp_path):
    with agent_server(tmp_path, "--request-memory-gib", 0.125) as server:
        body = HI | {"metadata": {"large": "x" * 2**20}}
        ids = []
        for _ in range(20):
            ids.append(server.call(PATH, body)["id"])
            assert server.status(f"{PATH}/{ids[0]}") == 200
        kept = [server.status(f"{PATH}/{id}") == 200 for id in ids]
        assert kept == [True] + [False] * 5 + [True] * 14  # Just under 16 MiB.


def test_what_is_left_out_is_named_in_a_header(agent):
    assert left_out(agent, PATH, HI | {"truncation": "disabled", "tools": [WEATHER]}) is None
    body = HI | {"tools": [{"type": "web_search"}, PATCH], "text": {"verbosity": "low"}}
    body["input"] = [{"type": "function_call_output", "call_id": "1", "output": [IMAGE]}]
    names = "custom.format, output.input_image, text.verbosity, web_search"
    assert left_out(agent, PATH, body) == names


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": [{"role": "user", "content": [IMAGE]}]}, "input[0].content[0]"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]"),
        ({"input": [{"type": "compaction"}]}, "input[0].type"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [WEATHER], "tool_choice": {"type": "web_search_preview"}}, "tool_choice"),
        ({"tools": [function("a", CITY)]}, "tools[0].function"),
        (
            {"text": {"format": {"type": "json_schema", "schema": {"type": 5}}}},
            "text.format.schema",
        ),
        ({"include": ["message.output_text.logprobs"]}, "include[0]"),
        ({"tools": [WEATHER | {"type": "funtion"}]}, "tools[0].type"),
        ({"tools": [WEATHER | {"input_schema": CITY}]}, "tools[0].input_schema"),
        ({"input": [{"type": "tool_call"}]}, "input[0].type"),
        ({"text": {"fromat": {}}}, "text.fromat"),
        ({"metadata": 7}, "metadata"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"max_tokens": 5}, "max_tokens"),
        ({"input": "x" * 5000}, "input"),
    ],
)
def test_a_bad_request_names_its_field(agent, fields, param):
    assert agent.call(PATH, HI | fields, 400)["error"]["param"].startswith(param)


def test_a_stream_that_fails_says_so_in_both_ways_that_clients_read(agent):
    schema = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    text = {"format": {"type": "json_schema", "name": "a", "schema": schema}}
    body = {"model": "any", "input": "Hi", "text": text} | dictate("[1, 1]")
    *_, error, failed = events = events_of(agent, PATH, body)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    check(openai.types.responses.ResponseErrorEvent, without({"error"}, error))
    check(openai.types.responses.ResponseFailedEvent, failed)
    with pytest.raises(openai.APIError, match="text.format"):
        list(client_of(agent).responses.create(stream=True, extra_body=body))


def test_a_chat_takes_its_prompt_as_ids_and_gives_meta_info(agent):
    path = "/v1/chat/completions"
    body = dictate("<think>R</think>" + call("weather")) | {"tools": [function("weather", CITY)]}
    body |= {"return_token_ids": True, "return_meta_info": True, "logprobs": True}
    [first] = agent.call(path, body | {"messages": THOUGHT[:1]})["choices"]
    [second] = agent.call(path, body | {"input_ids": first["prompt_token_ids"]})["choices"]
    assert second["message"]["reasoning_content"] == "R"
    assert second["message"]["tool_calls"][0]["function"]["name"] == "weather"
    assert second["prompt_token_ids"] == first["prompt_token_ids"]
    scored = [token for _, token, _ in second["meta_info"]["output_token_logprobs"]]
    assert scored == first["response_token_ids"]
    refused = agent.call(path, body | {"messages": THOUGHT[:1], "stream": True}, 400)
    assert (refused["param"], agent.status("/ready")) == ("return_meta_info", 200)
