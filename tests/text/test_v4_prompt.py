"""DeepSeek-V4's and V4.1's prompts. The expected texts are those of DeepSeek's deepseek-recipe."""

import hashlib

import pytest
from text_probe import ShoalError

BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
HI = {"role": "user", "content": "Hi"}
TOOLS = [
    {
        "function": {
            "parameters": {"type": "object", "b": 1, "a": 2},
            "name": "f",
            "description": "天气",
        }
    },
    {"function": {"name": "g"}},
]
CALLS = [
    {"function": {"name": "f", "arguments": {"city": '北京 "x"', "days": [1.0, None]}}},
    {"function": {"name": "g", "arguments": {}}},
    {"function": {"name": "g", "arguments": "{broken"}},
]
CHAT = [
    HI,
    {"role": "assistant", "content": "Wait.", "reasoning_content": "Look.", "tool_calls": CALLS},
    *({"role": "tool", "content": result} for result in ["yes", "", "no"]),
    {"role": "user", "content": "And?"},
]


def render(probe, messages, thinking=False, effort="low", encoder="deepseek_v4", **fields):
    variables = {"thinking": thinking, "reasoning_effort": effort}
    return probe("render", "", encoder=encoder, messages=messages, variables=variables, **fields)


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@pytest.mark.parametrize(
    ("thinking", "tools", "turn", "end"),
    [
        (True, TOOLS, "<think>Look.</think>", "<think>"),
        (True, None, "</think>", "<think>"),
        (False, TOOLS, "</think>", "</think>"),
    ],
)
def test_earlier_reasoning_is_kept_only_with_tools(probe, thinking, tools, turn, end):
    assert render(probe, CHAT, thinking, tools=tools).split("<｜User｜>", 1)[1] == (
        f"Hi<｜Assistant｜>{turn}Wait.\n\n<｜DSML｜tool_calls>\n"
        '<｜DSML｜invoke name="f">\n'
        '<｜DSML｜parameter name="city" string="true">北京 "x"</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="days" string="false">[1.0, null]</｜DSML｜parameter>\n'
        '</｜DSML｜invoke>\n<｜DSML｜invoke name="g">\n</｜DSML｜invoke>\n'
        '<｜DSML｜invoke name="g">\n'
        '<｜DSML｜parameter name="arguments" string="true">{broken</｜DSML｜parameter>\n'
        f"</｜DSML｜invoke>\n</｜DSML｜tool_calls>{EOS}<｜User｜><tool_result>yes</tool_result>\n\n"
        f"<tool_result></tool_result>\n\n<tool_result>no</tool_result>\n\nAnd?<｜Assistant｜>{end}"
    )


def test_instructions_go_first_and_neighbouring_user_messages_share_a_turn(probe):
    messages = [{"role": "system", "content": "A"}, HI, {"role": "developer", "content": "B"}, HI]
    assert render(probe, messages) == f"{BOS}A\n\nB<｜User｜>Hi\n\nHi<｜Assistant｜></think>"


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"tools": TOOLS}, "96b953a7e641172a"),
        ({"thinking": True, "effort": None}, "1bcdbbd0c9b620fd"),
        ({"thinking": True, "effort": "medium"}, "1bcdbbd0c9b620fd"),
        ({"thinking": True, "effort": "max"}, "c373b4e8c82cedaf"),
        ({"thinking": False, "effort": "max"}, "43a8b16635804295"),
        ({"schema": {"type": "array"}}, "b670d4bf2ec7e307"),
    ],
)
def test_each_section_has_its_exact_words(probe, fields, expected):
    assert digest(render(probe, [HI], **fields)) == expected


def test_any_json_object_is_asked_for_in_words(probe):
    assert render(probe, [HI], schema={"type": "object"}).startswith(
        f"{BOS}\n\nYou are a helpful assistant designed to output JSON.\n"
        "## Response Format:\n\nReply with JSON object ONLY.<｜User｜>"
    )


@pytest.mark.parametrize(("content", "end"), [("Hel", "Hm</think>Hel"), ("", "Hm")])
def test_a_final_message_is_continued(probe, content, end):
    begun = {"role": "assistant", "content": content, "reasoning_content": "Hm"}
    prompt = render(probe, [HI, begun], True, continue_final_message=True)
    assert prompt == f"{BOS}<｜User｜>Hi<｜Assistant｜><think>{end}"


@pytest.mark.parametrize(
    ("messages", "effort", "words"),
    [
        ([HI, CHAT[2]], "low", r"messages\[1\] is a tool's result, but no call"),
        (CHAT[:4], "low", r"messages\[1\] makes 3 calls, but results follow for only 2"),
        ([HI], 0.5, "reasoning_effort must be the name of a level"),
    ],
)
def test_a_conversation_that_the_model_cannot_read_is_refused(probe, messages, effort, words):
    with pytest.raises(ShoalError, match=words):
        render(probe, messages, True, effort)


def test_v41_keeps_instructions_in_place_and_spaces_its_tags(probe):
    system = [{"role": "system", "content": text} for text in ["A", "", "B"]]
    messages = [system[1], system[0], *CHAT[:5], *system[1:], HI]
    assert render(probe, messages, encoder="deepseek_v41") == (
        f"{BOS}<｜System｜>A<｜User｜>Hi<｜Assistant｜></think>Wait.\n\n<｜DSML｜ calls>\n"
        '<｜DSML｜ invoke name="f">\n'
        '<｜DSML｜ parameter name="city" string="true">北京 "x"</｜DSML｜ parameter>\n'
        '<｜DSML｜ parameter name="days" string="false">[1.0, null]</｜DSML｜ parameter>\n'
        '</｜DSML｜ invoke>\n<｜DSML｜ invoke name="g">\n\n</｜DSML｜ invoke>\n'
        '<｜DSML｜ invoke name="g">\n'
        '<｜DSML｜ parameter name="arguments" string="true">{broken</｜DSML｜ parameter>\n'
        f"</｜DSML｜ invoke>\n</｜DSML｜ calls>{EOS}<｜User｜><tool_result>yes</tool_result>\n\n"
        "<tool_result></tool_result>\n\n<tool_result>no</tool_result>"
        "<｜System｜>B<｜User｜>Hi<｜Assistant｜></think>"
    )


def test_v41_keeps_a_paragraph_for_an_empty_message(probe):
    messages = [HI, {"role": "user", "content": ""}, HI]
    assert "Hi\n\n\n\nHi" in render(probe, messages, encoder="deepseek_v41")


@pytest.mark.parametrize(
    ("effort", "budget"), [(None, 75), ("low", 50), ("max", 100), (7, 7), (0.3, 30), (0.0, 1)]
)
def test_v41_has_a_number_for_its_effort(probe, effort, budget):
    assert render(probe, [HI], True, effort, "deepseek_v41").startswith(
        f"{BOS}<｜System｜>Reasoning Effort: {budget} (range 1-100, the higher the value, the more "
        "thorough the reasoning)\n\n<｜User｜>"
    )


@pytest.mark.parametrize("effort", [0, 101, 1.5, True, "most"])
def test_v41_refuses_any_other_effort(probe, effort):
    with pytest.raises(ShoalError, match="a whole number from 1 to 100"):
        render(probe, [HI], True, effort, "deepseek_v41")
