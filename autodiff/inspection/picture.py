"""A `graphviz.Digraph` that says what to install when it cannot be rendered."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import graphviz

INSTALL_HINT = (
    "rendering a picture needs the `dot` program: install Graphviz, with `apt install graphviz`, "
    "`brew install graphviz` or `conda install graphviz`. The DOT source needs nothing"
)


class MissingDotError(graphviz.ExecutableNotFound):
    def __str__(self) -> str:
        return INSTALL_HINT


@contextlib.contextmanager
def _needing_dot() -> Iterator[None]:
    try:
        yield
    except graphviz.ExecutableNotFound:
        raise MissingDotError(["dot"]) from None


class Picture(graphviz.Digraph):
    def pipe(self, *args: Any, **options: Any) -> Any:
        with _needing_dot():
            return super().pipe(*args, **options)

    def render(self, *args: Any, **options: Any) -> Any:
        with _needing_dot():
            return super().render(*args, **options)

    def _repr_mimebundle_(self, *args: Any, **options: Any) -> dict[str, Any]:
        try:
            return super()._repr_mimebundle_(*args, **options)
        except MissingDotError:
            return {"text/plain": f"// {INSTALL_HINT}\n{self.source}"}
