"""The results as Markdown tables and as a chart."""

import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.contenders import CONTENDERS, OURS, PEERS
from benchmarks.workloads import WORKLOADS

Results = dict[str, dict[str, dict[str, Any]]]  # By workload, then by contender.
_OVERHEAD_BOUND = ("box_loss", "three_ops")  # torch's autograd engine alone outlasts JAX's step.


def speed_up(name: str, row: dict[str, dict[str, Any]]) -> float | None:
    """Over the best peer that gave the right result."""
    times = {who: result["seconds"] for who, result in row.items() if not result["failure"]}
    rivals = [p for p in PEERS if p in times and not (p == "JAX" and name in _OVERHEAD_BOUND)]
    return min(times[p] for p in rivals) / times[OURS] if rivals and OURS in times else None


def _table(results: Results, cell: Callable[[dict[str, Any]], str], ratios: bool) -> list[str]:
    columns = [who for who in CONTENDERS if any(who in row for row in results.values())]
    rows = [["workload", *columns, *["best peer / autodiff"] * ratios]]
    rows.append(["---"] * len(rows[0]))
    for name, row in results.items():
        cells = [(row[who]["failure"] or cell(row[who])) if who in row else "" for who in columns]
        ratio = speed_up(name, row)
        rows.append([name, *cells, *[f"{ratio:.2f}" if ratio else ""] * ratios])
    return [f"| {' | '.join(row)} |" for row in rows]


def markdown(results: Results) -> str:
    lines = [
        "Training step, ms:",
        "",
        *_table(results, lambda r: f"{r['seconds'] * 1e3:.3g}", True),
    ]
    for label, loops in (("straight-line", False), ("loop", True)):
        names = [n for n in results if WORKLOADS[n].has_loop == loops and n != "three_ops"]
        if ratios := [ratio for n in names if (ratio := speed_up(n, results[n]))]:
            mean = statistics.geometric_mean(ratios)
            lines += ["", f"Geometric mean over the {len(ratios)} {label} workloads: {mean:.2f}."]
    lines += ["", "First step with empty caches, s:", ""]
    lines += _table(results, lambda r: f"{r['first']:.2f}", False)
    lines += ["", "Saved for backward, MiB:", ""]
    visible = {
        n: {who: r for who, r in row.items() if r.get("saved")} for n, row in results.items()
    }
    lines += _table(visible, lambda r: f"{r['saved'] / 2**20:.3g}", False)
    return "\n".join(lines)


def chart(results: Results, path: Path) -> None:
    """Each contender's speed as a multiple of eager's."""
    from matplotlib.figure import Figure

    names = [name for name, row in results.items() if "eager" in row]
    figure = Figure(figsize=(8, 0.36 * len(names) + 1.4), layout="constrained")
    axes = figure.subplots()
    for who, marker in zip((*PEERS[1:], OURS), "s^Dxo", strict=True):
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
    figure.legend(loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(path, dpi=110)
