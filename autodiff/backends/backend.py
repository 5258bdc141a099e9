"""What a back end is: which nodes it takes, its own passes, and how it compiles and launches."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

import torch

from autodiff.backends.diagnostics import Diagnostics, is_fault
from autodiff.backends.specializations import Artifact, Specialization, Specializations
from autodiff.backends.strides import Order
from autodiff.ir import switches
from autodiff.ir.graph import Graph, Node, Value
from autodiff.ir.sizes import Symbol
from autodiff.kernels.description import Program
from autodiff.passes.pipeline import Pass

_MOST_PLANS = 256

Runner: TypeAlias = Callable[..., Sequence[Any]]
Plan = TypeVar("Plan")


class NativeCall(NamedTuple):
    """A graph that one back end runs whole. What its code cannot take goes to `fallback`."""

    graph: Graph
    orders: Sequence[Order]
    device: torch.device
    fallback: Runner
    diagnostics: Diagnostics


class Backend(Protocol):
    """A module with these functions. It loads its code generator only to make a launcher."""

    def serves(self, device: torch.device) -> bool: ...

    def has_own_form(self, node: Node) -> bool:
        """Whether it takes this product, or this read of a number, which not all back ends do."""

    def supports(self, node: Node, device: torch.device) -> bool:
        """Whether it can run a node that a kernel description can hold."""

    def passes(self) -> Sequence[Pass]:
        """They run before fusion on every graph, and change only what is on its devices."""

    def launcher(self, call: NativeCall) -> Launcher[Any, Any]: ...


class Launcher(ABC, Generic[Artifact, Plan]):
    """`run(*inputs, symbols=None)` returns fresh outputs. It compiles an *artifact* for each
    layout of the inputs, and keeps a *plan* for each set of sizes."""

    run: Runner

    def __init__(self, call: NativeCall) -> None:
        self.call, self.name = call, call.diagnostics.label
        self.profiler_label = f"autodiff::{self.name}"
        self.specializations = Specializations(
            call.graph, call.orders, self.restructure, self.compile
        )
        self.plans: dict[Any, Plan | None] = {}
        self.is_usable = True

    def restructure(self, program: Program) -> None:
        """Change the description to one that computes the same, and suits the device better."""

    @abstractmethod
    def compile(self, program: Program) -> Artifact: ...

    @abstractmethod
    def can_read(self, value: Value, tensor: torch.Tensor) -> bool: ...

    @abstractmethod
    def plan(self, chosen: Specialization[Artifact], items: Sequence[Any]) -> Plan | None: ...

    def arena_bytes(self, symbols: Mapping[Symbol, int]) -> int | None:
        """What a call's temporaries take at these sizes, if the back end can tell beforehand."""
        return None

    def prepare(self, key: Any, items: Sequence[Any], symbols: Any) -> Plan | None:
        """The plan for these inputs and constants, or None if they go to the fallback."""
        if key in self.plans or not self.is_usable:
            return self.plans.get(key)
        try:
            chosen = self.specializations.choose(items, symbols, self.can_read)
            plan = None if chosen is None else self.plan(chosen, items)
        except Exception as error:
            self.give_up("generating code", error)
            return None
        if len(self.plans) >= _MOST_PLANS:
            self.plans.clear()
        self.plans[key] = plan
        return plan

    def give_up(self, activity: str, error: Exception) -> None:
        """After a fault, all calls go to the fallback. Any other error is raised."""
        if not is_fault(error):
            raise error
        self.call.diagnostics.fault(activity, error, "that part runs in the interpreter")
        self.is_usable = False
        self.plans.clear()

    def log(self, listing: Callable[[], str]) -> None:
        if switches.logs("kernels"):
            print(listing(), file=sys.stderr)
