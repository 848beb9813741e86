"""Times two servers on the same requests in turn, one with speculation and one without."""

import argparse
import random
import statistics
import time
from typing import Any

from serving import DEFAULT_MODEL, Server, serve

CODE = '''def summarize(orders, rate):
    """Gives each customer's total, with tax."""
    totals = {}
    for order in orders:
        if order.cancelled:
            continue
        price = order.quantity * order.unit_price
        if order.coupon is not None:
            price -= order.coupon.discount
        totals[order.customer] = totals.get(order.customer, 0) + price
    for customer in sorted(totals):
        totals[customer] = round(totals[customer] * (1 + rate), 2)
        print(f"{customer} owes {totals[customer]}")
    return totals
'''
EDIT = f"{CODE}\n\n# The same function, with `totals` renamed to `owed`:\n"
EDIT += CODE[: CODE.index("totals")] + "owed = {}\n"
STORY = "Once upon a time, in a village by the sea,"

Body = dict[str, Any]


def text_tasks() -> dict[str, Body]:
    greedy = {"temperature": 0, "max_new_tokens": 120, "ignore_eos": True}
    sampled = [greedy | {"temperature": 1, "sampling_seed": seed} for seed in range(16)]
    return {
        "Copy and edit": {"text": [EDIT], "sampling_params": greedy},
        "A sampled story": {"text": [STORY], "sampling_params": sampled[0]},
        "16 sampled stories": {"text": [STORY] * 16, "sampling_params": sampled},
    }


def random_tasks() -> dict[str, Body]:
    draw = random.Random(0)
    return {
        f"Random prompts, {count} at once": {
            "input_ids": [[draw.randrange(100) for _ in range(8)] for _ in range(count)],
            "sampling_params": {"temperature": 0, "max_new_tokens": 120, "ignore_eos": True},
        }
        for count in [1, 16]
    }


def seconds_of(server: Server, body: Body) -> float:
    start = time.perf_counter()
    server.generate(body)
    return time.perf_counter() - start


def compare(name: str, body: Body, plain: Server, drafting: Server, rounds: int) -> None:
    expected = plain.generate(body)  # Also fills the prefix caches, so that decoding is timed.
    replies = drafting.generate(body)
    ratios = []
    for turn in range(rounds):
        order = [plain, drafting] if turn % 2 == 0 else [drafting, plain]
        seconds = {server.url: seconds_of(server, body) for server in order}
        ratios.append(seconds[plain.url] / seconds[drafting.url])
    same = [reply["output_ids"] for reply in replies] == [r["output_ids"] for r in expected]
    length = statistics.mean(reply["meta_info"]["spec_accept_length"] for reply in replies)
    print(
        f"| {name} | {length:.2f} | {statistics.median(ratios):.2f} "
        f"| {min(ratios):.2f} to {max(ratios):.2f} | {'yes' if same else 'no'} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to both servers.")
    parser.add_argument("--model-path", default=DEFAULT_MODEL)
    parser.add_argument("--algorithm", default="NGRAM")
    parser.add_argument("--rounds", type=int, default=7)
    options, flags = parser.parse_known_args()
    tasks = random_tasks() if "--skip-tokenizer-init" in flags else text_tasks()
    flags += ["--model-path", options.model_path]
    speculation = ["--speculative-algorithm", options.algorithm]
    with serve(*flags) as plain, serve(*flags, *speculation) as drafting:
        print("| Task | Accept length | Speed-up | Range | Same output |\n|---|---|---|---|---|")
        for name, body in tasks.items():
            compare(name, body, plain, drafting, options.rounds)


if __name__ == "__main__":
    main()
