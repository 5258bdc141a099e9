"""Runs a subgraph of text for real, and writes down in core ops what its gradient depends on.

The real run settles all that the text leaves open: sizes, branches, trip counts, the contents of
lists, and which tensors share memory. What needs no gradient enters the record as a constant.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from autodiff.ir import ops
from autodiff.ir.builder import builder
from autodiff.ir.errors import RunError
from autodiff.ir.graph import Node, Value
from autodiff.ir.ops.registry import NO_GRADIENT
from autodiff.ir.ops.script import ScriptOp
from autodiff.ir.types import is_differentiable, type_of
from autodiff.passes.script_calls import attempt, emit_call


class _Entry(NamedTuple):
    tensor: torch.Tensor  # Held, so that no other tensor takes its id.
    version: int
    value: Value


def tensors_in(item: Any) -> Iterator[torch.Tensor]:
    if isinstance(item, (list, tuple)):
        for part in item:
            yield from tensors_in(part)
    elif isinstance(item, torch.Tensor):
        yield item


def map_tensors(change: Callable[[torch.Tensor], Any], item: Any) -> Any:
    if isinstance(item, (list, tuple)):
        return [map_tensors(change, part) for part in item]
    return change(item) if isinstance(item, torch.Tensor) else item


def _base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


class Recorder:
    """Knows the value of each real tensor that needs a gradient. Emits with the current builder."""

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}

    def track(self, tensor: torch.Tensor, value: Value) -> None:
        self._entries[id(tensor)] = _Entry(tensor, tensor._version, value)

    def is_tracked(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._entries or id(_base(tensor)) in self._entries

    def value_of(self, tensor: torch.Tensor) -> Value:
        entry = self._entries.get(id(tensor))
        if entry is not None and entry.version == tensor._version:
            return entry.value
        if not self.is_tracked(tensor):
            return builder().value(tensor.clone())
        if tensor._base is None:
            raise RunError("a tensor that needs a gradient was changed through its detached alias")
        # A view, whose memory has been written since it was made.
        self.track(tensor, ops.gather(_flat(self.value_of(tensor._base)), _positions(tensor)))
        return self._entries[id(tensor)].value

    def record(self, node: Node, run: Callable[..., Any], args: list[Any], drew: bool) -> Any:
        """Return `run(*args)`. It must give the same result each time, even if it `drew`."""
        op = node.op.core or node.op if isinstance(node.op, ScriptOp) else node.op
        call = op.call if isinstance(op, ScriptOp) else None
        passes_on = isinstance(op, ScriptOp) and call is None or op.kind in _PASS_TENSORS_ON
        if passes_on or NO_GRADIENT in op.traits or not any(map(self.is_tracked, tensors_in(args))):
            return run(*args)
        values = map_tensors(self.value_of, args)
        target = args[0] if isinstance(op, ScriptOp) and op.mutates else None
        old_base = self.value_of(_base(target)) if isinstance(target, torch.Tensor) else None
        result = _owning(run(*args), args)
        wrote = old_base is not None and result is target
        produced = list(tensors_in(result))
        if not wrote and not any(map(self._is_new, produced)):
            return result
        emitted = NotImplemented
        if not drew:
            emit = functools.partial(op, *values, **node.attributes)
            emitted = attempt(emit) if call is None else emit_call(call, values)
        outputs = list(emitted) if isinstance(emitted, (list, tuple)) else [emitted]
        if wrote and isinstance(emitted, Value):
            outputs = [ops.to(emitted, result.dtype)]
        if len(outputs) != len(produced) or not all(map(_describes, outputs, produced)):
            outputs = _left_to_torch(node, run, values, produced)
        if wrote and old_base is not None:
            self._write(result, old_base, outputs[0])
        for tensor, value in zip(produced, outputs, strict=True):
            if self._is_new(tensor):
                self.track(tensor, value)
        return result

    def _is_new(self, tensor: torch.Tensor) -> bool:
        return is_differentiable(tensor.dtype) and id(tensor) not in self._entries

    def _write(self, target: torch.Tensor, old_base: Value, new: Value) -> None:
        if not is_differentiable(target.dtype):
            return
        self.track(target, new)
        if target._base is not None:
            flat = ops.scatter_put(_flat(old_base), new, _positions(target))
            self.track(target._base, ops.reshape(flat, old_base.sizes))


_PASS_TENSORS_ON = ("prim::ListConstruct", "prim::ListUnpack")


def _flat(x: Value) -> Value:
    return ops.reshape(x, (x.type.numel,))


def _positions(view: torch.Tensor) -> Value:
    """For each element of a view, the row-major index of that element in its base."""
    base = _base(view)
    length = base.untyped_storage().nbytes() // base.itemsize
    table = torch.zeros(length, dtype=torch.int64, device=base.device)
    indices = torch.arange(base.numel(), device=base.device).view(base.shape)
    table.as_strided(base.shape, base.stride(), base.storage_offset()).copy_(indices)
    return builder().value(table.as_strided(view.shape, view.stride(), view.storage_offset()))


def _owning(result: Any, args: list[Any]) -> Any:
    """Copy a result that is a view of one of torch's temporaries, which the record never saw."""
    bases = {id(_base(tensor)) for tensor in tensors_in(args)}
    return map_tensors(
        lambda x: x if x._base is None or id(x._base) in bases else x.clone(), result
    )


def _describes(value: Any, tensor: torch.Tensor) -> bool:
    return isinstance(value, Value) and value.type.with_requires_grad(False) == type_of(tensor)  # type: ignore[union-attr]


def _left_to_torch(
    node: Node, run: Callable[..., Any], values: list[Any], produced: list[torch.Tensor]
) -> list[Value]:
    raise NotImplementedError(node.kind)
