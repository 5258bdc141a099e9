"""`run`: a graph on real inputs, in the interpreter."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from autodiff.backends.interpreter import Environment, Interpreter
from autodiff.gradients.inline import backpropagate
from autodiff.inspection.labels import type_label
from autodiff.ir import ops
from autodiff.ir.builder import Builder
from autodiff.ir.errors import RunError, ShapeError
from autodiff.ir.graph import Graph, Node, Value
from autodiff.ir.ops.gradients import ITEM_ROLES, role_of
from autodiff.ir.ops.registry import CONSTANT, Op
from autodiff.ir.ops.rules import same_device
from autodiff.ir.ops.script import script_op
from autodiff.ir.sizes import Expr, Symbol, symbols_of
from autodiff.ir.symbols import bound_by, symbols_defined
from autodiff.ir.trees import leaves_of
from autodiff.ir.types import ListType, ScalarType, TensorType, Type, is_tensor, sizes_in, type_of
from autodiff.script.untyped import LOWERED

_BY_FORMULA = (ops.among_ties, ops.flat_in, ops.floor_divide)
_NUMBERS: dict[torch.dtype, tuple[type, ...]] = {
    torch.bool: (bool,),
    torch.int64: (int,),
    torch.float64: (float, int),
    torch.complex128: (complex, float, int),
}


def run(graph: Graph, *inputs: Any) -> tuple[Any, ...]:
    """Run `graph` one op at a time, on the inputs' device, and return its outputs.

    None stands for an undefined gradient, among the inputs as among the outputs.
    """
    if not isinstance(graph, Graph):
        raise TypeError(f"run takes a Graph, not {type(graph).__name__}: use parse, .f or .df")
    check_arguments(graph, inputs)
    _check_devices(graph.inputs, inputs)
    _check_sizes(graph.inputs, inputs)
    items = [converted(item, value.type) for value, item in zip(graph.inputs, inputs, strict=True)]
    if not (torch.is_grad_enabled() and any(map(_needs_gradient, leaves_of(items)))):
        return _apart_from_constants(graph, Interpreter(graph)(*items))
    for at, item in enumerate(items):
        if graph.stops_gradients and (reason := why_no_gradient(graph, at, item)):
            items[at] = _refusing_backward(item.view_as(item), reason)
    outputs = _apart_from_constants(graph, Interpreter(_for_autograd(graph))(*items))
    if kind := hidden_gradient(graph):
        reason = f"`run` gives {kind} no gradient: use `jit(graph)` or `differentiate`"
        for y in filter(_needs_gradient, outputs):
            if all(y is not x for x in inputs):
                _refusing_backward(y, reason)
    return outputs


def _needs_gradient(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.requires_grad


def why_no_gradient(graph: Graph, at: int, item: Any) -> str | None:
    """Why this input's gradient would be wrong: the graph may lack a `detach` or a `backward`."""
    value = graph.inputs[at]
    if not (_needs_gradient(item) and value.uses):
        return None
    if not graph.differentiable:
        return f"input {at} requires a gradient, but {LOWERED}"
    if graph.fixes_requires_grad and is_tensor(value.type) and not value.type.requires_grad:
        return (
            f"input {at} requires a gradient, but the graph was made for {value.type}: "
            "detach it, or trace with a tensor that requires one"
        )
    return None


def _refusing_backward(tensor: torch.Tensor, reason: str) -> torch.Tensor:
    def refuse(_: Any) -> None:
        raise RunError(reason)

    tensor.register_hook(refuse)
    return tensor


def _for_autograd(graph: Graph) -> Graph:
    """The graph, with our formulas for the ops whose eager function shows torch no gradient."""
    if not any(_core(node) in _BY_FORMULA for node in graph.walk()):
        return graph
    graph = graph.copy()
    for node in graph.walk():
        if (op := _core(node)) in _BY_FORMULA:
            node.op = script_op(op.kind, functools.partial(_by_formula, op), False, pure=False)
    return graph


def _core(node: Node) -> Op:
    return getattr(node.op, "core", None) or node.op


def _by_formula(op: Any, *args: Any) -> Any:
    return _WithFormula.apply(op, *args) if any(map(_needs_gradient, args)) else op.eager(*args)


class _WithFormula(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Any, *args: Any) -> torch.Tensor:
        ctx.op, ctx.numbers = op, [None if torch.is_tensor(x) else x for x in args]
        ctx.save_for_backward(*(x if torch.is_tensor(x) else None for x in args))
        return op.eager(*args).clone()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
        args = [n if x is None else x for x, n in zip(ctx.saved_tensors, ctx.numbers, strict=True)]
        graph = Graph()
        vjp, *values = (graph.block.add_parameter(type_of(x)) for x in (grad, *args))
        wanted = [value for value in values if value.type.requires_grad]
        with Builder(graph.block) as here:
            found = backpropagate([ctx.op(*values)], [vjp], wanted)
            grads = dict(zip(wanted, found, strict=True))
            graph.block.set_results(here.value(grads.get(value)) for value in values)
        return None, *Interpreter(_for_autograd(graph))(grad, *args)


def _apart_from_constants(graph: Graph, outputs: Sequence[Any]) -> tuple[Any, ...]:
    """The caller may change an output, which must leave the graph as it is."""

    def memory(item: Any) -> Any:
        is_dense = isinstance(item, torch.Tensor) and item.layout == torch.strided
        return item.untyped_storage() if is_dense else None

    constants = (node.attributes["value"] for node in graph.walk() if node.op is CONSTANT)
    held = [storage for storage in map(memory, constants) if storage is not None]
    return tuple(y.clone() if held and memory(y) in held else y for y in outputs)


def hidden_gradient(graph: Graph) -> str | None:
    """The kind of a node whose gradient torch's autograd cannot see in the interpreter."""
    hidden = (ops.custom_gradient, ops.deferred)
    nodes = (node for node in graph.walk() if role_of(node) not in ITEM_ROLES)
    return next((node.kind for node in nodes if node.op in hidden), None)


def check_arguments(graph: Graph, inputs: Sequence[Any]) -> None:
    if len(inputs) != len(graph.inputs):
        listed = ", ".join(map(_describe, range(len(graph.inputs)), graph.inputs))
        raise TypeError(
            f"wrong number of inputs: the graph takes {len(graph.inputs)}, but got {len(inputs)}. "
            f"It takes {listed or 'none'}"
        )
    for at, (value, item) in enumerate(zip(graph.inputs, inputs, strict=True)):
        if not _is_instance(item, value.type):
            raise TypeError(
                f"the graph takes {_describe(at, value)}, but got {type(item).__name__}"
            )
    _check_symbols(graph)


def _describe(at: int, value: Value) -> str:
    return f"input {at}{f' (%{value.name})' if value.name else ''} as {type_label(value.type)}"


def _is_instance(item: Any, kind: Type) -> bool:
    if item is None:
        return True
    if isinstance(kind, ScalarType):
        return isinstance(item, _NUMBERS[kind.dtype])
    if isinstance(kind, ListType):
        return isinstance(item, (list, tuple)) and all(_is_instance(x, kind.element) for x in item)
    return isinstance(item, torch.Tensor) or not is_tensor(kind)


def converted(item: Any, kind: Type) -> Any:
    if isinstance(kind, ScalarType) and item is not None:
        return _NUMBERS[kind.dtype][0](item)
    return item


def _check_symbols(graph: Graph) -> None:
    unbound = {symbol for node in graph.nodes for symbol in _needed(node)}
    unbound.difference_update(bound_by(graph.inputs), *map(symbols_defined, graph.walk()))
    if unbound:
        raise ShapeError(f"no input's type gives the size {min(map(str, unbound))} a value")


def _needed(node: Node) -> frozenset[Symbol]:
    item = node.attributes["value"] if node.op is CONSTANT and node.output.uses else ()
    parts = item if isinstance(item, tuple) else (item,)
    return symbols_of(*(part for part in parts if isinstance(part, Expr)))


def _check_devices(values: Sequence[Value], inputs: Sequence[Any]) -> None:
    """Inputs that the graph has on one device may be on any, so long as it is one."""
    groups: dict[torch.device, list[Any]] = {}
    for value, item in zip(values, inputs, strict=True):
        if isinstance(value.type, TensorType) and item is not None:
            groups.setdefault(value.device, []).append(type_of(item))
    for types in groups.values():
        same_device(*types, cpu_scalars=True)


def _check_sizes(values: Sequence[Value], inputs: Sequence[Any]) -> None:
    frame = Environment({})
    frame.bind(values, inputs)
    for at, (value, item) in enumerate(zip(values, inputs, strict=True)):
        if item is None or not isinstance(value.type, (TensorType, ScalarType)):
            continue
        declared = [frame.size(size) for size in sizes_in(value.type)]
        given, actual, fits = str(item), [item], True
        if isinstance(item, torch.Tensor):
            given, actual = type_label(type_of(item)), list(item.shape)
            fits = item.dtype == value.dtype and item.dim() == value.rank
        pairs = zip(declared, actual, strict=False)
        if not fits or any(isinstance(size, int) and size != length for size, length in pairs):
            symbols = ", ".join(f"{symbol} is {size}" for symbol, size in frame.symbols.items())
            raise ShapeError(
                f"the dtype or sizes are wrong: the graph takes {_describe(at, value)}, "
                f"but got {given}{f' ({symbols})' if symbols else ''}"
            )
