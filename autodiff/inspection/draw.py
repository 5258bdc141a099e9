"""`draw`, and the pictures that graphs and gradients show in Jupyter."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from autodiff.ir.graph import Graph
from autodiff.passes.lambda_lift import Gradient

if TYPE_CHECKING:
    import graphviz

# Beyond this many nodes, `dot` would hold a notebook up for minutes.
_LARGEST_IN_A_NOTEBOOK = 1000


def draw(subject: Graph | Gradient) -> graphviz.Digraph:
    """A picture of a graph, or of a gradient's `f` and `df` joined by the values that are saved."""
    from autodiff.inspection.drawing import Drawing  # It imports graphviz.

    if isinstance(subject, Graph):
        return Drawing(subject).graph(subject)
    if isinstance(subject, Gradient):
        return Drawing(subject.f, subject.df).gradient(subject)
    raise TypeError(
        f"draw takes a Graph or a Gradient, not {type(subject).__name__}: "
        "use trace, parse, graph_for or gradient_for"
    )


def _show_in_notebook(subject: Graph | Gradient, *args: Any, **options: Any) -> dict[str, Any]:
    graphs = [subject] if isinstance(subject, Graph) else [subject.f, subject.df]
    if sum(1 for graph in graphs for _ in graph.walk()) > _LARGEST_IN_A_NOTEBOOK:
        return {}
    return draw(subject)._repr_mimebundle_(*args, **options)


# Set from here, since the IR imports nothing that draws.
for _kind in (Graph, Gradient):
    _kind._repr_mimebundle_ = _show_in_notebook  # type: ignore[union-attr]
