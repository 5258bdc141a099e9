"""Any error as one line, in the form that editors follow: `file:line:column: error: message`."""

from __future__ import annotations

import re

from autodiff.api.diagnostics import notes_of, text_of
from autodiff.ir.errors import ParseError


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
