"""Teaches a served chat model to answer briefly, by REINFORCE. See docs/training.md."""

import argparse
import json
import shutil
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

Json = Any

QUESTIONS = [
    "What is the capital of France?",
    "What colour is grass?",
    "Where is Rome?",
    "Who wrote Hamlet?",
]
SAMPLES = 6  # Of each question.
MOST_TOKENS = 16


def call(url: str, body: Json = None) -> Json:
    data = None if body is None else json.dumps(body).encode()
    with urllib.request.urlopen(urllib.request.Request(url, data)) as response:
        return json.load(response)


def reward(reply: Json) -> float:
    """1 for an answer that ends by itself within the limit."""
    return float(reply["meta_info"]["finish_reason"]["type"] == "stop")


def log_likelihoods(
    model: torch.nn.Module, prompt: list[int], answers: list[list[int]]
) -> torch.Tensor:
    longest = max(map(len, answers))
    tokens = torch.tensor([prompt + ids + [0] * (longest - len(ids)) for ids in answers])
    logits = model(tokens[:, :-1], logits_to_keep=longest).logits
    each = logits.log_softmax(-1).gather(-1, tokens[:, -longest:, None])[..., 0]
    is_drawn = torch.arange(longest) < torch.tensor([len(ids) for ids in answers])[:, None]
    total: torch.Tensor = (each * is_drawn).sum(-1)
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:30000")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--folder", type=Path, help="for checkpoints; by default a new one")
    args = parser.parse_args()
    folder = (args.folder or Path(tempfile.mkdtemp(prefix="shoal-policy-"))).absolute()

    info = call(args.url + "/model_info")
    tokenizer: Any = AutoTokenizer.from_pretrained(info["tokenizer_path"])
    model: Any = AutoModelForCausalLM.from_pretrained(info["model_path"], dtype=torch.float32)
    optimizer = torch.optim.Adam(model.parameters(), lr=args.learning_rate)
    chats = [
        [
            {"role": "system", "content": "Answer in one short sentence."},
            {"role": "user", "content": question},
        ]
        for question in QUESTIONS
    ]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]

    for step in range(args.steps + 1):
        # Sample.
        seed = args.seed * 1000 + step
        sampling = {"n": SAMPLES, "max_new_tokens": MOST_TOKENS, "sampling_seed": seed}
        replies = call(args.url + "/generate", {"input_ids": prompts, "sampling_params": sampling})
        rewards = torch.tensor([reward(reply) for reply in replies]).view(-1, SAMPLES)
        version = replies[0]["meta_info"]["weight_version"]
        print(
            f"weights {version}: reward {rewards.mean():.2f}, {replies[-1]['text']!r}", flush=True
        )
        if step == args.steps:
            break

        # Train: an answer that beats the others to its question becomes likelier.
        optimizer.zero_grad()
        for i, advantages in enumerate(rewards - rewards.mean(-1, keepdim=True)):
            if not advantages.any():
                continue
            answers = [reply["output_ids"] for reply in replies[i * SAMPLES : (i + 1) * SAMPLES]]
            loss: Any = -(advantages * log_likelihoods(model, prompts[i], answers)).mean()
            loss.backward()
        optimizer.step()

        # Reload. The folder before stays until the server no longer needs it.
        latest = folder / f"step-{step + 1}"
        weights = {name: values.detach().bfloat16() for name, values in model.named_parameters()}
        model.save_pretrained(latest, state_dict=weights)
        began = time.monotonic()
        update = {"model_path": str(latest), "weight_version": latest.name}
        call(args.url + "/update_weights_from_disk", update)
        print(f"  reloaded in {time.monotonic() - began:.2f} s")
        shutil.rmtree(folder / f"step-{step}", ignore_errors=True)
    print(f"the server's weights are in {folder}")


if __name__ == "__main__":
    main()
