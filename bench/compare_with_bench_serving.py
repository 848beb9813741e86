"""Loads one server with `shoal bench` and sglang.bench_serving in turn, and compares their figures.

Run it with the Python of `make test-clients`. Both draw as many prompts of equal length, though
bench_serving sends its own as text.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

# Each figure's key in bench_serving's result, and its place in one of Shoal's runs.
FIGURES = {
    "total_input_tokens": ["input_tokens"],
    "total_output_tokens": ["output_tokens"],
    "output_throughput": ["output_throughput"],
    "median_ttft_ms": ["ttft_ms", "p50"],
    "median_itl_ms": ["itl_ms", "p50"],
    "median_tpot_ms": ["tpot_ms", "p50"],
    "median_e2e_latency_ms": ["e2e_latency_ms", "p50"],
}


def run_shoal(program: str, flags: list[str]) -> dict[str, float]:
    output = subprocess.check_output([program, "bench", *flags, "--json"])
    [run] = json.loads(output)["runs"]
    return {key: run[at[0]][at[1]] if at[1:] else run[at[0]] for key, at in FIGURES.items()}


def run_sglang(flags: list[str]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "result.jsonl"
        command = [sys.executable, "-m", "sglang.benchmark.server_traffic", *flags]
        command += ["--output-file", str(file), "--disable-tqdm"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        result = json.loads(file.read_text())
    return {key: result[key] for key in FIGURES}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--shoal", default="build/bin/shoal")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    flags = ["--base-url", args.url, "--backend", "sglang", "--dataset-name", "random-ids"]
    flags += ["--random-input-len", "32", "--random-output-len", "24", "--random-range-ratio", "1"]
    flags += ["--num-prompts", "8", "--max-concurrency", "2", "--flush-cache"]
    rounds = [(run_shoal(args.shoal, flags), run_sglang(flags)) for _ in range(args.rounds)]

    print(f"{'':22} {'shoal':>9} {'sglang':>9} {'ratio':>6}  ratios of single rounds")
    for key in FIGURES:
        ours, theirs = (statistics.median(pair[side][key] for pair in rounds) for side in (0, 1))
        ratios = [first[key] / second[key] for first, second in rounds]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{key:22} {ours:9.1f} {theirs:9.1f} {ours / theirs:6.2f}  {spread}")


if __name__ == "__main__":
    main()
