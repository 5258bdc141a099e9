"""Runs the same use of a function eagerly and compiled, and compares what it sees."""

import functools

import torch

import autodiff
from tests.oracle import assert_same


def scenario(test=None, *, strict=True):
    """Makes a test of `test(jit)`, which uses `jit` as a user would and returns what it saw."""
    if test is None:
        return functools.partial(scenario, strict=strict)

    def compare():
        seen = []
        for jit in (lambda f: f, functools.partial(autodiff.jit, strict=strict)):
            torch.manual_seed(0)
            seen.append(test(jit))
        assert_same(seen[1], seen[0])

    return compare


def kinds(function, *args):
    return [node.kind for node in autodiff.trace(function, *args).walk()]
