"""What `jit` makes of a function or a method."""

from __future__ import annotations

import functools
import sys
import types
from typing import TYPE_CHECKING, Any

import torch
from attrs import evolve
from torch.compiler import is_dynamo_compiling

from autodiff.api.arguments import (
    gradient_in_argument_order,
    in_argument_order,
    listed,
    with_distinct_floats,
)
from autodiff.api.versions import Args, Kwargs, Versions
from autodiff.capture.calling.calls import Inlined
from autodiff.capture.entry import MISS
from autodiff.capture.tensors.tracer import current_tracer
from autodiff.ir.errors import CompileError

if TYPE_CHECKING:
    from autodiff.autograd.function import CompiledGraph
    from autodiff.capture.session import Capture
    from autodiff.gradients.differentiate import Gradient
    from autodiff.inspection.report import Report
    from autodiff.ir.graph import Graph

INSPECTING_METHODS = ("graph_for", "gradient_for", "explain")


class CompiledFunction(Inlined):
    """Calls its function as eager would, through compiled code."""

    def __init__(self, function: Any, strict: bool, memory_budget: int | None) -> None:
        if not isinstance(function, torch.nn.Module):
            functools.update_wrapper(self, function, updated=())
        self.__wrapped__ = function
        self._name = getattr(function, "__name__", type(function).__name__)
        self._binds = _becomes_a_method(function)
        self._options = strict, memory_budget
        self._versions = Versions(function, self._name, strict, memory_budget)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():  # `torch.compile` must call this as it is, and not trace it.
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        if (tracer := current_tracer()) is not None:
            return tracer.host.call(self.__wrapped__, *args, **kwargs)
        for entry in self._versions.entries:
            result = entry(args, kwargs)
            if result is not MISS:
                return result
        return self._versions.miss(args, kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return CompiledMethod(self, instance) if instance is not None and self._binds else self

    def __reduce__(self) -> Any:
        """A decorated function is pickled by its name. Compiled code is never copied."""
        name = getattr(self, "__qualname__", "")
        found: Any = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (CompiledFunction, (self.__wrapped__, *self._options))

    def alike(self, function: Any) -> CompiledFunction:
        """Another function, compiled with the same options."""
        return CompiledFunction(function, *self._options)

    def __repr__(self) -> str:
        return f"<compiled {self._name}>"

    @property
    def compilations(self) -> int:
        """How many times it has compiled."""
        return self._versions.compilations

    def graph_for(self, /, *args: Any, **kwargs: Any) -> Graph:
        """The optimised forward graph for these arguments."""
        compiled, stops, *order = self._compiled_for(args, kwargs)
        graph = in_argument_order(compiled.forward_graph, *order)
        graph.stops_gradients = stops
        return graph

    def gradient_for(self, /, *args: Any, **kwargs: Any) -> Gradient:
        """The optimised `f` and `df` for these arguments, as they run."""
        compiled, stops, *order = self._compiled_for(args, kwargs)
        gradient = gradient_in_argument_order(compiled.gradient, *order)
        gradient.f.stops_gradients = gradient.df.stops_gradients = stops
        return gradient

    def explain(self, /, *args: Any, **kwargs: Any) -> Report:
        """What was compiled for these arguments, what was not, and why."""
        from autodiff.inspection.explain import explain, explain_divided

        version = self._versions.version_for(args, kwargs)
        reasons = list(self._versions.recompile_reasons)
        if version.compiled is None:
            report = explain_divided(self._name, self._versions.driver, version.blame, reasons)
        else:
            inputs = version.inputs_for(args, kwargs)
            report = explain(self._name, version.compiled, inputs, version.loops, reasons)
        return evolve(report, choices=list(self._versions.choices))

    def _compiled_for(self, args: Args, kwargs: Kwargs) -> tuple[CompiledGraph, bool, Any, Any]:
        """With whether it stops gradients, this call's inputs, and the arguments among them."""
        args, kwargs = with_distinct_floats(args, kwargs)
        version = self._versions.version_for(args, kwargs)
        if version.compiled is None:
            raise CompileError(f"`{self._name}` is not one graph: {version.blame}")
        arguments = listed(self.__wrapped__, args, kwargs)
        return (
            version.compiled,
            version.stops_gradients,
            version.inputs_for(args, kwargs),
            arguments,
        )


def _becomes_a_method(function: Any) -> bool:
    """In a class's body a function does, but `torch.tanh` or a bound method stays as it is."""
    if isinstance(function, functools.partial):  # What `grad` makes of a function.
        return True
    return not isinstance(function, types.MethodType) and hasattr(type(function), "__get__")


class CompiledMethod(Inlined):
    """A compiled function, bound to an instance. All instances share its compiled code."""

    def __init__(self, function: CompiledFunction, instance: Any) -> None:
        self.__func__, self.__self__ = function, instance

    @property
    def __wrapped__(self) -> Any:  # type: ignore[override]
        return types.MethodType(self.__func__.__wrapped__, self.__self__)

    def unwrap(self, capture: Capture) -> Any:
        if capture.external.owns(self):
            return super().unwrap(capture)
        return types.MethodType(self.__func__.unwrap(capture), self.__self__)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self.__dict__.get("__func__"), name)
        return functools.partial(member, self.__self__) if name in INSPECTING_METHODS else member

    def __eq__(self, other: object) -> bool:
        """As for Python's methods, so that one can be found again in a list of callbacks."""
        if not isinstance(other, CompiledMethod):
            return NotImplemented
        return self.__func__ is other.__func__ and self.__self__ is other.__self__

    def __hash__(self) -> int:
        return hash((self.__func__, id(self.__self__)))

    def __reduce__(self) -> Any:
        return getattr, (self.__self__, self.__func__._name)
