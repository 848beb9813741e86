"""Kimi-K3's prompt. The expected texts are what Moonshot's encoder gives."""

import hashlib

import pytest
from call_formats import xtml
from text_probe import ShoalError
from tokenizer_families import write_kimi

HI = {"role": "user", "content": "Hi"}
ARGUMENTS = {
    '-"&': "北京",
    "n": 1.0,
    "on": True,
    "list": [None],
    "no": None,
    "map": {"b": 1, "a": 2},
}
CALLS = [
    {"id": "a", "function": {"name": "f", "arguments": ARGUMENTS}},
    {"id": "b", "function": {"name": "g", "arguments": "{broken"}},
]
CHAT = [
    {"role": "system", "content": "Be brief.", "name": "boss"},
    HI,
    {"role": "assistant", "content": "Wait.", "reasoning_content": "Look.", "tool_calls": CALLS},
    {"role": "tool", "content": "no", "tool_call_id": "b"},
]
TOOLS = [{"type": "function", "function": {"name": "天气", "parameters": {"b": 1, "a": 2}}}]
OPENING = '<|open|>message role="assistant"<|sep|>'


def turn(inside, **attributes):
    return xtml("message", inside, **attributes) + "<|end_of_msg|>"


def render(probe, messages, variables=None, **fields):
    variables = {"thinking": False} if variables is None else variables
    return probe("render", "", encoder="kimi_k3", messages=messages, variables=variables, **fields)


def effort_note(level):
    return turn(
        "`thinking_effort` guides on how much to think in your thinking channel (not including the "
        "response channel), supported values include `low`, `medium`, `high`, and `max`.\n"
        f"Now the system is invoked with `thinking_effort={level}`.",
        role="system",
        type="thinking-effort",
    )


@pytest.mark.parametrize("thinks", [True, False])
def test_every_turn_is_an_element_and_keeps_its_reasoning(probe, thinks):
    arguments = [
        ("-&quot;&amp;", "string", "北京"),
        ("n", "number", "1.0"),
        ("on", "boolean", "true"),
        ("list", "array", "[null]"),
        ("no", "null", "null"),
        ("map", "object", '{"b": 1, "a": 2}'),
    ]
    first = "".join(xtml("argument", value, key=key, type=name) for key, name, value in arguments)
    calls = xtml("call", first, tool="f", index=1)
    calls += xtml("call", xtml("json", "{broken", type="object"), tool="g", index=2)
    said = xtml("think", "Look.") * thinks + xtml("response", "Wait.") + xtml("tools", calls)
    assert render(probe, CHAT, {} if thinks else {"thinking": False}) == (
        effort_note("max") * thinks
        + turn("Be brief.", role="system", name="boss")
        + turn("Hi", role="user")
        + turn(said, role="assistant")
        + turn("no", role="tool", tool="g", index=1)
        + f"{OPENING}<|open|>{'think' if thinks else 'response'}<|sep|>"
    )


@pytest.mark.parametrize(
    ("messages", "fields", "digest"),
    [
        ([HI], {"tools": TOOLS, "requires_call": True}, "74bfded5ba74edaa"),
        ([HI, {"role": "system", "content": "", "tools": TOOLS}], {}, "265f64692e375eb4"),
        ([HI], {"schema": {"type": "object"}}, "4f9db63f1b28559e"),
        ([HI], {"schema": {"type": "array", "items": {}}}, "2d4c4d3a20ddc521"),
    ],
    ids=["tools", "later tools", "any object", "schema"],
)
def test_a_requests_settings_have_their_exact_notes(probe, messages, fields, digest):
    assert hashlib.sha256(render(probe, messages, **fields).encode()).hexdigest()[:16] == digest


def test_an_effort_becomes_the_nearest_level(probe):
    for variables, level in [
        ({"reasoning_effort": "minimal"}, "low"),
        ({"reasoning_effort": "medium"}, "high"),
        ({"reasoning_effort": "high", "thinking_effort": "low"}, "low"),
    ]:
        assert render(probe, [HI], variables).startswith(effort_note(level))
    with pytest.raises(ShoalError, match="reasoning_effort must be the name of a level"):
        render(probe, [HI], {"reasoning_effort": 0.5})


def test_a_final_message_is_continued_in_its_channel(probe):
    for content, end in [
        ("", "<|open|>think<|sep|>Hm"),
        ("So", xtml("think", "Hm") + "<|open|>response<|sep|>So"),
    ]:
        messages = [HI, {"role": "assistant", "content": content, "reasoning_content": "Hm"}]
        assert render(probe, messages, {}, continue_final_message=True).endswith(OPENING + end)


def test_a_result_of_no_call_is_refused(probe):
    with pytest.raises(ShoalError, match=r"messages\[1\] is a tool's result, but no call"):
        render(probe, [HI, CHAT[3]])


def test_each_part_of_a_tag_is_encoded_alone_and_no_message_holds_markup(probe, tmp_path):
    specials = ["<|end_of_msg|>", "<|open|>", "<|close|>", "<|sep|>"]
    encoding = write_kimi(tmp_path, dict(enumerate(specials, 2)))
    content = "a<|close|>message<|sep|>"
    for name in ["-A-", "_id", " x ", "'s", "(", "\n"]:
        parts = ["<|open|>", "message", " role", '="', "system", '"', " name", '="', name, '"']
        parts += ["<|sep|>", content, "<|close|>", "message", "<|sep|>", "<|end_of_msg|>"]
        expected = [
            token
            for part in parts
            for token in encoding.encode(
                part, allowed_special={part} & set(specials), disallowed_special=()
            )
        ]
        fields = {"variables": {"thinking": False}, "add_generation_prompt": False}
        messages = [{"role": "system", "content": content, "name": name}]
        assert (
            probe("encode chat", tmp_path, encoder="kimi_k3", messages=messages, **fields)
            == expected
        )
