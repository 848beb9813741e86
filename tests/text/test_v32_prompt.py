"""DeepSeek-V3.2's prompt. The expected texts are what DeepSeek's encoder gives."""

import hashlib

import pytest
from text_probe import ShoalError

BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
CALLS = [
    {"function": {"name": "f", "arguments": {"city": '北京 "x"', "days": [1.0, None]}}},
    {"function": {"name": "g", "arguments": {}}},
]
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello", "reasoning_content": "Dropped."},
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "content": "", "reasoning_content": "Look.", "tool_calls": CALLS},
    {"role": "tool", "content": "yes"},
    {"role": "tool", "content": "no"},
]


def render(probe, messages, thinking=False, **fields):
    variables = {"thinking": thinking}
    return probe(
        "render", "", encoder="deepseek_v32", messages=messages, variables=variables, **fields
    )


@pytest.mark.parametrize(
    ("thinking", "turn", "end"),
    [(True, "<think>Look.</think>", "<think>"), (False, "</think>", "</think>")],
)
def test_reasoning_is_kept_only_since_the_last_user_turn(probe, thinking, turn, end):
    assert render(probe, CHAT, thinking) == (
        f"{BOS}Be brief.<｜User｜>Hi<｜Assistant｜></think>Hello{EOS}"
        f"<｜User｜>Rain?<｜Assistant｜>{turn}\n\n<｜DSML｜function_calls>\n"
        '<｜DSML｜invoke name="f">\n'
        '<｜DSML｜parameter name="city" string="true">北京 "x"</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="days" string="false">[1.0, null]</｜DSML｜parameter>\n'
        '</｜DSML｜invoke>\n<｜DSML｜invoke name="g">\n\n</｜DSML｜invoke>\n'
        f"</｜DSML｜function_calls>{EOS}\n\n<function_results>\n"
        f"<result>yes</result>\n<result>no</result>\n</function_results>\n\n{end}"
    )


def test_tools_follow_the_exact_preamble(probe):
    tools = [{"type": "function", "function": {"name": "天气", "parameters": {"b": 1, "a": 2}}}]
    preamble, rest = render(probe, CHAT[1:2], tools=tools).split("<functions>\n")
    digest = hashlib.sha256(preamble.encode()).hexdigest()
    assert digest == "c20e3876b1d3a4e425a94006d60ecd5925d35ee5487115a3de9ce42a6d2b44e2"
    assert rest == (
        '{"name": "天气", "parameters": {"b": 1, "a": 2}}\n</functions>\n'
        "<｜User｜>Hi<｜Assistant｜></think>"
    )


def test_a_final_message_is_continued(probe):
    prompt = render(probe, CHAT[1:3], continue_final_message=True)
    assert prompt == f"{BOS}<｜User｜>Hi<｜Assistant｜></think>Hello"


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ([CHAT[1], CHAT[5]], r"messages\[1\] is a tool's result, but no call"),
        (CHAT[:6], r"messages\[4\] makes 2 calls, but results follow for only 1"),
        ([CHAT[1], {"role": "assistant", "content": "a"}], "needs reasoning_content"),
    ],
)
def test_a_conversation_that_the_model_cannot_read_is_refused(probe, messages, words):
    with pytest.raises(ShoalError, match=words):
        render(probe, messages, thinking=True)
