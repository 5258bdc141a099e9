"""A test of a symbolic size in text is left to the run."""

import pytest
import torch

import autodiff


@pytest.mark.parametrize(
    "test, holds",
    [
        ("aten::eq(%n, %three)", lambda n: n == 3),
        ("aten::ne(%n, %three)", lambda n: n != 3),
        ("aten::Bool(%rest)", lambda n: bool(n - 3)),
    ],
)
def test_differentiate_keeps_both_arms(test, holds):
    text = f"""graph(%x : Float(n)):
      %zero : int = prim::Constant[value=0]()
      %three : int = prim::Constant[value=3]()
      %n : int = aten::size(%x, %zero)
      %rest : int = aten::sub(%n, %three)
      %holds : bool = {test}
      %y : Tensor = prim::If(%holds)
        block0():
          %a : Tensor = aten::sin(%x)
          -> (%a)
        block1():
          %b : Tensor = aten::cos(%x)
          -> (%b)
      return (%y)"""
    f = autodiff.differentiate(autodiff.parse(text)).f
    for x in torch.randn(3), torch.randn(4):
        torch.testing.assert_close(autodiff.run(f, x)[0], x.sin() if holds(len(x)) else x.cos())
