"""Chats through the openai package, and gives the same result for a whole and a streamed reply."""

from dataclasses import dataclass, field

import openai
from openai.lib.streaming.chat import ChatCompletionStreamState


@dataclass
class Reply:
    content: str = ""
    calls: list = field(default_factory=list)  # Names and arguments.
    reasoning: str = ""
    finish: str = "stop"
    ids: list = field(default_factory=list, compare=False)
    usage: object = field(default=None, compare=False)


def client_of(server):
    return openai.OpenAI(base_url=server.url + "/v1", api_key="unused", max_retries=0)


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def ask(client, messages, stream=False, **fields):
    """`messages` may be one user message's text."""
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    fields = {"temperature": 0, "stream_options": {"include_usage": True}} | fields
    completion = client.chat.completions.create(
        model="any", messages=messages, stream=stream, extra_body=fields
    )
    if stream:
        state = ChatCompletionStreamState()
        for chunk in completion:
            state.handle_chunk(chunk)
        completion = state.current_completion_snapshot
    [choice] = completion.choices
    calls = choice.message.tool_calls or []
    return Reply(
        choice.message.content or "",
        [(call.function.name, call.function.arguments) for call in calls],
        getattr(choice.message, "reasoning_content", None) or "",
        choice.finish_reason,
        [call.id for call in calls],
        completion.usage,
    )
