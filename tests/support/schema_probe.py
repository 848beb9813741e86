"""Calls the grammar module through tests/text/grammar/schema_probe.cpp."""

import json
import subprocess
from contextlib import contextmanager

from shoal_process import BUILD


@contextmanager
def running_probe(tokenizer_folder):
    """Yields probe(schema, texts, samples, format), which gives the program's answer."""
    command = [BUILD / "test-bin" / "schema_probe", tokenizer_folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def probe(schema, texts=(), samples=0, format=""):
            request = {"schema": schema, "texts": list(texts), "samples": samples, "format": format}
            process.stdin.write(json.dumps(request).encode() + b"\n")
            process.stdin.flush()
            return json.loads(process.stdout.readline())

        yield probe
