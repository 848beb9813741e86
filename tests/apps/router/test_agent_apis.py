"""Messages and Responses through the router."""

import json

import anthropic
import pytest
from agent_apis import (
    CITY,
    agent_server,
    call,
    check,
    dictate,
    events_of,
    expect_same_prompt,
    left_out,
    message,
    response,
)
from nodes import free_port

HI = {"model": "any", "max_tokens": 1, "messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture
def worker(stack, tmp_path_factory):
    return lambda *flags: stack.enter_context(agent_server(tmp_path_factory.mktemp("w"), *flags))


def converse(routers):
    """Each turn goes through the next router. Gives the last response, and the same as a chat."""
    previous, chat = None, []
    for turn, router in enumerate(routers):
        previous = response(router, f"A{turn}", f"Q{turn}", previous_response_id=previous)["id"]
        chat += [
            {"role": "user", "content": f"Q{turn}"},
            {"role": "assistant", "content": f"A{turn}"},
        ]
    return {"input": "Q", "previous_response_id": previous}, [
        *chat,
        {"role": "user", "content": "Q"},
    ]


def test_any_router_follows_a_response_to_its_worker(worker, route):
    workers = [worker(), worker()]
    one, other = (route("--worker-urls", *workers, "--policy", "round_robin") for _ in "ab")
    body, chat = converse([one, one, other, one])
    path = "/v1/responses/" + body["previous_response_id"]
    [owner] = [each for each in workers if each.status(path) == 200]
    expect_same_prompt(owner, "/v1/responses", body, chat)
    for router in [one, one, other]:
        assert router.call(path) == owner.call(path)
    assert one.call(path, method="DELETE")["deleted"]
    assert one.call("/v1/responses", body, 404)["param"] == "previous_response_id"
    unknown = one.call("/v1/responses", body | {"previous_response_id": "resp_1"}, 404)
    assert "is not stored on any worker" in unknown["message"]
    assert (
        left_out(
            one,
            "/v1/responses",
            {"input": "Hi", "tools": [{"type": "mcp"}], "max_output_tokens": 1},
        )
        == "mcp"
    )


def test_both_apis_work_with_prefill_and_decode_apart(worker, route):
    port = free_port()
    prefill = worker("--disaggregation-mode", "prefill", "--disaggregation-bootstrap-port", port)
    decoders = [w for _ in "ab" for w in ["--decode", worker("--disaggregation-mode", "decode")]]
    router = route("--prefill", prefill, port, *decoders)
    tools = [{"name": "weather", "input_schema": CITY}]
    reply = message(router, "<think>R</think>" + call("weather", city="Oslo"), tools=tools)
    assert [block["type"] for block in reply["content"]] == ["thinking", "tool_use"]
    expect_same_prompt(router, "/v1/messages", HI, HI["messages"])
    expect_same_prompt(router, "/v1/responses", *converse([router] * 3))


def test_a_session_stays_on_its_worker_as_its_agent_moves_cache_control(mock, route):
    router = route("--worker-urls", mock(), mock())
    first = {"role": "user", "content": "Read the project and say what it does. " * 40}
    block = {"type": "text", "text": first["content"], "cache_control": {"type": "ephemeral"}}
    home = router.call("/v1/messages", {"messages": [{"role": "user", "content": [block]}]})
    assert router.call("/v1/messages", {"messages": [first, *HI["messages"]]}) == home


def test_the_routers_own_errors_are_in_each_apis_form(mock, route):
    def breaks(call):
        call.open_stream()
        call.chunk(b'event: ping\ndata: {"type": "ping"}\n\n')
        call.drop()

    router = route("--worker-urls", mock(breaks))
    check(anthropic.types.ErrorResponse, events_of(router, "/v1/messages", HI)[1])
    _, error = events_of(router, "/v1/responses", dictate(""))
    assert (error["type"], error["sequence_number"], error["code"]) == ("error", 1, "server_error")
    empty = route(wait=False)
    assert empty.call("/v1/messages", HI, 503)["error"]["type"] == "overloaded_error"
    assert (empty.status("/ready"), router.status("/ready")) == (503, 200)


def test_a_stream_that_opens_with_anthropics_overload_is_retried(mock, route):
    def streams(event):
        def answer(call):
            call.open_stream()
            call.chunk(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())
            call.chunk(b"")

        return mock(answer)

    busy = streams({"type": "error", "error": {"type": "overloaded_error", "message": "Full."}})
    router = route("--worker-urls", busy, streams({"type": "ping"}), "--policy", "round_robin")
    assert events_of(router, "/v1/messages", HI) == [{"type": "ping"}]
    assert router.total("retries_total") == 1
