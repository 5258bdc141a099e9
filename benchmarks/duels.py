"""Time plain loops against hand-written kernels, and against other spellings of themselves.

A training step of each contender runs in a process of its own. A specialist that is not installed
fails, and then no mean is given.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

import autodiff
from benchmarks.contenders import training_step
from benchmarks.duel_programs import DUELS
from benchmarks.isolation import run_isolated
from benchmarks.measure import seconds_per_step
from benchmarks.report import table
from benchmarks.spellings import PAIRS

_APART = 1e-2  # Some specialists add up in float64, and some of the sums are long.
_SECONDS, _GIBIBYTES = 120, 16
# With its memory kept mapped, a specialist pays for no page faults, as our pool spares us them.
_WARM_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}


def measure(name: str, side: int, path: str) -> dict[str, Any]:
    """Side 0 of a duel is the loop, and side 1 the specialist. The results are saved at `path`."""
    torch.manual_seed(0)
    if name in PAIRS:
        program, args = PAIRS[name]()[side]
    else:
        *programs, args = DUELS[name][1]()
        program = programs[side]
    forward = autodiff.jit(program, strict=True) if name in PAIRS or not side else program
    step = training_step(forward, args)
    torch.save([result.detach().clone() for result in step()], path)
    return {"seconds": seconds_per_step(step, "cpu"), "failure": None}


def both_sides(name: str) -> list[float] | None:
    """Their seconds for a step. None if one failed, or if the sides of a duel disagree."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [str(Path(folder) / f"{side}.pt") for side in (0, 1)]
        commands = (["benchmarks.duels", "--one", name, str(n), at] for n, at in enumerate(paths))
        sides = [run_isolated(words, _SECONDS, _GIBIBYTES, _WARM_MEMORY) for words in commands]
        if any(side["failure"] for side in sides):
            return None
        pairs = zip(*map(torch.load, paths), strict=True) if name in DUELS else ()
        if not all((ours - theirs).norm() <= _APART * theirs.norm() for ours, theirs in pairs):
            return None
    return [side["seconds"] for side in sides]


def _cells(times: list[float] | None, ratio: float | None) -> list[str]:
    return [*(f"{t * 1e3:.3g}" for t in times), f"{ratio:.2f}"] if times else ["failed", "", ""]


def report(times: dict[str, list[float] | None]) -> str:
    duels = {name: each for name, each in times.items() if name in DUELS}
    wins = {name: each[1] / each[0] for name, each in duels.items() if each}
    rows = [[name, DUELS[name][0], *_cells(each, wins.get(name))] for name, each in duels.items()]
    heading = ["duel", "specialist", "autodiff, ms", "specialist, ms", "specialist / autodiff"]
    paragraphs = [table(heading, rows)] if rows else []
    if wins and len(wins) == len(duels):
        mean = statistics.geometric_mean(wins.values())
        paragraphs.append(f"Geometric mean over the {len(wins)} duels: {mean:.2f}.")
    pairs = {name: each for name, each in times.items() if name in PAIRS}
    rows = [[name, *_cells(each, each and max(each) / min(each))] for name, each in pairs.items()]
    heading = ["spellings", "first, ms", "second, ms", "slower / faster"]
    return "\n\n".join(paragraphs + ([table(heading, rows)] if rows else []))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.duels", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join([*DUELS, *PAIRS]))
    parser.add_argument("--one", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        name, side, path = options.one
        print(json.dumps(measure(name, int(side), path)))
        return 0
    if unknown := set(options.names) - {*DUELS, *PAIRS}:
        parser.error(f"no such duel or pair: {', '.join(sorted(unknown))}")
    times = {name: both_sides(name) for name in options.names or [*DUELS, *PAIRS]}
    print(report(times))
    return int(None in times.values())


if __name__ == "__main__":
    sys.exit(main())
