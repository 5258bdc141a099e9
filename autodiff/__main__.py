"""The command line: `autodiff show | grad | opt | run | draw`, on a file of IR text."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from autodiff.cli.errors import error_line
from autodiff.cli.options import option_parser
from autodiff.ir.parser import parse
from autodiff.ir.reader.syntax import MAX_LENGTH, decode

_MAX_BYTES = 4 * MAX_LENGTH + 4  # No encoding takes more than four bytes for a character.


def main(argv: Sequence[str] | None = None) -> int:
    options = option_parser().parse_args(argv)
    name = "<stdin>" if options.file == "-" else options.file
    text = ""
    try:
        text = _read(options.file)
        _write(options.action(parse(text, name), options))
    except Exception as error:
        print(error_line(error, name, text), file=sys.stderr)
        return 1
    return 0


def _read(file: str) -> str:
    if file != "-":
        with open(file, "rb") as stream:
            return decode(stream.read(_MAX_BYTES))
    return decode(getattr(sys.stdin, "buffer", sys.stdin).read(_MAX_BYTES))


def _write(output: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(output.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
    except BrokenPipeError:  # As under `| head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


if __name__ == "__main__":
    sys.exit(main())
