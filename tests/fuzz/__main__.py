"""A long run: `python -m tests.fuzz --first 0 --count 10000`. It prints each failure, shrunk."""

import argparse
import collections
import functools
import gc
import itertools
import os
import signal
import sys

from tests.fuzz import families, transforms
from tests.fuzz.compare import BACK_ENDS, DEFAULT, check
from tests.fuzz.generator import generate
from tests.fuzz.shrinker import shrink


def report(seed, program, finding, strict, check):
    def fails_alike(smaller):
        again = check(smaller, [finding.back_end], strict)
        return again is not None and again.kind == finding.kind

    program = shrink(program, fails_alike)
    finding = check(program, [finding.back_end], strict) or finding
    print(f"# seed {seed}, {finding.back_end}: {finding.kind}\n{program}{finding.detail}\n")


def routes_for(seed):
    """Kernels take every program through all of the compiler. Each other route takes a quarter."""
    return ["kernels", *[name for name in DEFAULT if name != "kernels"][seed % 4 :][:1]]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100, help="how many programs to write")
    parser.add_argument("--longest", type=int, help="pass over programs of more lines than this")
    parser.add_argument(
        "--back-end", choices=BACK_ENDS, action="append", help="default: kernels, and one in turn"
    )
    parser.add_argument(
        "--family", choices=families.by_file(), action="append", help="default: some at random"
    )
    parser.add_argument("--transform", choices=transforms.TRANSFORMS, help="check this of each")
    parser.add_argument(
        "--second-order", type=int, default=1, metavar="N", help="for one program in N only"
    )
    parser.add_argument("--strict", action="store_true", help="report eager fallbacks too")
    parser.add_argument("--reports", type=int, default=3, help="how many of each kind to shrink")
    parser.add_argument("--patience", type=int, default=120, help="seconds for each program")
    options = parser.parse_args()
    os.environ["AUTODIFF_VERIFY"] = "1"
    gc.freeze()  # Or an eighth of the time goes to scanning torch's own objects.
    gc.set_threshold(100_000)
    failures = collections.defaultdict(list)
    compare, routes, files = check, None, options.family
    if options.transform:  # Families have effects, which a loop over rows would repeat.
        compare = functools.partial(transforms.check, options.transform)
        routes, files = transforms.ROUTES, options.family or []
    programs = ((seed, generate(seed, files)) for seed in itertools.count(options.first))
    if options.longest:  # A few long programs take most of a run's time.
        programs = (pair for pair in programs if len(pair[1].lines) <= options.longest)
    signal.signal(signal.SIGTERM, _stop)
    signal.signal(signal.SIGALRM, _give_up)
    done = seed = 0
    try:
        for seed, program in itertools.islice(programs, options.count):
            back_ends = options.back_end or routes or routes_for(seed)
            if not options.transform:
                compare = functools.partial(check, order=1 if seed % options.second_order else 2)
            signal.alarm(options.patience)
            try:
                finding = compare(program, back_ends, options.strict)
            except TooSlow:
                failures["too slow"].append(seed)
                finding = None
            signal.alarm(0)
            if finding:
                failures[finding.kind].append(seed)
                if len(failures[finding.kind]) <= options.reports:
                    report(seed, program, finding, options.strict, compare)
                    sys.stdout.flush()
            done += 1
    except KeyboardInterrupt:
        print(f"stopped at seed {seed}")
    print(f"{done} programs; failing seeds: {dict(failures) or 'none'}")
    return bool(failures) or done < options.count


class TooSlow(KeyboardInterrupt):
    """The compiler lets an interrupt through, wherever it is."""


def _give_up(*_):
    raise TooSlow


def _stop(*_):
    """A run that is ended still tells what it has found. `timeout` sends its signal twice."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise KeyboardInterrupt


if __name__ == "__main__":
    sys.exit(main())
