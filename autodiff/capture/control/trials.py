"""Turns the step of one loop into the body of a `prim::Loop`.

The step is run on trial, with a run-time index, to see what it changes. Those places are given
stand-ins and it is run again, until a trial finds nothing new. That trial is the loop's body.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from autodiff.capture.control import jumps
from autodiff.capture.control.branches import Variables, check_scope, leaves_out_an_arm
from autodiff.capture.control.carrying import Carried, is_invariant, like, size_of, stride_between
from autodiff.capture.control.jumps import Jump
from autodiff.capture.control.lists import lookup, stacking
from autodiff.capture.control.lists.concatenation import Concatenation
from autodiff.capture.control.lists.growth import AddedItems, Growth, count_added
from autodiff.capture.control.lists.positions import LONGEST_LAG
from autodiff.capture.control.lists.segments import Growing, ReadWhole
from autodiff.capture.control.lists.tables import Tabulate
from autodiff.capture.control.replaced import Replaced
from autodiff.capture.control.resizing import LaterSymbols, ResizedTensor, changing_dims, key_of
from autodiff.capture.control.snapshots import Change, Changes, Snapshot
from autodiff.capture.control.templates import ANY, Mismatch, Slot, Template, TooEarly
from autodiff.capture.faults import check_expected
from autodiff.capture.memory.path_dependent.aliases import Aliased
from autodiff.capture.memory.path_dependent.sharing import find_sharing
from autodiff.capture.objects import places
from autodiff.capture.objects.structure import is_same
from autodiff.capture.tensors.host import SizeVaries, Unsupported
from autodiff.ir import ops
from autodiff.ir.builder import Builder, builder
from autodiff.ir.control import UNBOUNDED
from autodiff.ir.errors import Location
from autodiff.ir.estimates import estimate
from autodiff.ir.graph import Block, Value
from autodiff.ir.ops.registry import CONSTANT
from autodiff.ir.sizes import Size, StepIndex, Symbol, as_symbol, split_linear, substitute
from autodiff.ir.types import INT, TensorType

if TYPE_CHECKING:
    from autodiff.capture.session import Capture

_MOST_TRIALS = 12
_LOOSE_LIMIT = 4096  # Of a loop that can break: too high to make room for.
CODE, VALUE, TRIPS = "the way out", "the result", "the count of steps"


class Plain(Unsupported):
    """The loop is Python's own business: it does no work on tensors."""


class Once(Plain):
    """The loop never goes round."""


class Counted(Unsupported):
    """A `while` loop turns out to take a number of steps that is known beforehand."""

    def __init__(self, trips: Any) -> None:
        super().__init__("the loop is counted")
        self.trips = trips


class Trials:
    """`step(index)` returns how it ended. `trips` is None for a `while` loop.

    Only if it `varies` may sizes change from step to step.
    """

    def __init__(
        self,
        capture: Capture,
        variables: Variables,
        step: Callable[[Any], Jump | None],
        trips: Any,
        entry: Jump | None,
        has_peeled: bool,
        varies: bool = False,
        finds_counters: bool = True,
    ) -> None:
        self.capture, self.tracer, self.external = capture, capture.tracer, capture.external
        self.variables, self.step, self.has_peeled = variables, step, has_peeled
        self.trips, self.entry, self.finds_counters = trips, entry, finds_counters
        self.varies, self.local = varies, LaterSymbols()
        self.resized: dict[Any, ResizedTensor] = {}
        self._guessed_steps: tuple[int, int] | None = None
        self.limit: Any = UNBOUNDED
        if trips is not None:
            try:
                self.limit = self.tracer.numbers.as_size(trips)
            except SizeVaries:  # It changes between the steps of an outer loop, whose sizes do not.
                self.limit = self.tracer.value_of(trips)
        # Unknown until a step has been tried. A loop that depends on data must be rolled anyway.
        is_optional = entry is None and (trips is None or is_invariant(trips))
        self.is_bookkeeping = None if is_optional else False
        start = jumps.spelled_out(entry)
        self.own: dict[Any, Any] = {CODE: start.code, VALUE: start.value, TRIPS: 0}
        self.kinds = start.kinds
        self.carried: dict[tuple[int, Any], Carried] = {}
        self.dead: dict[int, Any] = {}
        self.growths: dict[int, Growth] = {}
        self.only_read: dict[int, list[Any]] = {}  # Lists that seemed about to grow.
        self.storages: dict[Any, TensorType] = {}
        self.template = Template(capture)
        self.published: list[Any] = []
        self.replaced = Replaced(self)
        self._taped: set[int] = set()  # The identities of samples that have required a gradient.
        self.is_warming_up = False  # Whether a `max` or `min` of the index settles in a few steps.
        self.needs_a_step = False  # Whether some variable has no value before the first step.

    def settle(self, location: Location) -> None:
        """Write `block`. Python's state and the tensors' are left as they were."""
        capture = self.capture
        reports, watched = len(capture.loops), capture.aliases.position()
        with Snapshot(capture, self._roots()) as self.before:
            for _ in range(_MOST_TRIALS):
                self.block, settled = Block(self.tracer.graph), False
                if not self.varies:
                    self.tracer.numbers.steady.add(self.block)
                try:
                    with Builder(self.block, location), capture.inside(self):
                        settled = self._trial(watched)
                except Growing as found:
                    is_own = found.body in (None, self) and id(found.items) not in self.only_read
                    if not is_own or not self._outlives_trial(found.items):
                        raise
                    self._expect(found)
                except (Exception, Unsupported) as error:
                    check_expected(error)
                    if self.is_for_outer_loop(error):
                        raise
                    if self.is_bookkeeping and not isinstance(error, Plain):
                        raise Plain("it does no work on tensors") from None
                    if self.is_warming_up and self._passes_with_first_steps(error):
                        raise TooEarly("a window") from None
                    if not self._expect_whole(error):
                        raise
                finally:
                    capture.aliases.forget(watched)
                    self.before.restore()
                    self.replaced.end_trial()
                    if not settled:
                        self.block.discard()
                        del capture.loops[reports:]
                if settled:
                    break
            else:
                raise Unsupported("what a step changes does not settle")

    def is_for_outer_loop(self, error: BaseException) -> bool:
        is_outer = isinstance(error, SizeVaries) and error.body not in (None, self.block)
        return is_outer or isinstance(error, Tabulate)

    def _passes_with_first_steps(self, error: BaseException) -> bool:
        if not isinstance(error, SizeVaries):
            return type(error) is Unsupported
        index = as_symbol(self.index.size)
        if self.varies or index is None:
            return False
        first = min(LONGEST_LAG, index.high - 1) if isinstance(index.high, int) else LONGEST_LAG
        later = Symbol("later", 0, None if index.high is None else index.high - first)
        return not self.local.are_in(substitute(error.size, {index: later.size + first}))

    def _expect_whole(self, error: BaseException) -> bool:
        """Whether the next trial can give the steps the list that they asked for."""
        growth = self.growths.get(id(error.items)) if isinstance(error, ReadWhole) else None
        if growth is None or not self.varies or growth.is_read_whole:
            return False
        growth.is_read_whole, growth.depth = True, 0
        self.carried.pop((id(self.own), id(growth.holder)), None)
        return True

    def most_steps(self) -> Size:
        """With no limit, or a loose one, it is a guess. A call that exceeds it compiles again."""
        if self.trips is not None:
            trips = size_of(self.trips)
            if len(self.kinds) == 1 or estimate(trips) <= _LOOSE_LIMIT:
                return trips
        self._guessed_steps = self._guessed_steps or self.capture.guess_most_steps()
        return self._guessed_steps[0]

    def _roots(self) -> list[Any]:
        return [
            self.variables.part,
            self.step,
            self.own,
            *[g.holder for g in self.growths.values()],
        ]

    def _expect(self, found: Growing) -> None:
        holder = found.items
        growth = self.growths.setdefault(id(holder), Growth(holder, "a list"))
        if growth.per_step is None or (growth.in_front and found.offset is not None):
            raise Unsupported(found.reason)
        growth.depth = max(growth.depth, found.depth)
        if found.offset is not None:
            growth.offset, growth.stride = found.offset, found.stride
            # Before the position was seen to move, the store looked like one to a fixed place.
            self.carried = {k: x for k, x in self.carried.items() if x.holder is not holder}
        self.carried.pop((id(self.own), id(holder)), None)

    # One trial.

    def _trial(self, watched: tuple[int, int]) -> bool:
        capture, tracer = self.capture, self.tracer
        high = None if self.trips is None else size_of(self.trips) - 1
        self.index = tracer.numbers.runtime_int(self.block.add_parameter(INT), 0, high, StepIndex)
        self.stored: list[torch.Tensor] = []  # In tables.
        self.rows_read: dict[
            int, tuple[list[Any], Any]
        ] = {}  # Copies, and the lists they are from.
        self._install()
        self.replaced.learn()
        modes = capture.modes()
        with Snapshot(capture, self._roots()) as self.inside:
            start = capture.aliases.position()
            ending = self.step(self.index)
            self.used = capture.aliases.used_since(start)
            if capture.modes() != modes:
                raise Unsupported("a step changes the grad or autocast mode")
            if not jumps.may_go_on(ending):
                raise Once("its first step always leaves it")
            for growth, published in zip(self.growths.values(), self.published, strict=True):
                growth.end_step(capture, published)
            self._record_own(ending)
            changes = self.inside.changes()
        self.is_bookkeeping = self.is_bookkeeping is not False and not self._works_on_tensors()
        settled = self._learn_lists(changes) & self._learn_places(changes) & self._learn_storages()
        if not settled or not self.template.is_like(after := self._unify()):
            return False
        peers = list(self.resized_slots.values())
        leaving = {at: tracer.value_of(after.slots[at].last) for at in self.resized_slots}
        if not all([each.learn(leaving[at], peers) for at, each in self.resized_slots.items()]):
            return False
        if self.is_bookkeeping and not self._only_makes_room(changes):
            raise Plain("it does no work on tensors")
        self._find_count(ending)
        self.template = after
        self.rows = {
            key: AddedItems(capture, addition.path, addition.items, self.local)
            for key, addition in changes.additions.items()
        }
        self.sharing = find_sharing(self, changes)
        self.replaced.check()
        capture.aliases.check(watched, self.inside.mark)
        self._close(ending)
        capture.conditional_grad.check_step(self.block)
        return True

    def _works_on_tensors(self) -> bool:
        return any(
            isinstance(value.type, TensorType) and not _is_table(value)
            for node in self.block.walk()
            for value in (*node.inputs, *node.outputs)
        )

    def _only_makes_room(self, changes: Changes) -> bool:
        """As `[None for _ in range(n)]` does. Running it would fix `n`."""
        added = [item for addition in changes.additions.values() for item in addition.items]
        is_symbolic = isinstance(self.trips, torch.SymInt)
        return is_symbolic and not self.carried and len(added) == 1 and added[0] is None

    def _install(self) -> None:
        """Put a stand-in in every place that is known to change."""
        capture, tracer, block = self.capture, self.tracer, self.block
        for growth in self.growths.values():
            growth.reset()
            self._cut_to_offset(growth)
            place = id(self.own), id(growth.holder)
            if growth.depth and place not in self.carried:
                tail = self._outside_body(growth.last_items)
                self.carried[place] = Carried(self.own, place[1], growth.path, [tail])
            elif growth.is_read_whole and place not in self.carried:
                samples = self._outside_body(functools.partial(growth.first_stacks, self.local))
                self.carried[place] = Carried(self.own, place[1], growth.path, samples)
        self.template = self._unify()
        self._find_resized()
        self.stand_ins = [self._stand_in(at, slot) for at, slot in enumerate(self.template.slots)]
        self.built = self.template.build_all(self.stand_ins)
        roots = iter(self.template.roots)
        for entry in self.carried.values():
            if entry.joined is not None:
                value = entry.joined.stand_in(capture, block, entry.samples[0])
            elif entry.stride is not None:
                value = entry.samples[0] + entry.stride * self.index
            else:
                value = self.built[next(roots)]
            self.external.write(entry.holder, entry.key, value)
        for storage, kind in self.storages.items():
            capture.conditional_grad.note_initial(
                carried := block.add_parameter(kind), storage.read()
            )
            tracer.set_stored(storage, carried)
        for key, growth in self.growths.items():
            growth.begin_step(capture, self.index, self.own.get(key, ()))
        self.published = [growth.publish(capture) for growth in self.growths.values()]

    def _find_resized(self) -> None:
        self.resized_slots: dict[int, ResizedTensor] = {}
        for at, slot in enumerate(self.template.slots):
            if changing_dims(slot):
                if (key := key_of(slot)) not in self.resized:
                    self.resized[key] = ResizedTensor(
                        self.tracer, slot, self.local, self.most_steps
                    )
                self.resized_slots[at] = self.resized[key]
        if self._guessed_steps is not None:
            steps, number = self._guessed_steps
            reason = f"a loop whose state grows takes more than {steps} steps"
            fits = self.tracer.wrap(ops.lt(self.tracer.value_of(self.index), steps))
            self.capture.assume(fits, reason, guess=number, protects=True)
            (index,) = self.index.size.symbols
            index.high = steps - 1

    def _stand_in(self, at: int, slot: Slot) -> Any:
        tracer, initial = self.tracer, slot.samples[0]
        if (resized := self.resized_slots.get(at)) is not None:
            value, carried = resized.enter(self.block, slot.type, self.index.size), resized.buffer
        else:
            value = carried = self.block.add_parameter(slot.type)
        stand_in = tracer.wrap(value, like=like(slot.last, slot.type))
        if isinstance(stand_in, torch.Tensor):
            tracer.begin_choice(stand_in)
            if initial is not ANY:
                start = self._outside_body(lambda _: tracer.value_of(initial))
                self.capture.conditional_grad.note_initial(carried, start)
        return stand_in

    def _outside_body(self, function: Callable[[Capture], Any]) -> Any:
        outer = builder().outer
        assert outer is not None
        with outer:
            return function(self.capture)

    def _cut_to_offset(self, growth: Growth) -> None:
        if growth.offset is None:
            return
        if self.trips is None:
            raise Unsupported("a `while` loop stores into a list by its count of steps")
        self._outside_body(lambda capture: growth.cut_to_offset(capture, self.trips))

    def _record_own(self, ending: Jump | None) -> None:
        if ending is not None:
            self.kinds |= ending.kinds
            self.own[CODE] = ending.code
            if ending.value is not ANY:
                self.own[VALUE] = ending.value
        if len(self.kinds) > 1:
            self.own[CODE] = jumps.spelled_out(ending).code
            self.own[TRIPS] = self.trips_so_far = self.index + 1
        for key, growth in self.growths.items():
            if growth.depth:
                depths = range(growth.depth, 0, -1)
                self.own[key] = tuple(lookup.latest(growth.holder, depth) for depth in depths)
            elif growth.is_read_whole:
                self.own[key] = growth.stacks(self.capture, self.local)

    # Learning from a trial. Each returns whether it found nothing new.

    def _learn_places(self, changes: Changes) -> bool:
        capture, known = self.capture, True
        for entry in self.carried.values():
            new = places.get(entry.holder, entry.key)
            if entry.stride is not None:
                expected = entry.samples[0] + entry.stride * self.index
                if not is_same(stride_between(expected, new), entry.stride):
                    entry.stride, known = None, False
            entry.samples.append(new)
            self._regroup(entry)
        for key, change in changes.places.items():
            holder = change.holder
            if key in self.carried or id(holder) in self.dead:
                continue
            if self.replaced.takes(change):
                continue
            name = self.variables.name_of(holder)
            if name is not None and name not in self.variables.site.read_after_loop:
                self.dead[id(holder)] = holder
                continue
            if (growth := self._as_growth(change)) is not None:
                self.growths[id(growth.holder)], known = growth, False
                continue
            if type(change.old) is type(change.new) is bool and not self.has_peeled:
                raise Mismatch(change.path, str(change.old), str(change.new))  # A first-step flag.
            entry = Carried(holder, change.key, change.path, [change.old, change.new])
            if holder is not self.own:
                entry.stride = (
                    stride_between(change.old, change.new) if self.finds_counters else None
                )
                if not self.varies:
                    entry.joined = Concatenation.find(capture, change.old, change.new)
            self._regroup(entry)
            self.carried[key], known = entry, False
        return self.replaced.learn() and known

    def _regroup(self, entry: Carried) -> None:
        """A row that an inner loop builds may be longer in each step."""
        if self.varies and not entry.is_run and stacking.is_long_row(entry.samples[-1]):
            first = self._outside_body(lambda capture: stacking.as_run(capture, entry.samples[0]))
            entry.is_run, entry.samples = True, [first, entry.samples[-1]]
        if entry.is_run:
            entry.samples[-1] = stacking.as_run(self.capture, entry.samples[-1])

    def _as_growth(self, change: Change) -> Growth | None:
        if change.holder is self.own or self.external.owns(change.old):
            return None
        return Growth.by_rebinding(change)

    def _outlives_trial(self, holder: Any) -> bool:
        return self.before.existed(holder) or id(holder) in self.growths

    def _learn_lists(self, changes: Changes) -> bool:
        known = True
        for key, addition in changes.additions.items():
            if not self._outlives_trial(addition.holder):
                raise Aliased(f"a step appends to `{addition.path}`, and then replaces it")
            count, growth = count_added(self.capture, addition.items), self.growths.get(key)
            if growth is None:
                self.growths[key] = Growth(addition.holder, addition.path, addition.in_front, count)
                known = False
            elif growth.in_front != addition.in_front:
                growth.in_front, known = addition.in_front, False
                self.carried.pop((id(self.own), key), None)
            elif growth.per_step is not None and not is_same(growth.per_step, count):
                growth.per_step, known = count if growth.per_step == 1 else None, False
        for key, growth in list(self.growths.items()):
            growth.has_grown |= key in changes.additions
            if not growth.has_grown and growth.offset is None and growth.rebound is None:
                self.only_read[key], known = self.growths.pop(key).holder, False
                self.carried.pop((id(self.own), key), None)
                continue
            is_irregular = len(self.kinds) > 1 or growth.in_front or growth.per_step != 1
            if key not in changes.additions or (growth.offset is not None and is_irregular):
                raise Mismatch(growth.path, "added to", "not")
        return known

    def _learn_storages(self) -> bool:
        known = True
        for storage in self.before.written_storages():
            kind, old = storage.read().type, self.storages.get(storage)
            if old is None or (kind.requires_grad and not old.requires_grad):
                self.storages[storage], known = kind, False
        return known

    def _unify(self) -> Template:
        template = Template(self.capture, allows_resizing=self.varies)
        template.lasts = self.before.existed
        width = max((len(entry.samples) for entry in self.carried.values()), default=0)
        for entry in self.carried.values():
            if not entry.is_general:
                continue
            # Every place needs as many samples as the others, for what they share to be seen.
            first, *later = entry.samples
            samples = [first, *[first] * (width - len(entry.samples)), *later]
            try:
                template.add(entry.path, samples)
            except Mismatch:
                if first is ANY or not self._is_written_first(entry):
                    raise
                entry.samples[0] = ANY
                template.add(entry.path, [ANY] * (len(samples) - len(later)) + later)
                self.needs_a_step = True
        self._keep_taped(template.slots)
        return template

    def _keep_taped(self, slots: list[Slot]) -> None:
        """A sample that a write in place made require a gradient loses that when its trial ends."""
        for at, slot in enumerate(slots):
            if not isinstance(slot.type, TensorType):
                continue
            tensors = [sample for sample in slot.samples if sample is not ANY]
            self._taped.update(id(x) for x in tensors if self.tracer.type_of(x).requires_grad)
            if not self._taped.isdisjoint(map(id, tensors)):
                slots[at] = slot._replace(type=slot.type.with_requires_grad(True))

    def _is_written_first(self, entry: Carried) -> bool:
        name, read = self.variables.name_of(entry.holder), self.variables.site.read_by_step
        return name is not None and read is not None and name not in read

    def _find_count(self, ending: Jump | None) -> None:
        """Raise `Counted` if the only way out is a counter passing a bound."""
        if self.trips is not None or self.kinds != {jumps.ONWARD, jumps.FINISHED} or self.entry:
            return
        if leaves_out_an_arm(self.block):  # It might move the counter, or break.
            return
        node = self.tracer.value_of(jumps.goes_on(self.capture, ending)).node
        signs = {ops.lt: (1, 1), ops.le: (1, 0), ops.gt: (-1, 1), ops.ge: (-1, 0)}
        if node is None or node.op not in signs or any(v.type != INT for v in node.inputs):
            return
        left, right = (
            self.tracer.numbers.from_size(v.literal) if v.is_constant else self.tracer.wrap(v)
            for v in node.inputs
        )
        sign, strict = signs[node.op]
        slack = sign * (right - left) - strict
        if isinstance(slack, torch.SymInt):
            fall, start = split_linear(slack.size, as_symbol(self.index.size))  # type: ignore[attr-defined, arg-type]
            start = self.tracer.numbers.from_size(start)
            if isinstance(fall, int) and fall < 0 and is_invariant(start):
                raise Counted(start // -fall + 2 if start >= 0 else 1)

    def _close(self, ending: Jump | None) -> None:
        """Give the body its results."""
        capture, tracer, block = self.capture, self.tracer, self.block
        slots = self.template.slots
        check_scope(block, slots)
        results = [tracer.value_of(jumps.goes_on(capture, ending))]
        results += [tracer.value_of(slot.last) for slot in slots]
        results += [storage.read() for storage in self.storages]
        self.stacked = [
            tracer.value_of(leaf) for rows in self.rows.values() for leaf in rows.leaves
        ]
        block.set_results(results)
        for value in self.stacked:  # Uses, so that a `cat` whose result is listed is not removed.
            block.end.add_input(value)
        for entry in self.carried.values():
            if entry.joined is not None:
                piece, tail = entry.joined.take_piece(capture, block, entry.samples[-1], entry.path)
                if self.local.are_in(*piece.sizes):
                    raise SizeVaries(f"`{entry.path}` grows by more in some steps than in others")
                self.stacked.append(piece)
                results += tail
        if self.resized_slots:
            block.set_results([*results, *self.stacked])
            results = self._leave_resized(len(results))
        block.set_results(results)

    def _leave_resized(self, count: int) -> list[Value]:
        """The body's first `count` results, with buffers for the resized tensors, then sizes."""
        block, lengths = self.block, []
        for at, resized in self.resized_slots.items():
            leaving = block.results[at + 1]
            block.end.set_input(at + 1, resized.leave(leaving))
            for dim, extent in resized.counted.items():
                assert extent.carried is not None
                block.parameters.append(extent.carried)
                lengths.append(builder().value(leaving.sizes[dim]))
        self.stacked = block.results[count:]
        return [*block.results[:count], *lengths]


def _is_table(value: Value) -> bool:
    """Whether this is a constant, or a row of one, from which Python only reads numbers."""
    if value.node is not None and value.op is ops.select:
        is_read = all(user.op is ops.item for user in value.users)
        return is_read and value.node.inputs[0].op is CONSTANT
    return value.op is CONSTANT
