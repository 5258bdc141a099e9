"""Which op a node of text means: a core op where one fits, and otherwise TorchScript's."""

import difflib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from autodiff.ir import ops, torch_private
from autodiff.ir.errors import RunError
from autodiff.ir.graph import Graph, Value
from autodiff.ir.ops.registry import BY_KIND, CONSTANT, NO_DEFAULT, RETURN, Op, Parameter, Role
from autodiff.ir.ops.script import ScriptOp, is_complex, mutates, script_op
from autodiff.ir.reader.builtins import GIVING_FLOATS, LIST_CHANGES, ON_ANYTHING, ON_NUMBERS
from autodiff.ir.reader.torch_calls import (
    accepts,
    aten_op,
    functional_op,
    interpreters_op,
    overloads,
)
from autodiff.ir.types import FLOAT, NONE, AnyTensorType, ListType, NamedType, Type, is_tensor

# On numbers, TorchScript's result has another type than ours.
_TO_INTEGERS = ("aten::floor", "aten::ceil")
RETYPING = (*_TO_INTEGERS, "aten::fmod", "aten::pow", "aten::round")


class NoSuchOpError(LookupError):
    """No op has this kind, or none of this kind takes these types."""


def resolve(kind: str, inputs: Sequence[Value], outputs: Sequence[Type | None]) -> Op:
    """An output's type is None where the text gives none."""
    core = BY_KIND.get(kind)
    if core is not None and core is not RETURN and _takes(core, inputs):
        if _may_differ(core, inputs, outputs):
            return script_meaning(kind, inputs, outputs) or core
        return core
    if script := script_meaning(kind, inputs, outputs):
        return script
    raise NoSuchOpError(_explain(kind, core, inputs, outputs))


def _takes(op: Op, inputs: Sequence[Value]) -> bool:
    extra = len(inputs) - len(op.parameters)
    parameters = [*op.parameters, *op.parameters[-1:] * (extra if op.variadic else 0)]
    left_out = parameters[len(inputs) : len(parameters) - op.variadic]
    return (
        len(inputs) <= len(parameters)
        and all(parameter.default is not NO_DEFAULT for parameter in left_out)
        and all(
            accepts(parameter.kind.removesuffix("..."), value.type)
            or (value.type == NONE and (parameter.default is None or _is_ours(op)))
            for parameter, value in zip(parameters, inputs, strict=False)
        )
    )


def _is_ours(op: Op) -> bool:
    return not op.kind.startswith("aten::")


def _may_differ(op: Op, inputs: Sequence[Value], outputs: Sequence[Type | None]) -> bool:
    """Whether TorchScript's op of this kind may mean something that the core op does not."""
    types = [value.type for value in inputs]
    if _is_ours(op):
        return False
    if NamedType("Scalar") in outputs or any(map(is_complex, types)):
        return True
    if op.kind in RETYPING and not any(map(is_tensor, types)):
        if op.kind in _TO_INTEGERS:
            return not list(outputs) == types == [FLOAT]
        return not {*outputs} <= {None, *types}
    if op is ops.scatter_extreme and inputs[4].literal not in ("amax", "amin"):
        return True
    is_open = any(isinstance(kind, AnyTensorType) for kind in (*types, *outputs))
    pairs = zip(op.parameters, inputs, strict=False)
    return not all(_is_plain(p, value, is_open) for p, value in pairs if p.role)


def _is_plain(parameter: Parameter, value: Value, is_open: bool) -> bool:
    """Core ops take constant sizes, and positions that count from the front."""
    item = value.literal
    if item is not value:
        parts = item if isinstance(item, tuple) else (item,)
        is_negative = any(isinstance(part, int) and part < 0 for part in parts)
        return not is_negative and (bool(parts) or parameter.role is not Role.DIM)
    if parameter.role in (Role.INDEX, Role.INDICES):
        return not is_open and not isinstance(value.op, ScriptOp)
    return value.op is ops.size


def script_meaning(
    kind: str, inputs: Sequence[Value], outputs: Sequence[Type | None]
) -> ScriptOp | None:
    if kind == "prim::CallFunction":
        return functional_op(kind, inputs) if len(outputs) == 1 else None
    if kind in LIST_CHANGES and inputs and is_container(inputs[0].type):
        return _builtin(kind, LIST_CHANGES[kind], inputs, outputs, writes=True)
    if kind in ON_ANYTHING:
        return _builtin(kind, ON_ANYTHING[kind], inputs, outputs)
    if kind.startswith("aten::") and (op := aten_op(kind, inputs, outputs)):
        return op
    if len(outputs) == 1 and (op := interpreters_op(kind, inputs)):
        return op
    if kind in ON_NUMBERS and not any(is_tensor(value.type) for value in inputs):
        table = GIVING_FLOATS if kind in GIVING_FLOATS and FLOAT in outputs else ON_NUMBERS
        return _builtin(kind, table[kind], inputs, outputs)
    if kind == "prim::abs":
        return aten_op("aten::abs", inputs, outputs)
    return None


def is_container(kind: Type) -> bool:
    return isinstance(kind, ListType) or str(kind).startswith("Dict(")


def unrunnable(kind: str, problem: str) -> ScriptOp:
    """Stands for an op that is not known, in an arm of a branch: the arm may never be taken."""

    def fail(*inputs: Any) -> NoReturn:
        raise RunError(problem)

    return script_op(kind, fail, returns_many=True, pure=False)


def _builtin(
    kind: str,
    function: Callable[..., Any],
    inputs: Sequence[Value],
    outputs: Sequence[Type | None],
    writes: bool = False,
) -> ScriptOp | None:
    try:
        inspect.signature(function).bind(*inputs)
    except TypeError:
        return None
    except ValueError:  # It has no signature to check.
        pass
    unpacks = kind == "prim::TupleUnpack" or (kind == "aten::divmod" and len(outputs) == 2)
    if len(outputs) > 1 and not unpacks:
        return None
    pure = bool(outputs) and not writes
    return script_op(kind, function, unpacks or not outputs, pure, mutates=writes)


def _explain(
    kind: str, core: Op | None, inputs: Sequence[Value], outputs: Sequence[Type | None]
) -> str:
    if kind == "prim::CallFunction":
        return "the text lacks the body of the function called here: print `inlined_graph` instead"
    given = f"{kind} cannot take ({', '.join(str(value.type) for value in inputs)})"
    if core is not None and core is not RETURN:
        return f"{given}: it takes ({', '.join(f'{p.kind} {p.name}' for p in core.parameters)})"
    builtins = [*LIST_CHANGES, *ON_ANYTHING, *ON_NUMBERS]
    schemas = [
        str(torch_private.schema_of(each)) for each in overloads(kind.removeprefix("aten::"))
    ]
    if kind in builtins or (schemas and kind.startswith("aten::")):
        given += f" and give ({', '.join(str(each or 'a value') for each in outputs)})"
        return f"{given}: torch has {'; '.join(schemas[:3])}" if schemas else given
    close = difflib.get_close_matches(kind[:60], [*BY_KIND, *builtins], n=1, cutoff=0.85)
    hint = f"; did you mean {close[0]}?" if close and close[0] != kind else ""
    return f"{kind[:60]} is not an op that IR text may use{hint}"


def pin_order(graph: Graph) -> None:
    """Where anything is written in place, no node is pure: none may be moved, merged or dropped."""
    for node in graph.walk() if mutates(graph) else ():
        if isinstance(node.op, ScriptOp):
            node.op.traits = frozenset()
        elif node.op is not CONSTANT and not node.blocks and node.subgraph is None:
            node.op = _pinned(node.op)


@functools.cache
def _pinned(op: Op) -> ScriptOp:
    eager = ON_ANYTHING[op.kind] if op is ops.size else op.eager  # Its list may be changed.
    return script_op(op.kind, eager, op.returns_many, pure=False, core=op)
