"""Joining the items of a list with runs: into one segment, or by `torch.stack` or `torch.cat`."""

from __future__ import annotations

from collections.abc import Container, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from autodiff.capture.control.lists.segments import (
    Segment,
    expand,
    has_runs,
    is_unfinished,
    make_segment,
    note_stacks,
    row_of,
    stacks_among,
    with_rows_like,
)
from autodiff.capture.control.templates import Mismatch, Ragged, Template
from autodiff.capture.control.unions import Either
from autodiff.capture.tensors.host import Unsupported
from autodiff.ir.shorthands import padded_to
from autodiff.ir.sizes import Symbol
from autodiff.ir.types import TensorType

if TYPE_CHECKING:
    from autodiff.capture.session import Capture


def joined(
    capture: Capture,
    items: Sequence[Any],
    pads_for: Container[Symbol] | None = None,
    leaves_step: bool = False,
    retry: Hashable = None,
) -> Segment | None:
    """All the items as one segment, if they are alike. With `pads_for`, their sizes may differ.

    If a write would show that it is a copy, capture starts again with `retry` ruled out.
    """
    if len(items) == 1 and isinstance(items[0], Segment):
        return items[0]
    if not items or is_unfinished(items):
        return None
    samples = [_sample(capture, item) for item in items]
    if pads_for is not None:
        samples = [
            s if s is not x else as_run(capture, x) for x, s in zip(items, samples, strict=True)
        ]
    template = Template(capture)
    template.pads_for = pads_for
    template.leaves_step = leaves_step
    try:
        template.add("an item", samples)
    except Mismatch:
        return None
    if not template.slots:
        return None
    stacks = []
    with torch.enable_grad():
        for slot in template.slots:
            pairs = zip(items, samples, slot.samples, strict=True)
            parts = [_rows(capture, *pair) for pair in pairs]
            whole = torch.cat([padded(capture, part, slot.type) for part in parts])
            stacks.append(with_rows_like(capture, whole, parts[0]))
    originals = [s for slot in template.slots for s in slot.samples if isinstance(s, torch.Tensor)]
    what, runs = "an item of a list that is indexed at run time", stacks_among(items)
    capture.aliases.watch([*stacks, *originals, *template.objects], what, branch=retry)
    capture.aliases.watch([*stacks, *runs], what, frozen=False)
    note_stacks(capture, stacks, [[*slot.samples, *runs] for slot in template.slots], template)
    capture.item_gradients.copied(stacks, [*runs, *originals])
    return make_segment(template, stacks)


def is_long_row(item: Any) -> bool:
    """Whether this is a list of tensors with a run, or a tuple that has one."""
    if type(item) is tuple:
        return any(map(is_long_row, item))
    return type(item) is list and has_runs(item) and _holds_tensors(item)


def as_run(capture: Capture, item: Any) -> Any:
    """Lists of tensors as one run each, so that they are alike however they were built."""
    if type(item) is tuple and not capture.external.owns(item):
        return tuple(as_run(capture, part) for part in item)
    items = capture.items(item) if type(item) is list else []
    whole = joined(capture, items) if items and _holds_tensors(items) else None
    if whole is None or whole.template is not None:
        return item
    with torch.enable_grad():
        return [Segment(None, [whole.stacks[0].movedim(whole.dim, 0)])]


def padded(capture: Capture, leaf: Any, kind: Any) -> Any:
    """A tensor with zeros added, so that its last sizes are those of `kind`."""
    if not isinstance(kind, TensorType):
        return leaf
    sizes = capture.tracer.type_of(leaf).sizes
    room = (*sizes[: len(sizes) - kind.rank], *kind.sizes)
    if capture.tracer.graph.facts.proves_equal(sizes, room):
        return leaf
    capture.aliases.watch([leaf], "an item of a list whose items differ in size")
    copy = capture.tracer.wrap(padded_to(capture.tracer.value_of(leaf), room))
    capture.aliases.note_copy(copy, [leaf])
    return copy


def _ragged_tensors(item: Any) -> Ragged | None:
    """The stacks of a run of tensors that differ in size."""
    template = item.template if isinstance(item, Segment) else None
    if template is None or not template.builds(Ragged):
        return None
    return template.build_all(item.stacks, False)[template.roots[0]]


def _joined_along(item: Any, dim: int) -> Any:
    """A run of tensors that differ only in their size along `dim`, as one."""
    whole = _ragged_tensors(item)
    if whole is None or whole.dims != (dim % (whole.padded.dim() - 1),):
        return item
    rows, (lengths,) = whole.padded.movedim(whole.dims[0] + 1, 1), whole.lengths
    present = torch.arange(rows.shape[1], device="cpu") < lengths[:, None]
    return rows[present.to(rows.device)].movedim(0, whole.dims[0])


def _cut_alike(capture: Capture, item: Any) -> Any:
    """A run of tensors whose sizes only the run can show to be equal, as an ordinary one."""
    if (whole := _ragged_tensors(item)) is None:
        return item
    for lengths in whole.lengths:
        capture.fails(capture.truth((lengths == lengths[:1]).all()), "the tensors differ in size")
    firsts = [lengths[:1].sum().item() for lengths in whole.lengths]
    return Segment(None, [Ragged(whole.padded, tuple(d + 1 for d in whole.dims), firsts).cut()])


def _alternatives(item: Any) -> list[Any] | None:
    """For a run of `Either`s, a stack for each field. A case that is no tensor has None."""
    template = item.template if isinstance(item, Segment) else None
    if template is None or not template.builds(Either):
        return None
    root: Any = template.nodes[template.roots[0]]
    *cases, flag = (template.nodes[child] for child in root.children)
    if not isinstance(flag, int):
        return None
    tensors = [at for at, slot in enumerate(template.slots) if isinstance(slot.type, TensorType)]
    kept = [case if isinstance(case, int) and case in tensors else None for case in cases]
    return [None if at is None else item.stacks[at].movedim(item.dim, 0) for at in (*kept, flag)]


def of_one_type(capture: Capture, item: Any, dim: int | None = None) -> Any:
    """A run whose items' types depend on a branch, as tensors that can be joined along `dim`."""
    if (stacks := _alternatives(item)) is None:
        return item
    first, second, is_first = stacks
    if dim is not None and _differ_only_along(capture, first, second, dim):
        at = dim % (first.dim() - 1) + 1
        flags = [
            flag[:, None].expand(-1, x.shape[at])
            for flag, x in ((is_first, first), (~is_first, second))
        ]
        rows = torch.cat([first, second], at).movedim(at, 1)
        return rows[torch.cat(flags, 1).to(rows.device)].movedim(0, at - 1)
    reason = "the items of a list are all of one type"
    for stack, is_other in (second, is_first), (first, ~is_first):
        if stack is not None and not capture.guess(capture.truth(is_other.any()), False, reason):
            return Segment(None, [stack])
    if not _differ_only_along(capture, first, second, None):
        raise Unsupported("the types of a list's items depend on a run-time branch")
    flags = is_first.to(first.device).view(-1, *[1] * (first.dim() - 1))
    return Segment(None, [torch.where(flags, first, second)])


def _differ_only_along(capture: Capture, first: Any, second: Any, dim: int | None) -> bool:
    """Whether the rows of two stacks differ only in that size; with no `dim`, only in dtype."""
    if not _holds_tensors([first, second]):
        return False
    mine, theirs = capture.tracer.type_of(first), capture.tracer.type_of(second)
    if (mine.rank, mine.device) != (theirs.rank, theirs.device):
        return False
    pairs = enumerate(zip(mine.sizes[1:], theirs.sizes[1:], strict=True))
    unequal = [at for at, pair in pairs if not capture.tracer.graph.facts.proves_equal(*pair)]
    if dim is None:
        return not unequal
    return mine.dtype == theirs.dtype and unequal in ([dim], [dim + mine.rank - 1])


def _sample(capture: Capture, item: Any) -> Any:
    """For a segment, an item whose leaves remember the stacks that they stand for."""
    if not isinstance(item, Segment):
        return item
    leaves = []
    for at, stack in enumerate(item.stacks if not item.template or item.template.slots else ()):
        kind = capture.tracer.type_of(stack)
        with torch.enable_grad():
            row = stack.sum(item.dim, dtype=kind.dtype)  # Has a row's type even with no rows.
        is_number = item.template and not isinstance(item.template.slots[at].type, TensorType)
        leaves.append(row.item() if is_number else row)
        capture.stands_for[id(leaves[-1])] = leaves[-1], stack
    return (
        leaves[0]
        if item.template is None
        else item.template.build_all(leaves, False)[item.template.roots[0]]
    )


def _rows(capture: Capture, item: Any, sample: Any, leaf: Any) -> torch.Tensor:
    if not isinstance(item, Segment):
        return row_of(capture, leaf).unsqueeze(0)
    if id(leaf) in capture.stands_for:
        return capture.stands_for[id(leaf)][1].movedim(item.dim, 0)
    row = row_of(capture, leaf)
    return row.expand(item.count(capture), *row.shape)


def stack(capture: Capture, items: Sequence[Any], dim: int = 0) -> Any:
    """`torch.stack` of a list with runs."""
    items = [_cut_alike(capture, of_one_type(capture, item)) for item in items]
    if not _holds_tensors(items):
        return capture.call(torch.stack, expand(capture, items), dim)
    parts = [
        item.stacks[0].movedim(item.dim, dim) if isinstance(item, Segment) else item.unsqueeze(dim)
        for item in items
    ]
    return torch.cat([part.contiguous() for part in parts], dim)


def concatenate(capture: Capture, items: Sequence[Any], dim: int = 0) -> Any:
    """`torch.cat` of a list with runs."""
    items = [of_one_type(capture, item, dim) for item in items]
    items = [_cut_alike(capture, _joined_along(item, dim)) for item in items]
    if not _holds_tensors(items):
        return capture.call(torch.cat, expand(capture, items), dim)
    parts = []
    for item in items:
        if isinstance(item, Segment):
            rank = item.stacks[0].dim() - 1
            if not -rank <= dim < rank:
                raise IndexError(f"tensors of {rank} dimensions cannot be joined along {dim}")
            item = item.stacks[0].movedim(item.dim, dim % rank).flatten(dim % rank, dim % rank + 1)
        parts.append(item)
    return torch.cat(parts, dim).contiguous()


def _holds_tensors(items: Sequence[Any]) -> bool:
    return all(
        isinstance(item, torch.Tensor) or (isinstance(item, Segment) and item.template is None)
        for item in items
    )
