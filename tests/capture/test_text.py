"""Printing and formatting show values as they are at that point of each call."""

import contextlib
import dataclasses
import io

import torch

import autodiff
from tests.capture.scenarios import scenario

X = torch.tensor([1.0, -2.0, 3.0])


def test_print_happens_once_a_call(capsys):
    def fn(x):
        print(f"sum {x.sum().item():.1f}", "%d items" % len(x), sep=", ")  # noqa: UP031
        return x * 2

    compiled = autodiff.jit(fn, strict=True)
    compiled(X), compiled(X * 2)
    assert capsys.readouterr().out == "sum 2.0, 3 items\nsum 4.0, 3 items\n"


@scenario
def test_formatted_objects_are_read_afresh(jit):
    @dataclasses.dataclass
    class Options:
        gain: int

    class Plain:
        gain = 1

    options, names, plain = Options(1), {1}, Plain()
    readers = (
        lambda: f"{options}",
        lambda: repr([options]),
        lambda: "%s" % (names,),  # noqa: UP031
        lambda: "{.gain}".format(plain),  # noqa: UP032
    )
    functions, seen = list(map(jit, readers)), []
    for options.gain in (1, 2, 3):
        plain.gain = options.gain
        names.add(options.gain)
        seen += [f() for f in functions]
    return seen


@scenario
def test_object_is_printed_as_it_was(jit):
    class Meter:
        total = 0.0

        def __str__(self):
            return f"total {self.total:.1f}"

    meter, output = Meter(), io.StringIO()

    def fn(x):
        with contextlib.redirect_stdout(output):
            print(meter)
        meter.total += x.sum().item()

    f = jit(fn)
    for at in range(1, 4):
        f(X * at)
    return output.getvalue()
