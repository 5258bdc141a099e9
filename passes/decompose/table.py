"""The table from torch's functions to their decompositions."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

import torch

Layout = Literal["contiguous", "pointwise", "preserve", "channels", "columns", "view"]
"""The memory layout of eager's result, which capture reproduces.

contiguous: row-major. pointwise: as the tensor arguments' strides suggest. preserve: as the first
argument, or as `memory_format` says. channels: channels_last if the arguments are. columns: each
matrix column-major. view: it aliases the first argument, through the VIEW ops that were emitted.
"""


class Decomposition(NamedTuple):
    """`emit` takes torch's arguments, by torch's names, and returns what torch would.

    A tensor is a `Value`; a symbolic size is an `Expr`; a number that is only known at run time is
    a `Value` of `ScalarType`. It raises `ShapeError` where eager raises, and returns
    NotImplemented for arguments that it leaves to torch.
    """

    name: str
    emit: Callable[..., Any]
    layout: Layout


BY_FUNCTION: dict[Any, Decomposition] = {}
BY_PATH: dict[str, Decomposition] = {}  # "torch.sum", "Tensor.sum", "F.softmax", "linalg.inv".

_ROOTS = {
    "torch": torch,
    "Tensor": torch.Tensor,
    "F": torch.nn.functional,
    "linalg": torch.linalg,
    "special": torch.special,
}
_Emit = TypeVar("_Emit", bound=Callable[..., Any])


def decomposes(*names: str, layout: Layout = "contiguous") -> Callable[[_Emit], _Emit]:
    """A bare name stands for both `torch.<name>` and `Tensor.<name>`, where they exist."""

    def register(emit: _Emit) -> _Emit:
        for name in names:
            entry = Decomposition(name.rpartition(".")[2], emit, layout)
            for path in [name] if "." in name else [f"torch.{name}", f"Tensor.{name}"]:
                root, _, rest = path.partition(".")
                try:
                    function = operator.attrgetter(rest)(_ROOTS[root])
                except AttributeError:
                    continue
                BY_PATH[path] = BY_FUNCTION[function] = entry
        return emit

    return register
