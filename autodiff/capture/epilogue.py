"""The code that follows each run: it builds the results, and replays the effects."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from autodiff.capture.autograd.backward_state import watcher
from autodiff.capture.autograd.tensor_hooks import Handle, HookRequest
from autodiff.capture.control.lists import segments
from autodiff.capture.control.lists.segments import Segment
from autodiff.capture.control.templates import Compound, Fixed, build_nodes
from autodiff.capture.control.unions import Either, may_be_unset
from autodiff.capture.deferral import Uncommitted
from autodiff.capture.numbers.proxies import Number
from autodiff.capture.objects import places, text
from autodiff.capture.objects.external_state import Written
from autodiff.capture.objects.grad_places import GRAD, GradPlace
from autodiff.capture.objects.places import MISSING
from autodiff.capture.objects.ranges import Range
from autodiff.capture.objects.structure import (
    Form,
    assemble,
    is_atom,
    is_permanent,
    is_same,
    take_apart,
)
from autodiff.capture.objects.text import Text
from autodiff.capture.tensors.host import Unsupported
from autodiff.capture.tensors.outputs import Items
from autodiff.capture.tensors.proxy import Proxy, own_attributes
from autodiff.ir import torch_private
from autodiff.ir.types import TensorType

if TYPE_CHECKING:
    from autodiff.capture.session import Capture
    from autodiff.capture.tensors.program import CapturedProgram


class Epilogue:
    """The statements that follow the run. They build every new object before they store any."""

    def __init__(self, capture: Capture, result: Any) -> None:
        self._capture, self._external = capture, capture.external
        self._constant = capture.guards.constant
        self.leaves: list[Any] = []
        self._builds: list[str] = []
        self._stores: list[str] = []
        self._codes: dict[int, tuple[Any, str | None]] = {}
        requests = capture.tracer.autograd.requests
        for request in requests:  # First, so that a tensor's hooks keep their order.
            if not isinstance(request.tensor, Proxy):
                self._code(request)
        self._result = self._code(result)
        self._deferred = capture.deferral and self._code(capture.deferral.calls())
        self._replay_effects()
        for request in requests:
            if id(request.tensor) in self._codes:
                self._code(request)
        capture.tracer.autograd.check_copies(self._codes)
        capture.aliases.check_outliving(item for item, _ in self._codes.values())
        self._watch_backward_state()

    def _replay_effects(self) -> None:
        capture, records = self._capture, list(self._external.written.values())
        for record in records:
            self._replay(record)
        self._external.guard_aliasing([record.holder for record in records] if self._stores else [])
        if capture.replays and capture.deferral is None:
            calls = self._code(capture.replays)
            self._stores.append(f"for call in {calls}: call[0](*call[1], **call[2])")
        if self._stores and capture.tracer.autograd.calls_python_during_run():
            raise Unsupported("a gradient that it takes would call a hook before its own effects")
        if any(array.tobytes() != before.tobytes() for array, before in self._external.arrays):
            raise Unsupported("a NumPy array that outlives the call is changed in place")

    def statements(self, program: CapturedProgram) -> list[str]:
        leaves = [f"leaf{at} = {code}" for at, code in enumerate(program.leaves)]
        made, ending = [*program.epilogue, *leaves, *self._builds], f"return {self._result}"
        if (deferral := self._capture.deferral) is None:
            return [*made, *self._stores, ending]
        objects, uses = deferral.uses()
        commit = [*(made if program.writes else []), *self._stores, ending]
        fields = f"{self._result}, {self._deferred}, [{', '.join(objects)}], {self._constant(uses)}"
        return [
            *made[program.writes :],
            "def commit(outputs=outputs):",
            *(f"    {line}" for line in commit),
            f"return {self._constant(Uncommitted)}({fields}, lambda: holds(args, kwargs), commit)",
        ]

    @property
    def lists_feeding_items(self) -> bool:
        return any(isinstance(leaf, Items) and leaf.feeds for leaf in self.leaves)

    def _watch_backward_state(self) -> None:
        reads = [
            read
            for read in self._capture.backward_state.lasting_reads()
            if self._external.owns(read.holder) or id(read.holder) in self._codes
        ]
        if reads:
            holders = self._listed(read.holder for read in reads)
            self._stores.append(f"{self._constant(watcher(reads))}(outputs, {holders})")

    def _replay(self, record: Written) -> None:
        holder = record.holder
        target, put = self._code(holder), self._constant(places.put)
        if type(holder) is GradPlace:
            self._stores.append(f"{target}.{GRAD} = {self._code(holder[GRAD])}")
            return
        if record.whole:
            contents = self._code(places.contents(holder))
            self._stores.append(f"{self._constant(places.refill)}({target}, {contents})")
        elif record.appended:
            extend = self._constant(places.base_of(holder).extend)
            self._stores.append(
                f"{extend}({target}, {self._code(self._external.appended_to(holder))})"
            )
        order = {key: at for at, key in enumerate(places.contents(holder))} if record.keys else {}
        for key in [] if record.whole else sorted(record.keys, key=lambda key: order.get(key, -1)):
            value, name = places.get(holder, key), self._external.key_code(key)
            if record.keys[key]:
                self._stores.append(f"{put}({target}, {name}, MISSING)")
            elif self._is_as_read(record, key, value):
                continue
            if type(holder) is dict and value is not MISSING and not may_be_unset(value):
                self._stores.append(f"{target}[{name}] = {self._code(value)}")
            elif value is not MISSING:
                self._stores.append(f"{put}({target}, {name}, {self._code(value)})")

    def _is_as_read(self, record: Written, key: Any, value: Any) -> bool:
        place = self._external.place_code(record.holder, key, key in record.original)
        seen = self._external.seen
        return place is not None and place[0] in seen and is_same(seen[place[0]], value)

    def _code(self, item: Any) -> str:
        if id(item) not in self._codes:
            self._codes[id(item)] = item, None
            self._codes[id(item)] = item, self._build(item)
        code = self._codes[id(item)][1]
        if code is None:
            raise Unsupported(
                f"a new {type(item).__name__} that refers to itself outlives the call"
            )
        return code

    def _build(self, item: Any) -> str:
        if isinstance(item, (torch.Tensor, Number, Items)):
            self.leaves.append(item)
            leaf = f"leaf{len(self.leaves) - 1}"
            if isinstance(item, Proxy):
                self._dress(item, leaf)
            return leaf
        if source := self._external.source_of(item):
            return source.code
        if any(item is cls or type(item) is cls for cls in self._capture.own_classes):
            raise Unsupported("a class that the function defines outlives the call")
        if item is MISSING or is_atom(item) or is_permanent(item):
            return self._constant(item)
        if isinstance(item, Text):
            return f"{self._constant(text.render)}({self._code(item.parts)})"
        if isinstance(item, Either):
            first, second = self._code(item.first), self._code(item.second)
            return f"({first} if {self._code(item.is_first)} else {second})"
        if isinstance(item, Range):
            return f"range(*{self._code((item.start, item.stop, item.step))})"
        if type(item) is tuple:
            return f"({self._listed(item)})"
        variable = f"made{len(self._codes)}"
        self._builds.append(f"{variable} = {self._new(item)}")
        return variable

    def _dress(self, proxy: Proxy, leaf: str) -> None:
        """Give the real tensor the class and the attributes that its proxy was given."""
        attributes = own_attributes(proxy)
        if attributes.pop(torch_private.PARAMETER_FLAG, False):
            parameter = self._constant(torch.nn.Parameter)
            self._builds.append(f"{leaf} = {parameter}({leaf}, {leaf}.requires_grad)")
        for name, value in attributes.items():
            self._builds.append(f"setattr({leaf}, {name!r}, {self._code(value)})")

    def _new(self, item: Any) -> str:
        if isinstance(item, Handle):
            if (
                not isinstance(item, HookRequest)
                or item not in self._capture.tracer.autograd.requests
            ):
                raise Unsupported("the handle of a hook inside the graph outlives the call")
            return f"{self._code(item.tensor)}.{item.method}({self._listed(item.args)})"
        if type(item) is list:
            return f"[{self._listed(item)}]"
        if type(item) is dict and not any(map(may_be_unset, item.values())):
            pairs = (f"{self._code(key)}: {self._code(value)}" for key, value in item.items())
            return f"{{{', '.join(pairs)}}}"
        if isinstance(item, np.ndarray) and not item.dtype.hasobject and item.base is None:
            return f"{self._constant(item)}.copy()"
        parts = take_apart(item)
        keys = parts[0].items if parts and isinstance(parts[0].items, tuple) else ()
        if parts is None or not all(map(is_atom, keys)):
            name = self._capture.visible_type(item).__name__
            raise Unsupported(f"a new {name} outlives the call")
        form, children = parts
        if segments.has_runs(children):
            children = segments.expand(self._capture, children)
            form = form._replace(items=len(children) - len(form.attributes))
        return f"{self._constant(assemble)}({self._constant(form)}, [{self._listed(children)}])"

    def _listed(self, items: Any) -> str:
        return "".join(
            f"{self._run(item) if isinstance(item, Segment) else self._code(item)}, "
            for item in items
        )

    def _is_constant(self, item: Any) -> bool:
        if source := self._external.source_of(item):
            return source.code in self._capture.guards.names
        is_tuple = type(item) is tuple and all(map(self._is_constant, item))
        return is_tuple or is_atom(item) or is_permanent(item)

    def _run(self, segment: Segment) -> str:
        template = segment.template
        feeds = any(map(self._capture.item_gradients.feeds, segment.stacks))
        if template is None:
            if segment.is_unbound:
                return f"*{self._code(segment.stacks[0])}.unbind({segment.dim})"
            return f"*{self._code(Items(segment.stacks[0], segment.dim, feeds))}"
        if not all(
            self._is_constant(node.item) for node in template.nodes if isinstance(node, Fixed)
        ):
            return f"*{self._code(segments.expand(self._capture, [segment]))}"
        are_tensors = [isinstance(slot.type, TensorType) for slot in template.slots] or [False]
        columns = [
            self._code(Items(stack, 0, feeds)) if is_tensor else f"{self._code(stack)}.tolist()"
            for stack, is_tensor in zip(segment.stacks, are_tensors, strict=True)
        ]
        unstack = functools.partial(_unstack, template.nodes, template.roots[0])
        return f"*{self._constant(unstack)}({', '.join(columns)})"


def _unstack(nodes: Any, root: int, *columns: list[Any]) -> list[Any]:
    top = nodes[root]
    if isinstance(top, Compound) and top.form.cls is tuple:  # A flat tuple, the usual record.
        parts = [nodes[child] for child in top.children]
        if parts and not any(isinstance(part, Compound) for part in parts):
            count = len(columns[0])
            fields = ([p.item] * count if isinstance(p, Fixed) else columns[p] for p in parts)
            return list(zip(*fields, strict=True))
    return [
        build_nodes(nodes, leaves, _assemble_plainly)[root] for leaves in zip(*columns, strict=True)
    ]


def _assemble_plainly(form: Form, children: list[Any]) -> Any:
    if form.cls is Either:
        return children[0] if children[2] else children[1]
    return text.render(*children) if form.cls is Text else assemble(form, children)
