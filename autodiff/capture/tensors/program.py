"""The end of a capture: the graph's outputs, and the code that gives eager's results from them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from attrs import frozen

from autodiff.capture.tensors import boundary
from autodiff.capture.tensors.ambient import Ambient
from autodiff.capture.tensors.guards import Guard, symbol_code
from autodiff.capture.tensors.host import Unsupported
from autodiff.capture.tensors.layouts import Order
from autodiff.capture.tensors.memory import Storage, View, stop_gradient
from autodiff.capture.tensors.numbers import Number
from autodiff.ir.graph import Graph, Value
from autodiff.ir.sizes import Expr, hint_of
from autodiff.ir.symbols import bound_by, own_symbols, substitute_symbols
from autodiff.ir.types import ScalarType, symbols_in
from autodiff.passes.requires_grad import propagate_requires_grad

if TYPE_CHECKING:
    from autodiff.capture.tensors.tracer import Tracer


@frozen
class Program:
    """A captured call. Its code runs in one scope, in the order of the fields.

    Between `inputs` and `epilogue` stands `outputs = adapt(run)(*inputs)`.
    """

    graph: Graph
    output_orders: list[Order | None]
    overwritten: list[int]  # The inputs that the epilogue writes to.
    enables_grad: bool
    names: dict[str, Any]  # The globals that the code uses.
    guards: list[Guard]
    inputs: list[str]
    epilogue: list[str]
    leaves: list[str]

    def adapt(self, run: Callable[..., Any]) -> Callable[..., Any]:
        return torch.enable_grad()(run) if self.enables_grad else run


def finish(tracer: Tracer, leaves: Sequence[Any]) -> Program:
    if Ambient.now() != tracer.ambient:
        raise Unsupported("it leaves the grad mode, autocast or a default of torch changed")
    exits = _Exits(tracer)
    expressions = exits.leaves(leaves)
    written = exits.write_back()
    graph = tracer.graph
    graph.block.set_results(exits.outputs)
    if tracer.memory.leaves:
        propagate_requires_grad(graph)
    changed = _guard_apart(tracer, written)
    inputs = _settle_inputs(tracer)
    graph.facts.capturing = False
    taped = any(value.type.requires_grad for value in graph.outputs)
    reads = tracer.inputs.storage_read_by
    return Program(
        graph=graph,
        output_orders=exits.orders,
        overwritten=[at for at, value in enumerate(graph.inputs) if reads.get(value) in changed],
        enables_grad=taped and not tracer.ambient.grad,
        names=tracer.names,
        guards=tracer.guards(),
        inputs=inputs,
        epilogue=exits.writes + exits.statements,
        leaves=expressions,
    )


class _Exits:
    """Chooses the graph's outputs. Tensors that share memory leave as one, and are viewed again."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer, self.name = tracer, tracer.code.name
        self.outputs: list[Value] = []
        self.orders: list[Order | None] = []
        self.writes: list[str] = []
        self.statements: list[str] = []
        self._variables: dict[View, str] = {}

    def _output(self, value: Value, order: Order | None = None) -> str:
        self.outputs.append(value)
        self.orders.append(None if order is None or list(order) == sorted(order) else order)
        return f"outputs[{len(self.outputs) - 1}]"

    def _number(self, item: Any) -> str:
        if isinstance(item, (tuple, list)):
            return f"({''.join(f'{self._number(part)}, ' for part in item)})"
        numbers = self.tracer.numbers
        if isinstance(item, Expr) and hint_of(item) is not None:
            item = numbers.from_size(item)
        if isinstance(item, (Expr, Value)):
            return self._output(numbers.value_of(item))
        if isinstance(item, Number) and not item.is_backed:
            return self._output(numbers.value_of(item))
        return numbers.code_of(item)

    def leaves(self, leaves: Sequence[Any]) -> list[str]:
        tensors = {id(x): self.tracer.view_of(x) for x in leaves if isinstance(x, torch.Tensor)}
        groups: dict[Storage, list[View]] = {}
        for view in tensors.values():
            groups.setdefault(self._owner(view.storage), []).append(view)
        self._check_histories(groups)
        for owner, views in groups.items():
            if owner in self.tracer.inputs.unreached:
                raise Unsupported("it returns a tensor whose origin capture did not see")
            alone = len(views) == 1 and owner.external is None
            if alone and views[0].layout.is_dense(self.tracer.graph.facts):
                self._variables[views[0]] = self._fresh(views[0])
        return [
            self._tensor(tensors[id(leaf)]) if id(leaf) in tensors else self._number(leaf)
            for leaf in leaves
        ]

    def _owner(self, storage: Storage) -> Storage:
        """The nearest storage with a history of its own, which no view of another can give."""
        while storage.origin is not None and (storage.value is None or self._is_new_leaf(storage)):
            storage = storage.origin.storage
        return storage

    def _is_new_leaf(self, storage: Storage) -> bool:
        taped = storage.value is not None and storage.value.type.requires_grad
        return taped and storage.external is None and self.tracer.memory.is_leaf(storage)

    def _check_histories(self, groups: dict[Storage, list[View]]) -> None:
        for owner in groups:
            shared = owner.root.external is not None or owner.root in groups
            if owner.origin is not None and owner.written and shared:
                raise Unsupported(
                    "two results share memory, but not their place in autograd's tape"
                )
        taped = [view for views in groups.values() for view in views if view.type.requires_grad]
        if any(self._is_new_leaf(v.storage) for v in taped) and not all(
            self._is_new_leaf(view.storage) and view.parent is None for view in taped
        ):
            raise Unsupported("a leaf that the function makes is returned beside other results")

    def _fresh(self, view: View) -> str:
        value = view.read()
        code = self._output(value, view.layout.order)
        if self._is_new_leaf(view.storage):
            return self._bind(f"{code}.requires_grad_()")
        if self.tracer.made_leaves and value.type.requires_grad:
            return self._bind(f"{self.name(boundary.on_tape)}({code})")
        return code

    def _bind(self, code: str) -> str:
        variable = self.tracer.code.variable()
        self.statements.append(f"{variable} = {code}")
        return variable

    def _tensor(self, view: View) -> str:
        if view not in self._variables:
            self._variables[view] = self._rebuild(view)
        return self._variables[view]

    def _rebuild(self, view: View) -> str:
        storage = view.storage
        if view.parent is not None:
            untaped = storage.origin if storage.untaped_view else None
            code = self._tensor(untaped or storage.whole)
            for step in view.path():
                args = "".join(f", {self._number(arg)}" for arg in step.args)
                code = f"{self.name(step.eager)}({code}{args})"
                code = self._bind(code if untaped is None else self._without_grad(code))
            return code if view.path() else self._bind(f"{code}[...]")
        if storage.external is not None:
            return storage.external.source.code
        if self._owner(storage) is storage:
            return self._fresh(view)
        assert storage.origin is not None
        leaf = ".requires_grad_()" * self._is_new_leaf(storage)
        return self._bind(f"{self._tensor(storage.origin)}.detach(){leaf}")

    def _without_grad(self, code: str) -> str:
        return f"{self.name(boundary.without_grad)}(lambda: {code})"

    def write_back(self) -> list[Storage]:
        """Copy the last contents into each real tensor that was written, and list those."""
        written, targets, news = [], [], []
        for storage in self.tracer.inputs.storages.values():
            assert storage.external is not None
            if storage.value is storage.external.parameter:
                continue
            if storage in self.tracer.inputs.unwritable:
                raise Unsupported("it writes to a tensor whose memory capture cannot follow")
            written.append(storage)
            target, order = storage.external.source.code, storage.whole.layout.order
            if storage.written_in_tape:
                new = self._output(storage.read(), order)
                self.writes.append(f"{self.name(boundary.write_taped)}({target}, {new})")
            else:
                targets.append(target if storage.version_bumped else f"{target}.data")
                news.append(self._output(stop_gradient(storage.read()), order))
        if targets:
            lists = f"[{', '.join(targets)}], [{', '.join(news)}]"
            self.writes.append(f"{self.name(boundary.write_untaped)}({lists})")
        return written


def _guard_apart(tracer: Tracer, written: list[Storage]) -> list[Storage]:
    """Returns the storages whose versions the writes may change."""
    if not written:
        return written
    others = [storage for storage in tracer.inputs.storages.values() if storage not in written]
    groups = [[s.external for s in group if s.external] for group in (written, others)]
    names = ", ".join(f"[{', '.join(x.source.code for x in group)}]" for group in groups)

    def holds(test: Callable[..., bool]) -> bool:
        outcome = test(*([external.tensor for external in group] for group in groups))
        code = f"{tracer.code.name(test)}({names}) is {outcome}"
        tracer.code.add(code, "which tensors share memory changed")
        return outcome

    if holds(boundary.are_apart):
        return written
    # A write that autograd records would give the other views of its base a new history too.
    if any(storage.written_in_tape for storage in written) or not holds(boundary.are_disjoint):
        raise Unsupported("it writes to a tensor that shares memory with another that it is given")
    return written + others


def _settle_inputs(tracer: Tracer) -> list[str]:
    """Drop the inputs that nothing reads, and add one for each size that no tensor gives."""
    graph, code = tracer.graph, tracer.inputs.code
    if graph.facts.replacements:
        substitute_symbols(graph, graph.facts.replacements)
    graph.block.parameters[:] = [
        value for value in graph.inputs if value.uses or ".requires_grad_()" in code[value]
    ]
    used = {symbol for value in graph.inputs for symbol in symbols_in(value.type)}
    for node in (*graph.walk(), graph.block.end):
        used |= own_symbols(node)
        for block in node.blocks:
            used |= own_symbols(block.end)
    missing = [symbol for symbol in used - set(bound_by(graph.inputs)) if symbol.hint is not None]
    for symbol in sorted(missing, key=lambda symbol: symbol.order):
        tracer.inputs.add(ScalarType(torch.int64, symbol.size), symbol_code(symbol))
    return [code[value] for value in graph.inputs]
