"""The default model, through the official client, against transformers in FP32."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from instruction_sets import EVERY_CPU
from openai_chat import client_of
from shoal_process import DEFAULT_MODEL, Server
from transformers.convert_slow_tokenizer import bytes_to_unicode

NEW_TOKENS = 32
NEAR_TIE = 0.05  # In log-probability: the fast back ends' bound on the median error.
QUESTIONS = [
    "What is the capital of France?",
    "Write a haiku about autumn rain.",
    "def fibonacci(n):\n    # Complete this function",
    "What is 17 times 23? Think step by step.",
    "Translate to German: The weather is lovely today.",
    "Explique la photosynthèse en une phrase.",
    "请用中文介绍一下长城。",
    "Как дела? Расскажи о себе.",
    "Reply with three emoji that describe summer 🌞🏖️",
    "List five fruits, numbered.",
    'Fix this JSON: {"a": 1, "b": [2, 3,}',
    "   lots   of \t spaces\n\n\nand lines   ",
    "Hi",
    "Who wrote Pride and Prejudice, and when?",
    "SELECT name FROM users WHERE age > 30; -- what does this do?",
    "Summarise: " + "The tide rose slowly over the flats, and the birds moved inland. " * 25,
    "Give me a recipe for pancakes.",
    "Why is the sky blue?",
]
CONVERSATIONS = [[{"role": "user", "content": text}] for text in QUESTIONS] + [
    [
        {"role": "system", "content": "You answer like a pirate."},
        {"role": "user", "content": "Where is the treasure?"},
    ],
    [
        {"role": "user", "content": "My name is Ada."},
        {"role": "assistant", "content": "Nice to meet you, Ada."},
        {"role": "user", "content": "What is my name?"},
    ],
]


@pytest.fixture(params=EVERY_CPU)
def client(request):
    with Server(DEFAULT_MODEL, device=request.param) as server:
        yield client_of(server)


@torch.no_grad()
def test_greedy_tokens_are_those_of_transformers_apart_from_near_ties(client):
    def ask(messages):
        return client.chat.completions.create(
            model=DEFAULT_MODEL,
            messages=messages,
            temperature=0,
            max_tokens=NEW_TOKENS,
            logprobs=True,
        )

    with ThreadPoolExecutor(len(CONVERSATIONS)) as pool:
        replies = list(pool.map(ask, CONVERSATIONS))

    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    letters = bytes_to_unicode()
    near_ties, total = [], 0
    for messages, reply in zip(CONVERSATIONS, replies, strict=True):
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        choice = reply.choices[0]
        names = [
            "".join(letters[byte] for byte in entry.bytes) for entry in choice.logprobs.content
        ]
        output = tokenizer.convert_tokens_to_ids(names)
        assert reply.usage.prompt_tokens == len(prompt)
        assert choice.message.content == tokenizer.decode(output, skip_special_tokens=True)
        assert len(output) == NEW_TOKENS or output[-1] == tokenizer.eos_token_id

        # Fed Shoal's tokens, transformers must pick each one itself.
        logits = model(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1]
        gaps = logits.max(-1).values - logits[range(len(output)), output]
        near_ties += gaps[gaps > 0].tolist()
        total += len(output)
    print(f"{len(near_ties)} of {total} tokens differ, by {near_ties}")
    assert max(near_ties, default=0) < NEAR_TIE
    assert len(near_ties) < total / 50
