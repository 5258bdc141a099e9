"""The command line: `autodiff show | grad | opt | run | draw`, on a file of IR text."""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from autodiff.api import commands
from autodiff.api.sample_inputs import DEFAULT_SIZE
from autodiff.ir.errors import ParseError
from autodiff.ir.parser import parse
from autodiff.ir.reader.syntax import MAX_LENGTH, decode

_MAX_BYTES = 4 * MAX_LENGTH + 4  # No encoding takes more than four bytes for a character.


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="autodiff", description="Read a graph as IR text, or as TorchScript prints it."
    )
    choices = parser.add_subparsers(required=True, metavar="command")

    def command(action: commands.Command) -> argparse.ArgumentParser:
        added = choices.add_parser(action.__name__, help=action.__doc__, description=action.__doc__)
        added.add_argument("file", nargs="?", default="-", help="default: standard input")
        added.set_defaults(action=action)
        return added

    command(commands.show)
    command(commands.grad).add_argument(
        "--only", choices=("f", "df"), help="print one graph, which another command can read"
    )
    command(commands.opt).add_argument(
        "--passes",
        type=commands.passes_named,
        default="shapes,optimize",
        metavar="A,B",
        help=f"any of {', '.join(commands.PASSES)} (default: %(default)s)",
    )
    run = command(commands.run)
    run.add_argument(
        "--input",
        action="append",
        default=[],
        metavar="[NAME=]VALUE",
        help="JSON such as [[1, 2], [3, 4]], or a .npy or .pt file; the other inputs are random",
    )
    run.add_argument(
        "--size",
        type=commands.size_setting,
        action="append",
        default=[],
        metavar="SYMBOL=N",
        help=f"the value of a size symbol, or of * (default: {DEFAULT_SIZE})",
    )
    run.add_argument("--seed", type=int, default=0, help="for random inputs and random ops")
    draw = command(commands.draw)
    draw.add_argument("--grad", action="store_true", help="draw f beside df")
    draw.add_argument(
        "-o", "--output", type=Path, help="a .svg, .png, .pdf or .dot file (default: print DOT)"
    )
    return parser


def _read(file: str) -> str:
    if file != "-":
        with open(file, "rb") as stream:
            return decode(stream.read(_MAX_BYTES))
    return decode(getattr(sys.stdin, "buffer", sys.stdin).read(_MAX_BYTES))


def _position(error: Exception, name: str, text: str) -> tuple[int, int]:
    """That of the node to blame, which the error or its notes name; else that of the graph."""
    said = "\n".join([str(error), *getattr(error, "__notes__", ())])
    lines = text.split("\n")
    if blamed := re.search(rf" at {re.escape(name)}:(\d+)", said):
        line = int(blamed[1])
        kind = re.search(r"\w+::", lines[line - 1]) if 0 < line <= len(lines) else None
        return line, kind.start() + 1 if kind else 1
    starts = ((at, re.match(r"\s*(?=graph)", line)) for at, line in enumerate(lines, 1))
    return next(((at, start.end() + 1) for at, start in starts if start), (1, 1))


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    name, text = "<stdin>" if options.file == "-" else options.file, ""
    try:
        text = _read(options.file)
        output = options.action(parse(text, name), options)
        encoding = sys.stdout.encoding or "utf-8"
        print(output.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
    except BrokenPipeError:  # As under `| head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        print(f"{error.filename or name}: error: {error.strerror or error}", file=sys.stderr)
        return 1
    except ParseError as error:
        print(f"{name}:{error.line}:{error.column}: error: {error.message}", file=sys.stderr)
        return 1
    except Exception as error:
        line, column = _position(error, name, text)
        notes = [note.partition(f" at {name}:")[0] for note in getattr(error, "__notes__", ())]
        message = " ".join(", ".join([str(error) or type(error).__name__, *notes]).split())
        print(f"{name}:{line}:{column}: error: {message}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
