"""Where a graph's size symbols get their values, and who depends on them.

A symbol is bound by the first input or node output whose type holds it. Types and constants
then mention it with no edge in the graph, so passes that move nodes must ask here.
"""

from collections.abc import Iterable
from typing import Any

from autodiff.ir import ops
from autodiff.ir.graph import Block, Graph, Node, Value, nested_nodes
from autodiff.ir.ops.registry import CONSTANT
from autodiff.ir.sizes import UNKNOWN, Expr, Size, Symbol, split_linear, substitute, symbols_of
from autodiff.ir.types import map_sizes, sizes_in, symbols_in


def solve(size: Size, known: Iterable[Symbol]) -> tuple[Symbol, int, Size] | None:
    """`(symbol, factor, rest)` if `size` is `factor * symbol + rest` for just one new symbol."""
    fresh = symbols_of(size).difference(known)
    if len(fresh) != 1:
        return None
    (symbol,) = fresh
    factor, rest = split_linear(size, symbol)
    if isinstance(factor, int) and factor and symbol not in symbols_of(rest):
        return symbol, factor, rest
    return None


def bound_by(values: Iterable[Value]) -> list[Symbol]:
    """The symbols that the sizes of these values determine, taken in order."""
    known: list[Symbol] = []
    for value in values:
        for size in sizes_in(value.type):
            if solution := solve(size, known):
                known.append(solution[0])
    return known


def own_symbols(node: Node) -> set[Symbol]:
    """The symbols in the node's types and constants."""
    found: set[Symbol] = set()
    for value in (*node.inputs, *node.outputs):
        found |= symbols_in(value.type)
        if value.is_constant:
            literal = value.literal
            items = literal if isinstance(literal, tuple) else (literal,)
            found |= symbols_of(*(item for item in items if isinstance(item, Expr)))
    return found


def symbols_used(node: Node) -> set[Symbol]:
    """The symbols in the node's types and constants, its blocks included."""
    found = own_symbols(node)
    for block in node.regions:
        for inner in (*block.nodes, block.end):
            found |= symbols_used(inner)
    return found


def symbols_defined(node: Node) -> set[Symbol]:
    """The symbols that first get a value at this node."""
    if not node.outputs or node.op is CONSTANT:
        return set()
    if node.op is ops.bind_size:
        return set(symbols_of(node.attributes["size"]))
    return set(symbols_of(*node.attributes.get("binds", ())))


def is_barrier(node: Node) -> bool:
    """Whether later nodes may rely on this one without using its outputs."""
    return bool(node.attributes.get("protects") or symbols_defined(node))


def substitute_constant(item: Any, values: dict[Symbol, Any]) -> Any:
    if isinstance(item, tuple):
        return tuple(substitute_constant(part, values) for part in item)
    return substitute(item, values) if isinstance(item, Expr) and item is not UNKNOWN else item


def rename_bound_symbols(block: Block) -> None:
    """Give a copy of a body symbols of its own, so that it may stand within another copy."""
    nodes, graph = nested_nodes([*block.nodes, block.end]), block.graph
    fresh: dict[Symbol, Size] = {}
    for old in sorted({s for node in nodes for s in symbols_defined(node)}, key=lambda s: s.order):
        low, high = (substitute_constant(bound, fresh) for bound in (old.low, old.high))
        fresh[old] = graph.facts.fresh_symbol("u", low, high, type(old)).size
    for node in nodes if fresh else ():
        for name in {"size", "binds"}.intersection(node.attributes):
            node.attributes[name] = substitute_constant(node.attributes[name], fresh)
        for at, value in enumerate(node.inputs):
            if value.is_constant and isinstance(value.literal, (Expr, tuple)):
                node.set_input(at, graph.constant(substitute_constant(value.literal, fresh)))
        for value in (*node.outputs, *(x for inner in node.blocks for x in inner.parameters)):
            value.type = map_sizes(value.type, lambda size: substitute(size, fresh))


def substitute_symbols(graph: Graph, values: dict[Symbol, Size]) -> None:
    """Replace symbols in every type, constant and bound."""

    def retype(items: Iterable[Value]) -> None:
        for value in items:
            value.type = map_sizes(value.type, lambda size: substitute(size, values))

    retype(graph.inputs)
    for node in list(graph.walk()):
        if node.op is CONSTANT:
            old = node.attributes["value"]
            if isinstance(old, (Expr, tuple)) and (new := substitute_constant(old, values)) != old:
                node.replace_with([graph.constant(new)])
            continue
        retype(node.outputs)
        for symbol in symbols_defined(node):  # Its bounds come to size the tapes.
            symbol.low = substitute_constant(symbol.low, values)
            symbol.high = substitute_constant(symbol.high, values)
        for block in node.blocks:
            retype(block.parameters)
        if node.subgraph is not None:
            substitute_symbols(node.subgraph, values)
