"""Shape propagation: from the types of a graph's inputs to those of its other values.

It matters for text, where a type may be just `Tensor`. Once a TorchScript op's operands have
known sizes, core ops replace it. Whatever stays unknown is left as it was.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from attrs import frozen

from autodiff.ir import ops
from autodiff.ir.builder import Builder, builder
from autodiff.ir.cloning import copy_node, inline_block
from autodiff.ir.control import If, Loop
from autodiff.ir.errors import UndecidableError
from autodiff.ir.graph import Block, Graph, Node, Value
from autodiff.ir.ops.registry import CONSTANT, POINTWISE, PURE, Op
from autodiff.ir.ops.script import ScriptOp, is_complex, mutates
from autodiff.ir.sizes import Expr, Size
from autodiff.ir.types import ScalarType, TensorType, Type, is_complete, is_tensor
from autodiff.ir.verify import Verifier
from autodiff.passes.dce import eliminate_dead_code
from autodiff.script.calls import attempt, emit_call

MAX_EXPANSION = 4096
"""One op is rewritten in at most this many nodes, and folded to a list of at most this length."""

_SPLITS = ("split", "chunk", "unsafe_chunk", "tensor_split", "hsplit", "vsplit", "dsplit")
_CONSTRUCTORS = ("prim::ListConstruct", "prim::TupleConstruct")
_UNPACKERS = ("prim::ListUnpack", "prim::TupleUnpack")
# TorchScript declares a number of any type as `Scalar`.
_RETYPED = ("aten::item", "aten::ScalarImplicit")
_CONVERSIONS = {
    "aten::Int": torch.int64,
    "aten::IntImplicit": torch.int64,
    "aten::Float": torch.float64,
    "aten::FloatImplicit": torch.float64,
    "aten::Bool": torch.bool,
}


def propagate_shapes(graph: Graph) -> bool:
    """A graph that writes in place is left alone: its values are not what their types say."""
    if mutates(graph) or not any(map(_needs_work, graph.walk())):
        return False
    _propagate(graph.block)
    eliminate_dead_code(graph)
    return True


def _needs_work(node: Node) -> bool:
    if isinstance(node.op, ScriptOp) or node.op is ops.list_construct:
        return True
    if POINTWISE in node.op.traits and node.op is not ops.where:
        tensors = [value for value in node.inputs if isinstance(value.type, TensorType)]
        if len({value.dtype for value in tensors}) > 1:
            return True  # The builder spells promotion out.
    return not all(is_complete(value.type) for value in node.outputs)


def _propagate(block: Block) -> None:
    for node in block.nodes:
        if node.op is ops.if_:
            _propagate_branch(node)
        elif node.op is ops.loop:
            _propagate_loop(node)
        elif node.blocks or node.subgraph is not None or node.op is CONSTANT:
            continue
        elif PURE in node.op.traits and (_needs_work(node) or _counts(node)):
            with _BoundedBuilder(node):
                results = attempt(functools.partial(_replacements, node))
            if results is not NotImplemented:
                _replace(node, results)


class _BoundedBuilder(Builder):
    """An op such as `unbind` becomes a node for each piece, and a size may be any number."""

    emitted = 0

    def emit(self, op: Op, args: Sequence[Any], attributes: dict[str, Any]) -> Any:
        self.emitted += 1
        if self.emitted > MAX_EXPANSION:
            raise UndecidableError("it is left to torch")
        return super().emit(op, args, attributes)


def _counts(node: Node) -> bool:
    """Whether the node may be arithmetic on sizes, which later ops need as constants."""
    return node.op is ops.size or all(value.op is CONSTANT for value in node.inputs)


def _known(value: Value) -> Any:
    """A constant as a Python value, and a list that the graph builds as a Python list."""
    if value.node is not None and value.node.kind in _CONSTRUCTORS:
        return [item.literal for item in value.node.inputs]
    return value.literal


def _is_open(item: Any) -> bool:
    """Whether core ops cannot take this argument: its type is incomplete."""
    if isinstance(item, list):
        return any(map(_is_open, item))
    if not isinstance(item, Value):
        return False
    return not (isinstance(item.type, (TensorType, ScalarType)) and is_complete(item.type))


def _typed(node: Node) -> Any:
    """What replaces the node's outputs, or NotImplemented."""
    op, args = node.op, [_known(value) for value in node.inputs]
    if node.kind in _UNPACKERS and not isinstance(args[0], Value):
        return args[0] if len(args[0]) == len(node.outputs) else NotImplemented
    if node.kind in _CONSTRUCTORS or any(map(_is_open, args)):
        return NotImplemented
    if isinstance(op, ScriptOp) and op.call is not None:
        return NotImplemented if _is_vast(op.call.name, args) else emit_call(op.call, args)
    if not node.op.shape_rule and any(is_complex(value.type) for value in node.inputs):
        if node.kind not in (*_QUESTIONS, *_PICKS):
            return NotImplemented
    if (folded := attempt(lambda: _evaluate(node, args))) is not NotImplemented:
        return folded
    if node.kind in _CONVERSIONS:
        number = ops.item(args[0]) if is_tensor(args[0].type) else args[0]
        return ops.to(number, _CONVERSIONS[node.kind])
    if node.kind in ("aten::item", "aten::ScalarImplicit"):
        return ops.item(args[0])
    if node.kind == "prim::unchecked_cast":
        return args[0]
    if node.kind == "prim::data":
        return ops.detach(args[0])
    if node.kind == "aten::__derive_index":
        return args[1] + args[0] * args[2]
    return NotImplemented if op.shape_rule is None else op(*args, **node.attributes)


def _is_vast(name: str, args: list[Any]) -> bool:
    """Whether a split would list more pieces than are ever rewritten, before it emits one."""
    if name not in _SPLITS or not isinstance(args[1], int):
        return False
    length = args[0].sizes[args[2] if len(args) > 2 else 0]
    pieces = length // max(args[1], 1) if name == "split" else args[1]
    return isinstance(pieces, int) and pieces > MAX_EXPANSION


@frozen
class _Metadata:
    """Stands for a tensor in a question about its sizes, dtype or device."""

    shape: tuple[Size, ...]
    dtype: torch.dtype
    device: torch.device

    def size(self, dim: int) -> Size:
        return self.shape[dim]

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> Size:
        return TensorType(self.shape, self.dtype).numel

    def __len__(self) -> Any:
        return self.shape[0]


_QUESTIONS = ("aten::size", "aten::dim", "aten::numel", "aten::len", "prim::dtype", "prim::device")
_PICKS = ("aten::__getitem__", "prim::TupleIndex", "aten::len")
# Python compares how two sizes are spelled. Sizes that are spelled differently may yet be equal.
_BY_SPELLING = {
    *(("aten::eq", True), ("aten::ne", False), ("aten::__contains__", True)),
    *(("aten::__is__", False), ("aten::__isnot__", True)),
}


def _evaluate(node: Node, args: list[Any]) -> Any:
    """Run now what depends only on sizes and constants. The tracer keeps sizes in 0-d tensors."""
    assert node.op.eager is not None
    first = args[0] if args else None
    if node.kind in _QUESTIONS and isinstance(first, Value):
        first = _Metadata(first.sizes, first.dtype, first.device)
    operands = [_number_in(item) for item in (first, *args[1:])][: len(args)]
    picks = node.kind in _PICKS and isinstance(first, list)
    if any(map(_is_run_time, operands[picks:])):
        return NotImplemented
    if not isinstance(node.op, ScriptOp) and not (
        POINTWISE in node.op.traits or node.op is ops.size
    ):
        return NotImplemented
    if isinstance(node.op, ScriptOp) and _grows(node.kind, operands):
        return NotImplemented
    result = node.op.eager(*operands, **node.attributes)
    if type(result) is bool and _has_symbols(operands) and (node.kind, result) not in _BY_SPELLING:
        return NotImplemented
    if isinstance(result, (list, tuple, str)) and len(result) > MAX_EXPANSION:
        return NotImplemented
    return NotImplemented if isinstance(result, int) and abs(result) >= 2**64 else result


def _grows(kind: str, operands: list[Any]) -> bool:
    """Whether the result's size is one of the operands, as in `[0] * n`."""
    repeats = kind == "aten::mul" and any(isinstance(x, (list, tuple, str)) for x in operands)
    is_large = any(isinstance(x, int) and x > MAX_EXPANSION for x in operands)
    return is_large and (repeats or kind == "aten::__lshift__")


def _number_in(item: Any) -> Any:
    if isinstance(item, Value) and item.node and item.op is CONSTANT and not item.rank:
        return item.node.attributes["value"]
    return item


def _has_symbols(item: Any) -> bool:
    return any(map(_has_symbols, item)) if isinstance(item, (list, tuple)) else type(item) is Expr


def _is_run_time(item: Any) -> bool:
    return any(map(_is_run_time, item)) if isinstance(item, list) else isinstance(item, Value)


def _replacements(node: Node) -> Any:
    """A value for each output, of a type that the declared one allows, or NotImplemented."""
    result = _typed(node)
    if result is NotImplemented:
        return result
    pairs = list(zip(node.outputs, result if node.op.returns_many else [result], strict=True))
    values = [_as_value(item, output.type) for output, item in pairs]
    agrees = Verifier(builder().graph).may_agree
    fits = all(agrees(old.type, new.type) for old, new in zip(node.outputs, values, strict=True))
    return values if fits or node.kind in _RETYPED else NotImplemented


def _as_value(item: Any, kind: Type) -> Value:
    if isinstance(item, (list, tuple)) and any(isinstance(part, Value) for part in item):
        return builder().insert(ops.list_construct, item, [kind]).output
    return builder().value(item)


def _replace(node: Node, values: Sequence[Value]) -> None:
    for output, value in zip(node.outputs, values, strict=True):
        if value.op is not CONSTANT and value.node is not None:
            value.name = value.name or output.name
    node.replace_with(values)


def _propagate_branch(node: Node) -> None:
    condition = If(node).condition.literal
    if not isinstance(condition, Value):
        _propagate(taken := If(node).arm(condition))
        node.replace_with(inline_block(taken, [], node))
        return
    for arm in node.blocks:
        _propagate(arm)
    for output, *arms in zip(node.outputs, *(block.results for block in node.blocks), strict=True):
        if _agree(arms[0].type, arms[1].type) and not is_complete(output.type):
            output.type = _wanting_gradient(arms[0].type)


def _propagate_loop(node: Node) -> None:
    """Try, on a copy, whether every step keeps the types that the carried values start with."""
    trial = Loop(copy_node(node, node, {}))
    for initial, *values in zip(trial.initials, trial.carried, trial.finals, strict=True):
        for value in values:
            if not is_complete(value.type):
                value.type = _wanting_gradient(initial.type)
    _propagate(trial.body)
    pairs = zip(trial.carried, trial.updated, strict=True)
    if all(_agree(old.type, new.type) or not is_complete(old.type) for old, new in pairs):
        node.replace_with(trial.node.outputs)
    else:
        trial.node.erase()


def _wanting_gradient(kind: Type) -> Type:
    """The safe guess, until `requires_grad` is propagated."""
    return kind.with_requires_grad(True) if isinstance(kind, TensorType) else kind


def _agree(left: Type, right: Type) -> bool:
    return is_complete(left) and _wanting_gradient(left) == _wanting_gradient(right)
