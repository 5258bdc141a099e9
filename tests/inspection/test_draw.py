"""What a picture holds, and that user text stays text."""

import shutil
from xml.etree import ElementTree

import graphviz
import pytest
import torch

import autodiff
from autodiff.passes.fusion.fuse import fuse
from tests.ir.text.test_round_trip import recurrent

needs_dot = pytest.mark.skipif(shutil.which("dot") is None, reason="needs Graphviz's dot")


def texts(picture):
    svg = ElementTree.fromstring(picture.pipe(format="svg"))
    return [element.text for element in svg.iter("{http://www.w3.org/2000/svg}text")]


def fused_gradient():
    def layer(x, weight):
        return (x @ weight * 0.5).tanh()

    args = torch.randn(64, 8, requires_grad=True), torch.randn(8, 4, requires_grad=True)
    return autodiff.jit(layer, strict=True).gradient_for(*args)


def test_kernels_types_constants_and_saved_bytes():
    picture = autodiff.draw(fused_gradient())
    assert isinstance(picture, graphviz.Digraph)
    for part in ['label="kernel 1"', "Float(64, 4)", "mul(_, 0.5)", r"Float(64, 8)\n2.0 KiB"]:
        assert part in picture.source
    assert "Constant" not in picture.source


def test_each_captured_value_is_joined_to_f():
    gradient = autodiff.differentiate(recurrent())
    source = autodiff.draw(gradient).source
    captured = len(gradient.df_input_captured_inputs) + len(gradient.df_input_captured_outputs)
    assert source.count("shape=cylinder") == source.count("minlen=0") == captured


@needs_dot
def test_loops_branches_and_gradients_are_clusters():
    shown = texts(autodiff.draw(autodiff.differentiate(recurrent())))
    assert {"f", "loop in reverse, steps times", "if", "GradOf prim::Loop"} <= set(shown)


@needs_dot
def test_transformer_block_renders():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    gradient = autodiff.jit(layer, strict=True).gradient_for(torch.randn(2, 5, 16))
    assert "kernel 2" in texts(autodiff.draw(gradient))


@needs_dot
def test_in_a_large_picture_a_kernel_is_one_box():
    steps = "".join(f"%{at + 1} = aten::sin(%{at}) " for at in range(500))
    graph = autodiff.parse(f"graph(%0 : Float(2)): {steps} return (%500)")
    fuse(graph)
    shown = texts(autodiff.draw(graph))
    assert "kernel 1" in shown and "sin" not in shown


def test_a_chain_of_views_is_one_box():
    def regrouped(x):
        return x.reshape(2, 3, 4).permute(2, 0, 1).flip(0).sin()

    graph = autodiff.trace(regrouped, torch.randn(24))
    assert r'"reshape\npermute(_, [2, 0, 1])\nflip(_, [0])"' in autodiff.draw(graph).source
    assert "permute" not in autodiff.draw(graph, detail=False).source


def test_an_overview_lists_saved_values_beside_their_readers():
    source = autodiff.draw(fused_gradient(), detail=False).source
    assert r"saved from\nx: Float(64, 8), 2.0 KiB" in source
    assert r"saved from\nkernel 1: Float(64, 4), 1.0 KiB" in source
    assert "dashed" not in source


def test_an_overview_names_a_distant_source_in_place_of_a_long_arrow():
    steps = "".join(f"%{at + 1} = aten::mul(%{at}, %gain) " for at in range(50))
    graph = autodiff.parse(f"graph(%0 : Float(2), %gain : Float(2)): {steps} return (%50)")
    assert "from gain" in autodiff.draw(graph, detail=False).source
    assert "from gain" not in autodiff.draw(graph).source


@needs_dot
def test_an_overview_keeps_loops_and_branches():
    shown = texts(autodiff.draw(autodiff.differentiate(recurrent()), detail=False))
    assert {"loop in reverse, steps times", "if", "GradOf prim::Loop", "saved from"} <= set(shown)


@needs_dot
@pytest.mark.parametrize("name", ["<b>x</b>", 'a"] b [c="', "\\N \\l \\", "&lt;", "{a|b}", "θ:n"])
def test_names_stay_text(name):
    graph = autodiff.parse("graph(%x : Float(2)): return (%x)")
    graph.inputs[0].name = name
    assert name in texts(autodiff.draw(graph))


@needs_dot
def test_jupyter_shows_pictures():
    gradient = autodiff.differentiate(recurrent())
    for subject in gradient, gradient.f:
        assert "<svg" in subject._repr_mimebundle_(include=None, exclude=None)["image/svg+xml"]


def test_without_dot_the_source_comes_with_advice(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    graph = recurrent()
    with pytest.raises(graphviz.ExecutableNotFound, match="install Graphviz"):
        autodiff.draw(graph).pipe(format="png")
    shown = graph._repr_mimebundle_()["text/plain"]
    assert "install Graphviz" in shown and "digraph" in shown


def test_only_graphs_and_gradients_are_drawn():
    with pytest.raises(TypeError, match="graph_for"):
        autodiff.draw(torch.tanh)
