"""Measures two pipeline stages, and two ranks that share a prefill, against one rank.

Every rank has one core. The servers take turns, so that a busy machine slows them alike.
"""

import argparse
import contextlib
import itertools
import random
import statistics
import time
from collections.abc import Callable

from serving import DEFAULT_MODEL, Server, serve

STAGES = "--pp-size 2"
SHARED = "--tp 2 --attn-cp-size 2"
DRAW = random.Random(0)


def seconds_for(server: Server, prompts: int, tokens: int, new_tokens: int) -> float:
    ids = [[DRAW.randrange(1000) for _ in range(tokens)] for _ in range(prompts)]
    sampling = {"max_new_tokens": new_tokens, "ignore_eos": True, "temperature": 0}
    started = time.perf_counter()
    server.generate({"input_ids": ids, "sampling_params": sampling})
    return time.perf_counter() - started


def compare(
    name: str, flags: list[str], layouts: list[str], rounds: int, work: Callable[[Server], float]
) -> None:
    seconds: dict[str, list[float]] = {layout: [] for layout in ["--tp 1", *layouts]}
    with contextlib.ExitStack() as stack:
        servers = {key: stack.enter_context(serve(*flags, *key.split())) for key in seconds}
        for server in servers.values():
            seconds_for(server, 2, 64, 2)
        for _, layout in itertools.product(range(rounds), seconds):
            seconds[layout].append(work(servers[layout]))
    for layout, times in seconds.items():
        ratios = [one / own for one, own in zip(seconds["--tp 1"], times, strict=True)]
        print(
            f"{name}, {layout}: {statistics.median(times):.2f} s, "
            f"{statistics.median(ratios):.2f} times one rank "
            f"({min(ratios):.2f} to {max(ratios):.2f})"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-path", default=DEFAULT_MODEL)
    parser.add_argument("--prompt-tokens", type=int, default=8000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["prefill", "streams"])
    args, more = parser.parse_known_args()
    flags = ["--model-path", args.model_path, "--device", "cpu", "--cpu-threads", "1", *more]
    if args.only != "streams":
        compare(
            f"a prompt of {args.prompt_tokens} tokens",
            flags,
            [STAGES, SHARED],
            args.rounds,
            lambda server: seconds_for(server, 1, args.prompt_tokens, 1),
        )
    if args.only != "prefill":
        compare(
            "32 streams of 64 tokens",
            flags,
            [STAGES],
            args.rounds,
            lambda server: seconds_for(server, 32, 4, 64),
        )


if __name__ == "__main__":
    main()
