"""Run-time branches: both arms are run, and what they change meets in a `prim::If`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from attrs import Factory, define

from autodiff.capture.control import jumps
from autodiff.capture.control.jumps import BREAK, CONTINUE, ONWARD, RETURN, Jump
from autodiff.capture.control.lists import segments
from autodiff.capture.control.lists.segments import Maybe, Segment
from autodiff.capture.control.snapshots import Addition, Change, Changes, Snapshot
from autodiff.capture.control.templates import (
    ANY,
    Mismatch,
    ObjectMismatch,
    Slot,
    Template,
    needs_number,
)
from autodiff.capture.control.unions import Either
from autodiff.capture.faults import check_expected
from autodiff.capture.memory.storage import Storage
from autodiff.capture.objects import places
from autodiff.capture.objects.places import MISSING
from autodiff.capture.objects.structure import take_apart
from autodiff.capture.rewriting.expressions import FRAME
from autodiff.capture.rewriting.liveness import Exits, Site
from autodiff.capture.tensors.host import FirstStepOnly, SizeVaries, Unsupported
from autodiff.ir import ops
from autodiff.ir.builder import Builder, builder
from autodiff.ir.control import insert_branch
from autodiff.ir.graph import Block, Value
from autodiff.ir.shorthands import filled
from autodiff.ir.symbols import symbols_defined
from autodiff.ir.types import BOOL, TensorType, symbols_in

if TYPE_CHECKING:
    from autodiff.capture.session import Capture

Arm = Callable[[], Any]

_MISSING_ARM = "a branch that was not compiled is taken"
_RAISING_ARM = "a branch that ends in an error is taken"
_HANDLERS = {"catching", "context"}  # The hooks that `except` and `with` are rewritten to call.


def took_missing_arm(error: BaseException) -> bool:
    """Whether compiled code stopped at an arm that capture had left out."""
    return str(error).startswith(_MISSING_ARM)


def leaves_out_an_arm(block: Block) -> bool:
    checks = (node for node in block.walk() if node.op is ops.assert_)
    return any(node.attributes["message"].startswith(_MISSING_ARM) for node in checks)


class Variables:
    """The local variables that the parts of one statement share, and when each is dead."""

    def __init__(
        self, site: Site, part: Any, exits: Callable[[], Exits | None] | None = None
    ) -> None:
        self.site, self.part = site, part
        self._exits = exits or (lambda: site.exits)
        cells = zip(part.__closure__ or (), part.__code__.co_freevars, strict=True)
        self._names = {id(cell): name for cell, name in cells}

    def name_of(self, holder: Any) -> str | None:
        """None unless this is a variable that only the function's own statements can read."""
        name = self._names.get(id(holder))
        if name is None or self._exits() is None or name in self.site.always:
            return None
        return name

    def is_dead(self, holder: Any, ending: Jump | None) -> bool:
        name, exits = self.name_of(holder), self._exits()
        if name is None or exits is None:
            return False
        live = {BREAK: exits.broken, CONTINUE: exits.continued, RETURN: frozenset()}
        kinds = jumps.spelled_out(ending).kinds
        return not any(name in live.get(kind, exits.normal) for kind in kinds)


@define
class Outcome:
    """What one arm did."""

    block: Block
    result: Any = None
    is_complete: bool = False
    changes: Changes = Factory(lambda: Changes({}, {}))
    stored: dict[Any, Value] = Factory(dict)
    values: dict[int, Value] = Factory(dict)  # Of its tensors, by identity, as it left them.


def branch(
    capture: Capture, condition: Any, then: Arm, otherwise: Arm, variables: Variables
) -> Any:
    """An `if` statement. The arms return how they ended."""
    if isinstance(condition, bool):
        return then() if condition else otherwise()
    return _Fork(capture, condition, variables).run(then, otherwise)


def choose(capture: Capture, condition: Any, then: Arm, otherwise: Arm) -> Any:
    """A conditional expression."""
    condition = capture.truth(condition)
    if isinstance(condition, bool):
        return then() if condition else otherwise()
    return _Fork(capture, condition, None).run(then, otherwise)


def then(capture: Capture, ending: Jump | None, rest: Arm, variables: Variables) -> Jump | None:
    """Run `rest` unless the block has jumped."""
    if ending is None or ONWARD not in ending.kinds:
        return ending or rest()
    jumped = jumps.having_jumped(ending)
    return branch(capture, jumps.goes_on(capture, ending), rest, lambda: jumped, variables)


def placeholder(kind: Any) -> Any:
    """A value of this type that nothing will read."""
    if isinstance(kind, TensorType):
        return filled(kind, 0)
    return {torch.int64: 0, torch.float64: 0.0, torch.bool: False}[kind.dtype]


def check_scope(block: Block, slots: Sequence[Slot]) -> None:
    bound = {symbol for node in block.walk() for symbol in symbols_defined(node)}
    for slot in slots if bound else ():
        if not bound.isdisjoint(symbols_in(slot.type)):
            raise Unsupported(f"the size of `{slot.path}` depends on data inside a loop or branch")


class _Fork:
    def __init__(self, capture: Capture, condition: Any, variables: Variables | None) -> None:
        self.capture, self.tracer = capture, capture.tracer
        self.condition, self.variables = condition, variables
        # In a loop, types that differ by the index alone are better settled by peeling.
        on_data = not capture.rolling or depends_on_data(self.tracer.value_of(condition))
        self.template, self.on_data = Template(capture, allows_either=on_data), on_data
        self._setters: list[Callable[[Any], None]] = []  # One for each root of the template.

    def run(self, *arms: Arm) -> Any:
        capture, location = self.capture, self.capture.location()
        if location in capture.unrolled and not capture.rolling:
            reason = "what it chooses is changed in place"
            return arms[not capture.pick_arm(self.condition, False, reason)]()
        outcomes: list[Outcome] = []
        try:
            snapshot = self._try_arms(arms, outcomes)
            return self._merge(outcomes, snapshot)
        except (Exception, Unsupported) as error:
            check_expected(error)
            builder().location = location
            for outcome in outcomes:
                outcome.block.discard()
            raised = capture.was_raising(error)
            both_ran = len(outcomes) == 2 and outcomes[1].is_complete
            if both_ran and capture.rolling and self._may_go_one_way(error):
                reason = f"{_MISSING_ARM}: {error}"
                return arms[not capture.guess_for_all_steps(self.condition, location, reason)]()
            if (
                not raised
                and capture.rolling
                and (both_ran or capture.takes_every_arm or self._loop_may_help(error))
            ):
                raise
            by_index = raised and not self.on_data and _may_be_caught(error)
            reason = f"it raises {type(error).__name__}"
            if isinstance(error, Unsupported) and not raised:
                reason = error.reason
        # Only one arm is compiled: the one that did not fail, or else the second.
        holds = len(outcomes) == 2 and not both_ran
        reason = f"{_RAISING_ARM if raised else _MISSING_ARM}: {reason}"
        if by_index:
            capture.suppose(self.condition, holds, reason, guess=self._guess_no_step_raises())
        elif raised:
            capture.suppose(self.condition, holds, reason)
        else:
            holds = capture.pick_arm(self.condition, holds, reason)
        return arms[not holds]()

    def _guess_no_step_raises(self) -> int:
        """If one does, the loop is unrolled, so that the exception can reach its handler."""
        reason = "a step raises an exception that is caught"
        if (guess := self.capture.guess_for_line(reason)) is None:
            raise Unsupported(reason, (self.tracer.value_of(self.condition),))
        return guess

    def _try_arms(self, arms: Sequence[Arm], outcomes: list[Outcome]) -> Snapshot:
        capture = self.capture
        location, watched = capture.location(), capture.aliases.position()
        with Snapshot(capture, [*arms, self.variables and self.variables.part]) as snapshot:
            for arm in arms:
                outcomes.append(outcome := Outcome(Block(self.tracer.graph)))
                try:
                    with Builder(outcome.block, location), capture.branching():
                        capture.note(self.condition, arm is arms[0])
                        self._try(arm, outcome, snapshot)
                    capture.aliases.check(watched, snapshot.mark)
                    outcome.is_complete = True
                finally:
                    capture.aliases.forget(watched)
                    snapshot.restore()
        builder().location = location
        return snapshot

    def _try(self, arm: Arm, outcome: Outcome, snapshot: Snapshot) -> None:
        modes = self.capture.modes()
        outcome.result = arm()
        if self.capture.modes() != modes:
            raise Unsupported("a branch on a run-time value changes the grad or autocast mode")
        outcome.changes = changes = snapshot.changes()
        outcome.stored = {storage: storage.read() for storage in snapshot.written_storages()}
        pending = [outcome.result, *(change.new for change in changes.places.values())]
        pending += [addition.items for addition in changes.additions.values()]
        seen = set()
        for item in pending:
            if id(item) in seen or self.capture.external.owns(item):
                continue
            seen.add(id(item))
            if isinstance(item, torch.Tensor):
                outcome.values[id(item)] = self.tracer.value_of(item)
            elif (parts := take_apart(item)) is not None:
                pending += parts[1]

    def _may_go_one_way(self, error: BaseException) -> bool:
        """No peeling settles a choice of objects by data. A region can learn that steps differ."""
        may_guess = self.capture.is_region and not self.capture.takes_every_arm
        return may_guess and self.on_data and isinstance(error, ObjectMismatch)

    def _loop_may_help(self, error: BaseException) -> bool:
        """Whether an enclosing loop might capture the arm by peeling or unrolling."""
        by_index = isinstance(error, (Mismatch, FirstStepOnly, SizeVaries, segments.Growing))
        return by_index or needs_number(error) or not self.on_data

    # Merging.

    def _add(self, path: str, samples: Sequence[Any], setter: Callable[[Any], None]) -> None:
        self.template.add(path, samples)
        self._setters.append(setter)

    def _merge(self, outcomes: list[Outcome], snapshot: Snapshot) -> Any:
        first, second = outcomes
        self.template.lasts = snapshot.existed
        for change in {**first.changes.places, **second.changes.places}.values():
            self._merge_place(change, outcomes)
        for addition in {**first.changes.additions, **second.changes.additions}.values():
            self._merge_additions(addition, outcomes)
        merged: list[Any] = []
        if self.variables is None:
            self._add("the result", [first.result, second.result], merged.append)
        else:
            endings = [jumps.spelled_out(outcome.result) for outcome in outcomes]
            self._add("the way out", [ending.code for ending in endings], merged.append)
            self._add("the result", [ending.value for ending in endings], merged.append)
        self._check_objects(outcomes)
        with self._all_or_nothing(first.block, snapshot):
            built = self._emit(outcomes, snapshot)
            for setter, root in zip(self._setters, self.template.roots, strict=True):
                setter(built[root])
        if self.variables is None:
            return merged[0]
        return jumps.jump(endings[0].kinds | endings[1].kinds, *merged)

    @contextlib.contextmanager
    def _all_or_nothing(self, arm: Block, snapshot: Snapshot) -> Iterator[None]:
        """If the merge fails half way, one arm is run again, from the state before both."""
        watched = self.capture.aliases.position()
        try:
            yield
        except (Exception, Unsupported):
            self.capture.aliases.forget(watched)
            snapshot.restore()
            nodes = builder().block.nodes
            for node in reversed(nodes[nodes.index(arm.node) :] if arm.node else []):
                node.erase()
            raise

    def _merge_place(self, change: Change, outcomes: list[Outcome]) -> None:
        holder, key, variables = change.holder, change.key, self.variables
        samples = []
        for outcome in outcomes:
            own = outcome.changes.places.get((id(holder), key))
            dead = variables is not None and variables.is_dead(holder, outcome.result)
            samples.append(ANY if dead else change.old if own is None else own.new)
        if variables and variables.name_of(holder) and any(s is MISSING for s in samples):
            samples = [ANY, ANY]  # Reading it may be an error, so only eager can.
        if isinstance(holder, dict) and self.on_data and any(s is MISSING for s in samples):
            samples = [Either(MISSING, ANY, True) if s is MISSING else s for s in samples]
            self.capture.external.has_unsure_keys = True
        self._add(change.path, samples, lambda new: self.capture.external.write(holder, key, new))

    def _merge_additions(self, addition: Addition, outcomes: list[Outcome]) -> None:
        holder, path, capture = addition.holder, addition.path, self.capture
        added = [outcome.changes.additions.get(id(holder)) for outcome in outcomes]
        if any(entry and entry.in_front for entry in added):
            raise Unsupported(f"a branch on a run-time value inserts at the front of `{path}`")
        lists = [entry.items if entry else [] for entry in added]

        def append(item: Any) -> None:
            capture.external.append(holder, [item])

        def append_maybe(item: Maybe) -> None:
            append(item if capture.rolling else segments.from_maybe(capture, item))

        if len(lists[0]) == len(lists[1]) and not any(map(segments.has_runs, lists)):
            for pair in zip(*lists, strict=True):
                self._add(f"{path}[-1]", pair, append)
            return
        for side, items in enumerate(lists):
            for item in items:
                if isinstance(item, Segment):
                    raise Unsupported(f"a loop under a run-time condition appends to `{path}`")
                cases = [item if isinstance(item, Maybe) else Maybe(item, True), Maybe(ANY, False)]
                self._add(f"{path}[-1]", cases[::-1] if side else cases, append_maybe)

    def _emit(self, outcomes: list[Outcome], snapshot: Snapshot) -> list[Any]:
        tracer, template = self.tracer, self.template
        storages = list({**outcomes[0].stored, **outcomes[1].stored})
        for side, outcome in enumerate(outcomes):
            with Builder(outcome.block, builder().location) as inner:
                for storage, value in outcome.stored.items():
                    tracer.set_stored(storage, value)
                results = [self._value(slot, side, outcome) for slot in template.slots]
                results += [storage.read() for storage in storages]
                outcome.block.set_results(map(inner.value, results))
            tracer.restore(snapshot.mark)
        blocks = [outcome.block for outcome in outcomes]
        node = insert_branch(tracer.value_of(self.condition), blocks)
        for slot, output in zip(template.slots, node.outputs, strict=False):
            output.type = slot.type
        for storage, value in zip(storages, node.outputs[len(template.slots) :], strict=True):
            tracer.set_stored(storage, value)
        leaves = [
            tracer.wrap(value, like=slot.last if isinstance(slot.type, TensorType) else None)
            for slot, value in zip(template.slots, node.outputs, strict=False)
        ]
        for slot, leaf in zip(template.slots, leaves, strict=True):
            if isinstance(leaf, torch.Tensor):
                tracer.record_choice(node, leaf, slot.samples)
        built = template.build_all(leaves)
        self._watch(leaves, built, snapshot)
        return built

    def _value(self, slot: Slot, side: int, outcome: Outcome) -> Any:
        sample = slot.samples[side]
        if sample is ANY:
            return placeholder(slot.type)
        known = outcome.values.get(id(sample))
        return self.tracer.value_of(sample) if known is None else known

    def _check_objects(self, outcomes: list[Outcome]) -> None:
        touched = {key for outcome in outcomes for key, _ in outcome.changes.places}
        touched.update(*(outcome.changes.additions for outcome in outcomes))
        for samples in self.template.mutable.values():
            for sample in samples:
                if id(sample) in touched or id(places.instance_dict(sample)) in touched:
                    raise Unsupported("a branch both changes an object and replaces it")
        for outcome in outcomes:
            check_scope(outcome.block, self.template.slots)

    def _watch(self, leaves: list[Any], built: list[Any], snapshot: Snapshot) -> None:
        """What an arm hands on unchanged is now a copy, which is right only until it is written."""
        template, aliases = self.template, self.capture.aliases
        watch = functools.partial(
            aliases.watch, what="a value chosen by a branch", branch=builder().location
        )
        copies = template.note_copies(built) + [x for x in leaves if isinstance(x, torch.Tensor)]
        takers: dict[int, dict[int, Any]] = {}  # Of what each arm made.
        for copy in copies:
            origins = aliases.origins(copy, snapshot.existed)[1:]
            if older := list(filter(snapshot.existed, origins)):
                watch([copy, *older], frozen=not all(isinstance(x, Storage) for x in older))
            for origin in itertools.filterfalse(snapshot.existed, origins):
                takers.setdefault(id(origin), {})[id(copy)] = copy
        for group in {tuple(group): group for group in takers.values() if len(group) > 1}.values():
            watch(group.values(), frozen=False)
        watch(leaves[at] for at in template.shared_slots())
        watch(segments.copied_stacks(built, leaves))


def _may_be_caught(error: BaseException) -> bool:
    """Whether it may just end an iterator, or a function that is being captured has a handler."""
    frame = inspect.currentframe()
    while frame is not None:
        if FRAME in frame.f_code.co_freevars and not _HANDLERS.isdisjoint(frame.f_code.co_names):
            return True
        frame = frame.f_back
    return isinstance(error, StopIteration)


def depends_on_data(condition: Value) -> bool:
    pending, seen = [condition], set()
    for value in pending:
        # A flag that a loop carries may have been set by data in an earlier step.
        is_carried = value.owner is not None and value is not value.owner.parameters[0]
        if isinstance(value.type, TensorType) or (is_carried and value.type == BOOL):
            return True
        if value.node is not None and value not in seen:
            seen.add(value)
            pending += value.node.operands()
    return False
