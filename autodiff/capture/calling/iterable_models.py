"""Stand-ins for the functions that take iterables, so that a symbolic length stays symbolic."""

from __future__ import annotations

import functools
import itertools
import numbers
import operator
from typing import TYPE_CHECKING, Any

import torch

from autodiff.capture.calling import opaque, polyfills
from autodiff.capture.calling.models import Model, models
from autodiff.capture.control.lists import positions, segments
from autodiff.capture.control.lists.segments import Segment, has_runs
from autodiff.capture.control.unions import Either
from autodiff.capture.faults import acts_for_user
from autodiff.capture.memory.path_dependent.aliases import Aliased
from autodiff.capture.numbers import overflow
from autodiff.capture.numbers.proxies import Number
from autodiff.capture.objects import adapters, containers, iteration, operators, places
from autodiff.capture.objects.adapters import pushing
from autodiff.capture.objects.steps import Lazy, Steps, Stepwise, is_rollable
from autodiff.capture.objects.structure import is_atom

if TYPE_CHECKING:
    from autodiff.capture.session import Capture


@models(iter)
def _iter(capture: Capture, item: Any, *sentinel: Any) -> Any:
    if sentinel:
        return NotImplemented
    if is_rollable(item) and not isinstance(item, Lazy):
        sample = () if isinstance(item, torch.Tensor) else range(0)
        cls = type(iter(type(item)() if type(item) in (list, tuple) else sample))
        return adapters.mapped(capture, cls, lambda element: element, item)
    return iteration.iterate(capture, item)


@models(next)
@acts_for_user
def _next(capture: Capture, iterator: Any, *default: Any) -> Any:
    if not hasattr(type(iterator), "__next__"):
        return next(iterator)
    if isinstance(iterator, Lazy):
        capture.advance(iterator)
        may_roll = Stepwise(capture.location()) not in capture.unrolled
        if may_roll and iterator.way("searches"):
            return capture.call(polyfills.first, iterator, default)
        if may_roll and not default:
            return iterator.take_first()
    return next(iteration.iterate(capture, iterator), *default)


@models(tuple)
def _tuple(capture: Capture, iterable: Any = ()) -> tuple[Any, ...]:
    items = iteration.to_list(capture, iterable)
    return (
        iterable
        if type(iterable) is tuple and places.holds(items, list(iterable))
        else tuple(items)
    )


@models(torch.Size)
def _size(capture: Capture, iterable: Any = ()) -> torch.Size:
    return torch.Size(list(iteration.iterate(capture, iterable)))


@models(frozenset)
def _frozenset(capture: Capture, iterable: Any = ()) -> frozenset[Any]:
    return frozenset(map(capture.key, iteration.iterate(capture, iterable)))


@models(map)
def _map(capture: Capture, function: Any, *iterables: Any) -> Any:
    if not iterables:
        raise TypeError("map() must have at least two arguments.")
    if _has_stopped(capture, map):
        return map(capture.callback(function), *[iteration.iterate(capture, x) for x in iterables])
    function = _watched(capture, map, function)
    if len(iterables) == 1:
        return adapters.mapped(capture, map, function, *iterables)
    rows = adapters.zip_(capture, *iterables)
    return adapters.mapped(capture, map, lambda row: function(*row), rows)


def _has_stopped(capture: Capture, cls: type) -> bool:
    return (cls, capture.location()) in capture.unrolled


def _watched(capture: Capture, cls: type, function: Any) -> Any:
    """Its `StopIteration` would end a native iterator, so capture starts over with one."""
    place = cls, capture.location()

    def call(*args: Any) -> Any:
        try:
            return capture.call(function, *args)
        except StopIteration as error:
            capture.before_catching(error)
            stopped = Aliased(f"the function of `{cls.__name__}` raises StopIteration")
            stopped.branch = place
            raise stopped from None

    return call


def _by_test(capture: Capture, cls: type, polyfill: Any, test: Any, iterable: Any) -> Any:
    if _has_stopped(capture, cls):
        items = iteration.iterate(capture, iterable)
        return cls(lambda item: capture.key(capture.truth(capture.call(test, item))), items)
    return _by_polyfill(capture, cls, polyfill, _watched(capture, cls, test), iterable)


def _by_polyfill(capture: Capture, cls: type, polyfill: Any, *args: Any) -> Lazy:
    iterator = capture.call(polyfill, *args)
    iterator.cls = cls
    return iterator


@models(filter)
def _filter(capture: Capture, test: Any, iterable: Any) -> Any:
    test = bool if test is None else test
    iteration.require_iterable(capture, iterable)
    kept = _by_test(capture, filter, polyfills.filter_, test, iterable)
    return kept.offer(searches=True) if isinstance(kept, Lazy) else kept


@models(itertools.takewhile)
def _takewhile(capture: Capture, test: Any, iterable: Any) -> Any:
    return _by_test(capture, itertools.takewhile, polyfills.takewhile, test, iterable)


@models(itertools.chain)
def _chain(capture: Capture, *iterables: Any) -> Any:
    if any(map(is_rollable, iterables)):
        return _by_polyfill(capture, itertools.chain, polyfills.chain, iterables)
    return itertools.chain.from_iterable(iteration.iterate(capture, it) for it in iterables)


@models(itertools.islice)
@acts_for_user
def _islice(capture: Capture, iterable: Any, *bounds: Any) -> Any:
    def plain() -> Any:
        return itertools.islice(iteration.iterate(capture, iterable), *map(capture.key, bounds))

    itertools.islice((), *[1 if isinstance(n, torch.SymInt) else n for n in bounds])  # Its checks.
    if any(capture.fails(n >= 0) for n in bounds if isinstance(n, torch.SymInt)):
        return plain()
    key = slice(*bounds)
    if isinstance(iterable, (torch.Tensor, range)) or has_runs(iterable):
        if check := adapters.change_check(capture, iterable):
            part = operators.get_item(capture, iterable, key)
            return adapters.over_copy(capture, itertools.islice, part, check)
    if isinstance(iterable, Lazy) and len(bounds) == 1 and adapters.is_long(key.stop):
        push = pushing(capture, polyfills.beside, iterable, lambda _, item: item, key.stop, None)
        return Lazy(itertools.islice, plain, push=push)
    return plain()


@models(itertools.pairwise)
def _pairwise(capture: Capture, items: Any) -> Any:
    if isinstance(items, torch.Tensor) or has_runs(items):
        if (check := adapters.change_check(capture, items)) is None:
            return itertools.pairwise(iteration.iterate(capture, items))
        pairs = adapters.zip_(capture, items, operators.get_item(capture, items, slice(1, None)))
        return adapters.over_copy(capture, itertools.pairwise, pairs, check)
    return _by_polyfill(capture, itertools.pairwise, polyfills.pairwise, items)


@models(itertools.product)
def _product(capture: Capture, *factors: Any, **options: Any) -> Any:
    if len(factors) == 2 and not options and all(capture.visible_type(f) is range for f in factors):
        return _by_polyfill(capture, itertools.product, polyfills.product, *factors)
    return itertools.product(*[iteration.iterate(capture, it) for it in factors], **options)


@models(itertools.accumulate)
def _accumulate(capture: Capture, iterable: Any, func: Any = None, *, initial: Any = None) -> Any:
    return _by_polyfill(
        capture, itertools.accumulate, polyfills.accumulate, iterable, func, initial
    )


@models(itertools.count)
def _count(capture: Capture, start: Any = 0, step: Any = 1) -> Any:
    if not all(isinstance(n, (numbers.Number, Number, torch.Tensor)) for n in (start, step)):
        return NotImplemented
    counter = _by_polyfill(capture, itertools.count, polyfills.count, start, step)
    if all(capture.visible_type(n) is int for n in (start, step)):
        counter.offer(endless=Steps(None, lambda index: start + index * step))
    return counter


@models(functools.reduce)
@acts_for_user
def _reduce(capture: Capture, function: Any, iterable: Any, *initial: Any) -> Any:
    if initial:
        return capture.call(polyfills.fold, function, iterable, *initial)
    found = capture.call(polyfills.fold_from_first, function, iterable)
    if not capture.guess(capture.truth(found), True, "what is reduced is empty"):
        return functools.reduce(function, ())
    return capture.item(found, 0)


@models(sum)
@acts_for_user
def _sum(capture: Capture, iterable: Any, /, start: Any = 0) -> Any:
    if capture.visible_type(start) in (str, bytes, bytearray):
        raise TypeError("sum() can't sum strings or bytes")
    if not _is_term(start):
        return capture.call(polyfills.fold, operator.add, iterable, start)
    if type(iterable) in (list, tuple) or isinstance(iterable, torch.Tensor):
        return _add_up(capture, iteration.to_list(capture, iterable), start)
    terms: list[Any] = []
    state = {"the sum": start}

    def take(item: Any) -> None:
        """Tensors and numbers are added later, all at once, with the values that they have now."""
        if not (_is_term(item) and _is_term(state["the sum"])):
            so_far = _add_up(capture, terms, state["the sum"])
            state["the sum"] = operators.binary(capture, "Add", so_far, item)
            terms.clear()
        elif isinstance(item, torch.Tensor):
            terms.append(capture.tracer.wrap(capture.tracer.value_of(item), like=item))
        else:
            terms.append(item)

    capture.call(polyfills.relay, iterable, take)
    return _add_up(capture, terms, state["the sum"])


def _is_term(item: Any) -> bool:
    return isinstance(item, (torch.Tensor, Number, int, float))


@acts_for_user
def _add_up(capture: Capture, items: list[Any], total: Any) -> Any:
    if all(map(is_atom, (total, *items))):
        return sum(items, total)  # From Python 3.12 it is more exact than a fold.
    for item in items:
        is_run = isinstance(item, Segment) and is_flat(item)
        if not (is_run and (_is_term(total) or type(total) is Either)):
            for term in segments.expand(capture, [item]):
                total = operators.binary(capture, "Add", total, term)
            continue
        add, has_items = functools.partial(_add_run, capture, total, item), item.count(capture) > 0
        if capture.rolling or isinstance(total, torch.Tensor):
            total = capture.choose(has_items, add, lambda total=total: total)
        elif capture.guess(has_items, True, "a list that is summed is empty"):
            total = add()  # A branch would leave the very type of the sum to the run.
    return total


def _add_run(capture: Capture, total: Any, run: Segment) -> Any:
    def add(value: Any) -> Any:
        return operators.binary(capture, "Add", total, value)

    dtype = run.stacks[0].dtype
    if run.template is not None:
        if dtype == torch.int64:
            estimate = run.total(capture, torch.float64).item()
            with capture.tracer.working():
                overflow.check(capture.tracer.value_of(estimate))
        return add(run.total(capture, torch.promote_types(dtype, torch.int64)).item())
    # Each item is added to the total, so that sets the dtype.
    return add(run.total(capture, capture.attribute(add(run.total(capture, dtype)), "dtype")))


def is_flat(segment: Segment) -> bool:
    """Whether each item is one tensor or one number."""
    return segment.template is None or segment.template.nodes == [0]


@acts_for_user
def _extreme(function: Any, beats: str) -> Model:
    def choose(capture: Capture, *args: Any, key: Any = None, **default: Any) -> Any:
        def better(best: Any, rival: Any) -> Any:
            """Each is a rank, and with a `key` then its item."""
            old, new = capture.item(best, 0), capture.item(rival, 0)
            if key is None and Number in map(_number_kind, (old, new)):
                if all(map(_number_kind, (old, new))):
                    positions.note_clamp(capture, old, new)
                    return (capture.apply(function, old, new),)
            wins = operators.truth(capture, operators.binary(capture, beats, new, old))
            return capture.choose(wins, lambda: rival, lambda: best)

        def ranked(item: Any) -> Any:
            return (item,) if key is None else (capture.call(key, item), item)

        function(*[[0]] * len(args), **default)  # It checks how it is called.
        items = args if len(args) > 1 else args[0]
        if type(items) in (list, tuple) and not has_runs(items) and (items := capture.items(items)):
            return capture.item(functools.reduce(better, map(ranked, items)), -1)
        rivals = adapters.mapped(capture, map, ranked, items)
        found = capture.call(polyfills.fold_from_first, better, rivals)

        def winner() -> Any:
            return capture.item(capture.item(found, 0), -1)

        if default:
            return capture.choose(found, winner, lambda: default["default"])
        is_found = capture.guess(capture.truth(found), True, "`min` or `max` is given no items")
        return winner() if is_found else function(())

    return choose


def _number_kind(item: Any) -> type | None:
    return next((cls for cls in (Number, int, float) if isinstance(item, cls)), None)


models(max)(_extreme(max, "Gt"))
models(min)(_extreme(min, "Lt"))


def _quantifier(polyfill: Any, decisive: bool) -> Model:
    def decide(capture: Capture, iterable: Any) -> Any:
        is_plain = type(iterable) in (list, tuple) and not has_runs(iterable)
        if not (is_plain and all(map(_is_term, items := capture.items(iterable)))):
            return capture.call(polyfill, iterable)
        result: Any = not decisive
        for item in items:  # Testing them all does no harm, and needs no branch.
            holds = operators.truth(capture, item)
            if holds is decisive:
                return decisive
            result = result | holds if decisive else result & holds
        return result

    return decide


models(any)(_quantifier(polyfills.any_, True))
models(all)(_quantifier(polyfills.all_, False))


@models(sorted)
@acts_for_user
def _sorted(capture: Capture, iterable: Any, /, *, key: Any = None, reverse: bool = False) -> Any:
    def rank(item: Any) -> Any:
        value = item if key is None else capture.call(key, item)
        return containers.expose(capture, value, functools.partial(opaque.compared, capture), {})

    return sorted(iteration.iterate(capture, iterable), key=rank, reverse=reverse)


@models(dict)
def _dict(capture: Capture, source: Any = (), /, **more: Any) -> Any:
    return {**containers.as_dict(capture, source), **more}
