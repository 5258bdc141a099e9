"""Custom `autograd.Function`s: their own forward and backward become part of the graph."""

from __future__ import annotations

import contextlib
import inspect
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd.function import _is_setup_context_defined, _SingleLevelFunction

from autodiff.capture.tensors.arguments import fill, leaves_of
from autodiff.capture.tensors.host import Unsupported
from autodiff.capture.tensors.memory import Storage, View, allocate, stop_gradient
from autodiff.capture.tensors.numbers import Number
from autodiff.capture.tensors.pinning import pin
from autodiff.capture.tensors.proxy import Proxy
from autodiff.capture.tensors.tape import during_backward, first_that_captures
from autodiff.ir import ops
from autodiff.ir.builder import build_block, builder
from autodiff.ir.graph import Block, Value
from autodiff.ir.types import BOOL, TensorType, is_differentiable

if TYPE_CHECKING:
    from autodiff.capture.tensors.tracer import Tracer

_DEEPEST_BACKWARD = 3  # A backward may apply its own function, whose backward does the same.

_NATIVE_APPLY = vars(torch._C._FunctionBase)["apply"]
_HAS_NO_WRAPPER = vars(torch.autograd.Function)["apply"] is _NATIVE_APPLY  # From torch 2.14 on.

_lock = threading.Lock()
_captures = 0


def is_native_apply(callee: Any) -> bool:
    """Whether this is some function's `apply`, bound before capture began, from torch 2.14 on."""
    if not inspect.isbuiltin(callee) or callee.__name__ != "apply":
        return False
    return isinstance(callee.__self__, type) and issubclass(callee.__self__, _SingleLevelFunction)


def capture_apply(tracer: Tracer, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _is_setup_context_defined(cls.setup_context):
        bound = inspect.signature(cls.forward).bind(*args, **kwargs)
        bound.apply_defaults()
        args, kwargs = bound.args, bound.kwargs
    args = tuple(map(tracer.host.expose, args))
    with tracer.working():
        if kwargs:
            raise Unsupported(f"{cls.__name__}.apply is given keyword arguments")
        return _Application(tracer, cls, args).capture()


@contextlib.contextmanager
def intercepted(current_tracer: Callable[[], Tracer | None]) -> Iterator[None]:
    """No mode sees `Function.apply`, so the native method behind it is replaced for a while."""
    global _captures

    def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        tracer = current_tracer()
        if tracer is None or not torch._C._is_torch_function_enabled():
            return _NATIVE_APPLY.__get__(None, cls)(*args, **kwargs)
        return capture_apply(tracer, cls, *args, **kwargs)

    holder: Any = torch.autograd.Function if _HAS_NO_WRAPPER else _SingleLevelFunction
    with _lock:
        _captures += 1
        holder.apply = classmethod(apply)
    try:
        yield
    finally:
        with _lock:
            _captures -= 1
            if not _captures and _HAS_NO_WRAPPER:
                holder.apply = _NATIVE_APPLY
            elif not _captures:
                del holder.apply


class Context:
    """The `ctx` of a captured function."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()
        self.dirty_tensors: tuple[Any, ...] = ()
        self.non_differentiable: tuple[Any, ...] = ()
        self.materializes_grads = True

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    def mark_dirty(self, *tensors: Any) -> None:
        self.dirty_tensors = tensors

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self.non_differentiable = tensors

    def save_for_forward(self, *tensors: Any) -> None:
        """Forward mode runs eagerly, so nothing is kept for it."""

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


def _is_once_differentiable(function: Any) -> bool:
    return "once_differentiable" in getattr(function, "__code__", _among.__code__).co_qualname


class _Application:
    def __init__(self, tracer: Tracer, cls: Any, args: tuple[Any, ...]) -> None:
        self.tracer, self.cls, self.args = tracer, cls, args
        self.needs = tuple(
            isinstance(arg, torch.Tensor) and tracer.type_of(arg).requires_grad for arg in args
        )
        self.context = Context(self.needs)
        self.taped = [tracer.view_of(arg).read() for arg in self._wanted(args)]
        self.outputs: list[torch.Tensor] = []  # Those that are differentiable.
        self.results: tuple[Any, ...] = ()
        # `torch.compile` makes these to run its graphs, which read no Python state.
        self.is_generated = cls.__module__.startswith("torch._functorch")
        overrides_vjp = cls.vjp is not torch.autograd.Function.vjp
        self.backward = cls.vjp if overrides_vjp else cls.backward

    def _wanted(self, items: Sequence[Any]) -> list[Any]:
        return [item for item, needed in zip(items, self.needs, strict=False) if needed]

    def _forward(self) -> Any:
        call, cls = operator.call if self.is_generated else self.tracer.host.call, self.cls
        with torch.no_grad(), self.tracer.resumed():
            if not _is_setup_context_defined(cls.setup_context):
                return call(cls.forward, self.context, *self.args)
            result = call(cls.forward, *self.args)
            call(cls.setup_context, self.context, self.args, result)
            return result

    def capture(self) -> Any:
        tracer, result = self.tracer, self._forward()
        self.results = _as_tuple(result)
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
        if torch.is_grad_enabled() and self.taped and self.outputs:
            values = [stop_gradient(tracer.view_of(x).read()) for x in self.outputs]
            types = [value.type.with_requires_grad(True) for value in values]
            block = self._derivative(types)
            node = builder().insert(
                ops.custom_gradient,
                [*values, *self.taped],
                types,
                [block],
                name=self.cls.__name__,
                results=len(values),
            )
            for x, value in zip(self.outputs, node.outputs, strict=True):
                wrapped[id(x)] = self._attach(x, value)
        finished = tuple(wrapped.get(id(item), item) for item in self.results)
        return finished if isinstance(result, tuple) else finished[0]

    def _derivative(self, types: list[TensorType]) -> Block:
        if len(types) > 1 and not self.context.materializes_grads:
            raise Unsupported(f"{self.cls.__name__} asks for None as an unused output's gradient")
        taped = not _is_once_differentiable(self.backward)
        parameters = [kind.with_requires_grad(taped) for kind in types] + types
        if self.tracer.backward_depth >= _DEEPEST_BACKWARD:
            return build_block(parameters, self._called)
        return first_that_captures(parameters, self._captured, self._called)

    def _attach(self, x: torch.Tensor, value: Value) -> Any:
        """The tensor that the caller gets for the output `x`."""
        view = self.tracer.view_of(x)
        if _among(x, self.context.dirty_tensors):
            self.tracer.memory.write(view, value, taped=True)
            return x
        shared = Storage(value, value.type, view.layout, origin=view).whole
        shared.one_of_many = self.tracer.is_view(x) or _among(x, self.args)
        return Proxy.of(shared)

    def _gradients(self, parameters: Sequence[Value]) -> list[Any]:
        """A value or None for each of forward's results."""
        given = dict(zip(map(id, self.outputs), parameters, strict=False))
        return [
            given.pop(id(x), None) or self._zeros(x) if isinstance(x, torch.Tensor) else None
            for x in self.results
        ]

    def _zeros(self, x: torch.Tensor) -> Value:
        kind = self.tracer.type_of(x)
        return ops.full(kind.sizes, 0, kind.dtype, kind.device)

    def _captured(self, *parameters: Value) -> list[Any]:
        tracer, count = self.tracer, len(self.outputs)
        own = {id(x): allocate(v) for x, v in zip(self.outputs, parameters[count:], strict=True)}
        saved = [Proxy.of(own[id(x)]) if id(x) in own else x for x in self.context.saved_tensors]
        context = Context.holding({**vars(self.context), "saved_tensors": tuple(saved)})
        with during_backward(tracer):
            gradients = [g and Proxy.of(allocate(g)) for g in self._gradients(parameters)]
            call = operator.call if self.is_generated else tracer.host.call_pure
            with tracer.resumed():
                returned = _as_tuple(call(self.backward, context, *gradients))
            if len(returned) < len(self.args) or any(
                gradient is not None and not isinstance(arg, torch.Tensor)
                for gradient, arg in zip(
                    returned, (*self.args, *[None] * len(returned)), strict=False
                )
            ):
                raise Unsupported("backward returns the wrong number of gradients")
            views = [None if g is None else tracer.view_of(g) for g in self._wanted(returned)]
            results = [self._fit(view, x) for view, x in zip(views, self.taped, strict=True)]
        if _is_once_differentiable(self.backward):
            return [value and self._forbid_gradient(value, parameters[0]) for value in results]
        return results

    def _fit(self, view: View | None, target: Value) -> Value | None:
        if view is None:
            return None
        return ops.to(ops.sum_to_size(view.read(), target.sizes), target.dtype)

    def _forbid_gradient(self, value: Value, incoming: Value) -> Value:
        def fail(*_: Value) -> list[None]:
            ops.assert_(False, message=f"{self.cls.__name__} is marked once_differentiable")
            return [None]

        block = build_block([value.type, value.type], fail)
        attributes = {"name": "once_differentiable", "results": 1}
        operands, types = [value, incoming], [value.type]
        return builder().insert(ops.custom_gradient, operands, types, [block], **attributes).output

    def _called(self, *parameters: Value) -> list[Value]:
        tracer, attributes = self.tracer, vars(self.context)
        own = dict(zip(map(id, self.outputs), parameters[len(self.outputs) :], strict=True))
        tree = attributes, self._gradients(parameters)
        leaves = leaves_of(tree)
        slots = [at for at, x in enumerate(leaves) if isinstance(x, (torch.Tensor, Number, Value))]
        constants = [None if at in slots else leaf for at, leaf in enumerate(leaves)]
        pin(tracer, (self.backward, *constants))
        inputs = [
            x if isinstance(x, Value) else own.get(id(x)) or tracer.value_of(x)
            for x in map(leaves.__getitem__, slots)
        ]
        function = _Backward(self.backward, fill(tree, constants), slots, self.needs, self.taped)
        node = builder().insert(
            ops.python_call,
            [*inputs, *(x.sizes for x in self.taped)],
            [*(x.type for x in self.taped), BOOL],
            name=self.cls.__name__,
            function=function,
        )
        return node.outputs[:-1]


class _Backward:
    """A backward that could not be captured, as the function of a `prim::PythonCall`."""

    def __init__(
        self,
        backward: Callable[..., Any],
        tree: Any,
        slots: Sequence[int],
        needs: Sequence[bool],
        targets: Sequence[Value],
    ) -> None:
        self._backward, self._tree, self._slots = backward, tree, slots
        self._wanted = [at for at, needed in enumerate(needs) if needed]
        self._options: list[dict[str, Any]] = [
            {"dtype": x.dtype, "device": x.device} for x in targets
        ]

    def __call__(self, *inputs: Any) -> list[Any]:
        leaves = leaves_of(self._tree)
        for slot, item in zip(self._slots, inputs, strict=False):
            leaves[slot] = item.clone() if isinstance(item, torch.Tensor) else item
        attributes, gradients = fill(self._tree, leaves)
        returned = _as_tuple(self._backward(Context.holding(attributes), *gradients))
        results = [
            torch.zeros(sizes, **options)
            if returned[at] is None
            else returned[at].sum_to_size(sizes).to(**options, copy=True)
            for at, options, sizes in zip(
                self._wanted, self._options, inputs[len(self._slots) :], strict=True
            )
        ]
        return [*results, True]

    def __repr__(self) -> str:
        return self._backward.__qualname__
