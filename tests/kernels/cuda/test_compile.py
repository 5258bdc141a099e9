"""What a GPU would be given: dispatch on CUDA types, and kernels compiled ahead of time."""

import re
import subprocess
import sys

import pytest
import torch

import autodiff
from autodiff.ir import ops
from autodiff.ir.builder import Builder
from autodiff.ir.errors import RunError
from autodiff.ir.graph import Graph
from autodiff.ir.ops.control import branch, counted_loop
from autodiff.ir.types import CPU, FLOAT, TensorType
from autodiff.kernels import support
from autodiff.kernels.cuda import tuning
from autodiff.passes.dce import eliminate_dead_code
from autodiff.runtime.executable import Executable
from autodiff.runtime.interpreter import Interpreter
from tests.kernels.cuda import test_arithmetic as arithmetic
from tests.kernels.cuda.graphs import RandomGraphOn, recurrence, recurrence_inputs
from tests.kernels.cuda.stand_ins import GPU
from tests.kernels.cuda.test_programs import halving
from tests.kernels.graphs import build

pytest.importorskip("triton")


def assert_accesses_stay_between_their_barriers(source, kernel):
    """The optimiser must not move a load or a store across a barrier of the source."""
    text, lines = kernel.asm["ttgir"], source.text.splitlines()
    places = dict(re.findall(r"^(#loc\d*) = (.*)$", text, re.MULTILINE))

    def line_of(place):
        found = re.search(r'"<kernel \w+>":(\d+)', places[place])
        return int(found[1]) if found else line_of(re.findall(r"#loc\d*", places[place])[-1])

    barriers = [at for at, line in enumerate(lines, 1) if "debug_barrier" in line]
    passed, accesses = 0, 0
    pattern = r"(tt\.load|tt\.store|tt\.atomic_rmw|\w+\.barrier)\b.* loc\((#loc\d*)\)$"
    for op, place in re.findall(pattern, text, re.MULTILINE):
        before = sum(at < line_of(place) for at in barriers)
        if op.endswith("barrier"):
            passed = before + 1
        else:
            assert before == passed, lines[line_of(place) - 1]
            accesses += 1
    assert accesses or "tl.store" not in source.text


@pytest.fixture(params=[80, 90], ids="sm_{}".format)
def compile_launches(request, watch):
    """Simulates a graph, then compiles the very kernels that ran. Returns their PTX."""
    from autodiff.kernels.cuda.compiler import compile_kernel

    def compile_all(graph, inputs):
        watch.launches.clear()
        Executable(graph).run(*inputs)
        assert watch.launches
        ptx = ""
        for source, aligned, _ in set(watch.launches):
            kernel = compile_kernel(source, aligned, request.param, None)
            assert kernel.asm["cubin"]
            assert_accesses_stay_between_their_barriers(source, kernel)
            ptx += kernel.asm["ptx"]
        return ptx

    return compile_all


@pytest.mark.parametrize(
    ("body", "dtype"),
    [
        (arithmetic.exact_ops, torch.bfloat16),
        (arithmetic.rounded_divisions, torch.float16),
        (arithmetic.functions, torch.float32),
        (arithmetic.functions, torch.float64),
        (arithmetic.integer_ops, torch.int64),
        (arithmetic.integer_ops, torch.uint8),
        (arithmetic.bool_ops, torch.bool),
        (arithmetic.casts, torch.float64),
    ],
)
def test_every_op_compiles(body, dtype, compile_launches):
    inputs = torch.ones(2, 32, dtype=dtype).unbind()
    compile_launches(build(body, *inputs), inputs)


def test_random_graphs_compile(compile_launches):
    for seed in (1, 8, 11):
        case = RandomGraphOn(seed, CPU)
        compile_launches(case.graph, case.inputs)


def test_arithmetic_is_exact_and_loads_are_wide(compile_launches):
    x = torch.rand(256, 1024)
    ptx = compile_launches(build(lambda x: (x * x + x).sqrt() / x, x), [x])
    assert "div.rn.f32" in ptx and "sqrt.rn.f32" in ptx and "ld.global.v4" in ptx
    assert not re.search(r"\bfma\.|\.ftz|\.approx", ptx)


def test_a_persistent_loop_has_barriers_and_no_tensor_cores(compile_launches, monkeypatch):
    monkeypatch.setattr(tuning, "DOT_PROGRAMS", 2)
    inputs = recurrence_inputs(steps=2, rows=32, width=16)
    ptx = compile_launches(build(recurrence, *inputs), inputs)
    assert "bar.sync" in ptx and "fma.rn.f32" in ptx
    assert "mma." not in ptx and "ld.global.nc" not in ptx


def test_checks_atomics_random_numbers_and_branches_compile(compile_launches):
    def body(table, rows, key):
        ops.assert_(rows < 5, message="row out of range")

        def step(t, table):
            noise = ops.uniform(ops.fold_key(key, t), (9, 8), torch.float32, CPU)
            added = ops.scatter_add(table, noise, rows)
            inner = counted_loop(t, [added], lambda _, y: [y.sin()]).finals
            return branch((t % 2).eq(0), lambda: inner, lambda: [added.sum([0]) + table])

        return counted_loop(3, [table], step).finals

    inputs = torch.randn(5, 8), torch.randint(5, (9,)), 7
    ptx = compile_launches(build(body, *inputs), inputs)
    assert "__assertfail" in ptx
    # Newer Tritons write `red`, the atomic whose old value nobody reads.
    assert re.search(r"\b(atom|red)\.\S*global\S*\.add\.f32", ptx)


def test_a_while_loop_inside_a_kernel_compiles(watch):
    from autodiff.kernels.cuda.compiler import compile_kernel

    autodiff.jit(halving, strict=True)(torch.randn(40), 6)
    (source, aligned, _), *_ = (each for each in watch.launches if "while " in each[0].text)
    assert_accesses_stay_between_their_barriers(source, compile_kernel(source, aligned, 90, None))


def fused(body, *types):
    graph = Graph()
    with Builder(graph.block):
        graph.block.set_results(body(*map(graph.block.add_parameter, types)))
    return Executable(graph).graph


def on_gpu(*sizes, dtype=torch.float32):
    return TensorType(sizes, dtype, GPU)


def placed(graph):
    """Where each group, product and loop runs; None is the interpreter."""
    kinds = ops.fusion_group, ops.mm, ops.loop
    return [support.native_device(node) for node in graph.nodes if node.op in kinds]


def test_cpu_scalars_join_a_gpu_kernel_and_half_products_stay_in_the_call():
    half, scalar = on_gpu(8, 8, dtype=torch.float16), TensorType((), torch.float16, CPU)
    graph = fused(lambda x, s, n: [(x * s + n).mm(x)], half, scalar, FLOAT)
    assert placed(graph) == [GPU, GPU]


def test_without_triton_gpu_tensors_are_interpreted(monkeypatch):
    monkeypatch.setattr(support, "_has_triton", lambda: False)
    assert placed(fused(lambda x: [x.sin().mm(x)], on_gpu(8, 8))) == [None, None]


def test_a_loop_that_only_reads_from_a_gpu_tensor_is_not_for_the_cpu():
    def body(start):
        def step(t, total):
            x = ops.full((8, 8), total, torch.float16, GPU)
            return [ops.item(x.mm(x.sin()).sum([0, 1]))]

        return counted_loop(5, [start], step).finals

    assert placed(fused(body, FLOAT)) == [None]


def test_a_gpu_loops_numbers_are_worked_out_and_checked_on_the_host():
    def body(x, dt, limit):
        def step(t, x, time):
            ops.assert_(time < limit, message="too late")
            return [(x * time).sin(), time + dt, time]

        return counted_loop(4, [x, 0.0], step).node.outputs

    graph = fused(body, on_gpu(8), FLOAT, FLOAT)
    assert [device for device in placed(graph) if device != CPU] == [GPU]
    graph.block.set_results(graph.outputs[1:])
    eliminate_dead_code(graph)
    time, times = Interpreter(graph)(None, 0.5, 2.0)
    assert time == 2.0 and times.tolist() == [0.0, 0.5, 1.0, 1.5]
    with pytest.raises(RunError, match="too late"):
        Interpreter(graph)(None, 0.5, 1.0)


def test_triton_is_not_loaded_until_a_kernel_needs_it():
    program = "import sys, autodiff.runtime.cuda; sys.exit('triton' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
