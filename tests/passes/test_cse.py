"""Common subexpression elimination."""

from autodiff.passes.cse import eliminate_common_subexpressions
from tests.passes.harness import kinds, transform


def test_equal_nodes_merge_only_where_one_dominates():
    graph = transform(
        """graph(%x : Double(3), %y : Double(3), %flag : bool):
      %a = aten::mul(%x, %y)
      %u : Double(3) = prim::If(%flag)
        block0():
          %b = aten::mul(%y, %x)
          %c = aten::sin(%b)
          -> (%c)
        block1():
          -> (%x)
      %d = aten::sin(%a)
      %e = aten::sub(%x, %y)
      %f = aten::sub(%y, %x)
      %g = aten::mul(%x, {0.0})
      %h = aten::mul(%x, {-0.0})
      return (%u, %d, %e, %f, %g, %h)""",
        eliminate_common_subexpressions,
    )
    assert kinds(graph) == ["mul", "If", "sin", "sub", "sub", "mul", "mul"]
    assert kinds(graph.nodes[-6].blocks[0]) == ["sin"]
