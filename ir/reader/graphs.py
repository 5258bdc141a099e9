"""A syntax tree to a graph. Each node is checked as it is added, so an error has a place."""

from __future__ import annotations

from collections import deque
from typing import Any

import torch
from lark import Token

from autodiff.ir import ops
from autodiff.ir.builder import infer_types
from autodiff.ir.errors import Location, ShapeError, UndecidableError, VerifyError
from autodiff.ir.facts import SizeFacts
from autodiff.ir.graph import Block, Graph, Node, Value
from autodiff.ir.ops.registry import BY_KIND, CONSTANT, NO_DEFAULT, Op
from autodiff.ir.ops.script import ScriptOp
from autodiff.ir.reader.declarations import read_constant, read_type
from autodiff.ir.reader.items import ItemReader
from autodiff.ir.reader.resolve import NoSuchOpError, pin_order, resolve
from autodiff.ir.reader.syntax import Syntax, check_nesting, error_at, shorten
from autodiff.ir.types import NONE, TENSOR, ListType, TensorType, Type, is_tensor
from autodiff.ir.verify import Verifier

_WITH_BLOCKS = (ops.if_, ops.loop, ops.grad_of, ops.custom_gradient)
_ARITHMETIC = {f"aten::{name}" for name in ("add", "sub", "rsub", "mul", "div", "floor_divide")}


class TextReader:
    """What the graphs of one text share: size symbols, and the subgraphs defined by `with`."""

    def __init__(self, file: str) -> None:
        self.file, self.items, self.facts = file, ItemReader(), SizeFacts()
        self._definitions: dict[str, deque[Syntax]] = {}

    def read(self, syntax: Syntax) -> Graph:
        main, *definitions = syntax.children
        for definition in definitions:
            self._definitions.setdefault(str(definition.children[0]), deque()).append(definition)
        graph = _GraphReader(self).read(main, 0)
        for name, unused in self._definitions.items():
            if unused:
                raise error_at(unused[0], f"no node uses the subgraph {shorten(name)}")
        return graph

    def subgraph(self, name: Token, depth: int) -> Graph:
        """Each definition serves one node, so none can recur, or multiply the size of the text."""
        if not self._definitions.get(name):
            raise error_at(name, f"no `with {shorten(name)} = graph(...)` is left for this node")
        return _GraphReader(self).read(self._definitions[name].popleft().children[1], depth)


class _GraphReader:
    def __init__(self, text: TextReader) -> None:
        self._text, self._graph = text, Graph(text.facts)
        self._verifier = Verifier(self._graph)
        self._scope: dict[str, Value] = {}
        self._closed: set[str] = set()
        self._traced_numbers: set[Value] = set()

    def read(self, syntax: Syntax, depth: int) -> Graph:
        graph = self._graph
        self._block(graph.block, syntax, depth)
        graph.block.set_results(_without_tuples(graph.outputs))
        for node in reversed(graph.nodes):
            is_tuple = node.kind == "prim::TupleConstruct"
            if any(not v.uses and (is_tuple or v in self._traced_numbers) for v in node.outputs):
                node.erase()
        pin_order(graph)
        return graph

    def _block(self, block: Block, syntax: Syntax, depth: int) -> Block:
        check_nesting(syntax, depth)
        _, declarations, nodes, _, uses = syntax.children
        outer = len(self._scope)
        for name, kind in self._declarations(declarations):
            self._define(name, block.add_parameter(kind or TENSOR))
        for node in nodes.children:
            self._node(block, node, depth)
        block.set_results(map(self._use, uses.children))
        while len(self._scope) > outer:
            self._closed.add(self._scope.popitem()[0])
        return block

    def _declarations(self, syntax: Syntax) -> list[tuple[Token, Type | None]]:
        pairs = (declaration.children for declaration in syntax.children)
        return [(name, kind and read_type(self._text.items, kind)) for name, kind in pairs]

    def _define(self, name: Token, value: Value) -> None:
        if name in self._scope:
            raise error_at(name, f"{shorten(name)} is defined twice")
        self._scope[str(name)] = value
        if value.name is None and not name[1:].isdigit():
            value.name = name[1:]

    def _use(self, name: Token) -> Value:
        if name in self._scope:
            return self._scope[name]
        if name in self._closed:
            raise error_at(name, f"{shorten(name)} is used outside the block that defines it")
        raise error_at(name, f"{shorten(name)} is not defined")

    def _node(self, block: Block, syntax: Syntax, depth: int) -> None:
        declarations, kind, settings, uses, *blocks = syntax.children
        declared = self._declarations(declarations)
        inputs = [self._use(name) for name in uses.children]
        types = [kind for _, kind in declared]
        if kind == CONSTANT.kind:
            if len(declared) != 1 or inputs or blocks:
                raise error_at(kind, f"{kind} has one output, no inputs and no blocks")
            self._define(declared[0][0], self._constant(kind, _by_name(settings), types[0]))
            return
        attributes = {key: self._text.items.read(item) for key, item in _by_name(settings).items()}
        if "Subgraph" in attributes or "runner" in attributes:
            raise error_at(settings, "a subgraph is defined after its graph, by `with`")
        self._restore_number(kind, inputs, types)
        op = self._op(kind, inputs, types)
        if "Subgraph" in op.attribute_names:
            attributes["Subgraph"] = self._text.subgraph(kind, depth + 1)
        if blocks and op not in _WITH_BLOCKS:
            raise error_at(blocks[0], f"{kind} has no blocks")
        if isinstance(op, ScriptOp):
            attributes = {} if kind == "aten::warn" else attributes
            if attributes:
                raise error_at(settings, f"{kind} has no attributes")
        defaults = [p.default for p in op.parameters[len(inputs) :] if p.default is not NO_DEFAULT]
        inputs += map(self._graph.constant, defaults)
        node = Node(op, inputs, [each or TENSOR for each in types], attributes)
        node.move_before(block.end)
        for inner in blocks:
            self._block(node.add_block(Block(self._graph)), inner, depth + 1)
        self._check(node, kind, types)
        node.location = Location(self._text.file, kind.line)
        for (name, _), output in zip(declared, node.outputs, strict=True):
            self._define(name, output)

    def _op(self, kind: Token, inputs: list[Value], types: list[Type | None]) -> Op:
        stem, _, number = kind.rpartition("_")
        numbered = number.isdigit() and stem in BY_KIND
        has_subgraph = numbered and "Subgraph" in BY_KIND[stem].attribute_names
        try:
            return resolve(stem if has_subgraph else str(kind), inputs, types)
        except NoSuchOpError as error:
            raise error_at(kind, str(error)) from None

    def _constant(self, where: Token, settings: dict[str, Syntax], kind: Type | None) -> Value:
        if len(settings) > 1 or not settings.keys() <= {"value", "name"}:  # A function has a name.
            raise error_at(where, f"{where} has one attribute, `value`")
        if not settings:
            return self._graph.constant(None)
        (syntax,) = settings.values()
        item = read_constant(self._text.items, syntax, kind)
        value = self._graph.constant(item)
        if isinstance(item, torch.Tensor) and kind is not None:
            value.type = kind
            if getattr(syntax, "type", None) == "TORCH_SCALAR":
                self._traced_numbers.add(value)
        return value

    def _restore_number(self, kind: str, inputs: list[Value], types: list[Type | None]) -> None:
        """Torch's tracer prints the 2.5 of `x * 2.5` as a tensor, which would promote otherwise."""
        if kind.rstrip("_") in _ARITHMETIC and inputs[1:] and inputs[1] in self._traced_numbers:
            x, number = inputs[0].type, inputs[1]
            result = types[0] if types else None
            widens = getattr(x, "dtype", None) != getattr(result, "dtype", None) == number.dtype
            if number.dtype in (torch.float64, torch.int64) and number.node and not widens:
                inputs[1] = self._graph.constant(number.node.attributes["value"].item())

    def _check(self, node: Node, where: Token, declared: list[Type | None]) -> None:
        try:
            self._verifier.check_signature(node)
            self._check_shapes(node, declared)
            if node.op is not ops.deferred:
                self._verifier.check_types(node)
        except VerifyError as error:
            raise error_at(where, f"{where}: {str(error).partition('): ')[2]}") from None
        except Exception as error:
            # Shape rules trust their callers, so on nonsense they may fail in any way.
            shown = ", ".join(shorten(v.literal if v.is_constant else v.type) for v in node.inputs)
            cause = error if isinstance(error, ShapeError) else f"these do not fit ({error})"
            raise error_at(where, f"{where}({shown}): {cause}") from None

    def _check_shapes(self, node: Node, declared: list[Type | None]) -> None:
        """Sees through `*` too, which the verifier leaves alone, and types undeclared outputs."""
        if node.op.shape_rule is None or any(map(_is_opaque, node.inputs)):
            return
        try:
            inferred = infer_types(self._text.facts, node.op, node.inputs, node.attributes)
        except UndecidableError:
            return
        for output, given, kind in zip(node.outputs, declared, inferred, strict=False):
            output.type = given or kind
        if node.op is not ops.list_construct:
            found = [output.type for output in node.outputs]
            self._verifier.expect(node, "its outputs", found, inferred)


def _is_opaque(value: Value) -> bool:
    kind = value.type
    if kind == NONE or isinstance(kind, ListType):
        return kind == NONE or not value.is_constant
    return is_tensor(kind) and not isinstance(kind, TensorType)


def _by_name(settings: Syntax) -> dict[str, Any]:
    found = {}
    for name, item in (setting.children for setting in settings.children) if settings else ():
        if name in found:
            raise error_at(name, f"the attribute {shorten(name)} is given twice")
        found[str(name)] = item
    return found


def _without_tuples(results: list[Value]) -> list[Value]:
    """TorchScript returns several values as one tuple. Here they are the graph's outputs."""
    flat, pending, opened = [], results[::-1], set()
    while pending:
        value = pending.pop()
        if value.node and value.node.kind == "prim::TupleConstruct" and value not in opened:
            opened.add(value)
            pending += value.node.inputs[::-1]
        else:
            flat.append(value)
    return flat
