"""State that a call reads or changes by way of code that capture does not follow."""

import collections
import enum
import io
import logging
import operator
import weakref
from types import SimpleNamespace
from typing import Generic, TypeVar
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from tests.capture.scenarios import scenario
from tests.oracle import assert_like_eager

X = torch.tensor([1.0, -2.0, 3.0])


@scenario
def test_the_contents_of_an_enum_member(jit):
    class Preset(enum.Enum):
        SMALL = {"scale": 1}  # noqa: RUF012

    Preset.SMALL.uses = 0

    @jit
    def scaled(x):
        Preset["SMALL"].uses += 1
        return x * Preset.SMALL.value["scale"] + sum(each.value["scale"] for each in Preset)

    return [(scaled(X), Preset.SMALL.uses) for Preset.SMALL.value["scale"] in (1, 2, 3)]


@scenario
def test_a_generic_class_that_is_made_with_its_parameter(jit):
    state = SimpleNamespace(made=0)

    class Box(Generic[TypeVar("Item")]):
        def __init__(self, item):
            self.item = item * state.scale
            state.made += 1

    compiled = jit(lambda x: x * Box[float](2.0).item)
    return [(compiled(X), state.made) for state.scale in (1.0, 2.0)]


@scenario
def test_a_replaced_forward_of_one_of_torchs_classes(jit):
    compiled = jit(nn.Sequential(nn.ReLU()))
    before = compiled(X)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nn.ReLU, "forward", lambda self, x: x * 2)
        during = compiled(X)
    return before, during, compiled(X)


@scenario
def test_tuples_that_are_one_object(jit):
    default = (0.9, 0.99)
    compiled = jit(lambda x, betas: x * (2 if betas is default else 3))
    return [compiled(X, betas) for betas in (default, (*default,), default)]


@scenario
def test_the_names_of_a_module(jit):
    class Losses(nn.Module):
        def loss_double(self, x):
            return x * 2

        def forward(self, x):
            return sum((getattr(self, n)(x) for n in dir(self) if n.startswith("loss_")), x + 1)

    compiled = jit(module := Losses())
    seen = [compiled(X)]
    for owner, name in ((module, "loss_sin"), (Losses, "loss_cos")):
        setattr(owner, name, getattr(torch, name[-3:]))
        seen.append(compiled(X))
    return seen


@scenario(strict=False)
def test_native_code_that_looks_at_a_module_and_does_not_call_it(jit):
    @jit
    def described(x, layers):
        is_training = getattr(weakref.proxy(layers), "training", None)
        return x + 1, operator.not_(layers), operator.countOf([layers], layers), is_training

    return described(X, nn.Sequential())


@scenario
def test_functions_in_a_list_that_numpy_calls(jit):
    state = SimpleNamespace()
    compiled = jit(lambda x: x * np.piecewise(np.ones(1), [[True]], [lambda v: v * state.by])[0])
    return [compiled(X) for state.by in (2.0, 3.0)]


@pytest.mark.parametrize(
    "given", [range(1, 3), collections.deque([1, 2]), collections.UserList([1, 2]), np.int64(0)]
)
def test_what_a_legacy_constructor_takes_as_contents(given):
    assert_like_eager(lambda x: (x + 1, torch.Tensor(given), x.new(given)), [X])


@scenario
def test_objects_that_torch_reads_as_numbers(jit):
    class Rate:
        def __float__(self):
            return self.value

    means, rate = collections.UserList([1.0]), Rate()
    compiled = jit(lambda x: (x - torch.tensor(means)) * torch.tensor([rate], dtype=x.dtype))
    return [compiled(X) for means[0], rate.value in ((1.0, 1.0), (2.0, 1.0), (2.0, 3.0))]


def test_numpys_files_are_read_and_written_in_each_call(tmp_path):
    path = str(tmp_path / "scale.npy")

    @scenario(strict=False)
    def compare(jit):
        @jit
        def scaled(x):
            y = x * torch.from_numpy(np.load(path))
            np.save(path, np.zeros(3))
            return y + 1

        seen = []
        for scale in (2.0, 3.0):
            np.save(path, np.full(3, scale))
            seen += [scaled(X), np.load(path).tolist()]
        return seen

    compare()


@scenario(strict=False)
def test_a_logger_that_is_silenced_for_a_while(jit):
    logger, stream = logging.getLogger(f"{__name__}.silenced"), io.StringIO()
    logger.handlers, logger.disabled = [logging.StreamHandler(stream)], False

    def by_level(x):
        logger.setLevel(logging.ERROR)
        logger.warning("hidden")
        logger.setLevel(logging.INFO)
        return x + 1

    def by_switch(x):
        logger.disabled = True
        logger.warning("hidden")
        logger.disabled = False
        logger.warning("shown")
        return x + 1

    for compiled in map(jit, (by_level, by_switch)):
        compiled(X), compiled(X)
    return stream.getvalue()


@scenario
def test_a_registry_that_is_a_class(jit):
    table = {}

    class Lookup(type):
        def __getitem__(cls, name):
            return table[name]

    class ByMetaclass(metaclass=Lookup):
        pass

    class ByMethod:
        def __class_getitem__(cls, name):
            return table[name]

    compiled = jit(lambda x: ByMetaclass["first"](x) + ByMethod["second"](x))
    sin, cos = torch.sin, torch.cos
    return [compiled(X) for table["first"], table["second"] in ((sin, sin), (cos, sin), (cos, cos))]


@scenario
def test_a_function_mode_that_the_call_enters(jit):
    class Scaled(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            names.append(function.__name__)
            return function(*args, **(kwargs or {})) * self.by

    @jit
    def under_mode(x):
        with mode:
            for _ in range(6):
                x = x.sin() + X
        return x

    mode, names = Scaled(), []
    return [under_mode(X) for mode.by in (0.5, 0.75)], names


@scenario(strict=False)
def test_a_dispatch_mode_that_the_call_enters(jit):
    @jit
    def counted(x):
        y = x.sin()
        with FlopCounterMode(display=False) as counter:
            z = y[:, None] @ y[None]
        return z + 1, counter.get_total_flops()

    return counted(X), counted(X)


@scenario
def test_a_float_whose_type_torch_asks_for(jit):
    compiled = jit(lambda x, power: nn.functional.lp_pool1d(x[None], power, 2))
    return [compiled(X, power) for power in (2.0, 4.0, float("inf"))]


NO_SOURCE = """
import collections, enum, weakref

class Registry(type):
    def __getitem__(cls, name): return table[name]
class Scales(metaclass=Registry): pass
class Sized:
    def __class_getitem__(cls, name): return table[name]
class Base: scale = 2
class Config(Base): pass
class Preset(enum.Enum): SMALL = Config()
def helper(): return 2
def other(): return 3

table, config = {"scale": 2}, Config()
first, second = torch.ones(3), torch.ones(3)
link, counts = weakref.ref(config), collections.defaultdict(helper)
"""


@pytest.mark.parametrize(
    ("read", "change"),
    [
        ("len({first, second})", "second = first"),
        ("getattr(first, 'scale', 2)", "first.scale = 3"),
        ("first * isinstance(first, nn.Parameter)", "first = nn.Parameter(first, False)"),
        ("config.scale", "Config.scale = 3"),
        ("getattr(helper, 'scale', 2)", "helper.scale = 3"),
        ("helper()", "helper.__code__ = other.__code__"),
        ("link().scale", "config.scale = 3"),
        ("counts.copy()['new']", "counts.default_factory = other"),
        ("Preset.SMALL.value.scale", "Preset.SMALL.value.scale = 3"),
        ("Scales['scale']", "table['scale'] = 3"),
        ("Sized['scale']", "table['scale'] = 3"),
    ],
)
def test_what_a_function_without_source_can_reach(read, change):
    scope = {"__name__": "typed_in", "torch": torch, "nn": nn}
    exec(f"{NO_SOURCE}\ndef scaled(x): return x * {read}", scope)
    compiled = assert_like_eager(scope["scaled"], [X])
    exec(change, scope)
    assert_like_eager(scope["scaled"], [X], compiled=compiled)


@scenario
def test_properties_of_an_enum_and_of_tensor(jit):
    state = SimpleNamespace()

    class Preset(enum.Enum):
        SMALL = 1

        @enum.property
        def scale(self):
            return self.value * state.scale

    shifted = property(lambda x: x + state.scale)
    with mock.patch.object(torch.Tensor, "shifted", shifted, create=True):
        function = jit(lambda x: x.shifted * Preset.SMALL.scale + (x * 2).shifted)
        return [function(X) for state.scale in (1, 2, 3)]
