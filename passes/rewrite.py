"""The rewrite driver: one walk that replaces nodes by rules, and revisits what the rules emit."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from autodiff.ir import ops
from autodiff.ir.builder import Builder, builder
from autodiff.ir.facts import SizeFacts
from autodiff.ir.graph import Block, Graph, Node, Value
from autodiff.ir.ops.registry import CONSTANT, PURE, Op, Trait
from autodiff.ir.types import ListType, ScalarType, TensorType, Type, is_complete

SEARCH_LIMIT = 64
"""How many parts or earlier nodes a rule may look at, which keeps a pass linear."""

Rule: TypeAlias = Callable[..., Any]
"""Takes a node and its arguments, and returns None or what stands for its output or outputs."""


class _Entry(NamedTuple):
    rule: Rule
    targets: tuple[Op | Trait, ...]
    after: Collection[Op]
    any_types: bool


class Rules:
    """Rules, in the order in which they are tried."""

    def __init__(self, *others: Rules) -> None:
        self._entries: list[_Entry] = [entry for other in others for entry in other._entries]
        self._matches: dict[tuple[Op, frozenset[Op]], list[_Entry]] = {}

    def on(
        self, *targets: Op | Trait, after: Collection[Op] = (), any_types: bool = False
    ) -> Callable[[Rule], Rule]:
        """Add a rule for some ops or traits. It sees only plain nodes, unless `any_types`.

        With `after`, it is tried only where one of those ops computes an input, which spares most
        nodes every rule.
        """

        def register(rule: Rule) -> Rule:
            self._entries.append(_Entry(rule, targets, after, any_types))
            return rule

        return register

    def matching(self, node: Node) -> list[_Entry]:
        op, producers = key = node.op, frozenset([x.node.op for x in node.inputs if x.node])
        if (found := self._matches.get(key)) is None:
            found = self._matches[key] = [
                entry
                for entry in self._entries
                if op in entry.targets or op.traits.intersection(entry.targets)
                if not entry.after or producers.intersection(entry.after)
            ]
        return found


def rewrite(graph: Graph, rules: Rules) -> bool:
    """Apply the rules. A replacement of another type than the original's is turned down."""
    with graph.facts.frozen():
        return _rewrite_block(graph.block, rules)


def _rewrite_block(block: Block, rules: Rules) -> bool:
    changed = False
    pending = block.nodes[::-1]
    with Builder(block) as emitter:
        while pending:
            node = pending.pop()
            if node.block is None or node.op is CONSTANT:
                continue
            if matching := rules.matching(node):
                emitter.before, emitter.location = node, node.location
                if (emitted := _apply_first(node, matching)) is not None:
                    pending += emitted
                    changed = True
            if node.block is not None:
                for inner in node.blocks:
                    changed |= _rewrite_block(inner, rules)
    return changed


def _apply_first(node: Node, matching: list[_Entry]) -> list[Node] | None:
    """The nodes that the first fitting rule emits, last first."""
    args, plain, previous = node.args, is_plain(node), node.previous
    for rule, _, _, any_types in matching:
        result = rule(node, *args) if plain or any_types else None
        if result is None and node.previous is previous:
            continue
        emitted = []
        cursor = node.previous
        while cursor is not previous:
            emitted.append(cursor)
            cursor = cursor.previous
        if result is not None:
            values = [builder().value(x) for x in (result if node.op.returns_many else [result])]
            if _replace(node, values):
                return emitted
        erase_unused(emitted)
    return None


def _replace(node: Node, values: Sequence[Value]) -> bool:
    pairs = [(old, new) for old, new in zip(node.outputs, values, strict=True) if old is not new]
    sizes = builder().graph.facts
    if not node.blocks and not all(fits(sizes, new.type, old.type) for old, new in pairs):
        return False
    whole = len(pairs) == len(values)
    if not whole and not any(old.uses for old, _ in pairs):
        return False
    for old, new in pairs:
        old.replace_uses(new)
    if whole:
        producers = [value.node for value in node.inputs]
        node.erase()
        erase_unused(producers)
    return True


def erase_unused(nodes: Iterable[Node | None]) -> None:
    """Erase pure nodes that have lost their last use, so that rules can trust use counts."""
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node is None or node.block is None or node.op is CONSTANT or node.blocks:
            continue
        pure = PURE in node.op.traits and "binds" not in node.attributes and not node.subgraph
        if pure and not any(value.uses for value in node.outputs):
            pending += [value.node for value in node.inputs]
            node.erase()


def fits(sizes: SizeFacts, new: Type, old: Type) -> bool:
    if isinstance(new, TensorType) and isinstance(old, TensorType):
        if new.dtype != old.dtype or new.device != old.device:
            return False
        return new.sizes == old.sizes or sizes.proves_equal(new.sizes, old.sizes)
    if isinstance(new, ScalarType) and isinstance(old, ScalarType):
        return new.dtype == old.dtype
    return new == old or not is_complete(old)


def is_plain(node: Node) -> bool:
    """Whether its types are all known, and its lists and dimensions constant."""
    parameters = node.op.parameters
    if len(node.inputs) < len(parameters) - node.op.variadic:
        return False
    for at, value in enumerate(node.inputs):
        kind = value.type
        if (type(kind) is TensorType and is_complete(kind)) or value.is_constant:
            continue
        if not is_complete(kind) or isinstance(kind, ListType):
            return False
        if at < len(parameters) and parameters[at].name in ("dim", "keepdim", "length", "step"):
            return False
    return all([is_complete(value.type) for value in node.outputs])


def made_by(value: Any, *candidates: Op) -> Node | None:
    """The plain node that computes `value`, if its op is one of these and it is not too wide."""
    node = value.node if isinstance(value, Value) else None
    if node is None or node.op not in candidates:
        return None
    return node if len(node.inputs) + len(node.outputs) <= SEARCH_LIMIT and is_plain(node) else None


def fill_of(value: Any) -> Any:
    """The constant that all elements of a `prim::Full` have, or None."""
    full = made_by(value, ops.full)
    return full.inputs[1].literal if full is not None and full.inputs[1].is_constant else None


def is_zeros(value: Any) -> bool:
    return fill_of(value) == 0


def is_used_once(value: Value) -> bool:
    """Whether it has a single use, which is in the block that is being written."""
    return len(value.uses) == 1 and value.block is builder().block


def may_drop(*values: Any) -> bool:
    """Whether a rule may stop reading these. That would turn a gradient of zeros into None."""
    return not builder().graph.differentiable or not any(
        isinstance(value, Value) and value.type.requires_grad for value in values
    )
