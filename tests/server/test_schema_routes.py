"""On every route, output that ends with a stop satisfies its schema, or is an error."""

import json

import openai
import pydantic
import pytest
from call_formats import TAGGED, block, tagged_arguments
from openai_chat import ask, client_of, tool
from raw_http import IDLE
from router_process import Router
from scripted_model import cue, scripted_server
from shoal_process import run
from test_tools import PARSERS, answer, calling

SET = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
TAGS = {"type": "object", "properties": {"tags": SET}, "required": ["tags"]}
GOOD, BAD = '{"tags": [1, 2]}', '{"tags": [1, 2, 1]}'
KEYWORD = ".properties.tags.uniqueItems"
FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "schema": TAGS}}
STRUCTURES = {"structures": [{"begin": "<f>", "schema": TAGS, "end": "</f>"}], "triggers": ["<f"]}
TAG = {"type": "tag", "begin": "<f>", "end": "</f>"}


@pytest.fixture(scope="module")
def server(scripted):
    return scripted("qwen25")


def request(path, text, **fields):
    fields |= {"temperature": 0}
    if path == "/generate":
        return {"text": cue(text), "sampling_params": fields | {"max_new_tokens": 200}}
    if path == "/v1/completions":
        return fields | {"prompt": cue(text), "max_tokens": 200}
    return fields | {"messages": [{"role": "user", "content": cue(text)}], "max_tokens": 200}


@pytest.mark.parametrize("path", ["/generate", "/v1/completions", "/v1/chat/completions"])
@pytest.mark.parametrize(
    ("fields", "frame", "schema_path"),
    [
        ({"json_schema": TAGS}, "%", "json_schema"),
        ({"structural_tag": STRUCTURES}, f"a <f>{GOOD}</f> b <f>%</f>", "structures[0].schema"),
        (
            {"structural_tag": {"format": TAG | {"content": {"json_schema": TAGS}}}},
            "<f>%</f>",
            "structural_tag.format.content.json_schema",
        ),
    ],
    ids=["json_schema", "structures", "format"],
)
def test_a_violation_is_a_400_or_the_last_event(server, path, fields, frame, schema_path):
    good, bad = (request(path, frame.replace("%", text), **fields) for text in [GOOD, BAD])
    assert json.dumps(frame.replace("%", GOOD)) in json.dumps(server.call(path, good))
    for error in [server.call(path, bad, 400), server.stream(path, bad)[-1]]:
        assert error["param"].endswith(schema_path + KEYWORD)
        assert (error["code"], "$.tags[2] repeats item 0" in error["message"]) == (400, True)
    server.wait_for_load(**IDLE)


@pytest.mark.parametrize(
    "fields",
    [
        {"json_schema": FORMAT["json_schema"]},
        {"response_format": FORMAT | {"type": "json_object"}},
        {"response_format": {"type": "json_object", "response_schema": TAGS}},
    ],
)
def test_a_schema_holds_wherever_clients_put_it(server, fields):
    path = "/v1/chat/completions"
    assert server.call(path, request(path, BAD, **fields), 400)["param"].endswith(KEYWORD)


def test_a_schema_that_would_be_passed_over_is_refused(server):
    path = "/v1/chat/completions"
    as_text = request(path, GOOD, response_format=FORMAT | {"type": "text"})
    assert server.call(path, as_text, 400)["param"] == "response_format.type"
    misnamed = {"type": "function", "function": {"name": "f", "input_schema": TAGS}}
    error = server.call(path, request(path, GOOD, tools=[misnamed]), 400)
    assert error["param"] == "tools[0].function.input_schema"


def test_empty_properties_leave_an_object_free_but_give_a_tool_no_arguments(server):
    path, free = "/v1/chat/completions", {"type": "object", "properties": {}}
    [choice] = server.call(path, request(path, GOOD, json_schema=free))["choices"]
    assert choice["message"]["content"] == GOOD
    tools = [tool("f", free) | {"strict": True}]
    reply = answer(server, block("qwen25", ("f", GOOD)), tools=tools, parallel_tool_calls=False)
    assert [json.loads(arguments) for _, arguments in reply.calls] == [{}]


def test_a_structural_tag_may_hold_dsml_and_may_leave_the_order_free(scripted):
    def generate(text, status, **content):
        tag = {"format": TAG | {"content": {"type": "json_schema"} | content}}
        body = request("/generate", f"<f>{text}</f>", structural_tag=tag)
        return scripted("deepseekv32").call("/generate", body, status)

    dsml = {"json_schema": TAGS, "style": "deepseek_xml"}
    assert (
        tagged_arguments(TAGGED["deepseekv32"][2], GOOD)
        in generate(tagged_arguments(TAGGED["deepseekv32"][2], GOOD), 200, **dsml)["text"]
    )
    assert generate(tagged_arguments(TAGGED["deepseekv32"][2], BAD), 400, **dsml)["param"].endswith(
        KEYWORD
    )
    assert "style" in generate("", 400, json_schema=TAGS, style="glm_xml")["message"]
    text, both = '{"b": 1, "a": 2}', {"required": ["a", "b"]}
    assert text in generate(text, 200, json_schema=both, any_order=True)["text"]


@pytest.mark.parametrize("stream", [False, True])
def test_content_is_checked_after_the_reasoning_and_beside_tools(scripted, stream):
    fields = {"response_format": FORMAT, "tools": [tool("now")], "separate_reasoning": stream}
    client = scripted("deepseekv3").client
    assert ask(client, cue(f"{BAD}</think>{GOOD}"), stream, **fields).content.endswith(GOOD)
    with pytest.raises(openai.APIError) as raised:
        ask(client, cue(f"{GOOD}</think>{BAD}"), stream, **fields)
    assert raised.value.param == "response_format.json_schema.schema" + KEYWORD


@pytest.mark.parametrize("parser", PARSERS)
@pytest.mark.parametrize(
    ("strict", "choice"), [(True, "auto"), (False, "required"), (False, tool("tag"))]
)
def test_a_strict_or_forced_call_is_checked(scripted, parser, strict, choice):
    server = scripted(parser)
    fields = {"tools": [tool("now"), tool("tag", TAGS, strict=strict)], "tool_choice": choice}
    assert answer(server, block(parser, ("tag", GOOD)), **fields) == calling(("tag", GOOD))
    with pytest.raises(openai.BadRequestError, match=r"call of tag, where \$.tags\[2\]") as raised:
        answer(server, block(parser, ("tag", BAD)), **fields)
    assert raised.value.param == "tools[1].function.parameters" + KEYWORD


@pytest.mark.parametrize("parser", PARSERS)
def test_a_forced_call_can_say_what_its_schema_allows(scripted, parser):
    properties = {
        "path": {"type": "string", "minLength": 1},
        "text": {"type": ["string", "null"], "maxLength": 500},
        "url": {"pattern": "^https://"},
        "rate": {"minimum": 1e-8, "maximum": 1e-7},
    }
    schema = {"properties": properties, "additionalProperties": {"enum": ["x", [1]]}}
    values = {"text": ' "a"\n</b>', "path": "C:\\Users｜bob", "rate": 5e-8, "url": "https://a.b"}
    call = ("f", json.dumps(values | {"more": "x", "most": [1]}, ensure_ascii=False))
    fields = {"tools": [tool("f", schema)], "tool_choice": "required"}
    assert answer(scripted(parser), block(parser, call), **fields) == calling(call)


@pytest.mark.parametrize("schema", [TAGS, {"type": "thing"}, {"$ref": "a.json"}, "object", False])
@pytest.mark.parametrize("beside", [[], [tool("now", strict=True)]], ids=["alone", "beside strict"])
def test_other_calls_pass_as_written_whatever_their_schema(server, schema, beside):
    tools = [tool("tag", schema), *beside]
    assert answer(server, block("qwen25", ("tag", BAD)), tools=tools) == calling(("tag", BAD))


@pytest.mark.parametrize(
    ("schema", "path"),
    [
        ({"properties": {"a": {"type": "thing"}}}, ".properties.a.type"),
        ({"properties": {"a": False}, "required": ["a"]}, ".properties.a"),
        ({"$ref": "#/absent"}, ".$ref"),
        ({"type": "string"}, ""),
    ],
)
def test_a_refusal_names_the_tool_and_the_path(server, schema, path):
    with pytest.raises(openai.BadRequestError, match="of the tool tag") as raised:
        ask(server.client, "Hi", True, tools=[tool("now"), tool("tag", schema, strict=True)])
    assert raised.value.param == "tools[1].function.parameters" + path


def test_a_call_in_reasoning_that_reaches_the_client_is_checked(server):
    prompt = cue(f"<think>{block('qwen25', ('tag', BAD))}</think>Done.")
    tools = [tool("tag", TAGS, strict=True)]
    assert ask(server.client, prompt, tools=tools).content == "Done."
    with pytest.raises(openai.BadRequestError, match="call of tag"):
        ask(server.client, prompt, tools=tools, separate_reasoning=False)


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        (GOOD, {"response_format": {"type": "json_object"}}),
        (f"<f>{GOOD}</f>", {"structural_tag": STRUCTURES}),
        (block("qwen25", ("f", GOOD)), {"tools": [tool("f", TAGS)], "tool_choice": "required"}),
    ],
    ids=["content", "structure", "call"],
)
def test_a_stop_string_that_cuts_a_value_is_an_error_and_a_length_is_not(server, text, fields):
    for stop in ["tags", "]}"]:
        with pytest.raises(openai.BadRequestError, match="ended the output"):
            ask(server.client, cue(text), stop=stop, **fields)
    assert ask(server.client, cue(text), max_tokens=8, **fields).finish == "length"


def test_a_stop_after_the_value_is_no_violation(server):
    tagged = ask(server.client, cue(f"<f>{GOOD}</f>"), structural_tag=STRUCTURES, stop="</f>")
    assert tagged.content == "<f>" + GOOD
    kept = {"json_schema": TAGS, "no_stop_trim": True, "skip_special_tokens": False}
    assert server.generate(cue(GOOD), kept)["text"].startswith(GOOD + "<")


def test_each_prompt_of_a_batch_has_its_own_path(server):
    body = {"text": [cue(GOOD), cue(BAD)], "sampling_params": [{"json_schema": TAGS}] * 2}
    assert (
        server.call("/generate", body, 400)["param"] == "sampling_params[1].json_schema" + KEYWORD
    )


class Page(pydantic.BaseModel):
    url: pydantic.HttpUrl
    tags: set[int]
    title: str = pydantic.Field(pattern=r"^\p{L}+$")
    size: int = pydantic.Field(ge=0, le=2**64 - 1)


def test_the_openai_client_parses_pydantics_harder_types(server):
    page = Page(url="https://example.com/a", tags={1, 2}, title="Été", size=2**64 - 1)
    messages = [{"role": "user", "content": cue(page.model_dump_json())}]
    reply = server.client.chat.completions.parse(model="a", messages=messages, response_format=Page)
    assert reply.choices[0].message.parsed == page


@pytest.mark.parametrize("stream", [False, True])
def test_the_router_does_not_retry_a_violation(server, stream):
    with Router("--worker-urls", server.url) as router:
        with pytest.raises(openai.APIError, match="repeats item 0"):
            ask(client_of(router), cue(BAD), stream, response_format=FORMAT)
        assert (router.total("retries_total"), router.total("worker_requests_total")) == (0, 1)


FLAG = "--constrained-json-whitespace-pattern"


def test_white_space_follows_the_pattern(tmp_path):
    with scripted_server(tmp_path, FLAG, r"(\n\t*)?") as server:
        for text, allowed in [('{\n\t\t"tags":[1,\n2]}', True), (GOOD, False)]:
            sampling = {"json_schema": TAGS | {"properties": {"tags": {"const": [1, 2]}}}}
            assert (server.generate(cue(text), sampling)["text"] == text) == allowed


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([r"\s*"], "allows U+000B"),
        (["[ ,]"], "allows U+002C"),
        (["( "], "a ) is missing"),
        ([" ?", "--constrained-json-disable-any-whitespace"], "give one of them"),
    ],
)
def test_a_pattern_for_more_than_white_space_is_refused_at_start_up(tmp_path, flags, words):
    result = run("serve", "--model-path", tmp_path, "--device", "cpu", "--port", 0, FLAG, *flags)
    assert (result.returncode, FLAG in result.stderr, words in result.stderr) == (2, True, True)
