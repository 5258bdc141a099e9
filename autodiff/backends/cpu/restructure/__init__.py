"""Rewrites of a kernel description that give the CPU long vectors, and keep data in its caches."""

from autodiff.backends.cpu.restructure.layouts import choose_layouts
from autodiff.backends.cpu.restructure.staging import stage_strided_steps
from autodiff.backends.cpu.restructure.unroll import unroll_short_dimensions
from autodiff.backends.cpu.restructure.wavefronts import run_by_diagonals
from autodiff.backends.cpu.target import Target
from autodiff.kernels.cost import points, runs_of_leaves
from autodiff.kernels.description import Program, Repeat, Statement, bodies
from autodiff.kernels.merge import drop_unread, merge_nests

WORTHWHILE = 1 << 14
"""Steps of nests, or points, below which a call's own cost hides any gain."""


def restructure(program: Program, target: Target, threads: int) -> None:
    leaves = runs_of_leaves(program.body)
    if sum(runs * (points(leaf) + 8) for leaf, runs in leaves) < WORTHWHILE:
        return
    run_by_diagonals(program)
    _fuse(program.body, in_loop=False)
    drop_unread(program)
    stage_strided_steps(program)
    choose_layouts(program, target, threads)


def _fuse(statements: list[Statement], in_loop: bool) -> None:
    for statement in statements:
        for body in bodies(statement):
            is_step = isinstance(statement, Repeat) and body is statement.body
            _fuse(body, in_loop or is_step)
    if unroll_short_dimensions(statements) or in_loop:
        merge_nests(statements, thorough=True)
