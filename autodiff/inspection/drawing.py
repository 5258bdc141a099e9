"""Lays graphs out as boxes, edges and clusters."""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Sequence
from typing import Any

from autodiff.inspection.labels import (
    byte_count,
    constant_label,
    format_bytes,
    node_label,
    op_name,
    shorten,
    tally,
    type_label,
)
from autodiff.inspection.picture import Picture, as_label
from autodiff.ir import ops
from autodiff.ir.graph import Block, Graph, Node, Value
from autodiff.ir.ops.control import UNBOUNDED, Loop
from autodiff.ir.ops.registry import CONSTANT, POINTWISE, PRODUCT, VIEW
from autodiff.ir.types import is_tensor
from autodiff.passes.lambda_lift import Gradient

_MOST_OPS_IN_DETAIL = 400
_FONT = "Helvetica"
_PORT = {"shape": "ellipse", "fillcolor": "#e8eaed", "margin": "0.03,0.02"}
_SAVED = {"shape": "cylinder", "style": "filled", "fillcolor": "#ffe0b2", "color": "#e07b00"}
_SAVED_EDGE = {"color": "#e07b00", "style": "dashed"}
_KERNEL = {"fillcolor": "#e3f2e1", "color": "#4c9a47"}
_LOOP = {"fillcolor": "#e6eefb", "color": "#4a74c4"}
_BRANCH = {"fillcolor": "#fdf7df", "color": "#c2a629"}
_GRADIENT = {"fillcolor": "#f5e9f7", "color": "#a061ad"}
_PLAIN = {"fillcolor": "#fafafa", "color": "#9aa0a6"}


class Drawing:
    def __init__(self, *graphs: Graph) -> None:
        self.picture = Picture(
            graph_attr={"fontname": _FONT, "fontsize": "11", "ranksep": "0.25", "nodesep": "0.2"},
            node_attr={
                "fontname": _FONT,
                "fontsize": "11",
                "shape": "box",
                "style": "filled,rounded",
                "fillcolor": "white",
                "height": "0.26",
                "width": "0.4",
                "margin": "0.08,0.03",
            },
            edge_attr={
                "fontname": _FONT,
                "fontsize": "9",
                "arrowsize": "0.6",
                "color": "#5f6368",
                "fontcolor": "#5f6368",
            },
        )
        self.picture.attr(newrank="true")  # The old ranking fails on nested clusters.
        self._is_large = _count_ops(*graphs) > _MOST_OPS_IN_DETAIL
        if self._is_large:  # Routing curves round so many boxes takes minutes, and may fail.
            self.picture.attr(splines="line", nslimit="2", mclimit="0.3")
        self._serials = itertools.count()
        self._box_of: dict[Value, str] = {}
        self._labelled: set[tuple[str, str]] = set()
        self._edges: set[tuple[str, str]] = set()
        self._undrawn_saved: dict[Value, Value] = {}  # From an input of df to its source in f.
        self._kernels = 0
        self._upwards = self._in_kernel = False

    def graph(self, graph: Graph) -> Picture:
        for at, value in enumerate(graph.inputs):
            self._port(self.picture, value, f"input {at}")
        self._nodes(self.picture, graph.block)
        self._outputs(
            self.picture, graph.outputs, [f"output {at}" for at in range(len(graph.outputs))]
        )
        return self.picture

    def gradient(self, gradient: Gradient) -> Picture:
        """`df` runs upwards, so that each saved value is level with its source and with its use."""
        f, df = gradient.f, gradient.df
        names = [_name(value, f"input {at}") for at, value in enumerate(f.inputs)]
        real = [f"output {at}" for at in range(gradient.f_real_outputs)]
        with self._cluster(self.picture, "f", _PLAIN) as forward:
            for name, value in zip(names, f.inputs, strict=True):
                self._port(forward, value, name)
            self._nodes(forward, f.block)
            self._outputs(forward, f.outputs[: len(real)], real)
        vjps = df.inputs[: len(gradient.df_input_vjps)]
        captured = [f.inputs[at] for at in gradient.df_input_captured_inputs]
        captured += [f.outputs[at] for at in gradient.df_input_captured_outputs]
        for source, parameter in zip(captured, df.inputs[len(vjps) :], strict=True):
            self._undrawn_saved[parameter] = source
        self._kernels = 0
        self._upwards = True
        with self._cluster(self.picture, "df, read upwards", _PLAIN) as backward:
            for at, value in zip(gradient.df_input_vjps, vjps, strict=True):
                if value.uses:
                    of = real[at] if at < len(real) else _name(f.outputs[at], "a saved value")
                    self._box_of[value] = self._box(backward, [f"gradient of {of}"], _PORT)
            self._nodes(backward, df.block)
            results = [f"gradient of {names[at]}" for at in gradient.df_output_vjps]
            self._outputs(backward, df.outputs, results)
        return self.picture

    def _draw_saved(self, canvas: Any, values: Sequence[Value]) -> None:
        """A saved value stands beside its first use, so that one long edge brings it there."""
        for value in values:
            if (source := self._undrawn_saved.pop(value, None)) is not None:
                lines = [f"saved {_name(source, '')}".strip(), type_label(source.type)]
                if is_tensor(source.type):
                    lines.append(format_bytes(byte_count(source.type)))
                box = self._box_of[value] = self._box(canvas, lines, _SAVED)
                self._labelled.add((box, type_label(value.type)))
                if source in self._box_of:
                    drop = "1" if self._is_large else "0"  # Level edges are the hardest to route.
                    self.picture.edge(self._box_of[source], box, minlen=drop, **_SAVED_EDGE)

    def _cluster(self, canvas: Any, title: str, colours: dict[str, str]) -> Any:
        style = {"label": as_label(title), "labeljust": "l", "style": "filled,rounded", **colours}
        return canvas.subgraph(name=f"cluster_{next(self._serials)}", graph_attr=style)

    def _box(self, canvas: Any, lines: Sequence[str], style: dict[str, str]) -> str:
        box = f"n{next(self._serials)}"
        canvas.node(box, as_label(*lines), **style)
        return box

    def _port(self, canvas: Any, value: Value, fallback: str) -> str:
        self._box_of[value] = self._box(canvas, [_name(value, fallback)], _PORT)
        return self._box_of[value]

    def _outputs(self, canvas: Any, values: Sequence[Value], names: Sequence[str]) -> None:
        for value, name in zip(values, names, strict=True):
            lines = [name, constant_label(value)] if value.op is CONSTANT else [name]
            self._edge(value, self._box(canvas, lines, _PORT))

    def _edge(self, value: Value, target: str, **style: str) -> None:
        """Labels the first edge of each type out of a box; in a kernel, only a new type."""
        source, kind = self._box_of.get(value), type_label(value.type)
        if source is None or (source, target) in self._edges:
            return
        self._edges.add((source, target))
        if (source, kind) not in self._labelled:
            self._labelled.add((source, kind))
            style["label"] = as_label(" " + shorten(kind, 48))
        self._arrow(source, target, self._upwards, style)

    def _arrow(self, source: str, target: str, upwards: bool, style: dict[str, str]) -> None:
        if upwards:
            self.picture.edge(target, source, dir="back", **style)
        else:
            self.picture.edge(source, target, **style)

    def _forward(self, targets: Sequence[Value], sources: Sequence[Value]) -> None:
        """Draw each target as the box of its source."""
        for target, source in zip(targets, sources, strict=True):
            if source in self._box_of:
                self._box_of[target] = self._box_of[source]

    def _nodes(self, canvas: Any, block: Block) -> None:
        for node in block.nodes:
            self._draw_saved(canvas, node.inputs if node.subgraph is None else ())
            if node.op is ops.loop:
                self._loop(canvas, Loop(node))
            elif node.op is ops.if_:
                self._branch(canvas, node)
            elif node.op is ops.grad_of:
                with self._cluster(canvas, f"GradOf {_title(node)}", _GRADIENT) as inner:
                    self._nodes(inner, node.blocks[0])
                self._forward(node.outputs, node.blocks[0].results)
            elif node.subgraph is not None and self._is_opened(node):
                self._subgraph(canvas, node, node.subgraph)
            elif node.op is not CONSTANT:
                self._operation(canvas, node)
        self._draw_saved(canvas, block.results)

    def _is_opened(self, node: Node) -> bool:
        """In a large picture a kernel is one box. A deferred gradient has no ops to show yet."""
        is_kernel = node.op is ops.fusion_group
        return not self._is_large if is_kernel else not node.attributes.get("order")

    def _kernel_title(self) -> str:
        self._kernels += 1
        return f"kernel {self._kernels}"

    def _operation(self, canvas: Any, node: Node) -> None:
        style = {}
        if PRODUCT in node.op.traits:
            style = {"fillcolor": "#cfe0fc"}
        elif VIEW in node.op.traits:
            style = {"color": "#b5b9be", "fontcolor": "#5f6368"}
        elif node.kind == "prim::Foreign":
            style = {"fillcolor": "#fbd9d5"}
        lines = node_label(node)
        self._draw_saved(canvas, node.inputs)
        if node.op is ops.fusion_group:
            lines, style = [self._kernel_title()], _KERNEL
        if node.subgraph is not None:
            held = (op_name(inner) for inner in node.subgraph.walk() if inner.op is not CONSTANT)
            lines += textwrap.wrap(tally(list(held)), 32, max_lines=3, placeholder=" …")
        box = self._box(canvas, lines, style)
        for value in node.inputs:
            self._edge(value, box)
        self._box_of.update(dict.fromkeys(node.outputs, box))
        if self._in_kernel and node.inputs and POINTWISE in node.op.traits:
            self._labelled |= {(box, type_label(value.type)) for value in node.inputs}

    def _subgraph(self, canvas: Any, node: Node, subgraph: Graph) -> None:
        title, colours = op_name(node), _PLAIN
        if node.op is ops.fusion_group:
            title, colours = self._kernel_title(), _KERNEL
        with self._cluster(canvas, title, colours) as inner:
            self._draw_saved(inner, node.inputs)
            self._forward(subgraph.inputs, node.inputs[len(node.inputs) - len(subgraph.inputs) :])
            self._in_kernel = node.op is ops.fusion_group
            self._nodes(inner, subgraph.block)
            self._in_kernel = False
        self._forward(node.outputs, subgraph.outputs)

    def _branch(self, canvas: Any, node: Node) -> None:
        with self._cluster(canvas, "if", _BRANCH) as inner:
            for title, block in zip(("then", "else"), node.blocks, strict=True):
                with self._cluster(inner, title, _BRANCH) as arm:
                    self._nodes(arm, block)
            choice = self._box(inner, ["choose"], {"shape": "diamond", "style": "filled"})
        self._edge(node.inputs[0], choice, style="dotted")
        for block in node.blocks:
            for value in block.results:
                self._edge(value, choice)
        self._box_of.update(dict.fromkeys(node.outputs, choice))

    def _loop(self, canvas: Any, loop: Loop) -> None:
        with self._cluster(canvas, _loop_title(loop), _LOOP) as inner:
            bounds = [value for value in loop.node.inputs[:2] if value.op is not CONSTANT]
            if loop.index.uses or bounds:
                step = self._port(inner, loop.index, "step")
                for value in bounds:
                    self._edge(value, step, style="dotted")
            for initial, carried in zip(loop.initials, loop.carried, strict=True):
                self._edge(initial, self._port(inner, carried, "carried"))
            self._nodes(inner, loop.body)
            for row, stack in zip(loop.stacked, loop.stacks, strict=True):
                self._box_of[stack] = self._box(inner, ["stack"], _PORT)
                self._edge(row, self._box_of[stack])
            if (condition := loop.body.results[0]).op is not CONSTANT:
                self._edge(condition, self._box(inner, ["go on?"], _PORT), style="dotted")
        for updated, carried in zip(loop.updated, loop.carried, strict=True):
            if updated in self._box_of:
                ends = self._box_of[updated], self._box_of[carried]
                self._arrow(*ends, not self._upwards, {"style": "dashed", "color": _LOOP["color"]})
        self._forward(loop.finals, loop.updated)


def _count_ops(*graphs: Graph) -> int:
    nodes = (node for graph in graphs for node in graph.walk() if node.op is not CONSTANT)
    return sum(_count_ops(node.subgraph) if node.subgraph else 1 for node in nodes)


def _name(value: Value, fallback: str) -> str:
    return shorten(value.name) if value.name else fallback


def _title(node: Node) -> str:
    return shorten(str(node.attributes["name"]))


def _loop_title(loop: Loop) -> str:
    title = "loop in reverse" if loop.reverse else "loop"
    if isinstance(loop.trips, Value) or loop.trips == UNBOUNDED:
        return title
    return f"{title}, {'' if loop.is_counted else 'at most '}{loop.trips} times"
