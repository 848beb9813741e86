"""Times tokenising, and a request that is all in the prefix cache, at two lengths of prompt."""

import json
import random
import statistics
import time
from pathlib import Path

from serving import DEFAULT_MODEL, Server, serve

LENGTHS = [4_000, 40_000]
ROUNDS = 15
# So that computing the last page costs next to nothing.
TINY = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8, "head_dim": 8}
TINY |= {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 200_000}


def milliseconds(server: Server, route: str, body: dict[str, object]) -> float:
    start = time.perf_counter()
    server.call(route, body)
    return 1e3 * (time.perf_counter() - start)


def main() -> None:
    words = (Path(__file__).parents[1] / "docs/architecture.md").read_text().split()
    draw = random.Random(0)
    flags = ["--load-format", "dummy", "--json-model-override-args", json.dumps(TINY)]
    with serve("--model-path", DEFAULT_MODEL, *flags) as server:
        one_token = {"max_new_tokens": 1}
        tasks: dict[str, list[dict[str, object]]] = {
            "/tokenize": [{"prompt": " ".join(draw.choices(words, k=n))} for n in LENGTHS],
            "/generate": [
                {"input_ids": draw.choices(range(999), k=n), "sampling_params": one_token}
                for n in LENGTHS
            ],
        }
        for route, bodies in tasks.items():
            rounds = [[milliseconds(server, route, b) for b in bodies] for _ in range(ROUNDS)]
            short, long = (statistics.median(times) for times in zip(*rounds, strict=True))
            print(f"{route}: {short:.1f} and {long:.1f} ms, a ratio of {long / short:.1f}")


if __name__ == "__main__":
    main()
