"""The command line: `autodiff show | grad | opt | run | draw` on IR text, and `doctor`."""

import os
import re
import sys
from collections.abc import Sequence

from autodiff.backends.diagnostics import notes_of, text_of
from autodiff.cli.options import option_parser
from autodiff.ir.errors import ParseError
from autodiff.ir.parser import parse
from autodiff.ir.reader.limits import MAX_LENGTH
from autodiff.ir.reader.syntax import decode


def error_line(error: Exception, file: str, text: str) -> str:
    if isinstance(error, OSError):
        return f"{error.filename or file}: error: {error.strerror or error}"
    if isinstance(error, ParseError):
        return f"{file}:{error.line}:{error.column}: error: {error.message}"
    line, column = _position(error, file, text.split("\n"))
    notes = [note.partition(f" at {file}:")[0] for note in notes_of(error)]
    message = ", ".join([str(error) or type(error).__name__, *notes])
    return f"{file}:{line}:{column}: error: {' '.join(message.split())}"


def _position(error: Exception, file: str, lines: list[str]) -> tuple[int, int]:
    """That of the node to blame, which the error or its notes name; else that of the graph."""
    if blamed := re.search(rf" at {re.escape(file)}:(\d+)", text_of(error)):
        number = int(blamed[1])
        kind = re.search(r"\w+::", lines[number - 1]) if 0 < number <= len(lines) else None
        return number, kind.start() + 1 if kind else 1
    for number, line in enumerate(lines, 1):
        if line.lstrip().startswith("graph"):
            return number, line.index("graph") + 1
    return 1, 1


_MAX_BYTES = 4 * MAX_LENGTH + 4  # No encoding takes more than four bytes for a character.


def run_command(argv: Sequence[str] | None) -> int:
    options = option_parser().parse_args(argv)
    if options.action is None:
        from autodiff.cli import doctor

        text, is_well = doctor.report()
        _write(text)
        return 0 if is_well else 1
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
