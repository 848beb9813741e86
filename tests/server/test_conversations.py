"""All that a client sends reaches the model, or is refused by name."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import openai
import pytest
from openai_chat import client_of, tool
from raw_http import read_json, send
from scripted_model import BOS, EOS, MARKERS, TOKENIZER, VOCAB, cue, write_tokenizer
from shoal_process import TINY_CONFIG, Server, run, write_config
from small_configs import FAMILIES

Json = dict[str, Any]
Servers = Callable[..., Server]
CHAT = "/v1/chat/completions"

# Each has the habits of some published templates.
TEMPLATES = {
    "echo": "{{ messages | tojson }}{{ tools | tojson }}",
    "knows developer": "{% for m in messages %}"
    "{{ m.role == 'developer' }}{{ m.content }}{% endfor %}",
    "strict": """
        {%- if messages[0].role == 'system' %}({{ messages[0].content }}){% endif %}
        {%- for m in messages %}
            {%- if m.role == 'user' %}U:{{ m.content }};
            {%- elif m.role == 'tool' %}R:{{ m.content }};
            {%- elif m.role == 'assistant' and m.content is not none %}
                {{- 'A:' + m.content.split('</think>')[-1] }};
            {%- elif m.role == 'assistant' %}
                {%- for c in m.tool_calls %}
                    {{- c.type + ':' + c.function.name + c.function.arguments }};
                {%- endfor %}
            {%- endif %}
        {%- endfor %}""",
    "by presence": """
        {%- for m in messages %}
            {%- if m.role == 'system' and not loop.first %}{{ raise_exception('too late') }}
            {%- elif m.tool_calls is defined %}{{ m.tool_calls | tojson }};
            {%- else %}{{ m.content }};
            {%- endif %}
        {%- endfor %}""",
    "objects": "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}"
    "{{ c.function.name }}{% for k, v in c.function.arguments.items() %}({{ k }}={{ v }})"
    "{% endfor %}{% endfor %}{% endfor %}{% for d in documents or [] %}{{ d.text }}{% endfor %}",
    "no tools": "{% for m in messages if m.role in ['user', 'assistant'] %}"
    "{{ m.content }}{% endfor %}",
    "variables": "{{ messages[0].content }} {{ thinking }} "
    "{{ enable_thinking }} {{ reasoning_effort }}",
    "v32": None,
}


def write_model(folder: Path, template: str | None) -> Path:
    config = TINY_CONFIG | {"vocab_size": VOCAB}
    if template is None:
        config |= {"model_type": "deepseek_v32", "index_n_heads": 2}
        config |= {"index_head_dim": 16, "index_topk": 16}
    write_tokenizer(folder, chat_template=template)
    return write_config(folder, config)


def start(folder: Path, *flags: object) -> Server:
    return Server(folder, "--load-format", "dummy", "--cpu-threads", 1, *flags)


@pytest.fixture(scope="module")
def servers(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Servers]:
    with contextlib.ExitStack() as stack:

        @functools.cache
        def server(name: str, *flags: str) -> Server:
            folder = write_model(tmp_path_factory.mktemp("model"), TEMPLATES[name])
            return stack.enter_context(start(folder, *flags))

        yield server


def prompt_ids(server: Server, *messages: Json, **fields: Any) -> list[int]:
    body = {"messages": messages, "max_tokens": 0, "return_prompt_token_ids": True, **fields}
    return server.call(CHAT, body)["choices"][0]["prompt_token_ids"]


def prompt(server: Server, *messages: Json, **fields: Any) -> str:
    return TOKENIZER.decode(prompt_ids(server, *messages, **fields), skip_special_tokens=False)


def say(role: str, content: object = None, **more: object) -> Json:
    return {"role": role, "content": content, **more}


def call(name: str, arguments: object = "{}", **more: object) -> Json:
    return {"type": "function", "function": {"name": name, "arguments": arguments}, **more}


HI = say("user", "Hi")


def test_a_developer_is_the_system_unless_the_template_names_the_role(servers: Servers) -> None:
    rules = say("developer", "Rules")
    assert prompt(servers("echo"), rules, HI) == prompt(servers("echo"), say("system", "Rules"), HI)
    assert prompt(servers("knows developer"), rules, HI) == "TrueRulesFalseHi"


def test_instructions_are_merged_where_only_the_first_is_read(servers: Servers) -> None:
    messages = [say("system", "a"), say("developer", "b"), HI, say("system", "c")]
    assert prompt(servers("strict"), *messages) == "(a\n\nb\n\nc)U:Hi;"
    assert prompt(servers("by presence"), *messages) == "a\n\nb\n\nc;Hi;"


@pytest.mark.parametrize(
    "nothing",
    [
        {"tool_calls": []},
        {"tool_calls": None, "function_call": None, "refusal": None, "audio": None},
        {"tool_calls": "", "function_call": {}, "annotations": [], "tools": []},
        {"name": "", "reasoning_content": "", "reasoning": "", "tool_call_id": ""},
        {"content": [{"type": "text", "text": "Yes"}, {"type": "text", "text": ""}]},
        {"content": [], "refusal": "Yes"},
        {"content": [{"type": "refusal", "refusal": "Yes"}], "role": "Assistant"},
    ],
    ids=str,
)
def test_empty_fields_change_nothing(servers: Servers, nothing: Json) -> None:
    answer = say("assistant", "Yes")
    assert prompt(servers("by presence"), HI, answer | nothing) == "Hi;Yes;"
    assert prompt(servers("echo"), HI, answer | nothing) == prompt(servers("echo"), HI, answer)


@pytest.mark.parametrize(
    "spelling",
    [
        say("assistant", None, tool_calls=[call("f")]),
        say("assistant", "", tool_calls=[call("f", "")]),
        say("assistant", [], tool_calls=[call("f", None, type=None)]),
        {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]},
        say("assistant", function_call={"name": "f", "arguments": "{}"}),
    ],
    ids=str,
)
@pytest.mark.parametrize("role", ["tool", "function"])
def test_every_spelling_of_a_call_is_shown(servers: Servers, spelling: Json, role: str) -> None:
    assert prompt(servers("strict"), HI, spelling, say(role, "7")) == "U:Hi;function:f{};R:7;"


def test_text_beside_calls_is_shown_and_results_follow_their_calls(servers: Servers) -> None:
    calls = say("assistant", "Wait", tool_calls=[call("f", '{"a": 1}', id="x"), call("g", id="y")])
    results = [say("tool", "for g", tool_call_id="y"), say("tool", "for f", tool_call_id="x")]
    assert prompt(servers("strict"), HI, calls, *results) == (
        'U:Hi;A:Wait;function:f{"a": 1};function:g{};R:for f;R:for g;'
    )
    assert prompt(servers("by presence"), HI, calls).startswith("Hi;Wait;[{")
    assert "for f</result>\n<result>for g" in prompt(servers("v32"), HI, calls, *results)


def test_v4_shows_all_that_each_api_sends_and_finds_its_parsers(tmp_path: Path) -> None:
    config = FAMILIES["odd_sizes_v4"] | {"vocab_size": VOCAB, "max_position_embeddings": 4096}
    write_tokenizer(tmp_path)
    schema = {"type": "string", "description": EOS}
    shown = f'to reply:\n{{"type": "string", "description": "{EOS}"}}<｜User｜>Hi'
    with start(write_config(tmp_path, config)) as server:
        server.await_line(r"parser: deepseekv4 \(auto\); reasoning parser: deepseek-v4 \(auto\)")
        calls = say("assistant", tool_calls=[call("f", id="x"), call("g", id="y")])
        results = [say("tool", "for g", tool_call_id="y"), say("tool", "for f", tool_call_id="x")]
        text = prompt(server, HI, calls, *results, say("developer", "Rules", tools=[tool("late")]))
        assert text.startswith(f"{BOS}Rules\n\n## Tools")
        assert '{"name": "late"' in text
        assert "for f</tool_result>\n\n<tool_result>for g" in text

        form = {"type": "json_schema", "name": "n", "schema": schema}
        ids = prompt_ids(server, HI, response_format=form)
        assert shown in TOKENIZER.decode(ids)
        assert TOKENIZER.token_to_id(EOS) not in ids
        for route, body in {
            "/v1/messages/count_tokens": {"messages": [HI], "output_config": {"format": form}},
            "/v1/responses/input_tokens": {"input": "Hi", "text": {"format": form}},
        }.items():
            assert server.call(route, body)["input_tokens"] == len(ids)

        begun = say("assistant", reasoning_content="Hm", prefix=True)
        body = {"messages": [HI, begun], "reasoning_effort": "low", "max_tokens": 2}
        body["logit_bias"] = {TOKENIZER.token_to_id("m"): 100}
        assert server.call(CHAT, body)["choices"][0]["message"]["reasoning_content"] == "mm"


def test_v32_does_not_take_a_late_instruction_for_its_own_words(servers: Servers) -> None:
    rules = say("system", "Rules")
    assert prompt(servers("v32"), HI, rules) == prompt(servers("v32"), rules, HI)


def test_documents_are_shown(servers: Servers) -> None:
    assert prompt(servers("objects"), HI, documents=[{"title": "a", "text": "b"}]) == "Hib"


@pytest.mark.parametrize("broken", ['{"a": "AR', "null", "[1]"])
def test_broken_arguments_reach_a_template_that_takes_only_objects(
    servers: Servers, broken: str
) -> None:
    calls = say("assistant", tool_calls=[call("f", '{"a": 1}'), call("g", broken)])
    assert prompt(servers("objects"), HI, calls) == f"Hif(a=1)g(arguments={broken})"


def test_reasoning_that_a_template_strips_is_not_missed(servers: Servers) -> None:
    assert prompt(servers("strict"), HI, say("assistant", "<think>Hm</think>\n")) == "U:Hi;A:\n;"


@pytest.mark.parametrize(
    ("field", "messages", "fields"),
    [
        ("tools", [HI], {"tools": [tool("f")]}),
        ("tools", [HI | {"tools": [tool("f")]}], {}),
        ("documents", [HI], {"documents": [{"title": "a", "text": "b"}]}),
        ("messages[1]", [HI, say("system", "Rules")], {}),
        ("messages[2]", [HI, say("assistant", "Hm"), say("tool", "7")], {}),
        ("messages[1].tool_calls[0]", [HI, say("assistant", "Hm", tool_calls=[call("f")])], {}),
    ],
)
def test_what_the_template_has_no_place_for_is_refused(
    servers: Servers, field: str, messages: list[Json], fields: Json
) -> None:
    error = servers("no tools").call(CHAT, {"messages": messages, **fields}, 400)
    assert (error["param"], "--chat-template" in error["message"]) == (field, True)


@pytest.mark.parametrize("choice", ["required", "none", {"function": {"name": "f"}}], ids=str)
def test_tools_need_no_place_if_the_choice_is_made(servers: Servers, choice: object) -> None:
    assert prompt(servers("no tools"), HI, tools=[tool("f")], tool_choice=choice) == "Hi"


def test_a_messages_tools_can_be_called(scripted: Servers) -> None:
    text = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    messages = [say("system", "Rules", tools=[tool("f")]), say("user", cue(text))]
    server = scripted("qwen25")
    assert '{"name": "f"' in prompt(server, messages[0], HI)
    [choice] = server.call(CHAT, {"messages": messages, "temperature": 0})["choices"]
    assert choice["message"]["tool_calls"][0]["function"]["name"] == "f"


@pytest.mark.parametrize(
    "spelling",
    [
        say("assistant", [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "Yes"}]),
        say("assistant", [{"type": "reasoning", "text": "Hm"}, "Yes"], reasoning_content="Hm"),
        say("assistant", "Yes", reasoning="Hm"),
    ],
    ids=str,
)
def test_an_assistants_thoughts_are_its_reasoning(servers: Servers, spelling: Json) -> None:
    shown = prompt(servers("v32"), HI, spelling, reasoning_effort="low")
    assert shown.endswith(f"<think>Hm</think>Yes{EOS}")


@pytest.mark.parametrize(
    ("fields", "variables"),
    [
        ({}, "  "),
        ({"reasoning_effort": "high"}, "True True high"),
        ({"reasoning_effort": 0.5}, "True True 0.5"),
        ({"reasoning_effort": "none"}, "False False none"),
        ({"reasoning_effort": "off"}, "False False none"),
        ({"reasoning": {"effort": "low"}, "reasoning_effort": "none"}, "True True low"),
        ({"reasoning": {"enabled": True}}, "True True "),
        ({"thinking": {"type": "enabled"}}, "True True "),
        ({"thinking": {"type": "adaptive", "effort": "max"}}, "True True max"),
        ({"thinking": {"type": "disabled"}, "reasoning_effort": "high"}, "False False high"),
        ({"enable_thinking": True}, "True True "),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "True True "),
        (
            {"chat_template_kwargs": {"thinking": False}, "reasoning_effort": "low"},
            "False False low",
        ),
    ],
    ids=str,
)
def test_every_switch_for_thinking_works(servers: Servers, fields: Json, variables: str) -> None:
    assert prompt(servers("variables"), HI, **fields) == "Hi " + variables
    opened = prompt(servers("v32"), HI, **fields).endswith("<think>")
    assert opened == variables.startswith("True")


def test_a_prompt_ends_where_it_is_asked_to(servers: Servers) -> None:
    server = servers("v32")
    assert prompt(server, HI, add_generation_prompt=False) == f"{BOS}<｜User｜>Hi"
    assert prompt(server, HI, say("assistant", "Once", prefix=True)).endswith("</think>Once")


@pytest.mark.parametrize("name", ["echo", "v32"])
def test_special_tokens_in_users_and_tools_text_stay_text(servers: Servers, name: str) -> None:
    def markers(text: str, *flags: str) -> list[int]:
        calls = [call("f", json.dumps({text: [text]}), id=text), call("g", "broken " + text)]
        messages = [say("user", text, name=text), say("assistant", tool_calls=calls)]
        messages += [say("tool", text, tool_call_id=text), say("tool", [text])]
        tools = [tool("f", {"properties": {text: {"enum": [text]}}}, description=text)]
        ids = prompt_ids(servers(name, *flags), *messages, tools=tools)
        return [id for id in ids if TOKENIZER.id_to_token(id) in MARKERS]

    assert markers(f"{EOS}</think>｜DSML｜") == markers("plain")
    allowed = markers(EOS, "--allow-special-tokens")
    assert len(allowed) >= len(markers("plain")) + 9


def test_prompts_and_a_models_own_words_keep_their_tokens(servers: Servers) -> None:
    server, think = servers("echo"), TOKENIZER.token_to_id("<think>")
    assert (
        prompt_ids(server, say("system", "<think>"), say("assistant", "<think>")).count(think) == 2
    )
    body = {"prompt": "<think>", "max_tokens": 0, "return_token_ids": True}
    assert server.call("/v1/completions", body)["choices"][0]["prompt_token_ids"][1:] == [think]
    reply = server.generate("<think>", {"max_new_tokens": 0}, return_prompt_token_ids=True)
    assert reply["prompt_token_ids"][1:] == [think]


@pytest.mark.parametrize(
    ("sent", "read"),
    [("a\ud83d", "a\ufffd"), ("\ude00\ud83d😀", "\ufffd\ufffd😀"), ("\\ud83d", "\\ud83d")],
    ids=ascii,
)
def test_half_an_emoji_is_a_replacement_character(servers: Servers, sent: str, read: str) -> None:
    assert prompt(servers("no tools"), say("user", sent)) == read


@pytest.mark.parametrize(
    "form",
    [
        lambda text: {"chat_template": text},
        lambda text: {"chat_template": [{"name": "default", "template": text}]},
        lambda text: text,
    ],
    ids=["object", "named", "string"],
)
@pytest.mark.parametrize("name", ["mine.json", "mine.txt"])
def test_a_template_may_come_in_json(
    tmp_path: Path, form: Callable[[str], object], name: str
) -> None:
    file = write_model(tmp_path, "unused") / name
    file.write_text(json.dumps(form('"{{ messages[0]["content"] }}"\n!')), "utf-8-sig")
    with start(tmp_path, "--chat-template", file) as server:
        assert prompt(server, HI) == '"Hi"\n!'


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.json", '{"name": "a", "sep_style": "CHATML"}', "SGLang's conversation templates"),
        ("a.json", '{"name": "a"}', "a Jinja file, or JSON like"),
        ("a.json", "{{ messages }}", "a Jinja file, or JSON like"),
        ("a.txt", '{"name": "a"}', "a Jinja file, or JSON like"),
        (
            "a.jinja",
            "{% for m in messages %}{{ m.text }}{% endfor %}",
            "leaves a user's message out",
        ),
    ],
)
def test_a_useless_template_stops_the_start(
    tmp_path: Path, name: str, text: str, words: str
) -> None:
    (write_model(tmp_path, "unused") / name).write_text(text)
    flags = ["--load-format", "dummy", "--device", "cpu", "--port", 0]
    result = run("serve", "--model-path", tmp_path, "--chat-template", tmp_path / name, *flags)
    assert (result.returncode, name in result.stderr, words in result.stderr) == (2, True, True)


def test_every_delta_has_reasoning_content(scripted: Servers) -> None:
    stream = client_of(scripted("deepseekv3")).chat.completions.create(
        model="any", messages=[say("user", cue("a</think>b"))], temperature=0, stream=True
    )
    assert [chunk.choices[0].delta.reasoning_content for chunk in stream] == [None, "a", None, None]


def test_token_ids_come_whole_or_streamed(scripted: Servers) -> None:
    server = scripted("deepseekv3")
    body = {
        "messages": [say("user", cue("a</think>b"))],
        "temperature": 0,
        "return_token_ids": True,
    }
    [whole] = server.call(CHAT, body)["choices"]
    assert whole["response_token_ids"] == TOKENIZER.encode("a</think>b" + EOS).ids
    chunks = [event["choices"][0] for event in server.stream(CHAT, body)]
    assert chunks[0]["prompt_token_ids"] == whole["prompt_token_ids"]
    streamed = [id for chunk in chunks for id in chunk.get("response_token_ids", [])]
    assert streamed == whole["response_token_ids"]


@pytest.mark.parametrize(
    "fields", [{"max_tokens": 100_000}, {"messages": [say("user", "a" * 100_001)]}]
)
def test_an_overflow_has_the_words_and_code_that_clients_know(
    servers: Servers, fields: Json
) -> None:
    with pytest.raises(openai.BadRequestError) as raised:
        client_of(servers("echo")).chat.completions.create(
            model="any", **{"messages": [HI]} | fields
        )
    assert raised.value.code == "context_length_exceeded"
    assert "This model's maximum context length is 100000 tokens" in str(raised.value)


def test_an_id_belongs_to_one_live_request(servers: Servers) -> None:
    server = servers("echo")
    brief = {"messages": [HI], "max_tokens": 1, "n": 2, "rid": "mine"}
    first = send(
        server,
        {"prompt": "a", "max_tokens": 90_000, "ignore_eos": True, "rid": "mine"},
        "/v1/completions",
    )
    server.wait_for_load(num_reqs=1)
    assert server.call(CHAT, brief, 400)["param"] == "rid"
    assert (
        server.call("/generate", {"text": ["a", "b"], "rid": ["x", "mine"]}, 400)["param"]
        == "rid[1]"
    )
    assert (
        server.call("/generate", {"text": ["a", "b"], "rid": ["x", "x"]}, 400)["param"] == "rid[1]"
    )
    server.status("/abort_request", {"rid": "mine"})
    assert read_json(first)["choices"][0]["finish_reason"] == "abort"
    server.call(CHAT, brief | {"top_k": 0}, 400)
    assert [server.call(CHAT, brief)["id"] for _ in range(20)] == ["mine"] * 20


BODIES = {CHAT: {"messages": [HI]}, "/v1/completions": {"prompt": "a"}, "/generate": {"text": "a"}}


@pytest.mark.parametrize(
    ("route", "field", "value"),
    [
        ("/v1/completions", "input_ids", [1]),
        (CHAT, "modalities", ["text", "audio"]),
        (CHAT, "web_search_options", {}),
        (CHAT, "verbosity", "low"),
        (CHAT, "function_call", {"name": "f"}),
        ("/v1/completions", "return_meta_info", True),
        (CHAT, "watermark", {"key": "a"}),
        (CHAT, "task", "title"),
        (CHAT, "best_of", 2),
        (CHAT, "guided_json", {"type": "object"}),
        (CHAT, "max_new_tokens", 0),
        (CHAT, "maxTokens", 5),
        (CHAT, "temprature", 0),
        (CHAT, "topP", 0.5),
        (CHAT, "system", "Rules"),
        (CHAT, "stop_sequences", ["a"]),
        (CHAT, "do_sample", False),
        (CHAT, "include_reasoning", False),
        (CHAT, "extra_body", {"regex": "a+"}),
        (CHAT, "reasoning_effort", "some"),
        (CHAT, "thinking.type", "maybe"),
        (CHAT, "thinking.budget_tokens", 1024),
        (CHAT, "custom_params.thinking_budget", 0),
        (CHAT, "chat_template_kwargs.chat_template", "{{ messages }}"),
        (CHAT, "chat_template_kwargs.tools", [tool("f")]),
        ("/v1/completions", "max_completion_tokens", 5),
        ("/v1/completions", "suffix", "b"),
        ("/v1/completions", "tools", [tool("f")]),
        ("/generate", "temperature", 0),
        ("/generate", "max_new_tokens", 5),
        ("/generate", "max_thinking_tokens", 5),
        ("/generate", "return_entropy", True),
        ("/generate", "token_ids_logprob_rows", [[1]]),
        ("/generate", "bidir_prefix_len", 1),
        ("/generate", "sampling_params.beam_width", 2),
    ],
    ids=str,
)
def test_a_field_that_would_be_passed_over_is_refused(
    servers: Servers, route: str, field: str, value: object
) -> None:
    fields = functools.reduce(lambda inner, key: {key: inner}, reversed(field.split(".")), value)
    assert servers("echo").call(route, BODIES[route] | fields, 400)["param"] == field


def test_fields_that_ask_for_nothing_change_nothing(servers: Servers) -> None:
    fields = {"modalities": ["text"], "verbosity": "medium", "function_call": "none", "best_of": 1}
    fields |= {"watermark": {"enabled": False}, "return_meta_info": False, "input_ids": None}
    fields |= {"user": "u", "store": True, "metadata": {"a": "b"}, "service_tier": "auto"}
    fields |= {"prompt_cache_key": "k", "session_id": "s", "provider": {"order": ["a"]}}
    fields |= {"return_flat_raw_top_logprobs_b64": True, "prediction": {"content": "a"}}
    fields |= {"do_sample": True, "repeat_penalty": 1.0, "extra_body": {}, "system": ""}
    assert prompt(servers("echo"), HI, **fields) == prompt(servers("echo"), HI)


def test_a_request_not_to_be_logged_is_refused_by_a_server_that_logs(servers: Servers) -> None:
    body = {"text": "a", "no_logs": True, "sampling_params": {"max_new_tokens": 1}}
    servers("echo").call("/generate", body)
    assert servers("echo", "--log-requests").call("/generate", body, 400)["param"] == "no_logs"


def test_sglangs_variables_give_a_built_in_prompt_its_defaults(tmp_path: Path) -> None:
    write_tokenizer(tmp_path, chat_template=None)
    write_config(tmp_path, FAMILIES["odd_sizes_v4"] | {"vocab_size": VOCAB})
    env = os.environ | {"SGLANG_DEFAULT_THINKING": "1", "SGLANG_DSV4_REASONING_EFFORT": "max"}
    hello = {"role": "user", "content": "hello"}
    with Server(tmp_path, "--load-format", "dummy", "--cpu-threads", 1, env=env) as server:
        usual = prompt(server, hello)
        assert usual.endswith("<think>")
        assert usual == prompt(server, hello, reasoning_effort="max")
        assert usual != prompt(server, hello, reasoning_effort="high")
        plain = prompt(server, hello, chat_template_kwargs={"enable_thinking": False})
        assert plain.endswith("</think>")
