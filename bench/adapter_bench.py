"""Measures streams that each have a LoRA adapter, against a server with no room for any.

The adapters are random, and change every projection. The two servers take turns.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import peft
import torch
import transformers
from serving import DEFAULT_MODEL, Server, serve

DRAW = random.Random(0)


def write_adapters(model_path: str, folders: list[Path], rank: int) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(model_path)
    config = peft.LoraConfig(r=rank, lora_alpha=1, target_modules="all-linear")
    adapted = peft.get_peft_model(model, config)
    for folder in folders:
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                torch.nn.init.normal_(parameter, std=0.02)
        adapted.save_pretrained(str(folder))


def seconds_for(server: Server, names: list[str | None], tokens: int, new_tokens: int) -> float:
    ids = [[DRAW.randrange(1000) for _ in range(tokens)] for _ in names]
    sampling = {"max_new_tokens": new_tokens, "ignore_eos": True, "temperature": 0}
    started = time.perf_counter()
    server.generate({"input_ids": ids, "sampling_params": sampling, "lora_path": names})
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-path", default=DEFAULT_MODEL)
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=7)
    args, more = parser.parse_known_args()
    flags = ["--model-path", args.model_path, *more]
    with tempfile.TemporaryDirectory() as temporary:
        folders = [Path(temporary) / str(number) for number in range(args.adapters)]
        write_adapters(args.model_path, folders, args.rank)
        paths = [json.dumps({"lora_name": at.name, "lora_path": str(at)}) for at in folders]
        none: list[str | None] = [None] * args.streams
        each: list[str | None] = [folders[i % args.adapters].name for i in range(args.streams)]
        with serve(*flags) as base, serve(*flags, "--lora-paths", *paths) as adapted:
            for work, sizes in {"decode": (4, 48), "prefill": (64, 1)}.items():
                cases = [(base, none), (adapted, each), (adapted, none)]
                rounds = [
                    [seconds_for(*case, *sizes) for case in cases] for _ in range(args.rounds + 1)
                ][1:]
                for column, name in [(1, "with adapters"), (2, "with none, on that server")]:
                    ratios = [times[0] / times[column] for times in rounds]
                    print(
                        f"{work} {name}: {statistics.median(ratios):.1%} of the base model's speed "
                        f"({min(ratios):.1%} to {max(ratios):.1%})"
                    )


if __name__ == "__main__":
    main()
