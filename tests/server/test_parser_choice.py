"""The parsers that a server chooses by itself, and the defaults of its chat template."""

import json

import pytest
from call_formats import block
from openai_chat import Reply, ask, client_of, tool
from scripted_model import TEMPLATE, TOKENIZER, VOCAB, cue, scripted_server, write_tokenizer
from shoal_process import TINY_CONFIG, Server, run, write_config

OSLO = ("weather", '{"city": "Oslo"}')
TOOLS = [tool("weather", {"properties": {"city": {"type": "string"}}})]
PLAIN = TEMPLATE.replace("<think>", "")
HISTORY = "{# Like some that never reason, it names </think>. #}"


def showing(parser, template):
    """The template, but it writes each earlier call in that format."""
    call = block(parser, ("{{ call.function.name }}", OSLO[1]))
    return template.replace("({{ call.id }})", call)


def template_flags(folder, template):
    (folder / "template.jinja").write_text(template)
    return ["--chat-template", folder / "template.jinja"]


def parsers_of(server):
    info = server.call("/server_info")
    return info["tool_call_parser"], info["reasoning_parser"]


@pytest.mark.parametrize(
    ("parser", "template", "reasoning"),
    [
        ("deepseekv3", PLAIN + "<think>\n", "deepseek-r1"),
        ("deepseekv3", PLAIN, None),
        ("deepseekv31", TEMPLATE, "deepseek-v3"),
        ("deepseekv32", TEMPLATE, "deepseek-v3"),
        ("deepseekv4", TEMPLATE, "deepseek-v4"),
        ("deepseekv41", TEMPLATE, "deepseek-v41"),
        ("glm45", TEMPLATE, "glm45"),
        ("glm47", TEMPLATE, "glm45"),
        ("kimi_k2", TEMPLATE, "kimi_k2"),
        ("minimax-m2", TEMPLATE, "minimax"),
        ("qwen25", TEMPLATE, "qwen3"),
        ("qwen25", PLAIN + "<think>", "qwen3-thinking"),
        ("qwen3_coder", PLAIN, None),
    ],
    ids=lambda value: "" if "{" in str(value) else value,
)
def test_the_template_chooses_the_parsers(tmp_path, parser, template, reasoning):
    with scripted_server(tmp_path, *template_flags(tmp_path, showing(parser, template))) as server:
        assert parsers_of(server) == (parser, reasoning)
        if template in [TEMPLATE, PLAIN]:
            reply = ask(client_of(server), cue("Ok." + block(parser, OSLO)), tools=TOOLS)
            assert reply == Reply("Ok.", [OSLO], "", "tool_calls")


@pytest.mark.parametrize("parser", ["kimi_k2", "qwen25"])
def test_a_guessed_parser_takes_only_tagged_text_for_reasoning(tmp_path, parser):
    flags = template_flags(tmp_path, showing(parser, PLAIN + HISTORY))
    with scripted_server(tmp_path, *flags) as server:
        for fields in [{}, {"reasoning_effort": "high"}]:
            assert ask(client_of(server), cue("Yes."), **fields) == Reply("Yes.")
            assert ask(client_of(server), cue("<think>a</think>b"), **fields) == Reply("b", [], "a")


def test_none_leaves_everything_in_the_content(tmp_path):
    flags = ["--tool-call-parser", "none", "--reasoning-parser", "none"]
    flags += template_flags(tmp_path, showing("glm47", TEMPLATE))
    with scripted_server(tmp_path, *flags) as server:
        text = "<think>a</think>" + block("qwen25", OSLO)
        assert parsers_of(server) == (None, None)
        assert ask(client_of(server), cue(text), tools=TOOLS, skip_special_tokens=False) == Reply(
            text
        )


def test_a_template_with_no_known_format_falls_back_on_the_family_and_warns(tmp_path):
    write_config(tmp_path, TINY_CONFIG | {"vocab_size": VOCAB})
    write_tokenizer(tmp_path, chat_template=PLAIN)
    with Server(tmp_path, "--load-format", "dummy") as server:
        assert parsers_of(server) == ("deepseekv3", None)
        server.await_line(r"tool-call parser: deepseekv3 \(auto\); reasoning parser: none \(auto\)")
        server.await_line("shows no known format of calls")


def test_a_request_overrules_the_default_variables(tmp_path):
    template = "{{ [thinking, enable_thinking, reasoning_effort, style] | join('/') }}" + PLAIN
    defaults = {"enable_thinking": True, "reasoning_effort": "low", "style": "dry"}
    flags = ["--default-chat-template-kwargs", json.dumps(defaults)]
    flags += template_flags(tmp_path, template)
    with scripted_server(tmp_path, *flags) as server:
        assert server.call("/server_info")["default_chat_template_kwargs"]["style"] == "dry"
        for fields, shown in [
            ({}, "True/True/low/dry"),
            ({"chat_template_kwargs": {"style": "wet"}}, "True/True/low/wet"),
            ({"chat_template_kwargs": {"thinking": False}}, "False/False//dry"),
            ({"reasoning_effort": "none"}, "False/False/none/dry"),
            ({"reasoning_effort": "high"}, "True/True/high/dry"),
        ]:
            body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, **fields}
            reply = server.call("/v1/chat/completions", body | {"return_prompt_token_ids": True})
            assert TOKENIZER.decode(reply["choices"][0]["prompt_token_ids"]).startswith(shown + "[")


def test_a_count_bounds_the_white_space_in_json(tmp_path):
    with scripted_server(tmp_path, "--constrained-json-max-whitespace-cnt", 2) as server:
        schema = {"json_schema": {"const": [1]}}
        assert server.generate(cue("[  1]"), schema)["text"] == "[  1]"
        assert server.generate(cue("[   1]"), schema)["text"].startswith("[  1")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tool-call-parser", "mistral"], "--tool-call-parser mistral is not supported"),
        (["--default-chat-template-kwargs", "{thinking: true}"], "is not a JSON object"),
        (["--default-chat-template-kwargs", "[]"], "is not a JSON object"),
        (["--default-chat-template-kwargs", '{"tools": []}'], "cannot set tools"),
        (["--default-chat-template-kwargs", '{"chat_template": ""}'], "use --chat-template"),
    ],
)
def test_a_bad_flag_is_refused_by_name(tmp_path, flags, message):
    result = run("serve", "--model-path", write_config(tmp_path, TINY_CONFIG), "--port", 0, *flags)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr
