"""What several Python values have in common, with a slot for each tensor or number that differs."""

from __future__ import annotations

import functools
from collections.abc import Container, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from autodiff.capture.control.unions import Either, may_be_unset
from autodiff.capture.memory.path_dependent.aliases import Aliased
from autodiff.capture.numbers.numpy_scalars import type_of
from autodiff.capture.numbers.proxies import Number, as_plain
from autodiff.capture.numbers.tables import is_real_numpy_type
from autodiff.capture.objects.places import MISSING
from autodiff.capture.objects.structure import (
    Form,
    Record,
    Sealed,
    assemble,
    is_atom,
    is_same,
    take_apart,
)
from autodiff.capture.tensors.host import Unsupported
from autodiff.capture.tensors.proxy import own_attributes
from autodiff.ir.sizes import UNKNOWN, Symbol, as_symbol, size_max, upper_bound
from autodiff.ir.types import BOOL, COMPLEX, FLOAT, INT, TensorType

if TYPE_CHECKING:
    from autodiff.capture.session import Capture

ANY: Any = Sealed()
"""A sample that nobody will look at: it agrees with everything."""

_NUMBER_TYPES = {int: INT, float: FLOAT, complex: COMPLEX, bool: BOOL}


class Mismatch(Unsupported):
    """Two values that must have one type do not."""

    def __init__(self, path: str, first: str, second: str) -> None:
        super().__init__(f"`{path}` is {first} on one path and {second} on the other")
        self.path, self.first, self.second = path, first, second


class SizeMismatch(Mismatch):
    """Two lists differ in length, or two tensors in sizes other than a 1 that may broadcast."""


class ObjectMismatch(Mismatch):
    """Two modules, or other objects that only Python can choose between."""


class TooEarly(Mismatch):
    """A step looks further back than the loop has come, so a later one may be like the rest."""

    def __init__(self, path: str) -> None:
        super().__init__(path, "too short to read back", "longer")


def needs_number(error: BaseException) -> bool:
    """Whether capture stopped for want of the concrete value of a run-time number."""
    return isinstance(error, Unsupported) and bool(error.needs)


class Run(Record):
    """An element of a list that stands for any number of items, so only its like can replace it."""

    template: Template | None = None
    stacks: tuple[Any, ...] = ()


class Ragged(Record):
    """A tensor in a run whose items differ in size: the front of `padded`, along each of `dims`."""

    def __init__(self, padded: Any, dims: tuple[int, ...], lengths: Sequence[Any]) -> None:
        self.padded, self.dims, self.lengths = padded, dims, lengths

    def cut(self) -> Any:
        tensor = self.padded
        with torch.enable_grad():
            for dim, length in zip(self.dims, self.lengths, strict=True):
                if (symbol := as_symbol(getattr(length, "size", None))) and symbol.low is None:
                    room = tensor.shape[dim]
                    symbol.low, symbol.high = 0, getattr(room, "size", room)
                tensor = tensor.narrow(dim, 0, length)
            return tensor.contiguous()


class Fixed(NamedTuple):
    item: Any


class Compound(NamedTuple):
    form: Form
    children: tuple[int, ...]


class Slot(NamedTuple):
    """One tensor or number from each sample."""

    path: str
    type: Any
    samples: tuple[Any, ...]

    @property
    def last(self) -> Any:
        return next(sample for sample in reversed(self.samples) if sample is not ANY)


class Template(Sealed):
    """Nodes refer to earlier nodes by position, so that what is shared is built once."""

    def __init__(
        self, capture: Capture, allows_either: bool = False, allows_resizing: bool = False
    ) -> None:
        self._capture, self._allows_either = capture, allows_either
        self._allows_resizing = allows_resizing  # A slot's type then has `UNKNOWN` for such sizes.
        self.lasts: Any = lambda _: False  # Whether an object is older than the loop or branch.
        # With these, a tensor may be `Ragged`. Its slot has room for any value that they may take.
        self.pads_for: Container[Symbol] | None = None
        self.is_stale = False  # Whether one of the items that it builds has since been changed.
        self.leaves_step = False  # Then even what all samples share may differ in the next step.
        self.nodes: list[Fixed | Compound | int] = []  # An int is the position of a slot.
        self.slots: list[Slot] = []
        self.roots: list[int] = []
        self._samples: list[Any] = []  # Kept alive, because they are known by their identities.
        self.mutable: dict[int, tuple[Any, ...]] = {}  # The samples of each mutable compound.
        self._known: dict[tuple[int, ...], int | None] = {}

    def add(self, path: str, samples: Sequence[Any]) -> None:
        """Add a root. If that raises `Mismatch`, the template is as it was."""
        nodes, slots = len(self.nodes), len(self.slots)
        try:
            self.roots.append(self._unify(path, tuple(samples)))
        except Mismatch:
            del self.nodes[nodes:], self.slots[slots:]
            self.mutable = {at: found for at, found in self.mutable.items() if at < nodes}
            self._known = {k: at for k, at in self._known.items() if at is not None and at < nodes}
            raise

    def builds(self, cls: type) -> bool:
        root = self.nodes[self.roots[0]]
        return isinstance(root, Compound) and root.form.cls is cls

    def build_all(self, leaves: Sequence[Any], cuts: bool = True) -> list[Any]:
        """The object for each node."""
        if self.is_stale:
            raise Aliased("a row of a long list is read under two names")
        return build_nodes(self.nodes, leaves, cuts=cuts)

    @property
    def objects(self) -> list[Any]:
        """The mutable objects among the samples, which `build_all` would copy."""
        return [x for samples in self.mutable.values() for x in samples if x is not ANY]

    def note_copies(self, built: Sequence[Any], skipped: int = 0) -> list[Any]:
        """The mutable objects among those built, each of which is in eager one of its samples."""
        for at, samples in self.mutable.items():
            self._capture.aliases.note_copy(
                built[at], [x for x in samples[skipped:] if x is not ANY]
            )
        return [built[at] for at in self.mutable]

    def shared_slots(self) -> set[int]:
        """The slots whose tensor, in some sample, shares memory with that of another slot."""
        owners: dict[tuple[int, Any], set[int]] = {}
        for at, slot in enumerate(self.slots):
            for side, sample in enumerate(slot.samples):
                if isinstance(sample, torch.Tensor):
                    owners.setdefault((side, self._capture.tracer.storage_of(sample)), set()).add(
                        at
                    )
        return {at for group in owners.values() if len(group) > 1 for at in group}

    def build(self, leaves: Sequence[Any]) -> list[Any]:
        """The object for each root."""
        built = self.build_all(leaves)
        return [built[root] for root in self.roots]

    def is_like(self, other: Template) -> bool:
        if not self.has_form_of(other):
            return False
        return all(a.type == b.type for a, b in zip(self.slots, other.slots, strict=True))

    def has_form_of(self, other: Template) -> bool:
        if self.roots != other.roots or len(self.nodes) != len(other.nodes):
            return False
        for mine, theirs in zip(self.nodes, other.nodes, strict=True):
            if isinstance(mine, Fixed):
                if not (isinstance(theirs, Fixed) and is_same(mine.item, theirs.item)):
                    return False
            elif isinstance(theirs, Fixed) or mine != theirs:
                return False
        return True

    def _unify(self, path: str, samples: tuple[Any, ...]) -> int:
        if any(isinstance(sample, (torch.Tensor, Number)) for sample in samples):
            shared = all(sample is ANY or isinstance(sample, torch.Tensor) for sample in samples)
        else:
            shared = any(take_apart(sample) is not None for sample in samples)
        key = tuple(map(id, samples))
        if shared and key in self._known:
            if (found := self._known[key]) is None:
                raise Mismatch(path, "an object that contains itself", "another")
            return found
        self._known[key] = None
        self._samples.append(samples)
        self.nodes.append(self._node(path, samples))
        at = self._known[key] = len(self.nodes) - 1
        if isinstance(node := self.nodes[at], Compound) and node.form.is_mutable:
            self.mutable[at] = samples
        return at

    def _node(self, path: str, samples: tuple[Any, ...]) -> Fixed | Compound | int:
        present = [sample for sample in samples if sample is not ANY]
        if not present:
            return Fixed(MISSING)
        first = present[0]
        if len({(isinstance(s, Run), isinstance(s, Run) and id(s.template)) for s in present}) > 1:
            raise SizeMismatch(path, "a run of items", "something else")
        if self._allows_either or Either in map(type, present):
            if (cases := self._as_cases(path, samples)) is not None:
                fields = tuple(self._unify(path, column) for column in zip(*cases, strict=True))
                return Compound(Form(Either, attributes=("first", "second", "is_first")), fields)
        if (ragged := self._as_ragged(path, samples)) is not None:
            return ragged
        alone = len(present) == 1 and not self._capture.external.owns(first)
        varies = not all(is_same(first, other) for other in present[1:])
        if isinstance(first, torch.Tensor):
            varies = varies or len(present) == 1
            varies = varies or (self.leaves_step and not self._capture.external.owns(first))
        elif isinstance(first, Number):
            varies = varies or len(present) == 1 or (self.leaves_step and not first.is_backed)
        elif alone and first is not MISSING and take_apart(first) is not None:
            varies = not self.lasts(first)
        if isinstance(first, Sealed) and len(present) == 1 and not isinstance(first, Template):
            raise Mismatch(path, "an unfinished list or iterator", "something else")
        if not varies:
            return Fixed(first)
        if is_real_numpy_type(cls := type_of(first)) and {cls} == set(map(type_of, present)):
            return Compound(Form(cls, 1), (self._unify(path, tuple(map(as_plain, samples))),))
        if (kind := self._leaf_type(first)) is not None:
            for other in present[1:]:
                kind = self._join(path, kind, first, other)
            self.slots.append(Slot(path, kind, samples))
            return self._with_attributes(path, samples, len(self.slots) - 1)
        parts = [None if sample is ANY else self._parts(path, sample, first) for sample in samples]
        form = next(part[0] for part in parts if part)
        for sample, part in zip(samples, parts, strict=True):
            if part and not _same_form(part[0], form):
                rows = (x for x in (first, sample) if type(x) is list)
                error = (
                    SizeMismatch
                    if any(isinstance(x, Run) for row in rows for x in row)
                    else Mismatch
                )
                raise error(path, self.describe(first), self.describe(sample))
        children = [
            self._unify(path + step, tuple(part[1][at] if part else ANY for part in parts))
            for at, step in enumerate(_steps(form))
        ]
        return Compound(form, tuple(children))

    def _with_attributes(self, path: str, samples: tuple[Any, ...], slot: int) -> Compound | int:
        """What the user's code has set on a tensor goes with it."""
        found = [None if sample is ANY else own_attributes(sample) for sample in samples]
        names, *others = sorted({tuple(sorted(own)) for own in found if own is not None})
        if others:
            extra = min(set(names) ^ set(others[0]))
            raise Mismatch(f"{path}.{extra}", "unset", "set")
        if not names:
            return slot
        self.nodes.append(slot)
        children = [len(self.nodes) - 1]
        for name in names:
            column = tuple(ANY if own is None else own[name] for own in found)
            children.append(self._unify(f"{path}.{name}", column))
        return Compound(Form(torch.Tensor, 1, names), tuple(children))

    def _as_ragged(self, path: str, samples: tuple[Any, ...]) -> Compound | None:
        if self.pads_for is None and Ragged not in map(type, samples):
            return None
        tensors = [sample.padded if type(sample) is Ragged else sample for sample in samples]
        if not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
            return None
        tracer, local = self._capture.tracer, self.pads_for or ()
        kind, *_ = kinds = list(map(tracer.type_of, tensors))
        if len({(each.dtype, each.device, each.rank) for each in kinds}) > 1:
            raise Mismatch(path, self.describe(tensors[0]), self.describe(tensors[-1]))
        dims, room = {dim for s in samples if type(s) is Ragged for dim in s.dims}, []
        for dim, sizes in enumerate(zip(*(each.sizes for each in kinds), strict=True)):
            bounds = [bound for size in sizes if (bound := upper_bound(size, local)) is not None]
            if len(bounds) < len(sizes):
                raise Unsupported(f"the size of `{path}` changes from step to step, with no limit")
            room.append(tracer.numbers.size(functools.reduce(size_max, bounds)))
            if not all(tracer.graph.facts.proves_equal(size, room[-1]) for size in sizes):
                dims.add(dim)
        if not dims:
            return None

        def length(sample: Any, tensor: Any, dim: int) -> Any:
            is_cut = type(sample) is Ragged and dim in sample.dims
            return sample.lengths[sample.dims.index(dim)] if is_cut else tensor.shape[dim]

        taped = any(each.requires_grad for each in kinds)
        slots = [Slot(path, kind.with_sizes(room).with_requires_grad(taped), tuple(tensors))]
        for dim in sorted(dims):
            pairs = zip(samples, tensors, strict=True)
            slots.append(Slot(path, INT, tuple(length(*pair, dim) for pair in pairs)))
        first = len(self.nodes)
        self.nodes += range(len(self.slots), len(self.slots) + len(slots))
        self.slots += slots
        return Compound(
            Form(Ragged, extra=tuple(sorted(dims))), tuple(range(first, len(self.nodes)))
        )

    def _as_cases(self, path: str, samples: tuple[Any, ...]) -> list[tuple[Any, Any, Any]] | None:
        """Each sample as the fields of an `Either`, if they come in just two kinds."""
        present = [sample for sample in samples if sample is not ANY]
        if all(type(sample) is Either and sample is present[0] for sample in present):
            return None
        cases = [c for s in present for c in ((s.first, s.second) if type(s) is Either else (s,))]
        kinds = {self._kind(case): case for case in cases if case is not ANY}
        is_unset = any(case is MISSING for case in cases) and not any(map(may_be_unset, present))
        if len(kinds) == 1 or is_unset:
            return None
        if len(kinds) > 2:
            raise Mismatch(path, *map(self.describe, list(kinds.values())[-2:]))
        first = min(kinds)

        def fields(sample: Any) -> tuple[Any, Any, Any]:
            if type(sample) is Either:
                return sample.first, sample.second, sample.is_first
            if sample is ANY:
                return ANY, ANY, ANY
            return (sample, ANY, True) if self._kind(sample) == first else (ANY, sample, False)

        return list(map(fields, samples))

    def _kind(self, item: Any) -> tuple[int, str]:
        """Equal for values that can be merged. What a variable usually starts as sorts first."""
        kind = self._leaf_type(item)
        if isinstance(kind, TensorType):
            sizes = [self._capture.tracer.graph.facts.resolve(size) for size in kind.sizes]
            return 3, f"{kind.dtype}{kind.device}{sizes}"
        if is_real_numpy_type(type_of(item)):
            return 1, str(type_of(item))
        if item is MISSING:
            return -1, ""
        if kind is not None or is_atom(item):
            return (1, str(kind)) if kind is not None else (0, repr(item))
        parts = take_apart(item)
        if parts is None or isinstance(item, torch.nn.Module) or callable(item):
            return 2, str(id(item))
        # A run's stacks must stay tensors, so it is the list that has two cases.
        stacks = [self._kind(x) for run in parts[1] if isinstance(run, Run) for x in run.stacks]
        return 2, f"{parts[0]}{stacks or ''}"

    def _parts(self, path: str, sample: Any, first: Any) -> tuple[Form, list[Any]]:
        parts = self._capture.take_apart(sample)
        if parts is None or isinstance(sample, torch.nn.Module):
            other = "another" if sample is first else self.describe(sample)
            raise ObjectMismatch(path, self.describe(first), other)
        return parts

    def _leaf_type(self, item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return self._capture.tracer.type_of(item)
        return _NUMBER_TYPES.get(item.python_type if isinstance(item, Number) else type(item))

    def _join(self, path: str, kind: Any, first: Any, other: Any) -> Any:
        theirs = self._leaf_type(other)
        if isinstance(kind, TensorType) and isinstance(theirs, TensorType):
            facts = self._capture.tracer.graph.facts
            if (kind.dtype, kind.device) == (theirs.dtype, theirs.device):
                kind = kind.with_requires_grad(kind.requires_grad or theirs.requires_grad)
                if facts.proves_equal(kind.sizes, theirs.sizes):
                    return kind
                if kind.rank == theirs.rank:
                    pairs = zip(kind.sizes, theirs.sizes, strict=True)
                    sizes = [a if facts.proves_equal(a, b) else UNKNOWN for a, b in pairs]
                    if self._allows_resizing:
                        return kind.with_sizes(sizes)
                    if (1, UNKNOWN) not in zip(kind.sizes, sizes, strict=True):
                        raise SizeMismatch(path, self.describe(first), self.describe(other))
        elif kind == theirs:
            return kind
        raise Mismatch(path, self.describe(first), self.describe(other))

    def describe(self, item: Any) -> str:
        if (kind := self._leaf_type(item)) is not None:
            return str(kind.with_requires_grad(True) if isinstance(kind, TensorType) else kind)
        if item is None or item is MISSING or isinstance(item, str):
            return "unset" if item is MISSING else repr(item)
        size = f" of {len(item)}" if type(item) in (list, tuple, dict) else ""
        return f"a {type(item).__name__}{size}"


def build_nodes(
    nodes: Sequence[Fixed | Compound | int],
    leaves: Sequence[Any],
    make: Any = assemble,
    cuts: bool = True,
) -> list[Any]:
    built: list[Any] = []
    for node in nodes:
        if isinstance(node, Compound) and node.form.cls is Ragged:
            padded, *lengths = (built[child] for child in node.children)
            ragged = Ragged(padded, node.form.extra, lengths)
            built.append(ragged.cut() if cuts else ragged)
        elif isinstance(node, Compound):
            built.append(make(node.form, [built[child] for child in node.children]))
        else:
            built.append(node.item if isinstance(node, Fixed) else leaves[node])
    return built


def _same_form(left: Form, right: Form) -> bool:
    if isinstance(left.items, tuple) and isinstance(right.items, tuple):
        return is_same(left.items, right.items) and left._replace(items=0) == right._replace(
            items=0
        )
    return left == right


def _steps(form: Form) -> list[str]:
    keys = range(form.items) if isinstance(form.items, int) else form.items
    shown = (repr(key) if isinstance(key, (int, str)) else "..." for key in keys)
    return [*(f"[{key}]" for key in shown), *(f".{n}" for n in (*form.attributes, *form.slots))]
