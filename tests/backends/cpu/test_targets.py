"""The same description becomes vector code for other processors."""

import re

import pytest
import torch

from autodiff.backends.compile import Executable
from autodiff.backends.cpu import linker, target
from autodiff.backends.cpu.emit.program import EmittedProgram
from autodiff.backends.cpu.schedule.packing import plan_products
from autodiff.ir import ops
from autodiff.ir.control import counted_loop
from autodiff.ir.shorthands import matrix_transpose
from autodiff.ir.sizes import contiguous_strides
from autodiff.kernels.lower import lower
from tests.kernels.graphs import build


def recurrence(xs, h, w):
    def step(t, h):
        z = (h.mm(matrix_transpose(w)) + xs.select(0, t)).tanh()
        return [z - z.amax([1], True), ops.exp(z).sum([1])]

    return counted_loop(20, [h], step).node.outputs


def assembly_for(processor):
    inputs = torch.randn(20, 32, 70), torch.randn(32, 70), torch.randn(70, 70)
    graph = Executable(build(recurrence, *inputs)).graph
    strides = ([contiguous_strides(v.sizes) for v in vs] for vs in (graph.inputs, graph.outputs))
    program = lower(graph, *strides)
    plan_products(program.body, processor)
    pending, texts = [EmittedProgram(program, processor, 2).module], []
    for module in pending:
        texts.append(target.assembly(str(module), processor))
        called = (name for name, text in module.definitions.items() if text.startswith("declare"))
        pending += filter(None, (linker.routine_module(name, processor) for name in called))
    return texts


@pytest.mark.parametrize(
    "processor, vector_fma, foreign",
    [
        (target.AVX2, r"vfmadd\w+ps\s.*%ymm", r"%zmm|%k[0-7]"),
        (target.APPLE_M1, r"fmla\s+v\d+\.4s", r"%[xyz]mm"),
    ],
    ids=["avx2", "aarch64"],
)
def test_kernels_and_products_are_vectorised(processor, vector_fma, foreign):
    program, *routines = assembly_for(processor)
    assert re.search(vector_fma, program)
    assert any(re.search(vector_fma, routine) for routine in routines)
    assert not re.search(foreign, "".join([program, *routines]))
    assert not re.search(r"\b(tanhf|expf)\b", program)


def straight_loops(text):
    """The instructions of each loop that is one block."""
    blocks = re.findall(r"^(\.LBB\w+):.*\n((?:\s.*\n)+)", text, re.MULTILINE)
    loops = (re.match(rf"(?s)(.*?)\tb\.\w+\t{label}\n", body) for label, body in blocks)
    return [re.findall(r"^\t([a-z].*)", loop[1], re.MULTILINE) for loop in loops if loop]


@pytest.mark.parametrize("processor", [target.APPLE_M1, target.NEOVERSE_N1], ids=["m1", "n1"])
def test_inner_loops_on_neon_neither_spill_nor_call(processor):
    program, *routines = map(straight_loops, assembly_for(processor))
    assert any(sum(line.startswith("fmla") for line in loop) > 8 for loop in program)
    loops = [*program, *(loop for routine in routines for loop in routine)]
    loops = [loop for loop in loops if any(line.startswith("f") for line in loop)]  # Arithmetic.
    assert not [line for loop in loops for line in loop if re.match(r"bl\t|st\w+\tq.*\[sp", line)]

    def density(loop):
        return sum(bool(re.match(r"fmla\t.*\.s\[\d\]", line)) for line in loop) / len(loop)

    assert max(map(density, loops)) > 0.7  # The microkernel, multiplying by lane.


@pytest.mark.parametrize("processor", [target.SSE4, target.APPLE_M1], ids=["sse4", "m1"])
def test_no_kernel_calls_the_c_library_for_a_multiply_add(processor):
    assert not re.search(r"\bfmaf?\b(?!,)(@PLT)?$", "".join(assembly_for(processor)), re.MULTILINE)
