"""Calls the text module through text_probe.cpp."""

import json
import subprocess
from contextlib import contextmanager

from shoal_process import BUILD


class ShoalError(Exception):
    pass


@contextmanager
def running_probe():
    """Yields probe(action, folder, **fields), which gives the result or raises ShoalError."""
    program = BUILD / "test-bin" / "text_probe"
    with subprocess.Popen(program, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def probe(action, folder, **fields):
            request = {"action": action, "folder": str(folder), **fields}
            process.stdin.write(json.dumps(request).encode() + b"\n")
            process.stdin.flush()
            reply = json.loads(process.stdout.readline())
            if "error" in reply:
                raise ShoalError(reply["error"])
            return reply["result"]

        yield probe
