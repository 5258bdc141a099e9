"""The results as Markdown tables and as a chart."""

import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.contenders import CONTENDERS, OURS, OURS_ONE_CALL, PEERS
from benchmarks.workloads import WORKLOADS

Result = dict[str, Any]  # What `measure` returns.
Results = dict[str, dict[str, Result]]  # By workload, then by contender.
_COMPARED = OURS, OURS_ONE_CALL


def speed_up(row: dict[str, Result], ours: str) -> float | None:
    """Over the best peer that gave the right result."""
    times = {who: result["seconds"] for who, result in row.items() if not result["failure"]}
    rivals = [peer for peer in PEERS if peer in times]
    return min(times[p] for p in rivals) / times[ours] if rivals and ours in times else None


def table(heading: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(heading), *rows))


def _table(results: Results, cell: Callable[[Result], str], with_speed_ups: bool = False) -> str:
    columns = [who for who in CONTENDERS if any(who in row for row in results.values())]
    compared = [who for who in _COMPARED if who in columns and with_speed_ups]
    rows = []
    for name, row in results.items():
        cells = [(row[who]["failure"] or cell(row[who])) if who in row else "" for who in columns]
        cells += [f"{ratio:.2f}" if (ratio := speed_up(row, who)) else "" for who in compared]
        rows.append([name, *cells])
    return table(["workload", *columns, *(f"best peer / {who}" for who in compared)], rows)


def _means(results: Results) -> Iterator[str]:
    """A mean is given only if every row of its kind has a figure."""
    for kind in ("straight-line", "loop", "transformed loop"):
        rows = [row for name, row in results.items() if WORKLOADS[name].kind == kind]
        ratios = {who: [speed_up(row, who) for row in rows] for who in _COMPARED}
        means = [
            f"{statistics.geometric_mean(filter(None, each)):.2f} ({who})"
            for who, each in ratios.items()
            if each and all(each)
        ]
        if means:
            yield f"Geometric mean over the {len(rows)} {kind} workloads: {', '.join(means)}."


def _peaks(result: Result) -> str:
    """At the size that was timed, then at ten times."""
    runs = [run for run in (result, result.get("tenfold")) if run]
    peaks = (run["failure"] or run.get("peak") for run in runs)
    return " / ".join(f"{x / 2**20:.1f}" if isinstance(x, int) else x or "" for x in peaks)


def speeds(results: Results) -> str:
    times = _table(results, lambda result: f"{result['seconds'] * 1e3:.3g}", with_speed_ups=True)
    return "\n\n".join(["Training step, ms:", times, *_means(results)])


def markdown(results: Results) -> str:
    saving = {  # What JAX saves cannot be seen.
        name: {who: result for who, result in row.items() if result.get("saved")}
        for name, row in results.items()
    }
    paragraphs = [
        speeds(results),
        "First step with empty caches, s:",
        _table(results, lambda result: f"{result['first']:.2f}"),
        "Peak memory that a step adds, at this size / at ten times the batch, MiB:",
        _table(results, _peaks),
        "Saved for backward, MiB:",
        _table(saving, lambda result: f"{result['saved'] / 2**20:.3g}"),
    ]
    return "\n\n".join(paragraphs)


def chart(results: Results, path: Path) -> None:
    """Each contender's speed as a multiple of eager's."""
    from matplotlib.figure import Figure

    names = [name for name, row in results.items() if "eager" in row]
    figure = Figure(figsize=(8, 0.36 * len(names) + 1.4), layout="constrained")
    axes = figure.subplots()
    for who, marker in zip((*PEERS[1:], OURS), "s^vDxo", strict=True):
        points = [
            (results[name]["eager"]["seconds"] / result["seconds"], at)
            for at, name in enumerate(names)
            if (result := results[name].get(who)) and not result["failure"]
        ]
        if points:
            style: Any = {"s": 70, "color": "black"} if who == OURS else {"s": 32}
            axes.scatter(*zip(*points, strict=True), label=who, marker=marker, zorder=3, **style)
    axes.axvline(1, color="grey", linewidth=1)
    axes.set(xscale="log", xlabel="training steps per second, as a multiple of eager PyTorch's")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.grid(alpha=0.25)
    figure.legend(loc="outside upper center", ncols=6, frameon=False)
    figure.savefig(path, dpi=110)
