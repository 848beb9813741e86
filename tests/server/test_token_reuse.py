"""A server tokenises again only what the prefix cache would not have either."""

import pytest
from default_model import download_tokenizer, text_server
from scrape import Scrape
from shoal_process import eventually
from transformers import AutoTokenizer

CHAT = "/v1/chat/completions"
REUSED = "tokenizer_cached_tokens_total"
FLAGS = ["--enable-metrics", "--context-length", 4096]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with text_server(tmp_path_factory.mktemp("text"), *FLAGS) as server:
        yield server


def conversation(topic, turns):
    text = f"Something about {topic}, written with particularly lengthy words. " * 8
    return [{"role": ["user", "assistant"][i % 2], "content": f"{i}: {text}"} for i in range(turns)]


def reused_by(server, messages, path=CHAT, **fields):
    before = Scrape(server)(REUSED)
    server.call(path, {"model": "any", "messages": messages, "max_tokens": 1, **fields})
    return Scrape(server)(REUSED) - before


def test_a_later_turn_reuses_tokens_and_has_those_of_transformers(server):
    assert reused_by(server, conversation("turns", 21)) == 0
    messages = conversation("turns", 23)
    before = Scrape(server)(REUSED)
    body = {"messages": messages, "max_tokens": 1, "return_prompt_token_ids": True}
    ids = server.call(CHAT, body)["choices"][0]["prompt_token_ids"]
    oracle = AutoTokenizer.from_pretrained(download_tokenizer())
    assert ids == oracle.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert Scrape(server)(REUSED) - before > 0.7 * len(ids)


def test_salts_share_nothing(server):
    messages = conversation("salts", 11)
    assert reused_by(server, messages, cache_salt="one") == 0
    assert reused_by(server, messages, cache_salt="two") == 0
    assert reused_by(server, messages) == 0
    assert reused_by(server, messages, cache_salt="one") > 0


def test_a_count_reuses_tokens_but_leaves_none(server):
    messages = conversation("counts", 11)
    assert reused_by(server, messages, "/v1/messages/count_tokens") == 0
    assert reused_by(server, messages, "/v1/messages") == 0
    assert reused_by(server, messages, "/v1/messages/count_tokens") > 0
    assert reused_by(server, messages, "/v1/messages/count_tokens", cache_salt="other") == 0


def test_the_tokens_count_as_request_memory_until_a_flush(server):
    messages = conversation("flushes", 11)
    reused_by(server, messages)
    assert Scrape(server)("request_memory_used_bytes") > 4096
    assert server.status("/flush_cache") == 200
    eventually(lambda: Scrape(server)("request_memory_used_bytes") == 0)
    assert reused_by(server, messages) == 0


def test_a_server_with_no_prefix_cache_keeps_no_tokens(tmp_path):
    with text_server(tmp_path, *FLAGS, "--disable-radix-cache") as server:
        assert [reused_by(server, conversation("nothing", 11)) for _ in range(2)] == [0, 0]
