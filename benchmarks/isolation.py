"""Runs a measurement in a process of its own, with empty caches and within limits."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

from benchmarks.measure import CACHE_VARIABLES


def run_isolated(
    arguments: Sequence[str], seconds: int, gibibytes: int | None, variables: Mapping[str, str]
) -> dict[str, Any]:
    """The JSON on the last line that `python -m` prints for these arguments, or the failure."""
    import resource  # Only Unix has it, and the tests import this file on every system.

    def cap_memory() -> None:
        if gibibytes is not None:
            resource.setrlimit(resource.RLIMIT_DATA, (gibibytes << 30,) * 2)

    with tempfile.TemporaryDirectory() as caches:
        process = subprocess.Popen(
            [sys.executable, "-m", *arguments],
            env={**os.environ, **dict.fromkeys(CACHE_VARIABLES, caches), **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=cap_memory,
            start_new_session=True,  # So that a contender's compilers are stopped with it.
        )
        try:
            output, errors = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            return {"failure": f"over {seconds} s"}
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
    if process.returncode:
        print(*errors.strip().splitlines()[-3:], sep="\n", file=sys.stderr)
        return {"failure": "failed"}
    return json.loads(output.splitlines()[-1])
