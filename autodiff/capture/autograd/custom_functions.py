"""Custom `autograd.Function`s: their own forward and backward become part of the graph."""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from attrs import frozen

from autodiff.capture.autograd import forward_mode
from autodiff.capture.autograd.derivatives import (
    Derivative,
    Gradients,
    describe,
    during_backward,
    zeros_of,
)
from autodiff.capture.memory.storage import Storage, View, allocate, stop_gradient
from autodiff.capture.memory.writes import rebind
from autodiff.capture.tensors.arguments import leaves_of
from autodiff.capture.tensors.host import Unsupported
from autodiff.capture.tensors.proxy import Proxy
from autodiff.ir import ops, torch_private
from autodiff.ir.builder import Builder, build_block, builder
from autodiff.ir.graph import Block, Value
from autodiff.ir.types import TensorType, is_differentiable

if TYPE_CHECKING:
    from autodiff.capture.tensors.tracer import Tracer

_DEEPEST_BACKWARD = 3  # A backward may apply its own function, whose backward does the same.


def is_native_apply(callee: Any) -> bool:
    """Whether this is some function's `apply`, bound before capture began, from torch 2.14 on."""
    if not inspect.isbuiltin(callee) or callee.__name__ != "apply":
        return False
    return isinstance(callee.__self__, type) and issubclass(
        callee.__self__, torch_private.FunctionBase
    )


def is_apply(callee: Any) -> bool:
    """Whether this is torch's Python wrapper of `apply`, or what stands for the native one."""
    is_bound = isinstance(callee, functools.partial) and callee.func is capture_apply
    return callee is torch_private.APPLY_WRAPPER or is_bound


def capture_apply(tracer: Tracer, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch_private.is_setup_context_defined(cls.setup_context):
        bound = inspect.signature(cls.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        args, kwargs = bound.args, bound.kwargs
    # The caller's own containers stay as they are, since `ctx` may hand them to `backward`.
    args = tuple(arg if tracer.host.source_of(arg) else tracer.host.expose(arg) for arg in args)
    with tracer.working():
        if kwargs:
            raise Unsupported(f"{cls.__name__}.apply is given keyword arguments")
        tracer.graph.stops_gradients = True
        return _Application(tracer, cls, args).capture()


def intercepted(current_tracer: Callable[[], Tracer | None]) -> Any:
    """No mode sees `Function.apply`, so the native method behind it is replaced for a while."""

    def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        tracer = current_tracer()
        if tracer is None or not torch_private.is_torch_function_enabled():
            return torch_private.native_apply(cls)(*args, **kwargs)
        return capture_apply(tracer, cls, *args, **kwargs)

    return torch_private.apply_replaced(apply)


class Context:
    """The `ctx` of a captured function."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()
        self.saved_for_forward: tuple[Any, ...] = ()
        self.dirty_tensors: tuple[Any, ...] = ()
        self.non_differentiable: tuple[Any, ...] = ()
        self.materializes_grads = True

    @property
    def saved_variables(self) -> tuple[Any, ...]:
        """The older name."""
        return self.saved_tensors

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    def mark_dirty(self, *tensors: Any) -> None:
        self.dirty_tensors = tensors

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self.non_differentiable = tensors

    def save_for_forward(self, *tensors: Any) -> None:
        self.saved_for_forward = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self.materializes_grads = value

    @staticmethod
    def holding(attributes: dict[str, Any]) -> Context:
        context = Context(())
        vars(context).update(attributes)
        return context


def _among(item: Any, items: Sequence[Any]) -> bool:
    return any(item is other for other in items)


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _with_history(view: View, value: Value) -> View:
    """The same memory, in `value`'s place in the tape."""
    return Storage(value, value.type, view.layout, origin=view).whole


def _is_once_differentiable(function: Any) -> bool:
    code = getattr(function, "__code__", None)
    return code is not None and "once_differentiable" in code.co_qualname


class _Application:
    """One call of `apply`."""

    def __init__(self, tracer: Tracer, cls: Any, args: tuple[Any, ...]) -> None:
        self.tracer, self.cls, self.args = tracer, cls, args
        self.needs = tuple(
            isinstance(arg, torch.Tensor) and tracer.type_of(arg).requires_grad for arg in args
        )
        self.context = Context(self.needs)
        self.taped = [tracer.view_of(arg).read() for arg in itertools.compress(args, self.needs)]
        if not torch.is_grad_enabled():
            self.taped = list(map(ops.no_grad, self.taped)) if forward_mode.is_on() else []
        self.outputs: list[torch.Tensor] = []  # Those that are differentiable.
        self.made: list[tuple[Proxy, View]] = []  # Those that it made or changed, as it left them.
        self.results: tuple[Any, ...] = ()
        # `torch.compile` makes these to run its graphs, which read no Python state.
        self.is_generated = torch_private.is_generated_function(cls)
        overrides_vjp = cls.vjp is not torch.autograd.Function.vjp
        self.backward = self._method("vjp" if overrides_vjp else "backward")

    def _method(self, name: str) -> Any:
        """It may be replaced between calls, as `backward` is for guided backpropagation."""
        return (getattr if self.is_generated else self.tracer.host.attribute)(self.cls, name)

    def _forward(self) -> Any:
        call, cls = operator.call if self.is_generated else self.tracer.host.call, self.cls
        with torch.no_grad(), forward_mode.switched(False), self.tracer.resumed():
            if not torch_private.is_setup_context_defined(cls.setup_context):
                return call(self._method("forward"), self.context, *self.args)
            result = call(self._method("forward"), *self.args)
            call(self._method("setup_context"), self.context, self.args, result)
            return result

    def _told_apart(self, results: tuple[Any, ...]) -> tuple[Any, ...]:
        """An input that is returned twice comes out as two views, each with its own gradient."""
        apart: list[Any] = []
        for x in results:
            is_repeat = isinstance(x, torch.Tensor) and _among(x, apart)
            is_marked = _among(x, self.context.non_differentiable)
            if is_repeat and self._is_passed_through(x) and not is_marked:
                with torch.no_grad(), self.tracer.resumed():
                    x = x.view_as(x)
            apart.append(x)
        return tuple(apart)

    def capture(self) -> Any:
        tracer, result = self.tracer, self._forward()
        self.results = self._told_apart(_as_tuple(result))
        tensors = {id(x): x for x in self.results if isinstance(x, torch.Tensor)}.values()
        self.outputs = [
            x
            for x in tensors
            if is_differentiable(tracer.type_of(x).dtype)
            and not _among(x, self.context.non_differentiable)
        ]
        wrapped = {
            id(x): Proxy.of(tracer.view_of(x).detached())
            for x in tensors
            if tracer.type_of(x).requires_grad and not _among(x, self.context.dirty_tensors)
        }
        if self.taped and self.outputs:
            values = [stop_gradient(tracer.view_of(x).read()) for x in self.outputs]
            types = [value.type.with_requires_grad(True) for value in values]
            self.made = [
                (x, tracer.view_of(x))
                for x in self.outputs
                if isinstance(x, Proxy) and not self._is_passed_through(x)
            ]
            blocks = [self._derivative(types)]
            if forward_mode.is_on() and self.cls.jvp is not torch.autograd.Function.jvp:
                blocks.append(self._tangent_rule(types))
            node = builder().insert(
                ops.custom_gradient,
                [*values, *self.taped],
                types,
                blocks,
                name=self.cls.__name__,
                results=len(values),
            )
            for x, value in zip(self.outputs, node.outputs, strict=True):
                wrapped[id(x)] = self._attach(x, value)
        finished = tuple(wrapped.get(id(item), item) for item in self.results)
        return finished if isinstance(result, tuple) else finished[0]

    def _derivative(self, types: list[TensorType]) -> Block:
        tracer, is_optional = self.tracer, len(types) > 1 and not self.context.materializes_grads
        positions = {id(x): at for at, x in enumerate(self.results)}  # As in eager, the last wins.
        rule = _BackwardRule(
            self.backward,
            self.is_generated,
            [isinstance(arg, torch.Tensor) for arg in self.args],
            self.needs,
            [positions[id(x)] for x in self.outputs],
        )
        is_once = _is_once_differentiable(self.backward)
        types = [kind.with_requires_grad(not is_once) for kind in types]
        optional = range(len(types)) if is_optional else ()
        derivative = Derivative(
            tracer,
            self.cls.__name__,
            rule,
            types,
            self.taped,
            optional,
            state=self._state,
            saved=self.context.saved_tensors,
        )
        may_capture = tracer.autograd.backward_depth < _DEEPEST_BACKWARD
        try:
            if not may_capture or (block := derivative.captured()) is None:
                self._refuse_inner_graph()
                return derivative.called(self.backward)
        finally:
            for x, view in self.made:  # Undo `_state`.
                x._view = view
        if is_once:
            self._forbid_gradients(block)
        return block

    def _tangent_rule(self, types: list[TensorType]) -> Block:
        """The function's own `jvp`, as the second block of its node."""
        tracer, count = self.tracer, len(self.taped)
        positions = {id(x): at for at, x in enumerate(self.results)}
        is_taped = torch.is_grad_enabled()

        def fitted(x: torch.Tensor | None, kind: TensorType) -> Value | None:
            if x is None:
                return None
            tangent = ops.to(tracer.value_of(x), kind.dtype).expand(kind.sizes)
            return tangent if is_taped else ops.no_grad(tangent)

        def rule(*parameters: Value) -> list[Value | None]:
            tangents = (Proxy.of(allocate(tangent)) for tangent in parameters[:count])
            with during_backward(tracer):
                attributes, _ = self._state(parameters[count:], self.context.saved_for_forward)
                with tracer.resumed():
                    pairs = zip(self.args, self.needs, strict=True)
                    given = [next(tangents) if needs else self._no_tangent(x) for x, needs in pairs]
                    found = tracer.host.call_pure(
                        self._method("jvp"), Context.holding(attributes), *given
                    )
                    found = _as_tuple(tracer.host.expose(found))
                if len(found) != len(self.results):
                    raise RuntimeError(f"{self.cls.__name__}.jvp returns the wrong tangents")
                return list(map(fitted, (found[positions[id(y)]] for y in self.outputs), types))

        try:
            return build_block([*(value.type for value in self.taped), *types], rule)
        finally:
            for x, view in self.made:  # Undo `_state`.
                x._view = view

    def _no_tangent(self, arg: Any) -> torch.Tensor | None:
        is_float = isinstance(arg, torch.Tensor) and is_differentiable(arg.dtype)
        return torch.zeros_like(arg) if is_float and self.context.materializes_grads else None

    def _refuse_inner_graph(self) -> None:
        """A backward that is called gets copies, which have no history to differentiate."""
        known = leaves_of([self.args, self.results])
        for x in leaves_of(vars(self.context)):
            if isinstance(x, Proxy) and not _among(x, known):
                if self.tracer.type_of(x).requires_grad:
                    name = self.cls.__name__
                    raise Unsupported(f"{name} keeps a graph for a backward that has side effects")

    def _state(self, outputs: Sequence[Value], kept: Sequence[Any] | None = None) -> Any:
        """The attributes of `ctx`, and the type of each result whose gradient is always zeros."""
        pairs = zip(self.outputs, outputs, strict=True)
        values = {id(x): value for x, value in pairs if not self._is_passed_through(x)}
        own = {key: Proxy.of(allocate(value)) for key, value in values.items()}
        kept = self.context.saved_tensors if kept is None else kept
        saved = tuple(own.get(id(x), x) for x in kept)
        for x, view in self.made:  # However else backward reaches an output, it has its history.
            x._view = _with_history(view, values[id(x)])
        zeros = [
            describe(self.tracer, x)
            if isinstance(x, torch.Tensor) and self.context.materializes_grads
            else None
            for x in self.results
        ]
        marks = {"dirty_tensors": (), "non_differentiable": (), "saved_for_forward": ()}
        return {**vars(self.context), **marks, "saved_tensors": saved}, zeros

    def _attach(self, x: torch.Tensor, value: Value) -> Any:
        """The tensor that the caller gets for the output `x`."""
        view = self.tracer.view_of(x)
        if _among(x, self.context.dirty_tensors):
            self.tracer.memory.write(view, value, taped=True)
            return x
        shared = _with_history(view, value)
        shared.one_of_many = self.tracer.is_view(x) or _among(x, self.args)
        if any(x is made for made, _ in self.made) and x._block is builder().block:  # type: ignore[attr-defined]
            return rebind(x, shared, "apply")
        return Proxy.of(shared)

    def _is_passed_through(self, x: torch.Tensor) -> bool:
        """Whether this output is an input, which keeps its history: the caller gets a view."""
        return _among(x, self.args) and not _among(x, self.context.dirty_tensors)

    def _forbid_gradients(self, block: Block) -> None:
        """Make it an error to differentiate the block's results by the incoming gradients."""

        def fail(*_: Value) -> list[None]:
            ops.assert_(False, message=f"{self.cls.__name__} is marked once_differentiable")
            return [None] * len(incoming)

        incoming = block.parameters[: len(self.outputs)]
        attributes = {"name": "once_differentiable", "results": 1}
        with Builder(block, builder().location) as inner:
            for at, result in enumerate(block.results):
                if isinstance(result.type, TensorType):
                    operands, types = [result, *incoming], [result.type]
                    blocks = [build_block(types * 2, fail)]
                    node = inner.insert(ops.custom_gradient, operands, types, blocks, **attributes)
                    block.end.set_input(at, node.output)


@frozen
class _BackwardRule:
    """A function's `backward`, as the `Rule` of a derivative."""

    function: Callable[..., Any]
    is_generated: bool
    are_tensors: Sequence[bool]  # Of the arguments, as is `needs`.
    needs: Sequence[bool]
    positions: Sequence[int]  # Of the differentiable outputs, among the results.

    def __call__(self, call: Callable[..., Any], state: Any, gradients: Gradients) -> Gradients:
        attributes, zeros = state
        known = dict(zip(self.positions, gradients, strict=True))
        given = [known[at] if at in known else z and zeros_of(z) for at, z in enumerate(zeros)]
        call = operator.call if self.is_generated else call
        returned = _as_tuple(call(self.function, Context.holding(attributes), *given))
        pairs = itertools.zip_longest(returned, self.are_tensors)
        if len(returned) < len(self.needs) or any(g is not None and not ok for g, ok in pairs):
            raise RuntimeError(f"{self.function.__qualname__} returns the wrong gradients")
        return list(itertools.compress(returned, self.needs))
