"""`f` and `df` as one node of torch's autograd graph.

A small function spends most of its time here, so every choice is made once, ahead of the calls.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from autodiff.autograd.anomaly import report_first_nan
from autodiff.autograd.batched import is_batched, run_row_by_row
from autodiff.autograd.dependent_outputs import reference_to, refuse_as_grad_inputs, refuse_hooks
from autodiff.autograd.flat_node import (
    can_be_flat,
    flat_apply,
    function_class,
    unwrapped_apply,
)
from autodiff.autograd.transformed import TransformedGraph, can_be_transformed
from autodiff.backends.compile import Executable, interpreted
from autodiff.backends.diagnostics import Diagnostics, is_fault
from autodiff.backends.interpreter import Interpreter
from autodiff.collector import collector_paused
from autodiff.gradients.split import Part, Split
from autodiff.ir import ops, torch_private
from autodiff.ir.graph import Graph
from autodiff.ir.torch_private import (
    has_storage,
    is_any_autocast_enabled,
    is_zero_tensor,
    set_grad_enabled,
)
from autodiff.ir.types import TensorType
from autodiff.passes.stages import optimize

Run: TypeAlias = Callable[..., Sequence[Any]]
Picker: TypeAlias = Callable[[Sequence[Any]], Sequence[Any]]

_REMEDY = "its backward runs in the interpreter"
_grad_enabled, _anomaly_enabled = torch.is_grad_enabled, torch.is_anomaly_enabled


def _picker(positions: Sequence[int]) -> Picker:
    """Takes the items at these positions out of a tuple, as a tuple."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def _without_autocast(run: Run, *inputs: Any) -> Sequence[Any]:
    """A graph's casts are spelled out in it."""
    with torch_private.autocast_disabled():
        return run(*inputs)


def without_autograd(run: Run) -> Run:
    def call(*inputs: Any) -> Sequence[Any]:
        if is_any_autocast_enabled():
            return _without_autocast(call, *inputs)
        if not _grad_enabled():
            return run(*inputs)
        try:
            set_grad_enabled(False)
            return run(*inputs)
        finally:
            set_grad_enabled(True)

    return call


def record(f: Run, nodes: Sequence[AutogradNode], real_outputs: int, plain: Run) -> Run:
    """Runs `f` and attaches its outputs to the nodes; with gradients disabled, runs `plain`."""
    first, *others = nodes
    pick_edges, name = first.pick_edges, first.name
    feeds = [
        (_picker(node.part.feeding), _picker(node.part.outputs))
        for node in nodes
        if node.part.feeding
    ]

    def attach(*inputs: Any) -> Sequence[Any]:
        # The first node runs `f`, and leaves the inputs and outputs in this list.
        call: list[Any] = [first, f, inputs]
        _apply(call, *pick_edges(inputs))
        values = call[2]
        for node in others:
            _apply([node, None, values], *node.pick_edges(inputs))
        return values[len(inputs) :]

    is_flat = not others and can_be_flat(first)
    apply = flat_apply(first, f, GeneralFunction.backward) if is_flat else attach

    def run(*inputs: Any) -> Sequence[Any]:
        if not _grad_enabled():
            return plain(*inputs)
        if is_any_autocast_enabled():
            return _without_autocast(run, *inputs)
        outputs = apply(*inputs)[:real_outputs]
        for pick_feeding, pick_all in feeds:
            refuse_as_grad_inputs(name, pick_feeding(outputs), pick_all(outputs))
        return outputs

    return run


class AutogradNode:
    """One part of a split graph: what its node saves, and a `df` for each kind of backward."""

    def __init__(
        self, split: Split, diagnostics: Diagnostics, compile_df: Callable[[Graph], Run], part: Part
    ) -> None:
        self.split, self.part, self.name = split, part, diagnostics.label
        self.diagnostics, self.compile_df = diagnostics, compile_df
        self.backwards: dict[Any, CompiledBackward] = {}
        offset = len(split.f.inputs)
        captured = [*part.captured_inputs, *(offset + at for at in part.captured_outputs)]
        is_tensor = [isinstance(kind, TensorType) for kind in split.captured_types(part)]
        tensors = [slot for slot, tensor in zip(captured, is_tensor, strict=True) if tensor]
        numbers = [slot for slot, tensor in zip(captured, is_tensor, strict=True) if not tensor]
        stored = {slot: at for at, slot in enumerate([*tensors, *numbers])}
        self.captured_order = [stored[slot] for slot in captured]
        self.pick_edges = _picker(part.inputs)
        self.pick_outputs = _picker([offset + at for at in part.vjps])
        self.pick_tensors = _picker(tensors)
        self.is_repeatable = split.is_repeatable and not tensors
        self.pick_numbers = _picker(numbers) if numbers else None

        flagged = [at for at in part.outputs if at in split.flags]
        self.flags = [(offset + at, offset + split.flags[at]) for at in flagged]
        self.feeding = [(part.outputs.index(at), offset + at) for at in part.feeding]
        # A tensor has one history, so a node that shares one with another gets an alias.
        self.aliased = [offset + at for at in part.temporaries if at in split.shared]
        self.is_plain = not (self.flags or self.feeding or self.aliased)

    def prepare(self, ctx: Any, values: Sequence[Any]) -> Sequence[Any]:
        """The part of forward that few nodes need."""
        if self.feeding:
            ctx.feeding = [(at, reference_to(values[slot])) for at, slot in self.feeding]
        if self.flags:
            constant = [values[slot] for slot, flag in self.flags if not values[flag]]
            ctx.mark_non_differentiable(*(tensor for tensor in constant if tensor is not None))
        if self.aliased:
            values = list(values)
            for slot in self.aliased:
                values[slot] = values[slot].detach()
        return tuple(values)

    def backward_for(
        self, missing: tuple[bool, ...], wanted: tuple[int, ...] | None = None
    ) -> CompiledBackward:
        key = missing if wanted is None else (missing, wanted)
        if key not in self.backwards:
            with collector_paused():
                self.backwards[key] = CompiledBackward(self, missing, wanted)
        return self.backwards[key]


class CompiledBackward:
    """`df` for one set of defined vjps, and how the node's gradients pass in and out of it.

    Forward has run by now, so eager cannot take over after a fault. The interpreter does, on `df`
    as it was before any pass. `is_settled` once `run` no longer watches for one.
    """

    def __init__(
        self, node: AutogradNode, missing: Sequence[bool], wanted: Collection[int] | None
    ) -> None:
        part, self._compile_df, self._diagnostics = node.part, node.compile_df, node.diagnostics
        self.defined = [at for at, absent in enumerate(missing) if not absent]
        vjps = [part.vjps[at] for at in self.defined]
        self._derive = functools.partial(node.split.backward, part, vjps, wanted)
        try:
            self.df, self.inputs = self._derive()
        except NotImplementedError:
            raise
        except Exception as error:
            node.diagnostics.fatal_fault("deriving its backward", error)
        self.is_settled = False
        self.executable: Executable | None = None
        self.run: Run = self._first_run
        try:
            optimize(self.df)
            executable = self.executable = Executable(
                self.df, None, node.diagnostics.piece("backward")
            )
            self.graph, self._compiled = executable.graph, executable.run
        except Exception as error:
            self._give_up("compiling its backward", error)
        self.pick_arguments = _picker(
            [*self.defined, *(len(missing) + at for at in node.captured_order)]
        )
        returned = {at: position for position, at in enumerate(self.inputs)}
        self.pick_gradients = _picker(
            [len(returned), *(returned.get(at, len(returned)) for at in part.inputs)]
        )
        self._differentiable: dict[tuple[bool, ...], Run] = {}

    @functools.cached_property
    def _interpreter(self) -> Interpreter:
        return Interpreter(self.df)

    @functools.cached_property
    def _transformed(self) -> Run | None:
        return TransformedGraph(self.df, self._compile_df) if can_be_transformed(self.df) else None

    def _give_up(self, activity: str, error: Exception) -> None:
        self._diagnostics.fault(activity, error, _REMEDY)
        self.graph = self.df = self._derive().df
        self.run = interpreted(self.df, [None] * len(self.df.outputs), {})
        self.is_settled = True

    def _first_run(self, *arguments: Any) -> Sequence[Any]:
        try:
            results = self._compiled(*arguments)
        except Exception as error:
            if not is_fault(error):
                raise
            self._give_up("running its backward", error)
            return self.run(*arguments)
        self.run, self.is_settled = self._compiled, True
        return results

    def run_carefully(self, *arguments: Any) -> Sequence[Any]:
        """For second derivatives, anomaly mode, and gradients that kernels cannot read."""
        count = len(self.defined)
        if any(map(is_batched, arguments[:count])):
            if self._transformed is not None:
                return self._transformed(*arguments)
            return run_row_by_row(self.run_carefully, arguments[:count], arguments[count:])
        grads = [_densified(grad) for grad in arguments[:count]]
        arguments = *grads, *arguments[count:]
        with torch_private.autocast_disabled():
            if not all(map(_is_in_memory, grads)):
                return self._interpreter(*arguments)
            results = (self._run_recording if _grad_enabled() else self.run)(*arguments)
            if _anomaly_enabled() and torch.is_anomaly_check_nan_enabled():
                report_first_nan(self.df, count, arguments, results)
        return results

    def _run_recording(self, *arguments: Any) -> Sequence[Any]:
        try:
            return self._recording(arguments)(*arguments)
        except Exception as error:
            if not is_fault(error) or isinstance(error, NotImplementedError):
                raise
            activity = "compiling its second derivative"
            # Torch's autograd follows the interpreter, but would not see a gradient's own rule.
            if any(node.op is ops.custom_gradient for node in self.df.walk()):
                self._diagnostics.fatal_fault(activity, error)
            results = self._interpreter(*arguments)  # If the user's hook raised, it does so again.
            self._diagnostics.fault(activity, error, _REMEDY)
        self._differentiable[_requiring_grad(arguments)] = self._interpreter
        return results

    def _recording(self, arguments: Sequence[Any]) -> Run:
        wanted = _requiring_grad(arguments)
        if wanted not in self._differentiable:
            df = self.df.copy()
            for value, requires_grad in zip(df.inputs, wanted, strict=True):
                if isinstance(value.type, TensorType):
                    value.type = value.type.with_requires_grad(requires_grad)
            self._differentiable[wanted] = self._compile_df(df)
        return self._differentiable[wanted]


def _requiring_grad(items: Sequence[Any]) -> tuple[bool, ...]:
    return tuple(isinstance(item, Tensor) and item.requires_grad for item in items)


def _is_in_memory(grad: Tensor) -> bool:
    return type(grad) in (Tensor, torch.nn.Parameter) and has_storage(grad)


def _densified(grad: Tensor) -> Tensor:
    if grad.layout is not torch.strided:
        return grad.to_dense()
    return grad.clone() if is_zero_tensor(grad) else grad.resolve_neg()


class GeneralFunction:
    """Both directions of a node that cannot be flat."""

    @staticmethod
    def forward(ctx: Any, call: list[Any], *edges: Tensor) -> Sequence[Any]:
        node, f, values = call
        if f is not None:
            values = call[2] = (*values, *f(*values))
        if not node.is_plain:
            values = node.prepare(ctx, values)
        ctx.node = node
        ctx.materialize_grads = False
        ctx.to_save = saved = node.pick_tensors(values)
        if not torch_private.UNPACKS_ONE_SAVED:
            ctx.versions = _versions_of(saved)
        if node.pick_numbers is not None:
            ctx.numbers = node.pick_numbers(values)
        return node.pick_outputs(values)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Sequence[Any]:
        node = ctx.node
        careful = _grad_enabled() or is_any_autocast_enabled() or _anomaly_enabled()
        missing = []
        for grad in grads:
            missing.append(grad is None)
            if grad is not None and (
                type(grad) is not Tensor
                or not has_storage(grad)
                or is_zero_tensor(grad)
                or grad.is_neg()
            ):
                careful = True
        key = tuple(missing)
        compiled = node.backwards.get(key)
        if compiled is None:
            if all(key):
                return (None,) * (len(node.part.inputs) + 1)
            compiled = node.backward_for(key)
        if node.feeding:
            refuse_hooks(ctx, key)
        try:
            saved = ctx.saved_tensors
        except RuntimeError as error:
            compiled, saved = _what_is_still_needed(ctx, key, error)
        run = compiled.run_carefully if careful else compiled.run
        results = run(*compiled.pick_arguments((*grads, *saved, *ctx.numbers)))
        return compiled.pick_gradients((*results, None))


def _what_is_still_needed(
    ctx: Any, missing: tuple[bool, ...], error: RuntimeError
) -> tuple[CompiledBackward, list[Tensor]]:
    """A saved tensor has changed. As in eager, that matters only if this backward reads it."""
    node, part = ctx.node, ctx.node.part
    if node.is_repeatable:  # An earlier backward has freed the saved tensors, but there were none.
        return node.backward_for(missing), []
    if _grad_enabled():
        raise error
    saved = torch_private.raw_saved_tensors(ctx)  # It raises if a backward has freed them.
    given = part.inputs
    if len(given) < len(ctx.next_functions):  # A flat node has an edge for every tensor input.
        given = [at for at, x in enumerate(node.split.f.inputs) if isinstance(x.type, TensorType)]
    edges = zip(given, ctx.next_functions, strict=True)
    compiled = node.backward_for(missing, tuple(at for at, (edge, _) in edges if _is_wanted(edge)))
    outputs = [*(None for _ in part.captured_inputs), *part.captured_outputs]
    parameters = compiled.df.inputs[len(compiled.defined) :]
    for at, output, parameter in zip(node.captured_order, outputs, parameters, strict=True):
        if at < len(saved) and parameter.uses:
            if output is None and torch_private.UNPACKS_ONE_SAVED:
                saved[at].unpack()  # Checks the version.
            elif output is None:
                if _versions_of([saved[at].data]) != [ctx.versions[at]]:
                    raise error
            elif output < node.split.real_outputs and torch_private.version_of(saved[at].data):
                raise error
    if any(item.unpack_hook is not None for item in saved):
        raise error
    return compiled, [item.data for item in saved]


def _is_wanted(edge: Any) -> bool:
    try:
        return edge is not None and torch_private.will_engine_execute(edge)
    except RuntimeError:  # It refuses to answer for a leaf that `autograd.grad` asked for.
        return True


_apply = unwrapped_apply(function_class(GeneralFunction.forward), GeneralFunction.backward)


def _versions_of(saved: Iterable[Any]) -> list[int | None]:
    """None for what has no version. Torch itself refuses to save an inference tensor."""
    return [
        torch_private.version_of(x)
        if isinstance(x, torch.Tensor) and not x.is_inference()
        else None
        for x in saved
    ]
