"""`draw`, and the pictures that graphs and gradients show in Jupyter."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from autodiff.ir.graph import Graph
from autodiff.ir.ops.registry import CONSTANT
from autodiff.passes.lambda_lift import Gradient

if TYPE_CHECKING:
    import graphviz

_MOST_OPS_IN_DETAIL = 400
_MOST_OPS_IN_A_NOTEBOOK = 3000  # Beyond this, `dot` may hold a notebook up for long.


def draw(subject: Graph | Gradient, *, detail: bool | None = None) -> graphviz.Digraph:
    """A picture of a graph, or of a gradient's `f` beside its `df`, with the values that are saved.

    With `detail` every op is shown. Without, it is an overview in which a kernel is one box. The
    default is detail up to 400 ops.
    """
    from autodiff.inspection.drawing import Drawing  # It imports graphviz.

    if not isinstance(subject, (Graph, Gradient)):
        raise TypeError(
            f"draw takes a Graph or a Gradient, not {type(subject).__name__}: "
            "use trace, parse, graph_for or gradient_for"
        )
    if detail is None:
        detail = _count_ops(subject) <= _MOST_OPS_IN_DETAIL
    drawing = Drawing(is_overview=not detail)
    return drawing.graph(subject) if isinstance(subject, Graph) else drawing.gradient(subject)


def _count_ops(subject: Graph | Gradient) -> int:
    if isinstance(subject, Gradient):
        return _count_ops(subject.f) + _count_ops(subject.df)
    nodes = (node for node in subject.walk() if node.op is not CONSTANT)
    return sum(_count_ops(node.subgraph) if node.subgraph else 1 for node in nodes)


def _show_in_notebook(subject: Graph | Gradient, *args: Any, **options: Any) -> dict[str, Any]:
    if _count_ops(subject) > _MOST_OPS_IN_A_NOTEBOOK:
        return {}
    return draw(subject)._repr_mimebundle_(*args, **options)


# Set from here, since the IR imports nothing that draws.
for _kind in (Graph, Gradient):
    _kind._repr_mimebundle_ = _show_in_notebook  # type: ignore[union-attr]
