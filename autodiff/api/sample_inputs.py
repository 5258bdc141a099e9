"""Inputs for `autodiff run`: those that the command line gives, and random ones for the rest."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from autodiff.ir.graph import Graph, Value
from autodiff.ir.sizes import UNKNOWN, Size, symbols_of
from autodiff.ir.types import ListType, ScalarType, TensorType, Type, is_differentiable, is_tensor
from autodiff.runtime.interpreter import Frame

DEFAULT_SIZE = 3


def inputs_for(graph: Graph, settings: Sequence[str], sizes: Mapping[str, int]) -> list[Any]:
    """A setting is `name=value`, or just a value, for the first input that has none yet."""
    given: dict[Value, Any] = {}
    for setting in sorted(settings, key=lambda setting: not _NAMED.match(setting)):
        value, text = _target(graph, setting, given)
        given[value] = _read(text, value.type)
    frame = Frame([], {})
    frame.bind(list(given), list(given.values()), set())

    def length(size: Size) -> int:
        for symbol in symbols_of(size):
            frame.symbols.setdefault(symbol, sizes.get(symbol.name, DEFAULT_SIZE))
        return sizes.get("*", DEFAULT_SIZE) if size is UNKNOWN else frame.size(size)

    inputs = [given[value] if value in given else _sample(value, length) for value in graph.inputs]
    if unknown := sizes.keys() - {"*", *(symbol.name for symbol in frame.symbols)}:
        raise ValueError(f"no input has the size symbol {min(unknown)}")
    return inputs


_NAMED = re.compile(r"%?([\w.]+)=(.*)", re.DOTALL)


def _target(graph: Graph, setting: str, given: Mapping[Value, Any]) -> tuple[Value, str]:
    if named := _NAMED.match(setting):
        for at, value in enumerate(graph.inputs):
            # TorchScript prints the argument `x` as `%x.1`.
            if named[1] in (str(at), value.name, re.sub(r"\.\d+$", "", value.name or "")):
                return value, named[2]
        raise ValueError(f"the graph has no input called {named[1]}")
    for value in graph.inputs:
        if value not in given:
            return value, setting
    raise ValueError(f"too many inputs: the graph takes {len(graph.inputs)}")


def _read(text: str, kind: Type) -> Any:
    if text.endswith(".npy"):
        import numpy

        return torch.from_numpy(numpy.load(text, allow_pickle=False))
    if text.endswith(".pt"):
        return torch.load(text, weights_only=True)
    try:
        return _as_type(json.loads(text), kind)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"{text!r} is not a .npy or .pt file, or JSON for {kind}: {error}"
        ) from None


def _as_type(data: Any, kind: Type) -> Any:
    if isinstance(kind, ListType):
        return [_as_type(item, kind.element) for item in data]
    if data is None or not is_tensor(kind):
        return data
    if not isinstance(kind, TensorType):
        return torch.tensor(data)
    if torch.tensor(data).is_floating_point() and data != [] and not is_differentiable(kind.dtype):
        raise ValueError("its elements must be whole numbers")
    return torch.tensor(data, dtype=kind.dtype, device=kind.device)


def _sample(value: Value, length: Any) -> Any:
    """Integers are 0 or 1, which suits most indices."""
    kind = value.type
    if isinstance(kind, TensorType):
        shape = [length(size) for size in kind.sizes]
        drawn = torch.randn(shape) if is_differentiable(kind.dtype) else torch.randint(2, shape)
        return drawn.to(kind.device, kind.dtype)
    if is_tensor(kind):
        return torch.randn(length(UNKNOWN), length(UNKNOWN))
    if isinstance(kind, ScalarType):
        if kind.dtype == torch.int64:
            return DEFAULT_SIZE if kind.size is None else length(kind.size)
        return True if kind.dtype == torch.bool else torch.rand(()).item()
    raise ValueError(
        f"%{value.name or ''} is {kind}, which cannot be made up: give it with --input"
    )
