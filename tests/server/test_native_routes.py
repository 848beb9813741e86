import json

import pytest
from scripted_model import scripted_server
from shoal_process import DEFAULT_MODEL, tiny_server

COUNTING = "1, 2, 3, 4,"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    flags = ["--context-length", 64, "--stream-output"]
    with tiny_server(tmp_path_factory.mktemp("tiny"), *flags) as server:
        yield server


def test_streamed_events_are_cumulative(chat_server):
    body = {"text": COUNTING, "sampling_params": {"temperature": 0, "max_new_tokens": 6}}
    events = chat_server.stream("/generate", body)
    assert [event["text"] for event in events] == [" 5, 6,"[: i + 1] for i in range(6)]
    assert [len(event["output_ids"]) for event in events] == [1, 2, 3, 4, 5, 6]
    reasons = [event["meta_info"]["finish_reason"] for event in events]
    assert reasons == [None] * 5 + [{"type": "length", "length": 6}]


@pytest.mark.parametrize("style", ["", "--stream-output", "--incremental-streaming-output"])
def test_each_event_is_a_part_of_the_whole_reply(tmp_path, style):
    """The prompt has more log-probabilities than a stream encodes for one event."""
    sampling = {"temperature": 30, "sampling_seed": 1, "max_new_tokens": 12, "ignore_eos": True}
    body = {"text": 'é"\n' * 100, "sampling_params": sampling, "return_prompt_token_ids": True}
    body |= {"return_logprob": True, "logprob_start_len": 1, "top_logprobs_num": 50}
    body |= {"token_ids_logprob": [3], "return_text_in_logprobs": True, "rid": "mine"}
    with scripted_server(tmp_path, "--disable-radix-cache", *style.split()) as server:
        whole, events = server.call("/generate", body), server.stream("/generate", body)
    repeats = "incremental" not in style
    texts = [event.pop("text") for event in events]
    assert (texts[-1] if repeats else "".join(texts)) == whole["text"]
    assert not repeats or all(map(str.startswith, texts[1:], texts))
    del whole["text"], whole["meta_info"]["e2e_latency"], events[-1]["meta_info"]["e2e_latency"]
    assert whole["meta_info"].pop("weight_versions") == events[-1]["meta_info"].pop(
        "weight_versions"
    )
    assert len(events) == 12
    for i, event in enumerate(events):
        meta = whole["meta_info"] | {"completion_tokens": i + 1}
        meta |= {"finish_reason": None} if i < 11 else {}
        for key in meta:
            if key.startswith("output_"):
                meta[key] = meta[key][0 if repeats else i : i + 1]
            elif key.startswith("input_") and i > 0 and not repeats:
                meta[key] = []
        ids = whole["output_ids"][i if style else 0 : i + 1]
        assert event == whole | {"output_ids": ids, "meta_info": meta}


def test_stream_output_and_interval_shape_the_events(tiny):
    sampling = {"temperature": 0, "max_new_tokens": 8, "stream_interval": 3}
    events = tiny.stream("/generate", {"input_ids": [1, 2], "sampling_params": sampling})
    whole = tiny.generate([1, 2], sampling)["output_ids"]
    assert [event["output_ids"] for event in events] == [
        whole[:1],
        whole[1:4],
        whole[4:7],
        whole[7:],
    ]


@pytest.mark.parametrize(
    ("sampling", "text", "matched"),
    [
        ({"stop": "7"}, " 5, 6, ", "7"),
        ({"stop": ["7"], "no_stop_trim": True}, " 5, 6, 7", "7"),
        ({"stop_regex": r"[6-9],"}, " 5, 6,", r"[6-9],"),
        ({"stop_token_ids": [28]}, " 5", 28),
        ({"stop_token_ids": [28], "no_stop_trim": True}, " 5,", 28),
        ({"stop": ",", "min_new_tokens": 4}, " 5, 6", ","),
    ],
)
def test_each_kind_of_stop(chat_server, sampling, text, matched):
    reply = chat_server.generate(COUNTING, sampling)
    assert reply["text"] == text
    assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": matched}


def test_a_pattern_that_would_hold_up_others_is_refused(chat_server):
    [word] = chat_server.call("/tokenize", {"prompt": " international"})["tokens"]
    sampling = {"stop_regex": r"(?:\w|\s)+(?:\d|\n)", "logit_bias": {word: 100}}
    reply = chat_server.call("/generate", {"text": "Hi", "sampling_params": sampling}, 400)
    assert reply["param"] == "stop_regex"


def test_special_tokens_can_be_shown_and_run_past(chat_server):
    sampling = {"logit_bias": {"2": 100}, "max_new_tokens": 2, "ignore_eos": True}
    assert chat_server.generate("Hi", sampling)["text"] == ""
    shown = chat_server.generate("Hi", sampling | {"skip_special_tokens": False})
    assert shown["text"] == "<|im_end|>" * 2


def test_a_prefill_only_request_fills_the_cache_until_it_is_flushed(tiny):
    prompt = list(range(40))
    first = tiny.generate(prompt, {"max_new_tokens": 0})
    assert first["output_ids"] == []
    assert first["meta_info"]["finish_reason"] == {"type": "length", "length": 0}
    cached = tiny.generate(prompt, {"max_new_tokens": 9})
    assert cached["meta_info"]["cached_tokens"] == 32
    assert tiny.status("/flush_cache", method="POST") == 200
    fresh = tiny.generate(prompt, {"max_new_tokens": 9})
    assert (fresh["meta_info"]["cached_tokens"], fresh["output_ids"]) == (0, cached["output_ids"])


def test_a_batch_takes_settings_for_each_prompt(tiny):
    params = [{"max_new_tokens": 2}, {"max_new_tokens": None}, {}]
    body = {"input_ids": [[1], [2, 3], [4]], "sampling_params": params, "rid": ["a", "b", "c"]}
    body |= {"lora_path": [None] * 3, "extra_key": ["x", "y", None]}
    metas = [reply["meta_info"] for reply in tiny.call("/generate", body)]
    assert [(m["id"], m["completion_tokens"]) for m in metas] == [("a", 2), ("b", 62), ("c", 63)]


def test_tokenize_and_detokenize_are_inverses(chat_server):
    text = "Grüße, 世界 🌍\n\t end"
    encoded = chat_server.call("/tokenize", {"prompt": text})
    assert encoded["count"] == len(encoded["tokens"]) > 5
    assert chat_server.call("/detokenize", {"tokens": encoded["tokens"]}) == {"text": text}


@pytest.mark.parametrize("prefix", ["/", "/get_"])
def test_information_routes(chat_server, prefix):
    model = chat_server.call(prefix + "model_info")
    assert (model["model_path"], model["model_type"]) == (DEFAULT_MODEL, "llama")
    server = chat_server.call(prefix + "server_info")
    assert server["max_total_tokens"] == 4 * server["context_length"] == 4 * 8192
    assert server["internal_states"][0]["memory_usage"]["token_capacity"] == 4 * 8192
    assert 64 % server["page_size"] == 0
    assert chat_server.status("/health") == chat_server.status("/health_generate") == 200


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("temperature", -1),
        ("temperature", "hot"),
        ("top_p", 0),
        ("top_p", 1.5),
        ("top_k", 0),
        ("top_k", 2.5),
        ("min_p", 2),
        ("frequency_penalty", 3),
        ("presence_penalty", -3),
        ("repetition_penalty", 2.5),
        ("max_new_tokens", -1),
        ("max_new_tokens", 10**30),
        ("min_new_tokens", 500),
        ("n", 0),
        ("logit_bias", {"97": 1}),
        ("logit_bias", {"word": 1}),
        ("stop_token_ids", [97]),
        ("stop", ["needs a tokenizer"]),
        ("json_schema", "{}"),
        ("max_tokens", 5),
    ],
)
def test_a_bad_sampling_parameter_is_named(tiny, key, value):
    body = {"input_ids": [1], "sampling_params": {key: value}, "stream": True}
    assert f"sampling_params.{key}" in tiny.call("/generate", body, 400)["error"]["message"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({}, "text or input_ids is required"),
        ({"input_ids": []}, "input_ids must be"),
        ({"input_ids": [1, 97]}, "input_ids[1] must be a whole number from 0 to 96, not 97"),
        ({"input_ids": [[1], [-1]]}, "input_ids[1][0]"),
        ({"input_ids": [1] * 100, "stream": True}, "maximum context length is 64"),
        ({"input_ids": [1] * 60, "sampling_params": {"max_new_tokens": 5}}, "ask for at most 4"),
        ({"input_ids": [[1], [2]], "sampling_params": [{}]}, "1 entries for 2 prompts"),
        ({"input_ids": [1], "token_ids_logprob": [97]}, "token_ids_logprob[0]"),
        ({"input_ids": [1], "top_logprobs_num": 98}, "top_logprobs_num"),
        ({"input_ids": [1], "logprob_start_len": 2}, "logprob_start_len"),
        ({"input_ids": [1], "lora_path": "x"}, "lora_path needs a server with --enable-lora"),
        ({"input_ids": [1], "cache_salt": 5}, "cache_salt must be a string"),
        ({"input_ids": [1], "rid": "x" * 2000}, "rid is over the limit"),
        ({"input_ids": [[1]] * 33, "sampling_params": {"n": 128}}, "limit of 4096"),
        (
            {"input_ids": [[1] * 60] * 800, "return_logprob": True}
            | {"logprob_start_len": 0, "top_logprobs_num": 97},
            "prompt log-probabilities",
        ),
        ({"text": "hi"}, "--skip-tokenizer-init"),
        (b'{"input_ids": [1', "not valid JSON"),
        (b'{"text": "\xff"}', "not valid JSON"),
        (b"[1]", "must be a JSON object"),
        (b'{"a":' + b"[" * 100_000, "nests deeper"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_body_is_explained(tiny, body, words):
    assert words in tiny.call("/generate", body, 400)["error"]["message"]


def test_a_body_with_a_byte_order_mark_and_whole_floats_is_the_clean_one(tiny):
    body = {"input_ids": [1.0, 2], "sampling_params": {"temperature": 0, "max_new_tokens": 4.0}}
    saved = b"\xef\xbb\xbf" + json.dumps(body, indent=1).replace("\n", "\r\n").encode()
    expected = tiny.generate([1, 2], {"max_new_tokens": 4})["output_ids"]
    assert tiny.call("/generate", saved)["output_ids"] == expected


def test_wrong_routes_and_methods_say_what_is_right(tiny):
    assert "/v1" in tiny.call("/chat/completions", {}, 404)["message"]
    assert "POST" in tiny.call("/generate", status=405)["message"]
    form = {"Content-Type": "text/plain"}
    assert "application/json" in tiny.call("/v1/completions", {}, 400, headers=form)["message"]


def test_incremental_events_repeat_nothing(tmp_path):
    body = {"input_ids": [1, 2, 3], "return_logprob": True, "logprob_start_len": 0}
    body["sampling_params"] = {"max_new_tokens": 3, "temperature": 0}
    with tiny_server(tmp_path, "--incremental-streaming-output") as server:
        whole, events = server.call("/generate", body), server.stream("/generate", body)
    for key in ["input_token_logprobs", "output_token_logprobs"]:
        joined = [entry for event in events for entry in event["meta_info"][key]]
        assert joined == whole["meta_info"][key]


def test_a_batch_counts_against_the_queues_limit(tmp_path):
    with tiny_server(tmp_path, "--max-queued-requests", 2, "--max-running-requests", 1) as server:
        assert server.status("/generate", {"input_ids": [[1]] * 3}) == 200
        assert (
            "--max-queued-requests"
            in server.call("/generate", {"input_ids": [[1]] * 4}, 503)["message"]
        )


def test_auto_truncate_cuts_instead_of_refusing(tmp_path):
    with tiny_server(tmp_path, "--context-length", 64, "--allow-auto-truncate") as server:
        meta = server.generate([1] * 100, {"max_new_tokens": 50})["meta_info"]
    assert (meta["prompt_tokens"], meta["completion_tokens"]) == (63, 1)


def test_scores_that_truncation_drops_do_not_raise_the_limit_on_others(tmp_path):
    body = {"input_ids": [[1] * 50_000] + [[1] * 60] * 800, "return_logprob": True}
    body |= {"logprob_start_len": [50_000] + [0] * 800, "top_logprobs_num": 97}
    with tiny_server(tmp_path, "--context-length", 64, "--allow-auto-truncate") as server:
        assert "prompt log-probabilities" in server.call("/generate", body, 400)["message"]


@pytest.mark.parametrize(
    ("flags", "user_statuses", "admin_statuses"),
    [
        (["--api-key", "user"], [401, 200, 401], [401, 200, 401]),
        (["--admin-api-key", "admin"], [200, 200, 200], [401, 401, 200]),
        (["--api-key", "user\n", "--admin-api-key", " admin"], [401, 200, 401], [401, 401, 200]),
    ],
)
def test_the_admin_key_guards_the_routes_that_affect_others(
    tmp_path, flags, user_statuses, admin_statuses
):
    def statuses(path, body):
        headers = [{}, {"Authorization": "Bearer user"}, {"Authorization": "bearer  admin"}]
        return [server.status(path, body, headers=header) for header in headers]

    with tiny_server(tmp_path, *flags) as server:
        assert statuses("/generate", {"input_ids": [1]}) == user_statuses
        for path in ["/flush_cache", "/flush_cache/", "/%66lush_cache", "/abort_request"]:
            assert statuses(path, {"abort_all": True}) == admin_statuses
        info = server.call("/server_info", headers={"Authorization": "Bearer user"})
    assert info["admin_api_key"] == ("<redacted>" if "--admin-api-key" in flags else None)


def test_an_api_key_guards_all_but_health_and_is_never_shown(tmp_path):
    with tiny_server(tmp_path, "--api-key", "s3cret") as server:
        assert server.status("/health") == 200
        for header in ["", "Bearer s3cre", "Bearer s3crets3cret", "Basic s3cret"]:
            assert server.status("/server_info", headers={"Authorization": header}) == 401
        info = server.call("/server_info", headers={"Authorization": "Bearer s3cret"})
    assert "s3cret" not in json.dumps(info) + "".join(server.log)
