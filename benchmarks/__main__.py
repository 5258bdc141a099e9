"""Time a training step of each workload under each contender, each in a process of its own."""

import argparse
import json
import sys
from pathlib import Path

from benchmarks import report
from benchmarks.contenders import CONTENDERS, OURS, PEERS, applies
from benchmarks.isolation import run_isolated
from benchmarks.workloads import VARIANTS, WORKLOADS


def run_alone(
    name: str, contender: str, options: argparse.Namespace, tenfold: bool = False
) -> report.Result:
    """Measure in a new process with empty caches, within the limits on time and memory.

    With `tenfold`, the batch is ten times as large, and nothing is timed.
    """
    variant, what = ("large", "peak") if tenfold else (options.variant, "all")
    platform = options.device.partition(":")[0]  # Left alone, JAX takes whichever device it finds.
    return run_isolated(
        ["benchmarks.measure", name, contender, variant, options.device, what],
        options.limit,
        options.memory if options.device == "cpu" else None,
        {"JAX_PLATFORMS": platform},
    )


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument(
        "--with", dest="contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS
    )
    parser.add_argument("--variant", choices=VARIANTS, default="standard")
    parser.add_argument(
        "--tenfold",
        nargs="*",
        choices=CONTENDERS,
        default=["eager", OURS],
        help="whose peak memory to measure at ten times the standard batch too",
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--limit", type=int, default=240, help="seconds for each process")
    parser.add_argument("--memory", type=int, default=16, help="GiB for each process")
    parser.add_argument("--results", type=Path, help="a JSON file to add the measurements to")
    parser.add_argument("--chart", type=Path, help="where to draw the chart, such as speed.png")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    return options


def main() -> int:
    options = parse_options()
    results: report.Results = {}
    if options.results and options.results.exists():
        results = json.loads(options.results.read_text(encoding="utf-8"))
    for name in options.workloads or WORKLOADS:
        for contender in options.contenders:
            if applies(contender, WORKLOADS[name]):
                result = run_alone(name, contender, options)
                if options.variant == "standard" and contender in options.tenfold:
                    result["tenfold"] = run_alone(name, contender, options, tenfold=True)
                results.setdefault(name, {})[contender] = result
                shown = result["failure"] or f"{result['seconds'] * 1e3:.3g} ms"
                print(f"{name}, {contender}: {shown}", file=sys.stderr, flush=True)
                if options.results:
                    options.results.write_text(json.dumps(results, indent=1))
    print(report.markdown(results))
    if options.chart:
        report.chart(results, options.chart)
    ours = [result for row in results.values() for who, result in row.items() if who not in PEERS]
    return int(any(result["failure"] for result in ours))


if __name__ == "__main__":
    sys.exit(main())
