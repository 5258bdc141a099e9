"""Copies of statements, with some symbols replaced and some elements found elsewhere."""

from collections.abc import Callable, Mapping
from typing import Any

from attrs import evolve

from autodiff.ir.sizes import Size, Symbol, substitute
from autodiff.kernels.description import (
    Access,
    Check,
    Nest,
    Product,
    Scalar,
    Store,
    computed,
    computed_in,
    from_size,
    in_order,
    load,
    scalar,
    with_bodies,
)


class Substitution:
    """`values` replace symbols. `move` then takes each access to its new place."""

    def __init__(
        self,
        values: Mapping[Symbol, Size] | None = None,
        move: Callable[[Access], Access] | None = None,
    ) -> None:
        self._values, self._move = dict(values or ()), move
        self._done: dict[Scalar, Scalar] = {}

    def size(self, size: Size) -> Size:
        for index in computed_in(size):
            if index not in self._values:
                assert index.high is not None
                value, high = self.scalar(index.value), self.size(index.high)
                same = value is index.value and high == index.high
                self._values[index] = (index if same else computed(value, high)).size
        return substitute(size, self._values)

    def access(self, access: Access) -> Access:
        access = Access(access.buffer, self.size(access.offset))
        return self._move(access) if self._move else access

    def scalar(self, root: Scalar) -> Scalar:
        done = self._done
        for item in () if root in done else in_order([root], into_indices=False):
            if item in done:
                continue
            if item.args:
                args = tuple(done[arg] for arg in item.args)
                done[item] = item if args == item.args else scalar(item.op, item.dtype, *args)
            elif item.op == "load":
                done[item] = load(self.access(item.payload))
            else:
                done[item] = from_size(self.size(item.payload)) if item.op == "size" else item
        return done[root]

    def store(self, store: Store) -> Store:
        return evolve(store, target=self.access(store.target), value=self.scalar(store.value))

    def check(self, check: Check) -> Check:
        return Check(self.scalar(check.holds), check.failure)

    def statements(self, body: list[Any]) -> list[Any]:
        return [self.statement(statement) for statement in body]

    def statement(self, old: Any) -> Any:
        """It keeps its axes, so the caller changes them if some were replaced."""
        if isinstance(old, Nest):
            stores, checks = map(self.store, old.stores), map(self.check, old.checks)
            return evolve(old, stores=list(stores), checks=list(checks))
        if isinstance(old, Product):
            left, right, result = map(self.access, (old.left, old.right, old.result))
            return evolve(old, left=left, right=right, result=result)
        return self.tests(with_bodies(old, self.statements))

    def tests(self, old: Any) -> Any:
        """A loop, a branch or a binding, with the statements inside it left as they are."""
        tests = {name: getattr(old, name, None) for name in ("value", "condition", "trips")}
        changed = {name: self.scalar(test) for name, test in tests.items() if test is not None}
        return evolve(old, **changed)
