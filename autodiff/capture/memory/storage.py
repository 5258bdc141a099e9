"""Mutation and aliasing, in an IR that has neither.

A `Storage` holds the IR value that a tensor's memory has now. A `View` reads it through steps,
again whenever it has changed, and writes to it by scattering back through them.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from autodiff.capture.autograd.forward_mode import note_cut_off
from autodiff.capture.memory.layouts import Layout, Order
from autodiff.capture.memory.path_dependent.choices import Choice
from autodiff.capture.memory.path_dependent.usage import Usage
from autodiff.capture.memory.views import ViewStep, scatter_back
from autodiff.capture.tensors.host import Source
from autodiff.ir import ops
from autodiff.ir.builder import Builder, build_block, builder
from autodiff.ir.errors import ShapeError
from autodiff.ir.graph import Block, Value
from autodiff.ir.ops.gradients import KEPT_HISTORY, role_of
from autodiff.ir.types import TensorType, is_differentiable

_serials = itertools.count()


def open_blocks() -> Iterator[Block]:
    """The blocks being written, innermost first."""
    level: Builder | None = builder()
    graph = builder().graph
    while level is not None and level.graph is graph:
        yield level.block
        level = level.outer


def is_in_scope(value: Value) -> bool:
    block = value.owner if value.node is None else value.node.block
    return any(block is candidate for candidate in open_blocks())


def stop_gradient(value: Value) -> Value:
    note_cut_off(value)
    return _detach(value)


def _detach(value: Value) -> Value:
    """Inside a block a value may come to require a gradient later, so its type is not trusted."""
    if earlier_self(value) is not None:
        assert value.node is not None
        return value.node.inputs[0]
    builder().graph.stops_gradients |= is_differentiable(value.dtype)
    settled = builder().block is builder().graph.block
    if value.type.requires_grad or (not settled and is_differentiable(value.dtype)):
        return ops.detach(value)
    return value


def keep_history(old: Value, new: Value) -> Value:
    """After a write that autograd does not see: new contents, in the old place in the tape."""
    if not old.type.requires_grad:
        return new
    passes_on = build_block([new.type, old.type], lambda gradient, _: [gradient])
    node = builder().insert(
        ops.custom_gradient,
        [new, old],
        [old.type],
        [passes_on],
        name="no_grad write",
        results=1,
        role=KEPT_HISTORY,
    )
    return node.output


def earlier_self(value: Value) -> Value | None:
    """What `keep_history` made `value` from."""
    return value.node.inputs[1] if value.node and role_of(value.node) == KEPT_HISTORY else None


class External(NamedTuple):
    """A real tensor that the function reached."""

    tensor: torch.Tensor
    source: Source
    parameter: Value


class Arrangement(NamedTuple):
    """How an op lays out its result, from the layouts of its operands."""

    operands: Sequence[View]
    rule: Callable[[list[Layout]], Order | None]


class Storage:
    """Memory and its place in autograd's tape. `whole` views all of it.

    One with an `origin` shares that view's memory but not its history, as after `detach`. It has no
    `value` until it gains a history of its own; from then on every write keeps the two in step.
    """

    def __init__(
        self,
        value: Value | None,
        kind: TensorType,
        layout: Layout,
        origin: View | None = None,
        external: External | None = None,
    ) -> None:
        self.value: Value | None = value
        self.origin, self.external = origin, external
        self.root: Storage = self if origin is None else origin.storage.root
        self.whole = View(self, None, (), kind, layout)
        self.serial = -1 if external else next(_serials)
        self.mirrors: list[Storage] = []  # Of a root: those that share it and have a value.
        self.written = self.written_in_tape = self.version_bumped = False
        self.usage: Usage = Usage() if origin is None else self.root.usage
        self.untaped_view = False  # Made by a view op under no_grad, and not by `detach`.
        self.has_own_version = False  # Made by `.data`, whose writes autograd cannot detect.
        self.choice: Choice | None = None
        self.arrangement: Arrangement | None = None  # Kept only if an operand follows a choice.
        self._detached: dict[Value, Value] = {}
        if origin is not None and value is not None:
            self.root.mirrors.append(self)

    @property
    def is_external(self) -> bool:
        return self.root.external is not None

    @property
    def follows_a_choice(self) -> bool:
        """Whether its layout may depend on what a branch or a loop hands on."""
        if self.value is None and self.origin is not None:
            return self.origin.storage.follows_a_choice
        return self.choice is not None or self.arrangement is not None

    def read(self) -> Value:
        if self.value is not None:
            return self.value
        assert self.origin is not None
        source = self.origin.read()
        if source not in self._detached or not is_in_scope(self._detached[source]):
            self._detached[source] = _detach(source)
        return self._detached[source]


class View:
    """What a tensor is: a storage, seen through the steps from `parent`."""

    def __init__(
        self,
        storage: Storage,
        parent: View | None,
        steps: Sequence[ViewStep],
        kind: TensorType,
        layout: Layout,
    ) -> None:
        self.storage: Storage = storage
        self.parent, self.steps = parent, tuple(steps)
        self.layout, self._kind = layout, kind
        self.block = builder().block  # Where it was made.
        self.one_of_many: bool = parent is not None and parent.one_of_many
        self._values: dict[Value, Value] = {}  # By the storage's value.

    @property
    def type(self) -> TensorType:
        value = self.storage.value
        return self._kind.with_requires_grad(value is not None and value.type.requires_grad)

    def derive(self, steps: Sequence[ViewStep], value: Value, layout: Layout) -> View:
        """A view of this one, whose present contents are `value`."""
        view = View(self.storage, self, steps, value.type, layout)
        view._values[self.storage.read()] = value
        return view

    def detached(self) -> View:
        return Storage(None, self._kind, self.layout, origin=self).whole

    def read(self) -> Value:
        value = base = self.storage.read()
        stale, view = [], self
        while view.parent is not None:
            if base in view._values and is_in_scope(view._values[base]):
                value = view._values[base]
                break
            stale.append(view)
            view = view.parent
        for view in reversed(stale):
            source = value
            for step in view.steps:
                value = step(value)
            value = view._values[base] = own_value(value) if value is source else value
        return value

    def replace(self, memory: Memory, value: Value) -> None:
        """Read `value`, which has the same contents, until the storage changes."""
        if self.parent is None:
            memory.set(self.storage, value)
        else:
            self._values[self.storage.read()] = value

    def path(self) -> list[ViewStep]:
        """Every step from the storage to here."""
        views, view = [], self
        while view.parent is not None:
            views.append(view)
            view = view.parent
        return [step for view in reversed(views) for step in view.steps]


def own_value(value: Value) -> Value:
    """A value that gradients can be taken of apart from `value`."""
    return ops.clone(value) if value.type.requires_grad else value


def allocate(value: Value, order: Order | None = None) -> View:
    return Storage(value, value.type, Layout.dense(value.sizes, order)).whole


def allocate_after(value: Value, arrangement: Arrangement) -> View:
    """Memory for the result of an op."""
    view = allocate(value, arrangement.rule([x.layout for x in arrangement.operands]))
    if value.rank > 1 and any(x.storage.follows_a_choice for x in arrangement.operands):
        view.storage.arrangement = arrangement
    return view


class Mark(NamedTuple):
    writes: int
    serial: int


class Memory:
    """Makes every write, and keeps a journal so that loops and branches can undo and carry them."""

    def __init__(self, before_write: Callable[[Storage], None]) -> None:
        self._before_write = before_write
        self.leaves: set[Value] = set()  # The values that `requires_grad_` made.
        self._journal: list[tuple[Storage, Value | None]] = []

    def snapshot(self) -> Mark:
        return Mark(len(self._journal), next(_serials))

    def written_since(self, mark: Mark) -> list[Storage]:
        written = dict.fromkeys(storage for storage, _ in self._journal[mark.writes :])
        return [storage for storage in written if storage.serial < mark.serial]

    def in_order_of_writing(self, storages: Iterable[Storage]) -> list[Storage]:
        """By their last writes, so that none's contents are computed from a later one's."""
        last = {storage: at for at, (storage, _) in enumerate(self._journal)}
        return sorted(storages, key=lambda storage: last.get(storage, -1))

    def restore(self, mark: Mark) -> None:
        while len(self._journal) > mark.writes:
            storage, value = self._journal.pop()
            storage.value = value

    def set(self, storage: Storage, value: Value) -> None:
        self._journal.append((storage, storage.value))
        storage.value = value
        if storage.origin is not None and storage not in storage.root.mirrors:
            storage.root.mirrors.append(storage)

    def is_leaf(self, storage: Storage) -> bool:
        """Whether this is where gradients end. The answer for a real tensor is not guarded."""
        value = storage.value
        while value is not None and (earlier := earlier_self(value)) is not None:
            value = earlier
        if value is None or not value.type.requires_grad or value in self.leaves:
            return True
        external = storage.external
        return external is not None and value is external.parameter and external.tensor.is_leaf

    def write(self, view: View, new: Value, taped: bool, bumps_version: bool = True) -> None:
        """Store `new` in `view`. Autograd sees the write only if it is `taped`."""
        self._before_write(view.storage)
        if view.layout.overlaps_itself:
            raise ShapeError("more than one element of the written tensor is in the same memory")
        storage = view.storage
        if taped and (view.type.requires_grad or new.type.requires_grad):
            self._check_taped_write(view)
        if taped and (storage.value is not None or new.type.requires_grad):
            contents = scatter_back(storage.read(), view.path(), new)
            storage.written_in_tape |= contents.type.requires_grad or view.type.requires_grad
            self.set(storage, contents)
        else:
            contents = self._write_untaped(view, stop_gradient(new))
        storage.written = storage.root.written = True
        storage.usage.note_write()
        storage.root.version_bumped |= bumps_version and not storage.has_own_version
        self._spread(storage, contents)

    def _check_taped_write(self, view: View) -> None:
        if view.type.requires_grad and self.is_leaf(view.storage):
            raise RuntimeError("a leaf that requires a gradient, or its view, is written in place")
        if view.one_of_many or view.storage.untaped_view:
            raise RuntimeError("autograd forbids writing to this view in place")

    def _write_untaped(self, view: View, new: Value) -> Value:
        storage, steps = view.storage, view.path()
        contents = scatter_back(stop_gradient(storage.read()), steps, new) if steps else new
        if storage.value is not None:
            self.set(storage, keep_history(storage.value, contents))
        return contents

    def _spread(self, storage: Storage, contents: Value) -> None:
        """Pass new contents on to the other storages that share the memory."""
        updated = {storage}
        while storage.origin is not None:
            contents = self._write_untaped(storage.origin, stop_gradient(contents))
            storage = storage.origin.storage
            updated.add(storage)
        for mirror in sorted(storage.mirrors, key=lambda mirror: mirror.serial):
            if mirror not in updated and mirror.value is not None and is_in_scope(mirror.value):
                assert mirror.origin is not None
                self.set(mirror, keep_history(mirror.value, stop_gradient(mirror.origin.read())))
