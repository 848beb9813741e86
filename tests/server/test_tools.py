"""Tool calls and reasoning in each family's format, from a model whose replies are dictated."""

import json
import re
import subprocess

import openai
import pytest
from breadth import TEST_ALL
from call_formats import UNTYPED, block
from openai_chat import Reply, ask, client_of, tool
from scripted_model import BOS, TOKENIZER, VOCAB, cue, scripted_server, write_tokenizer
from shoal_process import TINY_CONFIG, Server, write_config

PARSERS = ["deepseekv3", "deepseekv31", "deepseekv32", "kimi_k2", "qwen25"]
PARSERS += ["deepseekv4", *UNTYPED]
THINKING = {"chat_template_kwargs": {"thinking": True}}
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "北京"]}}, "required": ["city"]}
TOOLS = [tool("get-weather", CITY), tool("now")]
STRICT_TOOLS = [tool("get-weather", CITY, strict=True), tool("now", strict=True)]
OSLO, NOW = ("get-weather", '{"city": "Oslo"}'), ("now", "{}")


def only(name, mode):
    subset = {"mode": mode, "tools": [{"type": "function", "function": {"name": name}}]}
    return {"tool_choice": {"type": "allowed_tools", "allowed_tools": subset}}


def answer(server, text, **fields):
    """What the client gets when the model thinks and then wants to write `text`."""
    prompt = cue("Hm.</think>" + text, thinking=True)
    fields = {"tools": TOOLS, "max_tokens": 600} | THINKING | fields
    whole = ask(server.client, prompt, **fields)
    assert ask(server.client, prompt, stream=True, **fields) == whole
    return whole


def calling(*calls, content=""):
    return Reply(content, list(calls), "Hm.", "tool_calls")


@pytest.mark.parametrize("parser", PARSERS)
@pytest.mark.parametrize("tools", [TOOLS, STRICT_TOOLS], ids=["plain", "strict"])
def test_text_and_calls_are_told_apart(scripted, parser, tools):
    server = scripted(parser)
    calls = [("get-weather", '{"city": "北京"}'), NOW]
    reply = answer(server, "I will look.\n\n" + block(parser, *calls), tools=tools)
    assert reply == calling(*calls, content="I will look.")
    assert len(set(reply.ids)) == 2
    assert parser == "kimi_k2" or all(re.fullmatch("call_[0-9a-f]{24}", id) for id in reply.ids)
    assert answer(server, "No < need.", tools=tools) == Reply("No < need.", [], "Hm.")


@pytest.mark.parametrize(
    ("parser", "calls"),
    [
        ("deepseekv32", [NOW, ("get-weather", '{"city": " a\\n", "days": [1]}'), NOW]),
        ("deepseekv3", [("now", '{"code": 123}')]),
        ("kimi_k2", [("get-weather", '{\n  "city": "Oslo"\n}')]),
    ],
    ids=["calls without arguments", "tail and marker in one delta", "hyphen and line breaks"],
)
def test_a_stream_has_the_same_calls_wherever_its_deltas_end(scripted, parser, calls):
    text = "Hm.</think>" + block(parser, *calls)
    length = len(TOKENIZER.encode(text))
    # The first event has one token, so some interval puts the second's end at each later one.
    for interval in range(1, length + 1, 1 if TEST_ALL else 7):
        fields = THINKING | {"tools": TOOLS, "stream_interval": interval}
        reply = ask(scripted(parser).client, cue(text, thinking=True), stream=True, **fields)
        assert reply == calling(*calls), interval


@pytest.mark.parametrize("parser", PARSERS)
def test_a_call_that_is_cut_off_ends_with_length_and_shows_no_markup(scripted, parser):
    text = block(parser, OSLO)
    kept = len(TOKENIZER.encode("Hm.</think>" + text[: text.index("lo")]))
    reply = answer(scripted(parser), text, max_tokens=kept)
    assert reply == Reply("", [("get-weather", '{"city": "Os')], "Hm.", "length")


@pytest.mark.parametrize("parser", PARSERS)
def test_a_forced_choice_allows_the_models_own_format(scripted, parser):
    server = scripted(parser)
    named = {"type": "function", "function": {"name": "now"}}
    assert answer(server, block(parser, OSLO, NOW), tool_choice="required") == calling(OSLO, NOW)
    assert answer(server, block(parser, NOW), tool_choice=named) == calling(NOW)


@pytest.mark.parametrize("parser", ["qwen25", *UNTYPED])
def test_allowed_tools_under_auto_leave_text_free_and_bar_the_others(scripted, parser):
    server, choice = scripted(parser), only("now", "auto")
    assert answer(server, "No <functional>.", **choice).content == "No <functional>."
    assert answer(server, block(parser, NOW, NOW), **choice) == calling(NOW, NOW)
    reply = answer(server, block(parser, ("other", "{}")), **choice)
    assert {name for name, _ in reply.calls} == {"now"}


@pytest.mark.parametrize("parser", UNTYPED)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_untyped_arguments_take_their_types_from_the_schema(scripted, parser, choice):
    types = {"code": {"type": "string"}, "zip": {"$ref": "#/$defs/zip"}, "n": {"type": "int"}}
    types["note"] = {"anyOf": [{"type": "string"}, {"type": "null"}]}
    schema = {"properties": types, "$defs": {"zip": {"type": "string", "maxLength": 500}}}
    values = {"code": '\n  f("<a>\\n")\n', "zip": "90210", "n": 7, "note": None}
    call = ("fs.write__v2", json.dumps(values))
    fields = {"tools": [tool(call[0], schema)], "tool_choice": choice}
    assert answer(scripted(parser), block(parser, call), **fields) == calling(call)


def test_a_strict_call_needs_no_opening_tag_from_qwen3_coder(scripted):
    text = block("qwen3_coder", OSLO).removeprefix("<tool_call>\n")
    assert answer(scripted("qwen3_coder"), text, tools=STRICT_TOOLS) == calling(OSLO)


@pytest.mark.parametrize("parser", ["glm47", "kimi_k2", "qwen3_coder"])
@pytest.mark.parametrize("tools", [TOOLS, STRICT_TOOLS], ids=["plain", "strict"])
def test_some_families_calls_end_their_reasoning(scripted, parser, tools):
    prompt = cue("Hm." + block(parser, OSLO), thinking=True)
    assert ask(scripted(parser).client, prompt, tools=tools, **THINKING) == calling(OSLO)


def test_a_model_that_is_thinking_may_still_open_its_reasoning_under_a_grammar(scripted):
    prompt = cue("<think>Hm.</think>" + block("qwen25", OSLO), thinking=True)
    reply = ask(scripted("qwen25").client, prompt, tools=STRICT_TOOLS, **THINKING)
    assert reply == calling(OSLO)


def test_append_think_keeps_the_reasoning_in_the_content_with_its_opening_tag(tmp_path):
    flags = ["--tool-call-parser", "minimax-m2", "--reasoning-parser", "minimax-append-think"]
    with scripted_server(tmp_path, *flags) as server:
        server.client = client_of(server)
        for choice in ["auto", "required"]:
            reply = answer(server, "\n" + block("minimax-m2", OSLO), tool_choice=choice)
            assert reply == Reply("<think>Hm.</think>", [OSLO], "", "tool_calls")
        parts = server.call("/separate_reasoning", {"text": "a</think>b"})
        assert parts == {"reasoning_text": "", "text": "<think>a</think>b"}


@pytest.mark.parametrize("parser", PARSERS)
@pytest.mark.parametrize(
    ("wanted", "fields", "names"),
    [
        ([], {"tool_choice": "required", "parallel_tool_calls": False}, ["get-weather", "now"]),
        ([NOW, NOW], {"tool_choice": {"function": {"name": "get-weather"}}}, ["get-weather"]),
        ([NOW, NOW], {"parallel_tool_calls": False}, ["now"]),
        ([], only("now", "required") | {"parallel_tool_calls": False}, ["now"]),
        ([("get-weather", '{"city": "Orly"}')], {"tools": STRICT_TOOLS}, ["get-weather"]),
    ],
    ids=["required", "named", "not parallel", "allowed", "strict"],
)
def test_a_model_that_wants_otherwise_makes_one_valid_call(scripted, parser, wanted, fields, names):
    reply = answer(scripted(parser), block(parser, *wanted) if wanted else "No.", **fields)
    [(name, arguments)] = reply.calls
    assert (name in names, reply.content, reply.finish) == (True, "", "tool_calls")
    assert json.loads(arguments) in (
        [{}] if name == "now" else [{"city": "Oslo"}, {"city": "北京"}]
    )


def test_with_choice_none_the_model_sees_no_tools_and_makes_no_call(scripted):
    text = block("qwen25", NOW)
    reply = answer(scripted("qwen25"), text, tool_choice="none")
    assert reply == Reply(text, [], "Hm.")
    without = answer(scripted("qwen25"), text, tools=None)
    assert reply.usage.prompt_tokens == without.usage.prompt_tokens


def test_a_response_format_leaves_room_for_calls(scripted):
    server = scripted("deepseekv31")
    fields = {"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}}
    assert answer(server, block("deepseekv31", NOW), **fields) == calling(NOW)
    assert answer(server, OSLO[1], **fields) == Reply(OSLO[1], [], "Hm.")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("parser", "text", "thinking", "reasoning", "content"),
    [
        ("deepseekv3", "a\n</think>\n\nb", False, "a", "b"),
        ("deepseekv3", "<think>\na</think>b", False, "a", "b"),
        ("deepseekv3", "a", False, "a", ""),
        ("deepseekv31", "a</think>b", True, "a", "b"),
        ("deepseekv31", "a", False, "", "a"),
        ("kimi_k2", "a</think>b", False, "a", "b"),
        ("qwen25", "<think>\n思考\n</think>\n\nb", False, "思考", "b"),
        ("qwen25", "b", False, "", "b"),
    ],
)
def test_reasoning_is_separated(scripted, parser, text, thinking, reasoning, content, stream):
    fields = THINKING if thinking else {}
    reply = ask(scripted(parser).client, cue(text, thinking), stream, **fields)
    assert reply == Reply(content, [], reasoning)
    assert (reply.usage.completion_tokens_details.reasoning_tokens > 0) == bool(reasoning)


def test_reasoning_is_counted_and_can_stay_in_the_content_or_come_at_once(scripted):
    server, prompt = scripted("deepseekv3"), cue("abc</think>de")
    reply = ask(server.client, prompt, separate_reasoning=False)
    assert (reply.content, reply.usage.reasoning_tokens) == ("abc</think>de", 4)
    body = {"messages": [{"role": "user", "content": prompt}], "stream_reasoning": False}
    events = server.stream("/v1/chat/completions", body | {"temperature": 0})
    pieces = [event["choices"][0]["delta"].get("reasoning_content") for event in events]
    assert list(filter(None, pieces)) == ["abc"]


def test_a_schema_starts_after_the_reasoning(scripted):
    fields = {"response_format": {"type": "json_schema", "json_schema": {"schema": CITY}}}
    prompt = cue('Not {"city": 7}.\n</think>\n\n{"city": "Oops"} and so on')
    for stream in [False, True]:
        reply = ask(scripted("deepseekv3").client, prompt, stream, **fields)
        assert (reply.reasoning, json.loads(reply.content)) == (
            'Not {"city": 7}.',
            {"city": "Oslo"},
        )


def test_a_plain_prompts_grammar_waits_for_reasoning_only_if_told(scripted):
    server, text, digit = scripted("deepseekv3"), "a</think>7", {"regex": "[0-9]"}
    assert server.generate(cue(text, thinking=True) + "<think>", digit)["text"] == text
    assert server.generate(cue(text), digit, require_reasoning=True)["text"] == text
    assert server.generate(cue(text), digit)["text"].isdigit()


LOGGED = ["--log-requests", "--log-requests-level", 3, "--log-requests-format", "json"]


def logged_prompt(server):
    return json.loads(server.process.stdout.readline())["prompt"]


def test_a_continued_chat_has_one_bos(tmp_path):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Once"}]
    with scripted_server(tmp_path, *LOGGED, stdout=subprocess.PIPE) as server:
        assert server.call("/tokenize", {"prompt": ""})["tokens"] == [TOKENIZER.token_to_id(BOS)]
        ask(client_of(server), messages, continue_final_message=True, max_tokens=1)
        assert logged_prompt(server) == BOS + "[user]Hi[assistant]Once"


def test_kimi_sees_and_gives_ids_numbered_over_the_conversation(tmp_path):
    def earlier(id, name):
        return {"id": id, "type": "function", "function": {"name": name, "arguments": "{}"}}

    messages = [
        {"role": "assistant", "tool_calls": [earlier("x", "now"), earlier("y", "get-weather")]},
        {"role": "tool", "tool_call_id": "y", "content": "!"},
        {"role": "tool", "tool_call_id": "x", "content": cue(block("kimi_k2", NOW))},
    ]
    flags = ["--tool-call-parser", "kimi_k2", *LOGGED]
    with scripted_server(tmp_path, *flags, stdout=subprocess.PIPE) as server:
        assert ask(client_of(server), messages, tools=TOOLS).ids == ["functions.now:2"]
        assert (
            "(functions.now:0)(functions.get-weather:1)"
            "[tool]functions.get-weather:1![tool]functions.now:0"
        ) in logged_prompt(server)


def test_v32_needs_no_template(tmp_path):
    indexer = {"index_n_heads": 2, "index_head_dim": 16, "index_topk": 16}
    write_config(
        tmp_path, TINY_CONFIG | indexer | {"model_type": "deepseek_v32", "vocab_size": VOCAB}
    )
    write_tokenizer(tmp_path)
    with Server(tmp_path, "--load-format", "dummy", *LOGGED, stdout=subprocess.PIPE) as server:
        ask(client_of(server), "Hi", max_tokens=1, **THINKING)
        assert logged_prompt(server) == BOS + "<｜User｜>Hi<｜Assistant｜><think>"
        server.await_line(r"parser: deepseekv32 \(auto\); reasoning parser: deepseek-v3 \(auto\)")
        assert "no known format" not in "".join(server.log)


@pytest.mark.parametrize("parser", [*PARSERS, "hermes"])
def test_parse_function_call(scripted, parser):
    body = {"text": "Ok." + block(parser, NOW, OSLO), "tool_call_parser": parser, "tools": TOOLS}
    assert scripted("qwen25").call("/parse_function_call", body) == {
        "normal_text": "Ok.",
        "calls": [
            {"tool_index": 1, "name": "now", "parameters": "{}"},
            {"tool_index": 0, "name": "get-weather", "parameters": OSLO[1]},
        ],
    }


def test_separate_reasoning(scripted):
    def separate(status=200, **fields):
        body = {"text": "a</think>b", **fields}
        return scripted("qwen25").call("/separate_reasoning", body, status)

    assert separate(reasoning_parser="DeepSeek-R1") == {"reasoning_text": "a", "text": "b"}
    assert separate() == {"reasoning_text": "", "text": "a</think>b"}
    assert "one of deepseek-r1, " in separate(400, reasoning_parser="r1")["message"]


@pytest.mark.parametrize(
    ("field", "fields"),
    [
        ("tools", {"tools": [tool(f"f{i}") for i in range(1025)]}),
        ("tools[0].function.name", {"tools": [tool('a"b')]}),
        ("tools[0].function.name", {"tools": [{"type": "function", "name": "f"}]}),
        ("tool_choice", {"tools": TOOLS, "tool_choice": "any"}),
        ("tool_choice.function.name", {"tools": TOOLS, "tool_choice": tool("absent")}),
        ("functions", {"functions": [{"name": "f"}]}),
    ],
)
def test_bad_tools_get_a_400_that_names_the_field(scripted, field, fields):
    with pytest.raises(openai.BadRequestError) as raised:
        ask(scripted("deepseekv31").client, "Hi", stream=True, **fields)
    assert raised.value.param == field
