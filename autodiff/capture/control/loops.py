"""Runs a `for` or `while` loop: rolled where it can be, after peeling the steps that differ."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from autodiff.capture.blame import NeedsPython, Unrollable
from autodiff.capture.calling import polyfills
from autodiff.capture.control import branches, jumps
from autodiff.capture.control.branches import Variables
from autodiff.capture.control.carrying import is_invariant
from autodiff.capture.control.iterators import Advancing
from autodiff.capture.control.jumps import BREAK, CONTINUE, FINISHED, ONWARD, Jump
from autodiff.capture.control.lists import segments
from autodiff.capture.control.lists.segments import ReadWhole
from autodiff.capture.control.lists.tables import HeldTables, Tabulate
from autodiff.capture.control.rolling import emit_loop
from autodiff.capture.control.templates import ANY, Mismatch, SizeMismatch, TooEarly, needs_number
from autodiff.capture.control.trials import Counted, Once, Plain, Trials
from autodiff.capture.faults import check_expected
from autodiff.capture.objects import iteration, places
from autodiff.capture.objects.places import MISSING
from autodiff.capture.objects.steps import (
    Lazy,
    Steps,
    Stepwise,
    is_long_table,
    is_rollable,
    start_over,
    steps_of,
)
from autodiff.capture.objects.structure import Sealed
from autodiff.capture.origins import is_library_file
from autodiff.capture.rewriting.liveness import Exits, Site
from autodiff.capture.tensors.host import FirstStepOnly, SizeVaries, Unsupported
from autodiff.ir.control import open_blocks
from autodiff.ir.errors import Location
from autodiff.ir.graph import Block, Value

if TYPE_CHECKING:
    from autodiff.capture.session import Capture

LONG_LOOP = 32
"""Unrolling more steps than this earns a warning."""

FEW = 4
"""A comprehension or a built-in with fewer items more likely has one for each layer than step."""

_TOO_SHORT = "a loop is shorter than its peeled steps"
_MOST_PEELED = 4
_MOST_TRAINED = 8  # Such steps are large, so Python had better take them, sharing one's code.
_MOST_UNROLLED = 2048  # Beyond this, compiling would take far longer than it could save.


class LoopOutcome(NamedTuple):
    location: Location
    rolled: bool
    reason: str | None = None
    steps: int = 0


class _Endings(Sealed):
    """How a step has been seen to end. No snapshot takes it back."""

    kinds = frozenset([ONWARD])


class SourceLoop:
    """One execution of a loop statement or of a comprehension's clause."""

    def __init__(self, capture: Capture, site: Site, body: Any, fewest: int = 2) -> None:
        self.capture, self.site, self.body, self.fewest = capture, site, body, fewest
        self.location = site.location
        if site.code.co_filename == polyfills.__file__:
            self.location, self.fewest = capture.location() or self.location, FEW
        self.variables = Variables(site, body, self._exits)
        self.ending: Jump | None = None
        self.failure: BaseException | None = capture.unrolled.get(site)
        self.is_optional = False  # Whether it is over a plain list, which nobody expects rolled.
        self._inputs_before = len(capture.tracer.inputs.storages)
        self.has_used_tensors = False
        self.taken = 0  # Steps that were run one by one.
        self._trained = 0  # Those of them that called `backward`.

    def _exits(self) -> Exits | None:
        return self.site.exits and Exits(*[self.site.read_after_loop] * 3)

    def _step(self, *item: Any) -> Jump | None:
        return jumps.renamed(self.capture, self.body(*item), {CONTINUE: ONWARD})

    def _take(self, step: Callable[[], Jump | None]) -> None:
        self.taken, uses = self.taken + 1, self.capture.tracer.uses
        losses = len(self.capture.tracer.autograd.spent)
        self.ending = branches.then(self.capture, self.ending, step, self.variables)
        self._trained += len(self.capture.tracer.autograd.spent) > losses
        if self._trained > _MOST_TRAINED:
            cause = _reason(self.failure) if self.failure else "it is over Python's own objects"
            reason = f"a loop that calls `backward` cannot be rolled: {cause}"
            raise (Unrollable if self.capture.is_region else Unsupported)(reason)
        self.has_used_tensors |= self.capture.tracer.uses > uses

    # `for` loops.

    def over(self, iterable: Any) -> None:
        capture = self.capture
        if Stepwise(capture.location()) in capture.unrolled:
            return self._stepwise(iteration.iterate(capture, iterable))
        if not is_rollable(iterable):
            if not is_long_table(iterable):
                return self._plainly(iteration.iterate(capture, iterable))
            self.is_optional = True
        self.is_optional |= isinstance(iterable, Lazy) and iterable.is_optional
        steps = steps_of(capture, iterable)
        if isinstance(iterable, Lazy) and iterable.way("push"):
            self._consume(iterable)
        elif steps is not None:
            if isinstance(iterable, Lazy):  # The body may ask it for items too.
                iterable.spend(capture.location())
            self._over_steps(steps, self._step)
            steps.end(jumps.goes_on(capture, self.ending))
        elif segments.has_runs(iterable):
            return self._over_runs(iterable)
        else:
            return self._plainly(iteration.iterate(capture, iterable))
        if isinstance(iterable, Lazy):
            iterable.exhaust() if self.ending is None else iterable.spend(capture.location())

    def _over_runs(self, items: Any) -> None:
        capture, before = self.capture, list(items)
        for item in capture.items(items):
            is_run = isinstance(item, segments.Segment)
            self.over([item]) if is_run else self._plainly(segments.expand(capture, [item]))
        if type(items) is list and not places.holds(items, before):
            raise start_over(capture.location(), "a loop changes the list that it is over")

    def _consume(self, generator: Lazy) -> None:
        """Run the generator's own loops, with this loop's body in place of each `yield`."""
        capture, met = self.capture, _Endings()
        state = {"the way out": ONWARD, "the result": ANY}
        # The generator's loops cannot tell which variables are dead, so none is left changed.
        cells = [c for c in self.body.__closure__ or () if self.variables.is_dead(c, None)]

        def consume(item: Any) -> Any:
            before = [places.get(cell, None) for cell in cells]
            ending = self._step(item)
            for cell, value in zip(cells, before, strict=True):
                places.put(cell, None, value)
            if ending is None:
                return False
            met.kinds |= ending.kinds
            state["the way out"] = ending.code
            if ending.value is not ANY:
                state["the result"] = ending.value
            return capture.negate(jumps.goes_on(capture, ending))

        push = generator.way("push")
        generator.spend(capture.location())
        push(consume)
        code, value = state.values()
        kinds = frozenset([code]) if isinstance(code, int) else met.kinds
        self.ending = jumps.jump(kinds, code, value)

    def _plainly(self, items: Iterable[Any]) -> None:
        advancing = Advancing(self.capture, items := iter(items), self.body)
        while jumps.may_go_on(self.ending):
            is_sure = self.ending is None
            item = next(items, MISSING) if is_sure else advancing.take_regardless()
            if item is MISSING:
                break
            self._take(lambda item=item: self._step(item))  # type: ignore[misc]

    def _stepwise(self, items: Iterable[Any]) -> None:
        """Each step at which the loop may end gets code of its own."""
        capture = self.capture
        reason, ends_by_data = _reason(capture.unrolled[Stepwise(capture.location())]), False
        for item in items:
            self._take(lambda item=item: self._step(item))  # type: ignore[misc]
            goes_on = jumps.goes_on(capture, self.ending)
            ends_by_data |= not isinstance(goes_on, bool)
            if not capture.guess(goes_on, self.taken < LONG_LOOP, reason):
                self.ending = self.ending and jumps.having_jumped(self.ending)
                break
            self.ending = None
        if ends_by_data or self.taken > _MOST_UNROLLED:
            return self._report(rolled=False, reason=reason)
        return self._list_without_warning(reason)

    def _over_steps(self, steps: Steps, step: Callable[[Any], Jump | None]) -> None:
        count, first = steps.length, 0

        def take(position: Any) -> None:
            self._take(lambda: step(steps.item(position)))

        def roll_the_rest(varies: bool) -> BaseException | None:
            error = self._roll(lambda i: step(steps.item(first + i)), count - first, varies)
            if error is None or not _last_may_differ(error, first, count):
                return error
            if self._roll(lambda i: step(steps.item(first + i)), count - first - 1, varies):
                return error
            take(count - 1)
            return None

        if isinstance(count, int) and count < self.fewest:
            self.failure = Plain("it is short")
        while (
            self.failure is None and jumps.may_go_on(self.ending) and (count > first) is not False
        ):
            if (error := self._either_way(roll_the_rest, count - first)) is None:
                return None
            if not _may_settle(error) or first >= _most_peeled(error):
                self.failure = error
            elif not self.capture.guess(self._may_peel(count > first), True, _TOO_SHORT):
                return None
            else:
                take(first)
                first += 1
        if self.failure is None:
            return self._report(rolled=False, reason="its steps all differ") if first > 1 else None
        if isinstance(self.failure, Once):
            if self._takes_last(lambda: step(steps.item(first)), count > first):
                return None
            first += 1
        if not is_invariant(count) or isinstance(self.failure, NeedsPython):
            raise self.failure
        count = count.__index__()
        reported = len(self.capture.loops)
        for position in range(first, count):
            if count > self._most_unrolled(reported) and not isinstance(self.failure, Plain):
                reason = f"a loop of {count} steps cannot be rolled: {_reason(self.failure)}"
                if self.capture.is_region and needs_number(self.failure):
                    raise self.failure  # It names the line, which Python may run after the steps.
                raise (Unrollable if self.capture.is_region else Unsupported)(reason)
            if jumps.may_go_on(self.ending):
                take(position)
        return self._report_failure()

    def _takes_last(self, step: Callable[[], Jump | None], is_due: Any = True) -> bool:
        """Take the step that ended its trial's loop. The trial may have left out an arm that goes
        on, and then the rest must be unrolled."""
        met = _Endings()
        met.kinds = frozenset()

        def noted() -> Jump | None:
            met.kinds |= jumps.spelled_out(ending := step()).kinds
            return ending

        capture, variables = self.capture, self.variables
        self._take(lambda: branches.branch(capture, is_due, noted, lambda: None, variables))
        if ONWARD in met.kinds:
            self.failure = Unsupported("only the arm that ends it can be rolled")
        return ONWARD not in met.kinds

    def _may_peel(self, has_step: Any) -> Any:
        """If an outer loop's index decides that, peeling that loop settles it for all its steps."""
        if self.capture.rolling and not isinstance(has_step, bool):
            if not branches.depends_on_data(self.capture.tracer.value_of(has_step)):
                raise FirstStepOnly(_TOO_SHORT)
        return has_step

    def _most_unrolled(self, reported: int) -> int:
        """Where Python is at hand, it had better take the steps, which then share their code."""
        if not self.capture.is_region:
            return _MOST_UNROLLED
        return FEW if any(loop.rolled for loop in self.capture.loops[reported:]) else LONG_LOOP

    # `while` loops.

    def while_(self, test: Callable[[], Any]) -> None:
        capture = self.capture

        def check() -> Jump | None:
            return jumps.unless(capture, test(), FINISHED)

        def step(_: Any = None) -> Jump | None:
            return branches.then(capture, self._step(), check, self.variables)

        def test_for_effects() -> None:
            test()

        def counted_step(_: Any) -> Jump | None:
            return branches.then(capture, self._step(), test_for_effects, self.variables)

        def roll() -> BaseException | None:
            return self._either_way(lambda varies: self._roll(step, None, varies), None)

        self.ending = check()
        for peeled in itertools.count():
            if not jumps.may_go_on(self.ending):
                break
            if self.failure is None:
                error = roll()
                if isinstance(error, Counted):
                    return self._over_steps(Steps(error.trips, lambda i: i), counted_step)
                if error is None:
                    return None
                if not _may_settle(error) or peeled >= _most_peeled(error):
                    self.failure = error
            if isinstance(self.failure, Once):
                if self._takes_last(step):
                    return None
                continue
            if self.ending is not None and isinstance(self.failure, Plain):
                self.failure = None  # It has come to depend on data, so it has to be rolled.
                if (error := roll()) is None:
                    return None
                self.failure = error
            if self.ending is not None:
                if self.failure is not None:
                    raise self.failure
                if not capture.guess(jumps.goes_on(capture, self.ending), True, _TOO_SHORT):
                    self.ending = jumps.having_jumped(self.ending)
                    return None
                self.ending = None
            if self.taken > _MOST_UNROLLED and self.failure and not isinstance(self.failure, Plain):
                raise self.failure
            self._take(step)
        return self._report_failure()

    # Both.

    def _either_way(
        self, roll: Callable[[bool], BaseException | None], trips: Any
    ) -> BaseException | None:
        """Roll with sizes that stay as they are, or else with sizes that change."""
        error = roll(False)
        if not isinstance(error, (SizeVaries, SizeMismatch)):
            return error
        may_not_step = self.ending is not None or not (trips is None or is_invariant(trips))
        if isinstance(error, SizeMismatch) and not self.taken and not may_not_step:
            return error  # The state may settle after one step.
        if self._is_short(error, trips):
            return error
        second = roll(True)
        is_final = second is None or isinstance(second, Counted) or isinstance(error, SizeVaries)
        return second if is_final else error

    def _is_short(self, error: Unsupported, trips: Any) -> bool:
        """A few steps run faster unrolled. Sizes that double or halve make for few steps."""
        if isinstance(trips, int) and trips + self.taken <= _MOST_PEELED:
            return True
        if self.ending is not None or not all(map(_is_carried_int, error.needs or [None])):
            return False
        return trips is None or (isinstance(trips, int) and trips <= LONG_LOOP)

    def _settled(self, step: Callable[[Any], Jump | None], trips: Any, varies: bool) -> Trials:
        """What looks like a counter after one step may wrap round, as a ring's pointer does."""
        settings = self.capture, self.variables, step, trips, self.ending, self.taken > 0, varies
        body = Trials(*settings)
        try:
            body.settle(self.location)
        except Unsupported as error:
            has_counters = any(entry.stride is not None for entry in body.carried.values())
            if type(error) not in (Unsupported, ReadWhole) or not (has_counters and body.growths):
                raise
            try:
                (body := Trials(*settings, finds_counters=False)).settle(self.location)
            except (Exception, Unsupported) as second:
                check_expected(second)
                raise error from None
        return body

    def _with_tables(self, tables: HeldTables, *settings: Any) -> Trials:
        while True:
            try:
                return self._settled(*settings)
            except Tabulate as wanted:
                if wanted.body in open_blocks():
                    raise
                tables.add(wanted)

    def _roll(
        self, step: Callable[[Any], Jump | None], trips: Any, varies: bool
    ) -> BaseException | None:
        """None on success."""
        capture = self.capture
        tables = HeldTables(capture)
        try:
            body = self._with_tables(tables, step, trips, varies)
            self.ending, has_leftovers = emit_loop(body, self.location)
        except (Exception, Unsupported) as error:
            check_expected(error)
            tables.put_back()
            is_outer = isinstance(error, SizeVaries) and error.body in open_blocks()
            if is_outer or isinstance(error, segments.Growing):
                raise  # It is for a loop round this one.
            return error
        if (has_leftovers or tables) and (trips is None or is_invariant(trips)):
            capture.suspects.append(self.site)
        self._report(rolled=True)
        return None

    def _report(self, rolled: bool, reason: str | None = None) -> None:
        self.capture.loops.append(LoopOutcome(self.location, rolled, reason, self.taken))

    def _list_without_warning(self, reason: str) -> None:
        self.capture.loops.append(LoopOutcome(self.location, False, reason))

    def _report_failure(self) -> None:
        failure = self.failure
        if failure is None or isinstance(failure, Plain) or not self.has_used_tensors:
            return
        if self.is_optional:
            self._list_without_warning(_reason(failure))
            return
        # A short loop whose index picks Python objects runs over layers, not over time.
        minor = needs_number(failure) or is_library_file(self.location.file)
        if self.taken > LONG_LOOP and needs_number(failure) and self._walks_layers():
            self._list_without_warning(_reason(failure))
        elif self.taken > LONG_LOOP or not minor:
            self._report(rolled=False, reason=_reason(failure))

    def _walks_layers(self) -> bool:
        """Whether this is an iterator's loop whose steps keep meeting tensors of their own."""
        code, met = self.site.code, len(self.capture.tracer.inputs.storages) - self._inputs_before
        is_iterators = (
            code.co_flags & inspect.CO_GENERATOR or code.co_filename == polyfills.__file__
        )
        return bool(is_iterators) and met * FEW >= self.taken

    def finish(self, orelse: Callable[[], Jump | None] | None) -> Jump | None:
        capture = self.capture
        if orelse is None:
            return jumps.renamed(capture, self.ending, {BREAK: ONWARD, FINISHED: ONWARD})
        ending = jumps.renamed(capture, self.ending, {BREAK: FINISHED, FINISHED: ONWARD})
        ending = branches.then(capture, ending, orelse, Variables(self.site, orelse))
        return jumps.renamed(capture, ending, {FINISHED: ONWARD})


def _may_settle(error: BaseException | None) -> bool:
    """Whether the steps might be alike after the first few."""
    return isinstance(error, (Mismatch, FirstStepOnly, Exception))


def _is_carried_int(value: Value | None) -> bool:
    owner: Block | None = None if value is None else value.owner
    return owner is not None and value is not owner.parameters[0]


def _last_may_differ(error: BaseException, first: int, count: Any) -> bool:
    """Whether to try without the last step, which may be special, or cut a slice short."""
    if not is_invariant(count) or isinstance(error, TooEarly):
        return False
    if needs_number(error):
        return count > first + (2 if isinstance(count, int) else 1)
    return first > 0 and _may_settle(error) and count > first + 1


def _most_peeled(error: BaseException | None) -> int:
    return LONG_LOOP if isinstance(error, TooEarly) else _MOST_PEELED


def _reason(error: BaseException) -> str:
    if isinstance(error, Mismatch):
        return (
            f"`{error.path}` does not keep one type from step to step\n"
            f"It enters a step as {error.first} and leaves as {error.second}.\n"
            "Reduce it within the step, or append the pieces to a list."
        )
    if isinstance(error, Unsupported):
        return error.reason
    return f"a step with a run-time index raises {type(error).__name__}: {error}"
