"""Measures KV transfer against ucx_perftest, idle ranks, and how soon a killed rank is named."""

import os
import re
import signal
import socket
import statistics
import subprocess
import time
from pathlib import Path

from serving import DEFAULT_MODEL, PROGRAMS, serve

PAGE_BYTES = 64 * 1152  # One layer of one page, as in transfer_bench.cpp.
PROMPT_BYTES = 61 * 64 * PAGE_BYTES  # All that it reads, which is more than a cache holds.
IDLE_SECONDS = 5


def perftest(environment: dict[str, str], size: int) -> float:
    """Bytes a second, in reading the same `size` bytes over and over."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        command = ["ucx_perftest", "-p", str(probe.getsockname()[1])]
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as server:
        time.sleep(0.5)
        test = ["127.0.0.1", "-t", "ucp_get", "-s", str(size), "-O", "64", "-f"]
        test += ["-n", str(3 * PROMPT_BYTES // size), "-w", str(PROMPT_BYTES // size)]
        try:
            report = subprocess.check_output([*command, *test], env=environment)
        finally:
            server.kill()
    return float(report.split()[-3]) * 2**20


def transfer(transports: str) -> None:
    environment = os.environ | {"UCX_TLS": transports, "UCX_NET_DEVICES": "lo"}
    rounds = [
        (
            float(subprocess.check_output(PROGRAMS / "transfer_bench", env=environment)),
            perftest(environment, PAGE_BYTES),
            perftest(environment, PROMPT_BYTES),
        )
        for _ in range(3)
    ]
    ours, page, prompt = (statistics.median(side) / 1e9 for side in zip(*rounds, strict=True))
    print(f"{transports}: {ours:.2f} GB/s; ucx_perftest {page:.2f} on a page, {prompt:.2f} on all")


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def idle_and_killed() -> None:
    with serve("--model-path", DEFAULT_MODEL, "--tp", "3", "--device", "cpu") as server:
        server.generate({"text": "Hi", "sampling_params": {"max_new_tokens": 4}})
        ranks = list(map(int, re.findall(r"is process (\d+)", "".join(server.log))))
        before = {pid: cpu_seconds(pid) for pid in [server.process.pid, *ranks]}
        time.sleep(IDLE_SECONDS)
        most = max(cpu_seconds(pid) - seconds for pid, seconds in before.items())
        print(f"the busiest idle process uses {most / IDLE_SECONDS:.1%} of a core")

        began = time.perf_counter()
        os.kill(ranks[1], signal.SIGKILL)
        server.process.wait()
        seconds = time.perf_counter() - began
        time.sleep(0.1)
        print(f"{seconds:.2f} s after a kill, the server has ended with: {server.log[-1]}", end="")


if __name__ == "__main__":
    for choice in ["sm,tcp", "tcp"]:
        transfer(choice)
    idle_and_killed()
