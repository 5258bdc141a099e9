"""`trace`: a call as a graph that stands alone, with no guards before it and no epilogue after."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import numpy
import torch

from autodiff.api.arguments import Argument, is_input, listed, map_arguments, unique_name
from autodiff.api.versions import Args, Kwargs, capture_graph
from autodiff.capture.control.lists import segments
from autodiff.capture.memory.storage import Storage, stop_gradient
from autodiff.capture.numbers.proxies import Number, SymFloat
from autodiff.capture.objects import places
from autodiff.capture.tensors.host import Source
from autodiff.capture.tensors.tracer import current_tracer
from autodiff.ir import ops, torch_private
from autodiff.ir.builder import Builder, builder
from autodiff.ir.graph import Graph, Value
from autodiff.ir.signature import Port, Signature
from autodiff.ir.types import INT_LIST


def trace_call(function: Any, args: Args, kwargs: Kwargs) -> Graph:
    """A float that Python must know is fixed: the graph then refuses any other value for it."""
    floats = [name for name, item in listed(function, args, kwargs) if isinstance(item, float)]
    try:
        return _TracedCall(function, args, kwargs, fixed=set()).graph()
    except Exception:
        if not floats:
            raise
    fixed = set(floats)
    graph = _TracedCall(function, args, kwargs, fixed).graph()
    for name in floats if len(floats) > 1 else ():
        with contextlib.suppress(Exception):
            graph = _TracedCall(function, args, kwargs, fixed - {name}).graph()
            fixed.remove(name)
    return graph


class _TracedCall:
    """Capture runs `_run` in place of the function, once for each attempt."""

    def __init__(self, function: Any, args: Args, kwargs: Kwargs, fixed: set[str]) -> None:
        self._function, self._args, self._kwargs, self._fixed = function, args, kwargs, fixed

    def graph(self) -> Graph:
        def call() -> None:
            self._run()

        call.__wrapped__ = self._function  # type: ignore[attr-defined]
        graph = capture_graph(call, (), {})
        # The keeper's uses have kept every input and output through the end of capture.
        graph.block.set_results(self._keeper.inputs[len(self._arguments) :])
        self._keeper.erase()
        given = self._arguments | self._draws(graph)
        others = self._other_inputs(graph, given)
        graph.block.parameters = [*given, *others]
        graph.signature = Signature(
            (*given.values(), *(port for port, _ in others.values())),
            tuple(self._outputs),
            tuple(item for _, item in others.values()),
        )
        return graph

    def _run(self) -> None:
        tracer = current_tracer()
        assert tracer is not None
        self._tracer, tracer.numbers.stands_alone = tracer, True
        self._capture: Any = tracer.host
        self._arguments: dict[Value, Port] = {}
        self._given: dict[str, Any] = {}
        self._names: dict[Value, str] = {}
        function = self._external(self._function, "self")
        with tracer.working():
            args, kwargs = map_arguments(self._argument, function, self._args, self._kwargs)
        result = self._capture.call(function, *args, **kwargs)
        outputs = [(Port("result", name), x) for name, x in self._leaves("result", result, ())]
        values = [(port, tracer.value_of(item)) for port, item in outputs]
        values += self._mutated()
        values += [(port, tracer.value_of(item)) for port, item in self._stored(args, kwargs)]
        self._outputs = [port for port, _ in values]
        kept = [*self._arguments, *(value for _, value in values)]
        self._keeper = builder().insert(ops.list_construct, kept, [INT_LIST])

    def _external(self, item: Any, name: str) -> Any:
        return self._capture.external.track(item, self._capture.guards.constant(item), name)

    def _argument(self, argument: Argument) -> Any:
        name, item = argument
        tracer = self._tracer
        if not is_input(item):
            return self._external(item, name)
        if isinstance(item, torch.Tensor):
            item = _alias(item)
            self._external(item, name)
            value = tracer.inputs.view_of(item, Source(tracer.code.constant(item), name)).read()
        else:
            number = tracer.runtime_number(float, "0.0")
            value = number.value
            if name in self._fixed:
                _fix(value, name, float(item))
            else:
                item = number
        value.name = name
        self._arguments[value], self._given[name] = Port("argument", name), item
        return item

    # Outputs.

    def _leaves(self, name: str, item: Any, within: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
        """The tensors and numbers in `item`, depth first."""
        if isinstance(item, (numpy.number, numpy.bool_)):
            item = item.item()
        if isinstance(item, (torch.Tensor, Number)) or type(item) in (bool, int, float, complex):
            yield name, item
            return
        parts = None if isinstance(item, torch.nn.Module) else self._capture.take_apart(item)
        if parts is None or id(item) in within:
            return
        form, children = parts
        keys: Any = form.items or (*form.attributes, *form.slots)
        if isinstance(keys, int):
            children = segments.expand(self._capture, children[:keys])
            keys = range(len(children))
        for key, child in zip(keys, children, strict=False):
            yield from self._leaves(f"{name}.{key}", child, (*within, id(item)))

    def _mutated(self) -> list[tuple[Port, Value]]:
        found = []
        for storage in self._tracer.inputs.storages.values():
            assert storage.external is not None
            if storage.value is not storage.external.parameter:
                with self._tracer.working():
                    value = storage.read()
                    value = value if storage.written_in_tape else stop_gradient(value)
                found.append((Port("mutated", self._name_of(storage)), value))
        return found

    def _stored(self, args: Args, kwargs: Kwargs) -> list[tuple[Port, Any]]:
        """The tensors that the call left in its arguments, and in objects older than it."""
        stores: list[tuple[str, Any]] = [
            (name, item)
            for name, item in listed(self._function, args, kwargs)
            if item is not self._given.get(name)
        ]
        external = self._capture.external
        for record in list(external.written.values()):
            path = external.source_of(record.holder).path
            if record.whole or record.appended:
                held = record.holder if record.whole else external.appended_to(record.holder)
                stores += self._leaves(path, held, ())
            for key in () if record.whole else record.keys:
                stores += self._leaves(f"{path}.{key}", places.get(record.holder, key), ())
        tensors = [(name, item) for name, item in stores if isinstance(item, torch.Tensor)]
        return [(Port("stored", _dotted(name)), item) for name, item in tensors]

    # The inputs after the arguments.

    def _name_of(self, storage: Storage) -> str:
        assert storage.external is not None
        value = storage.external.parameter
        port = self._arguments.get(value)
        return port.name if port else self._named(value, storage.external.source.path)

    def _named(self, value: Value, path: str) -> str:
        """A buffer may have the name of an argument, and a `mutated` output must tell which."""
        if value not in self._names:
            self._names[value] = unique_name(_dotted(path), {*self._given, *self._names.values()})
        return self._names[value]

    def _draws(self, graph: Graph) -> dict[Value, Port]:
        """A graph cannot draw from Python's or NumPy's generators, so its caller does."""
        code = self._tracer.inputs.code
        draws = [value for value in graph.inputs if code[value].startswith("draw")]
        for value in draws:
            value.name = code[value]
        return {value: Port("draw", code[value]) for value in draws}

    def _other_inputs(
        self, graph: Graph, given: dict[Value, Port]
    ) -> dict[Value, tuple[Port, Any]]:
        reads = self._tracer.inputs.storage_read_by
        for value, storage in reads.items():
            if storage.external is not None and storage.external.parameter is not value:
                _merge_inputs(graph, value, storage.external.parameter)
        found = {}
        for value in graph.inputs:
            if value in given:
                continue
            if value not in reads:
                found[value] = self._number_input(graph, value)
                continue
            external = reads[value].external
            assert external is not None
            value.name = self._name_of(reads[value])
            is_parameter = isinstance(external.tensor, torch.nn.Parameter)
            port = Port("parameter" if is_parameter else "buffer", value.name)
            found[value] = port, external.tensor
        return found

    def _number_input(self, graph: Graph, value: Value) -> tuple[Port, Any]:
        """A float from an attribute or a global, or one that Python worked out from such."""
        number = self._tracer.numbers.from_value(value)
        assert isinstance(number, SymFloat) and number.code is not None
        variable = re.compile(rf"\b{number.code}\b")
        uses = sum(bool(variable.search(line.expression)) for line in self._tracer.code.lines)
        value.name = name = self._named(value, number.path or "number")
        if uses > 1:  # One reads it. In the others, Python relies on its value.
            with Builder(graph.block.end.next):
                _fix(value, name, number.present)
        return Port("number", name), number.present


def _fix(value: Value, name: str, number: float) -> None:
    holds = ops.ne(value, value) if number != number else ops.eq(value, number)
    ops.assert_(holds, message=f"the graph was traced for {name} = {number!r} only")


def _alias(tensor: torch.Tensor) -> torch.Tensor:
    """An argument is an input of its own, even if it is given twice, or is a global as well."""
    if not tensor.is_leaf:
        with torch.enable_grad():
            alias = tensor.view_as(tensor)
        vars(alias).update(vars(tensor))
        return alias
    alias = tensor.detach().requires_grad_(tensor.requires_grad)
    if type(tensor) is torch.nn.Parameter:
        alias = torch.nn.Parameter(alias, tensor.requires_grad)
    if type(alias) is not type(tensor):
        return tensor
    vars(alias).update(vars(tensor))
    alias.grad = tensor.grad
    return alias


def _merge_inputs(graph: Graph, first: Value, later: Value) -> None:
    """Capture gives a tensor a second input from where `requires_grad_` is called on it."""
    if first.uses:
        with Builder(graph.block.end.next):
            first.replace_uses(ops.detach(later))
    first.type = later.type
    later.replace_uses(first)
    others = (value for value in graph.inputs if value is not first)
    graph.block.parameters = [first if value is later else value for value in others]


def _dotted(path: str) -> str:
    """As `state_dict` would spell it."""
    words = re.findall(r"\w+", path)
    unsaid = ("self", "__self__", *torch_private.MODULE_TABLES)
    return ".".join(word for word in words if word not in unsaid)
