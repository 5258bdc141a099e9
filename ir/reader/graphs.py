"""A syntax tree to a graph. Each node is checked as it is added, so an error has a place."""

from collections import deque, namedtuple
from collections.abc import Mapping
from typing import Any

import torch
from lark import Token, Tree

from autodiff.ir import ops
from autodiff.ir.cloning import inline_block
from autodiff.ir.errors import Location, VerifyError
from autodiff.ir.facts import SizeFacts
from autodiff.ir.graph import Block, Graph, Node, Value
from autodiff.ir.ops.registry import BY_KIND, CONSTANT, NO_DEFAULT, Op
from autodiff.ir.ops.script import ScriptOp, script_op
from autodiff.ir.reader.builtins import detached_unless_same
from autodiff.ir.reader.checks import check_attribute, check_node
from autodiff.ir.reader.declarations import elements_of, left_open, read_constant, read_type
from autodiff.ir.reader.dialects import CHECKS, GROUPS, passed_on, present_name
from autodiff.ir.reader.items import ItemReader
from autodiff.ir.reader.objects import ON_OBJECTS, Objects, is_object
from autodiff.ir.reader.old_attributes import old_call
from autodiff.ir.reader.resolve import NoSuchOpError, pin_order, resolve, unrunnable
from autodiff.ir.reader.syntax import Syntax, check_nesting, error_at, shorten
from autodiff.ir.symbols import symbols_defined
from autodiff.ir.types import TENSOR, ListType, TensorType, Type, is_tensor
from autodiff.ir.verify import Verifier

_MOST_UNPACKED = 4096
_WITH_BLOCKS = (ops.if_, ops.loop, ops.grad_of, ops.custom_gradient)
_MAY_DO_NOTHING = {
    f"aten::{name}"
    for name in "alpha_dropout conj contiguous cpu cuda dropout feature_dropout flatten positive "
    "real resolve_conj resolve_neg sum_to_size to type_as".split()
}
_ARITHMETIC = {f"aten::{name}" for name in ("add", "sub", "rsub", "mul", "div", "floor_divide")}


class TextReader:
    """What the graphs of one text share: size symbols, and the subgraphs defined by `with`.

    `constants` comes with the text of a live TorchScript function, and holds by name the tensors
    that torch prints rounded or not at all. Such a function takes any sizes, and returns one value.
    """

    def __init__(self, file: str, constants: Mapping[str, Any] | None = None) -> None:
        self.constants = constants
        self.leaves_types_open = constants is not None
        self.attributes: list[tuple[str, ...]] = []  # The module's, which are the last inputs.
        self.file, self.items, self.facts = file, ItemReader(), SizeFacts()
        self._definitions: dict[str, deque[Syntax]] = {}

    def read(self, syntax: Syntax) -> Graph:
        main, *definitions = syntax.children
        for definition in definitions:
            self._definitions.setdefault(str(definition.children[0]), deque()).append(definition)
        reader = _GraphReader(self)
        graph = reader.read(main, 0)
        self.attributes = list(reader.objects.attributes)
        graph.fixes_requires_grad = not self.items.is_torchs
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
        self._checks: set[str] = set()  # The names of conditions that always hold.
        self._arms = 0  # How many arms of branches are open.
        self.objects = Objects(self._graph)

    def read(self, syntax: Syntax, depth: int) -> Graph:
        graph = self._graph
        self._block(graph.block, syntax, depth)
        if self._text.constants is None:
            graph.block.set_results(_without_tuples(graph, syntax.children[3], is_main=not depth))
        for node in reversed(graph.nodes):
            is_tuple = node.kind == "prim::TupleConstruct"
            if any(not v.uses and (is_tuple or v in self._traced_numbers) for v in node.outputs):
                node.erase()
        if any(map(symbols_defined, graph.walk())):
            self._check_symbols(syntax)
        pin_order(graph)
        return graph

    def _check_symbols(self, syntax: Syntax) -> None:
        """Only the whole graph shows whether a size is used before the node that binds it."""
        try:
            self._verifier.run()
        except VerifyError as error:
            raise error_at(syntax, str(error)) from None

    def _block(self, block: Block, syntax: Syntax, depth: int) -> Block:
        check_nesting(syntax, depth)
        _, declarations, nodes, _, uses = syntax.children
        outer, no_grad = len(self._scope), self.objects.no_grad
        for at, (name, kind) in enumerate(self._declarations(declarations)):
            if kind is not None and is_object(kind) and not (at or depth):
                self._define(name, self.objects.module(kind))
            else:
                self._define(name, block.add_parameter(_of_a_value(kind, name)))
        for node in nodes.children:
            self._node(block, node, depth)
        if self.objects.no_grad != no_grad:
            raise error_at(syntax, "torch.no_grad() is entered and left in different blocks")
        block.set_results(_values(uses, [self._use(name) for name in uses.children]))
        while len(self._scope) > outer:
            self._closed.add(self._scope.popitem()[0])
        return block

    def _declarations(self, syntax: Syntax, exact: bool = False) -> list[tuple[Token, Type | None]]:
        pairs = (declaration.children for declaration in syntax.children)
        found = [(name, kind and read_type(self._text.items, kind)) for name, kind in pairs]
        if self._text.leaves_types_open and not exact:
            return [(name, kind and left_open(kind)) for name, kind in found]
        return found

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
        declarations, where, settings, uses, *blocks = syntax.children
        inputs = [self._use(name) for name in uses.children]
        kind = where.update(value=present_name(where, inputs))
        if kind in CHECKS or kind == "prim::BailOut":
            self._text.leaves_types_open = True
        declared = self._declarations(declarations, exact=kind == CONSTANT.kind)
        names, types = [name for name, _ in declared], [each for _, each in declared]
        outputs = self._without_node(block, kind, settings, inputs, declared, depth)
        if outputs is None and not blocks:
            outputs = self._with_old_attributes(block, syntax, kind, inputs, types, depth)
        if outputs is None:
            outputs = self._add(block, syntax, kind, _values(uses, inputs), types, depth)
        elif blocks:
            raise error_at(blocks[0], f"{kind} has no blocks")
        if len(outputs) != len(names):
            raise error_at(kind, f"{kind} has {len(outputs)} outputs, not {len(names)}")
        for name, output in zip(names, outputs, strict=True):
            self._define(name, output)
        if kind in CHECKS:
            self._checks.add(str(names[-1]))

    def _without_node(
        self,
        block: Block,
        kind: Token,
        settings: Syntax,
        inputs: list[Value],
        declared: list[tuple[Token, Type | None]],
        depth: int,
    ) -> list[Value] | None:
        """The outputs of a node of text that is none in the graph."""
        types = [each for _, each in declared]
        if kind == CONSTANT.kind:
            if len(declared) != 1 or inputs:
                raise error_at(kind, f"{kind} has one output and no inputs")
            return [self._constant(kind, _by_name(settings), *declared[0])]
        if kind in ON_OBJECTS:
            name = _by_name(settings).get("name")
            return self.objects.read(kind, name and self._text.items.read(name), inputs, types)
        if kind.rpartition("_")[0] in GROUPS:
            self._text.leaves_types_open = True
            subgraph = self._text.subgraph(kind, depth + 1)
            if kind.startswith("prim::BailoutTemplate"):  # The graph again, to fall back on.
                return [self._graph.constant(0)]
            if len(inputs) != len(subgraph.inputs):
                raise error_at(kind, f"its subgraph takes {len(subgraph.inputs)} inputs")
            return inline_block(subgraph.block, _values(kind, inputs), block.end)
        return passed_on(kind, inputs, self._graph)

    def _with_old_attributes(
        self,
        block: Block,
        syntax: Syntax,
        kind: Token,
        inputs: list[Value],
        types: list[Type | None],
        depth: int,
    ) -> list[Value] | None:
        declarations, where, settings, uses = syntax.children
        call = old_call(self._text.items, kind, _by_name(settings), _values(uses, inputs))
        if call is None:
            return None
        plain = Tree(syntax.data, [declarations, where, None, uses])

        def add(name: str, operands: list[Value], kinds: list[Type | None]) -> list[Value]:
            return self._add(block, plain, kind.update(value=name), operands, kinds, depth)

        def value_of(item: Any) -> Value:
            if isinstance(item, list):
                return add(ops.list_construct.kind, item, [ListType(TENSOR)])[0]
            return item if isinstance(item, Value) else self._graph.constant(item)

        operands = list(map(value_of, call.operands))
        if not call.returns_list or any(isinstance(each, ListType) for each in types):
            return add(kind, operands, types)
        return add(ops.list_unpack.kind, add(kind, operands, [ListType(TENSOR)]), types)

    def _add(
        self,
        block: Block,
        syntax: Syntax,
        kind: Token,
        inputs: list[Value],
        types: list[Type | None],
        depth: int,
    ) -> list[Value]:
        declarations, _, settings, uses, *blocks = syntax.children
        self._restore_number(kind, inputs, types)
        try:
            op = self._op(kind, inputs, types, declarations)
        except NoSuchOpError as error:
            if not self._arms or None in types or blocks:
                raise error_at(kind, str(error)) from None
            op, settings = unrunnable(str(kind), str(error)), None
        attributes = self._attributes(op, settings)
        if "Subgraph" in op.attribute_names:
            subgraph = attributes["Subgraph"] = self._text.subgraph(kind, depth + 1)
            if op is ops.differentiable_graph:  # Torch's also returns what its backward needs.
                subgraph.block.set_results(subgraph.outputs[: len(types)])
        if blocks and op not in _WITH_BLOCKS:
            raise error_at(blocks[0], f"{kind} has no blocks")
        defaults = [p.default for p in op.parameters[len(inputs) :] if p.default is not NO_DEFAULT]
        inputs += map(self._graph.constant, defaults)
        untaped = bool(self.objects.no_grad) and _computes(op)
        may_pass = untaped and self._text.constants is not None and kind in _MAY_DO_NOTHING
        operands = inputs
        if untaped and not may_pass:
            operands = [self._detached(value, block, kind) for value in inputs]
        node = Node(op, operands, [_of_a_value(each, kind) for each in types], attributes)
        node.move_before(block.end)
        self._arms += op is ops.if_
        for inner in blocks:
            self._block(node.add_block(Block(self._graph)), inner, depth + 1)
        self._arms -= op is ops.if_
        check_node(self._verifier, node, kind, types)
        node.location = Location(self._text.file, kind.line or 1)
        if op is ops.if_ and uses.children[0] in self._checks:
            results = node.blocks[0].move_out(node)
            node.erase()
            return results
        if may_pass:
            op = script_op("prim::data", detached_unless_same, returns_many=False, pure=True)
            last = Node(op, [node.output, inputs[0]], [TENSOR], location=node.location)
            return last.move_before(block.end).outputs
        if untaped and op.kind.endswith("_") and isinstance(op, ScriptOp) and op.mutates:
            return inputs[: len(types)]  # It returns the tensor, which keeps its history.
        if untaped and any(isinstance(value.type, ListType) for value in inputs):
            return [self._detached(value, block, kind) for value in node.outputs]
        return node.outputs

    def _detached(self, value: Value, block: Block, where: Token) -> Value:
        if not is_tensor(value.type):
            return value
        op = resolve("prim::data", [value], [value.type])
        node = Node(op, [value], [value.type], location=Location(self._text.file, where.line or 1))
        return node.move_before(block.end).output

    def _attributes(self, op: Op, settings: Syntax) -> dict[str, Any]:
        if op.kind == "aten::warn":  # It has a serial number, and does nothing here.
            return {}
        items = {name: self._text.items.read(each) for name, each in _by_name(settings).items()}
        return {str(name): item for name, item in items.items() if check_attribute(op, name, item)}

    def _op(
        self, kind: Token, inputs: list[Value], types: list[Type | None], declarations: Syntax
    ) -> Op:
        if kind == "prim::TupleConstruct" and self._text.constants is not None:
            syntax = declarations.children[0].children[1]
            if syntax.data == "named_tuple_type":
                fields = [str(field.children[0]) for field in syntax.children[1:]]
                record = namedtuple("NamedTuple", fields, rename=True)  # type: ignore[misc]
                return script_op(str(kind), record, returns_many=False, pure=True)
        stem, _, number = kind.rpartition("_")
        numbered = number.isdigit() and stem in BY_KIND
        has_subgraph = numbered and "Subgraph" in BY_KIND[stem].attribute_names
        return resolve(stem if has_subgraph else str(kind), inputs, types)

    def _constant(
        self, where: Token, settings: dict[Any, Any], name: Token, kind: Type | None
    ) -> Value:
        settings.pop("fallback", None)
        if len(settings) > 1 or not settings.keys() <= {"value", "name"}:  # A function has a name.
            raise error_at(where, f"{where} has one attribute, `value`")
        if not settings:
            return self._graph.constant(None)
        (syntax,) = settings.values()
        item = (self._text.constants or {}).get(name[1:])
        if item is None:
            item = read_constant(self._text.items, syntax, kind)
        value = self._graph.constant(item)
        if isinstance(item, torch.Tensor) and isinstance(kind, TensorType):
            value.type = kind if self._text.constants is None else value.type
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


def _of_a_value(kind: Type | None, where: Token) -> Type:
    if is_object(kind):
        raise error_at(
            where, f"{shorten(str(kind).rpartition('.')[2])} is a class, which is not read"
        )
    return kind or TENSOR


def _values(where: Syntax, values: list[Value]) -> list[Value]:
    for value in values:
        _of_a_value(value.type, where)
    return values


def _computes(op: Op) -> bool:
    """Whether the op makes tensors, where others pass them on or ask about them."""
    if isinstance(op, ScriptOp):
        return op.call is not None
    return op.kind.startswith("aten::") and op is not ops.size


def _by_name(settings: Syntax) -> dict[Any, Any]:
    found = {}
    for name, item in (setting.children for setting in settings.children) if settings else ():
        if name in found:
            raise error_at(name, f"the attribute {shorten(name)} is given twice")
        found[name] = item
    return found


def _without_tuples(graph: Graph, where: Token, is_main: bool) -> list[Value]:
    """TorchScript returns several values as one tuple. Here they are the graph's outputs."""
    flat: list[Value] = []
    pending = graph.outputs[::-1]
    for _ in range(len(pending) + _MOST_UNPACKED + 1):
        if not pending:
            return flat
        value = pending.pop()
        if value.node and value.node.kind == "prim::TupleConstruct":
            pending += value.node.inputs[::-1]
        elif is_main and (types := elements_of(value.type)):
            unpack = Node(resolve("prim::TupleUnpack", [value], types), [value], types)
            pending += unpack.move_before(graph.block.end).outputs[::-1]
        else:
            flat.append(value)
    raise error_at(where, f"the returned tuples hold more than {_MOST_UNPACKED} values")
