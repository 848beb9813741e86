"""Anthropic's Messages API."""

import json

import anthropic
import pytest
from agent_apis import (
    CITY,
    TEMPLATE,
    agent_server,
    anthropic_client,
    call,
    called,
    check,
    dictate,
    events_of,
    expect_same_prompt,
    function,
    left_out,
    message,
    without,
)

PATH = "/v1/messages"
WEATHER = {"name": "weather", "description": "Now.", "input_schema": CITY}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
HI = {"model": "any", "max_tokens": 1, "messages": [{"role": "user", "content": "Hi"}]}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def use(name, id=None, **arguments):
    return without([], {"type": "tool_use", "id": id, "name": name}) | {"input": arguments}


def result(id, content, **more):
    return {"type": "tool_result", "tool_use_id": id, "content": content, **more}


def turns(*contents):
    return [{"role": ["user", "assistant"][i % 2], "content": c} for i, c in enumerate(contents)]


def blocks(reply):
    return without({"id", "signature"}, reply["content"])


def test_blocks_come_in_the_order_that_the_model_wrote_them(agent):
    written = f"<think>Hmm, 北京.</think>First.\n{call('weather', city='北京')}\nThen.{call('now')}"
    tools = [WEATHER, {"name": "now", "input_schema": {"type": "object"}}]
    reply = message(agent, written, tools=tools)
    thinking = {"type": "thinking", "thinking": "Hmm, 北京."}
    wanted = [thinking, text("First."), use("weather", city="北京"), text("\n\nThen."), use("now")]
    assert blocks(reply) == wanted
    assert (reply["stop_reason"], reply["model"]) == ("tool_use", "any")
    assert (
        reply["usage"]["output_tokens_details"]["thinking_tokens"] == len("Hmm, 北京.".encode()) + 2
    )
    assert reply["content"][2]["id"] != reply["content"][4]["id"]


@pytest.mark.parametrize(
    ("fields", "words", "reason", "sequence"),
    [
        ({}, "one two three", "end_turn", None),
        ({"max_tokens": 3}, "one", "max_tokens", None),
        ({"stop_sequences": ["x", " thr"]}, "one two", "stop_sequence", " thr"),
        ({"max_tokens": 100_000}, "one two three", "end_turn", None),
    ],
)
def test_it_says_why_it_stopped(agent, fields, words, reason, sequence):
    reply = message(agent, "one two three", **fields)
    assert blocks(reply) == [text(words)]
    assert (reply["stop_reason"], reply["stop_sequence"]) == (reason, sequence)


def test_the_context_ends_an_output_and_refuses_a_prompt(agent):
    reply = message(agent, "one two three" * 9, "x" * 3400)
    assert reply["stop_reason"] == "model_context_window_exceeded"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long: .* 4096 tokens"):
        anthropic_client(agent).messages.create(**HI | {"messages": turns("x" * 5000)})
    counted = anthropic_client(agent).messages.count_tokens(model="any", messages=turns("x" * 5000))
    assert counted.input_tokens == 5000 + len("[user]") + 1


def test_a_broken_or_cut_call_is_kept_and_is_still_an_object(agent):
    broken = '<tool_call>\n{"name": "weather", "arguments": {"city": Oslo}}\n</tool_call>'
    reply = message(agent, broken, tools=[WEATHER])
    assert blocks(reply) == [use("weather", INVALID_JSON='{"city": Oslo}')]
    reply = message(agent, call("weather", city="Oslo"), tools=[WEATHER], max_tokens=57)
    assert blocks(reply) == [use("weather", INVALID_JSON='{"city": "Os')]
    assert reply["stop_reason"] == "max_tokens"


def test_an_eager_tools_input_comes_as_it_is_written(agent):
    tools = [WEATHER | {"eager_input_streaming": True}]
    body = HI | dictate(call("weather", city="Oslo")) | {"tools": tools, "max_tokens": 99}
    parts = [
        e["delta"]["partial_json"]
        for e in events_of(agent, PATH, body)
        if "index" in e and "delta" in e
    ]
    assert (len(parts) > 9, "".join(parts)) == (True, '{"city": "Oslo"}')


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
def test_a_call_can_be_forced(agent, choice):
    choice |= {"disable_parallel_tool_use": True}
    reply = message(
        agent, call("weather", city="Olso"), tools=[WEATHER, SEARCH], tool_choice=choice
    )
    assert blocks(reply) == [use("weather", city="Oslo")]


def test_output_keeps_to_its_format(agent):
    config = {"format": {"type": "json_schema", "schema": CITY}}
    [block] = message(agent, '{"city": "Olso"}', output_config=config)["content"]
    assert json.loads(block["text"]) == {"city": "Oslo"}


def test_blocks_make_the_prompt_that_the_same_chat_makes(agent):
    marked = {"cache_control": {"type": "ephemeral"}}
    document = {"type": "document", "title": "T", "source": {"type": "text", "data": "D"}}
    thinking = {"type": "thinking", "thinking": "R", "signature": "theirs"}
    messages = turns(
        [text("A", **marked), document],
        [thinking, text("B"), use("weather", "1", city="Oslo"), use("weather", "2")],
        [result("1", [text("C"), text("D")]), result("2", "E", is_error=True), text("F")],
    )
    body = HI | {"system": [text("S", **marked), text("U")], "messages": messages}
    body |= {"tools": [WEATHER | marked], "thinking": {"type": "adaptive"}}
    body |= {"output_config": {"effort": "low"}}
    calls = [called("1", "weather", city="Oslo"), called("2", "weather")]
    chat = [
        {"role": "system", "content": "S\n\nU"},
        {"role": "user", "content": "A\n\nT\nD"},
        {"role": "assistant", "content": "B", "reasoning_content": "R", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": "C\nD"},
        {"role": "tool", "tool_call_id": "2", "content": "Error: E"},
        {"role": "user", "content": "F"},
    ]
    tools = [function("weather", CITY, description="Now.")]
    expect_same_prompt(agent, PATH, body, chat, tools=tools, reasoning_effort="low")


def test_omitted_thinking_comes_back_in_its_signature(agent):
    reply = message(agent, "<think>R</think>B", thinking={"type": "adaptive", "display": "omitted"})
    assert blocks(reply) == [{"type": "thinking", "thinking": ""}, text("B")]
    chat = turns("A", "B", "C")
    chat[1]["reasoning_content"] = "R"
    expect_same_prompt(agent, PATH, HI | {"messages": turns("A", reply["content"], "C")}, chat)


def test_a_last_assistant_message_is_continued(agent):
    def count(*contents):
        return agent.call(PATH + "/count_tokens", {"messages": turns(*contents)} | dictate(""))

    assert count("A", "Well")["input_tokens"] == len("[user]A[assistant]Well") + 1
    assert count("A", "") == count("A")


def test_a_second_turn_is_cached_whatever_an_agent_varies(agent):
    """The template moves every system message to the head, as DeepSeek's do."""
    later = {"name": "later", "input_schema": {"type": "object"}, "defer_loading": True}

    def ask(nonce, reply, messages):
        billing = text(f"x-anthropic-billing-header: cc_version=2.1; cch={nonce};")
        body = HI | {"system": [billing, text("S" * 1000)], "tools": [WEATHER, later]}
        return agent.call(PATH, body | dictate(reply) | {"messages": messages, "max_tokens": 99})

    first = [*turns("U" * 1000), {"role": "system", "content": [text("Today is Monday.")]}]
    before = ask(1, "", first)["usage"]
    found = [result("1", [{"type": "tool_reference", "tool_name": "later"}])]
    more = [*turns("", [use("weather", "1")], found)[1:], {"role": "system", "content": "Hurry."}]
    second = ask(2, call("later"), first + more)
    assert blocks(second) == [use("later")]
    cue_tokens = 640 + len("[]")
    history = before["input_tokens"] + before["cache_read_input_tokens"] - cue_tokens
    assert second["usage"]["cache_read_input_tokens"] >= history > 2000


def test_a_deferred_tool_is_shown_where_it_is_loaded(agent):
    tools = [WEATHER | {"defer_loading": True}, {"name": "now", "input_schema": {}}]
    addition = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "weather"}}
    passing = {"role": "system", "content": "Gone.", "clear_at": "next_user_message"}
    messages = [
        *turns("A"),
        passing,
        *turns("", "B", "C")[1:],
        {"role": "system", "content": [addition]},
    ]
    declared = function("weather", CITY, description="Now.")["function"]
    declared = json.dumps(declared, separators=(",", ":"), ensure_ascii=False)
    chat = turns("A", "B", f"C\n\n<system>This tool is now available: {declared}</system>")
    expect_same_prompt(
        agent, PATH, HI | {"tools": tools, "messages": messages}, chat, tools=[function("now", {})]
    )


def test_a_first_tool_is_declared_to_the_template_wherever_it_is_loaded(agent):
    addition = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "weather"}}
    messages = [*turns("A", "B", "C"), {"role": "system", "content": [addition]}]
    body = HI | {"tools": [WEATHER | {"defer_loading": True}], "messages": messages}
    tools = [function("weather", CITY, description="Now.")]
    expect_same_prompt(agent, PATH, body, messages[:3], tools=tools)


def test_texts_keep_apart_and_a_reminder_starts_no_turn(agent):
    reminder = "<system-reminder>Hurry.</system-reminder>"
    answer = [text("Be"), text("fore."), use("weather", "1"), text("After.")]
    body = HI | {"messages": turns("A", answer, [result("1", "C"), text(reminder)])}
    chat = turns("A", "Before.\n\nAfter.")
    chat[1]["tool_calls"] = [called("1", "weather")]
    chat += [{"role": "tool", "tool_call_id": "1", "content": "C\n\n" + reminder}]
    expect_same_prompt(agent, PATH, body, chat)


def test_what_is_left_out_is_named_in_a_header_and_the_log(agent):
    assert left_out(agent, PATH, HI) is None
    odd = {"type": "a,b\r\nX: é", "name": "odd"}
    body = HI | {
        "tools": [SEARCH, odd, WEATHER],
        "thinking": {"type": "enabled", "budget_tokens": 2000},
    }
    body["messages"] = turns("A", [use("weather", "1")], [result("1", [IMAGE])])
    names = "a?b??X:???, thinking.budget_tokens, tool_result.image, web_search_20250305"
    assert left_out(agent, PATH, body) == left_out(agent, PATH, body | {"stream": True}) == names
    agent.await_line('request.left_out route="POST /v1/messages" .*web_search_20250305')


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": None}, "max_tokens is required"),
        ({"messages": []}, "messages must be a list of one or more"),
        ({"messages": turns([IMAGE])}, "messages[0].content[0] is a block of type image"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages[0].role must be"),
        ({"messages": turns("A", [use("weather", "1")])}, "messages[1] has a tool_use"),
        ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, "forces a hosted tool"),
        ({"tools": [SEARCH, WEATHER], "tool_choice": SEARCH | {"type": "tool"}}, "forces a hosted"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "x"}}, "tool_choice.name"),
        ({"tools": [WEATHER, WEATHER]}, "tools[1].name is the name of another"),
        ({"tools": [function("a", CITY)]}, "tools[0] is in OpenAI's form"),
        (
            {"tools": [WEATHER | {"strict": True, "input_schema": {"type": 5}}]},
            "tools[0].input_schema",
        ),
        ({"tools": [WEATHER | {"type": "function"}]}, "tools[0].type must be"),
        ({"tools": [WEATHER | {"input_schema": "zz"}]}, "input_schema must be a JSON schema"),
        ({"messages": [{"role": "assistant", "tool_calls": [1]}]}, "must be tool_use blocks"),
        ({"output_config": {"fromat": {}}}, "did you mean format?"),
        ({"stop": ["x"]}, "use stop_sequences"),
        ({"n": 2}, "n is not supported"),
    ],
)
def test_a_bad_request_gets_anthropics_error(agent, fields, words):
    error = agent.call(PATH, HI | fields, 400)
    check(anthropic.types.ErrorResponse, error)
    assert words in error["error"]["message"]


def test_the_sdks_tool_runner_goes_on_without_a_thread(agent):
    @anthropic.beta_tool
    def now() -> str:
        """Gives the time."""
        return "noon"

    ask = HI | {"max_tokens": 99, "tools": [now], "extra_body": dictate(call("now"), "Noon.")}
    last = anthropic_client(agent).beta.messages.tool_runner(**ask).until_done()
    assert last.content[0].text == "Noon."


def test_keys_and_late_system_messages_on_another_template(tmp_path):
    template = TEMPLATE.replace("if message.role == 'system'", "if false")
    template = template.replace("if message.role != 'system'", "")
    with agent_server(tmp_path, "--api-key", "right", template=template) as server:
        with pytest.raises(anthropic.AuthenticationError) as refusal:
            anthropic_client(server, "wrong").messages.create(**HI)
        assert refusal.value.body["error"]["type"] == "authentication_error"
        messages = [*turns("A"), {"role": "system", "content": "B"}]
        counted = anthropic_client(server, "right").messages.count_tokens(
            model="", messages=messages
        )
        assert counted.input_tokens == len("[user]A[system]B") + 1


def test_a_stream_that_fails_ends_in_an_error_event(agent):
    schema = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    config = {"format": {"type": "json_schema", "schema": schema}}
    body = HI | dictate("[1, 1]") | {"output_config": config, "max_tokens": 99}
    check(anthropic.types.ErrorResponse, events_of(agent, PATH, body)[-1])
    with pytest.raises(anthropic.APIStatusError, match="output_config.format"):
        list(anthropic_client(agent).messages.create(**HI, stream=True, extra_body=body))
