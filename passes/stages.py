"""The pass lists."""

import functools
from collections.abc import Callable

from autodiff.ir.graph import Graph, Node
from autodiff.passes.branches import flatten_small_branches
from autodiff.passes.complex import split_complex
from autodiff.passes.convolutions import pair_convolution_gradients
from autodiff.passes.cse import eliminate_common_subexpressions
from autodiff.passes.dce import eliminate_dead_code
from autodiff.passes.expand import expand_for_kernels, runs_as_kernel
from autodiff.passes.fusion.fuse import fuse
from autodiff.passes.halos import share_halos
from autodiff.passes.in_place import update_in_place
from autodiff.passes.loops.accumulators import restart_inner_sums
from autodiff.passes.loops.analysis import has_loops
from autodiff.passes.loops.batch import batch_before_loops
from autodiff.passes.loops.carried import simplify_loop_outputs, stack_written_buffers
from autodiff.passes.loops.hoist import (
    hoist_invariants,
    hoist_out_of_branches,
    hoist_views_out_of_branches,
)
from autodiff.passes.loops.replays import widen_replayed_sums
from autodiff.passes.loops.sink import sink_after_loops
from autodiff.passes.loops.sums import sum_after_loops
from autodiff.passes.pipeline import Pipeline
from autodiff.passes.simplify import simplify, update_slices
from autodiff.passes.thin_products import spell_out_thin_products, spell_out_tiny_products
from autodiff.passes.widen import widen_long_sums

CLEAN_UP = Pipeline(
    eliminate_dead_code,  # First: rules trust use counts.
    simplify,
    eliminate_common_subexpressions,
    rounds=3,
)

LOOPS = Pipeline(
    hoist_invariants,  # First: the others take only what is outside a loop to be invariant.
    hoist_views_out_of_branches,
    stack_written_buffers,
    simplify_loop_outputs,
    spell_out_tiny_products,
    batch_before_loops,
    sum_after_loops,  # Before sinking, which would keep each step's product only to add them up.
    sink_after_loops,
    CLEAN_UP,
    rounds=4,
    only_if=has_loops,
)

OPTIMIZE = Pipeline(CLEAN_UP, LOOPS)

_FINISH = Pipeline(
    widen_long_sums,  # After the loop rewrites, which make the sums.
    restart_inner_sums,
    hoist_out_of_branches,
    flatten_small_branches,
    pair_convolution_gradients,
    spell_out_thin_products,  # After the loop rewrites, which join the steps' products into one.
    widen_replayed_sums,  # After all that makes sums.
    update_slices,  # After the loop rewrites, which look for the scatters into zeros.
)

FUSE = Pipeline(
    share_halos,
    update_in_place,  # Before fusion, which must not move a read across a write.
    eliminate_dead_code,  # Before fusion, or dead values become kernel outputs.
    fuse,
)


def optimize(graph: Graph) -> None:
    """Keeps the signature, the values, and the gradients of every order."""
    OPTIMIZE(graph)


def lower(graph: Graph, expands: Callable[[Node], bool] = runs_as_kernel) -> None:
    """Readies a graph that will not be differentiated. `expands` picks the nodes for kernels."""
    graph.differentiable = False
    expand = functools.partial(expand_for_kernels, expands=expands)
    Pipeline(expand)(graph)  # First: an expansion may be written in complex ops.
    if Pipeline(split_complex)(graph):
        Pipeline(expand)(graph)
    OPTIMIZE(graph)
    if _FINISH(graph):
        CLEAN_UP(graph)
