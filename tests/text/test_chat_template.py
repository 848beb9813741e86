"""A model's template is found and applied as transformers' apply_chat_template does it."""

import json

import pytest
from default_model import download_tokenizer
from text_probe import ShoalError
from tokenizer_families import ADDED_TEXTS, make_family
from transformers import AutoTokenizer

BOS, EOS = ADDED_TEXTS[:2]
TEMPLATE = """\
{{ bos_token }}
{% if tools is not none %}
    {% for tool in tools %}
{{ tool.function | tojson }}
    {% endfor %}
{% endif %}
{% for message in messages %}
    {{- '<' + message.role + '>' -}}
    {% if message.content is string %}
        {{- message.content | trim if trims else message.content -}}
    {% else %}
        {{- message.content | map(attribute='text') | join -}}
    {% endif %}
    {% for call in message.tool_calls %}
        {{- call.function.name }}({{ call.function.arguments | tojson }})
    {% endfor %}
    {{- eos_token }}
{% endfor %}
{% if add_generation_prompt %}<assistant>{{ '<think>' if thinking }}{% endif %}
"""
TOOLS = [{"type": "function", "function": {"name": "天气", "parameters": {"b": 1.0, "a": "<&>"}}}]
CHAT = [
    {"role": "system", "content": " Be brief. {{ 1 + 1 }}\n"},
    {"role": "user", "content": [{"type": "text", "text": "Weather in 北京? 🌧"}]},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"function": {"name": "天气", "arguments": {"z": 1, "a": [True]}}}],
    },
    {"role": "tool", "content": '{"rain": 0.5}'},
]


def write_model(folder, **config):
    make_family("gpt2").save(str(folder / "tokenizer.json"))
    tokens = {"bos_token": {"__type": "AddedToken", "content": BOS}, "eos_token": EOS}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **tokens, **config}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def assert_applies_alike(probe, folder, messages=CHAT, variables=None, **options):
    options = {"add_generation_prompt": not options.get("continue_final_message"), **options}
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, tokenize=False, **options, **(variables or {})
    )
    assert probe("render", folder, messages=messages, variables=variables, **options) == expected


def test_tools_variables_and_special_tokens_reach_the_template(probe, tmp_path):
    write_model(tmp_path, chat_template=TEMPLATE)
    assert_applies_alike(probe, tmp_path, add_generation_prompt=False)
    assert_applies_alike(probe, tmp_path, tools=TOOLS, variables={"thinking": True})
    assert_applies_alike(probe, tmp_path, tools=[], variables={"bos_token": "other"})


def test_the_published_smollm2_template_agrees(probe):
    folder = download_tokenizer()
    assert_applies_alike(probe, folder, [CHAT[0], CHAT[3]])
    assert_applies_alike(probe, folder, [CHAT[3]])


@pytest.mark.parametrize("trims", [False, True])
@pytest.mark.parametrize("content", ["It is ", "", [{"text": "a"}, {"text": "b \n"}, {"x": 1}]])
def test_the_final_message_is_continued(probe, tmp_path, content, trims):
    write_model(tmp_path, chat_template=TEMPLATE)
    messages = [*CHAT, {"role": "assistant", "content": content}]
    assert_applies_alike(probe, tmp_path, messages, {"trims": trims}, continue_final_message=True)


def test_templates_are_chosen_as_transformers_chooses_them(probe, tmp_path):
    named = [{"name": name, "template": name} for name in ("rag", "default", "tool_use")]
    write_model(tmp_path, chat_template=named)
    (tmp_path / "additional_chat_templates").mkdir()
    for added in [None, "chat_template.jinja", "additional_chat_templates/tool_use.jinja"]:
        if added:
            (tmp_path / added).write_text(added)
        assert_applies_alike(probe, tmp_path)
        assert_applies_alike(probe, tmp_path, tools=TOOLS)


def test_an_override_saved_on_windows_wins_and_renders_cleanly(probe, tmp_path):
    expected = probe("render", write_model(tmp_path, chat_template=TEMPLATE), messages=CHAT)
    write_model(tmp_path, chat_template="{% broken")
    file = tmp_path / "mine.jinja"
    file.write_text(TEMPLATE, "utf-8-sig", newline="\r\n")
    assert probe("render", tmp_path, file=str(file), messages=CHAT) == expected
    file.write_text(TEMPLATE, "utf-16")
    with pytest.raises(ShoalError, match="mine.jinja.* is in UTF-16; save it as UTF-8"):
        probe("render", tmp_path, file=str(file), messages=CHAT)
    file.write_text("é", "cp1252")
    with pytest.raises(ShoalError, match="mine.jinja.* not valid UTF-8"):
        probe("render", tmp_path, file=str(file), messages=CHAT)


def test_a_model_may_have_no_template(probe, tmp_path):
    assert probe("render", write_model(tmp_path, chat_template=None), messages=CHAT) is None


def test_kimi_sees_its_tools_with_sorted_keys(probe, tmp_path):
    write_model(tmp_path, tokenizer_class="TikTokenTokenizer", chat_template="{{ tools | tojson }}")
    expected = json.dumps(TOOLS, sort_keys=True, ensure_ascii=False)
    assert probe("render", tmp_path, messages=CHAT, tools=TOOLS) == expected


@pytest.mark.parametrize(
    ("request_fields", "message"),
    [
        ({"messages": []}, "messages must be a list"),
        ({"messages": CHAT, "variables": [1]}, "chat_template_kwargs must be an object"),
        ({"messages": CHAT[:3], "continue_final_message": True}, "last message has no text"),
        ({"messages": CHAT, "continue_final_message": True}, "drops some of the last message"),
    ],
)
def test_a_bad_request_names_its_field(probe, tmp_path, request_fields, message):
    write_model(tmp_path, chat_template="{{ messages[0].content }}")
    with pytest.raises(ShoalError, match=message):
        probe("render", tmp_path, **request_fields)
