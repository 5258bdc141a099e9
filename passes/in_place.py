"""Update a loop's carried buffers in place, so that a step costs its slice and not the buffer.

A carried value qualifies when it reaches the end of the body through nothing but scatters, and
inner loops and branches that do the same. The nodes on that chain get the attribute `updates`:
on a loop, the positions of such values; `reuses` lists those whose initial value is not copied.
"""

from collections.abc import Iterator
from typing import NamedTuple

from autodiff.ir import ops
from autodiff.ir.builder import Builder
from autodiff.ir.cloning import copy_node
from autodiff.ir.control import Loop
from autodiff.ir.graph import Block, Graph, Node, Value
from autodiff.ir.ops.registry import PURE, VIEW
from autodiff.ir.symbols import is_barrier
from autodiff.passes.loops.analysis import cannot_fail
from autodiff.passes.patterns import SLICE_OF, made_by, nested_writes, slice_written

_SCATTERS = {*SLICE_OF, ops.scatter_add, ops.scatter_put}


class Update(NamedTuple):
    """Output number `at` of the node `update` is `buffer`, changed."""

    update: Node
    at: int
    buffer: Value


def update_in_place(graph: Graph) -> None:
    for node in [node for node in graph.walk() if node.op is ops.loop]:
        loop = Loop(node)
        for inner in loop.body.walk():
            if inner.op in SLICE_OF and inner.block is not None:
                _split_nested(inner)
            elif inner.op is ops.gather:
                _gather_before_updates(inner)
        for at, carried in enumerate(loop.carried):
            if at in node.attributes.get("updates", ()):
                continue
            links = _chain(loop.updated[at], carried)
            if links and all(map(_can_clear_readers, links)):
                _mark(node, "updates", at)
                _protect_results(loop, at)
                for link in links:
                    _rewrite(link)


def _split_nested(scatter: Node) -> None:
    """Several writes to a row, which is then written back, become as many writes to the buffer."""
    whole, last = scatter.inputs[0], made_by(scatter.inputs[1], *SLICE_OF)
    earlier = last and made_by(last.inputs[0], *SLICE_OF)
    if last is None or earlier is None or earlier.block is not scatter.block:
        return
    root = earlier.inputs[0]
    while (write := made_by(root, *SLICE_OF)) is not None:
        root = write.inputs[0]
    row, where = made_by(root, SLICE_OF[scatter.op]), slice_written(scatter)
    if row is None or row.args != [whole, *where]:
        return
    uses, after = list(earlier.output.uses), earlier.next
    with Builder(after, scatter.location):
        halfway = scatter.op(whole, earlier.output, *scatter.args[2:])
        view = row.op(halfway, *where)
    for user, position in uses:
        user.set_input(position, view)
    scatter.set_input(0, halfway)
    _split_nested(halfway.node)


def _gather_before_updates(gather: Node) -> None:
    """It is no view, so it cannot be copied ahead of an update as a slice is."""
    table = gather.inputs[0]
    for user in table.users:
        updates = user.op in _SCATTERS and user.inputs[0] is table and user.block is gather.block
        if updates and _follows(gather, user) and not _binds_between(user, gather):
            if all(_is_index_at_hand(index, user) for index in gather.inputs[1:]):
                renamed: dict[Value, Value] = {}
                indices = [_bring_forward(index, user, renamed) for index in gather.inputs[1:]]
                gather.set_inputs([table, *indices])
                gather.move_before(user)


def _binds_between(first: Node, last: Node) -> bool:
    while first is not last and not is_barrier(first):
        first = first.next
    return first is not last


def _is_index_at_hand(index: Value, anchor: Node) -> bool:
    if _precedes(index, anchor):
        return True
    node = index.node
    return (
        node is not None
        and cannot_fail(node)
        and not index.dtype.is_floating_point
        and all(_is_index_at_hand(operand, anchor) for operand in node.inputs)
    )


def _mark(node: Node, attribute: str, at: int) -> None:
    node.attributes[attribute] = (*node.attributes.get(attribute, ()), at)


def _chain(end: Value, start: Value | None, block: Block | None = None) -> list[Update] | None:
    """The links from `end` back to `start`, or back to the first value from outside `block`."""
    block = block or end.block
    links: list[Update] = []
    while end is not start and end.node is not None and end.block is block:
        node, at = end.node, end.node.outputs.index(end)
        if node.op in _SCATTERS:
            before, inner = node.inputs[0], []
        elif node.op is ops.loop and end in Loop(node).finals:
            loop = Loop(node)
            before, inner = loop.initials[at], _chain(loop.updated[at], loop.carried[at]) or []
            if not inner or node.operands().count(before) > 1:
                return None
        elif node.op is ops.if_:
            arms = [(arm.results[at], _chain(arm.results[at], None, arm)) for arm in node.blocks]
            if any(found is None for _, found in arms):
                return None
            sources = {_origin(result, found or []) for result, found in arms}
            if len(sources) > 1 or any(_returned_twice(arm, at) for arm in node.blocks):
                return None
            before, inner = sources.pop(), [link for _, found in arms for link in found or ()]
        else:
            return None
        links += [*inner, Update(node, at, before)]
        end = before
    return links if start is None or end is start else None


def _origin(end: Value, links: list[Update]) -> Value:
    return links[-1].buffer if links else end


def _returned_twice(arm: Block, at: int) -> bool:
    aliases = set(_aliases(arm.results[at]))
    return sum(result in aliases for result in arm.results) > 1


def _is_end(node: Node) -> bool:
    return node.block is not None and node is node.block.end


def _aliases(value: Value) -> Iterator[Value]:
    """The value, and the views of it at any remove."""
    pending = [value]
    while pending:
        alias = pending.pop()
        yield alias
        for node, position in reversed(alias.uses):
            if VIEW in node.op.traits and position == 0:
                pending += reversed(node.outputs)


def _late_readers(link: Update) -> Iterator[tuple[Value, Node, int]]:
    """The uses of the old buffer, or of a view of it, that come after the update."""
    update, _, buffer = link
    for alias in _aliases(buffer):
        for user, position in list(alias.uses):
            if VIEW in user.op.traits and position == 0:
                continue
            outer = _enclosing(user, update.block)
            # A block may hand a value on unchanged, so a copy is due there too.
            leaks = outer is not None and outer is not update and bool(outer.blocks)
            leaks = leaks and (user is outer or _is_end(user))
            inside_loop = outer is update and update.op is ops.loop and alias is not buffer
            # Kernels read an item where its number is used. The link of its own block sees to it.
            in_arm = outer is update and update.op is ops.if_
            is_lazy = user.op is ops.item and outer is not None and not in_arm
            if leaks or inside_loop or is_lazy or (outer is not None and _follows(outer, update)):
                yield alias, user, position


def _can_clear_readers(link: Update) -> bool:
    """Whether each late reader takes a view that can be copied ahead of the update."""
    update, _, buffer = link
    return all(
        alias is not buffer and _is_available(alias, update, buffer)
        for alias, _, _ in _late_readers(link)
    )


def _is_available(value: Value, update: Node, buffer: Value) -> bool:
    """Whether `value` is there at the update, or cheap to compute there."""
    if value is buffer or _precedes(value, update):
        return True
    node = value.node
    if node is None or node.blocks or PURE not in node.op.traits:
        return False
    cheap = VIEW in node.op.traits or not value.rank
    return cheap and all(_is_available(x, update, buffer) for x in node.inputs)


def _precedes(value: Value, anchor: Node) -> bool:
    """Whether `value` is in scope at `anchor`."""
    node = _enclosing(anchor, value.block)
    if node is None or value.node is None or value.is_constant:
        return node is not None
    return _follows(node, value.node)


def _enclosing(inner: Node, block: Block | None) -> Node | None:
    """The node of `block` that is `inner` or holds it, if there is one."""
    assert inner.block is not None
    return next((node for node in (inner, *inner.block.enclosing()) if node.block is block), None)


def _follows(node: Node, other: Node) -> bool:
    """For two nodes of one block. It walks from both, so it costs no more than their distance."""
    from_node, from_other = node, other
    while from_node is not other and not _is_end(from_other):
        if from_other is node or _is_end(from_node):
            return True
        from_node, from_other = from_node.next, from_other.next
    return False


def _bring_forward(value: Value, anchor: Node, renamed: dict[Value, Value]) -> Value:
    if value not in renamed and not _precedes(value, anchor):
        assert value.node is not None
        for operand in value.node.inputs:
            _bring_forward(operand, anchor, renamed)
        copy_node(value.node, anchor, renamed)
    return renamed.get(value, value)


def _protect_results(loop: Loop, at: int) -> None:
    """No other carried value may share the buffer, or the next step would change it too."""
    shared = set(_aliases(loop.updated[at]))
    with Builder(loop.body):
        for other, value in enumerate(loop.updated):
            if other != at and value in shared:
                loop.set_updated(other, ops.clone(value))


def _rewrite(link: Update) -> None:
    update, at, buffer = link
    copies: dict[Value, Value] = {}
    for alias, user, position in list(_late_readers(link)):
        if alias not in copies:
            anchor = update if not _precedes(alias, update) else _after(alias, update)
            early = _bring_forward(alias, anchor, {})
            with Builder(anchor):
                copies[alias] = ops.clone(early)
        user.set_input(position, copies[alias])
    if update.blocks:
        _mark(update, "updates", at)
        if update.op is ops.loop:
            _mark(update, "reuses", at)
            _protect_results(Loop(update), at)
        return
    shared = set(_aliases(buffer))
    with Builder(update):
        if update.op in SLICE_OF:
            part, source = _innermost_slice(update)
            updated = ops.overwrite(buffer, ops.clone(source) if source in shared else source, part)
        else:
            operands = [ops.clone(x) if x in shared else x for x in update.inputs[1:]]
            updated = ops.overwrite_at(buffer, *operands, accumulate=update.op is ops.scatter_add)
    update.replace_with([updated])


def _after(value: Value, update: Node) -> Node:
    """Where to copy a view that is in scope at the update, so that all its readers see the copy."""
    return value.node.next if value.node is not None else update


def _innermost_slice(scatter: Node) -> tuple[Value, Value]:
    """The view of the buffer that changes, and its new contents."""
    part, writes = scatter.inputs[0], nested_writes(scatter)
    for write in writes:
        part = SLICE_OF[write.op](part, *slice_written(write))
    return part, writes[-1].inputs[1]
