"""Short text for nodes, types and byte counts, for pictures and reports."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import torch

from autodiff.ir.graph import Node, Value
from autodiff.ir.ops.registry import CONSTANT
from autodiff.ir.printer import format_attribute, format_type, listed_attributes
from autodiff.ir.sizes import UNKNOWN, Size
from autodiff.ir.types import AnyTensorType, TensorType, Type

_LONGEST = 36
_SHOWN_BY_THE_TYPE = ("size", "dtype", "device")


def shorten(text: str, limit: int = _LONGEST) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def op_name(node: Node) -> str:
    return node.kind.partition("::")[2]


def tally(names: Sequence[str]) -> str:
    counts = Counter(names).items()
    return ", ".join(name if count == 1 else f"{name} x{count}" for name, count in counts)


def type_label(kind: Type) -> str:
    """Without `requires_grad`, which would double the length of most labels."""
    if isinstance(kind, (TensorType, AnyTensorType)):
        kind = kind.with_requires_grad(True)
    return format_type(kind)


def constant_label(value: Value) -> str:
    assert value.node is not None
    item = value.node.attributes["value"]
    if isinstance(item, torch.Tensor):
        return type_label(value.type) if item.dim() or item.is_meta else f"{item.item():g}"
    if isinstance(item, float):
        return f"{item:.5g}" if not item.is_integer() else repr(item)
    return shorten(str(item) if isinstance(item, torch.device) else format_attribute(item))


def node_label(node: Node) -> list[str]:
    """The op with its constant arguments, where `_` is any other, and then its attributes."""
    shown = [constant_label(value) if value.op is CONSTANT else "_" for value in node.inputs]
    for parameter, item in reversed(list(zip(node.op.parameters, node.args, strict=False))):
        if type(item) is not type(parameter.default) or item != parameter.default:
            break
        shown.pop()
    parameters = dict(enumerate(node.op.parameters))
    shown = [
        text
        for at, text in enumerate(shown)
        if text == "_" or at not in parameters or parameters[at].name not in _SHOWN_BY_THE_TYPE
    ]
    arguments = f"({shorten(', '.join(shown), 48)})" if set(shown) - {"_"} else ""
    attributes = [
        f"{key}={shorten(format_attribute(item))}"
        for key, item in listed_attributes(node).items()
        if isinstance(item, (int, float, str))
    ]
    return [op_name(node) + arguments.replace("torch.", ""), *attributes]


def byte_count(kind: Type) -> Size:
    return kind.numel * kind.dtype.itemsize if isinstance(kind, TensorType) else UNKNOWN


def format_bytes(count: Size) -> str:
    if not isinstance(count, int):
        return "unknown size" if count is UNKNOWN else f"{count} bytes"
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} bytes"
