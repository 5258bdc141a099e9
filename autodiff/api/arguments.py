"""A call's arguments as a graph's first inputs: their tensors and floats, in order."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from autodiff.api.versions import Args, Kwargs
from autodiff.ir.graph import Graph, Value
from autodiff.ir.types import FLOAT, type_of
from autodiff.passes.lambda_lift import Gradient


class Argument(NamedTuple):
    """`name` is its parameter's, then its keys: `state.0`."""

    name: str
    item: Any


def is_input(item: Any) -> bool:
    return isinstance(item, (torch.Tensor, float))


def map_arguments(
    change: Callable[[Argument], Any], function: Any, args: Args, kwargs: Kwargs
) -> tuple[Args, Kwargs]:
    """The arguments, with `change` applied to all that is no container. Those are copied."""
    parameters, taken = _parameters(function), set[str]()

    def rename(argument: Argument) -> Any:
        name, item = argument
        return change(Argument(unique_name(name, taken), item))

    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    names += [f"args.{at}" for at in range(len(names), len(args))]
    positional = tuple(_map(rename, name, arg, ()) for name, arg in zip(names, args, strict=False))
    place = {each.name: at for at, each in enumerate(parameters)}
    keys = sorted(kwargs, key=lambda key: place.get(key, len(place)))
    named = {key: _map(rename, key, kwargs[key], ()) for key in keys}
    return positional, {key: named[key] for key in kwargs}


def unique_name(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name


def _parameters(function: Any) -> list[inspect.Parameter]:
    callee = function.forward if isinstance(function, torch.nn.Module) else function
    try:
        return list(inspect.signature(callee).parameters.values())
    except (TypeError, ValueError):
        return []


def _map(change: Callable[[Argument], Any], name: str, item: Any, within: tuple[int, ...]) -> Any:
    if id(item) in within:
        return item

    def inner(key: Any, part: Any) -> Any:
        return _map(change, f"{name}.{key}", part, (*within, id(item)))

    if type(item) is list:
        return [inner(at, part) for at, part in enumerate(item)]
    if type(item) is tuple or (isinstance(item, tuple) and hasattr(item, "_fields")):
        return tuple.__new__(type(item), [inner(at, part) for at, part in enumerate(item)])
    if isinstance(item, dict):
        table = copy.copy(item)
        for key, part in item.items():
            table[key] = inner(key, part)
        return table
    if dataclasses.is_dataclass(item) and not isinstance(item, (type, torch.nn.Module)):
        record = copy.copy(item)
        for field in dataclasses.fields(item):
            if hasattr(item, field.name):
                object.__setattr__(record, field.name, inner(field.name, getattr(item, field.name)))
        return record
    return change(Argument(name, item))


def listed(function: Any, args: Args, kwargs: Kwargs) -> list[Argument]:
    """The tensors and floats."""
    found: list[Argument] = []

    def note(argument: Argument) -> Any:
        found.append(argument)
        return argument.item

    map_arguments(note, function, args, kwargs)
    return [argument for argument in found if is_input(argument.item)]


def with_distinct_floats(args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """So that each float that is an argument itself can be told by its identity."""

    def fresh(item: Any) -> Any:
        if type(item) is tuple:
            return tuple(map(fresh, item))
        return float.fromhex(item.hex()) if type(item) is float else item

    return fresh(args), {key: fresh(item) for key, item in kwargs.items()}


def in_argument_order(graph: Graph, inputs: Sequence[Any], arguments: Sequence[Argument]) -> Graph:
    """A copy of `graph`, which takes `inputs`, whose first inputs are the arguments."""
    graph = graph.copy()
    _reorder(graph, inputs, arguments)
    return graph


def gradient_in_argument_order(
    gradient: Gradient, inputs: Sequence[Any], arguments: Sequence[Argument]
) -> Gradient:
    f, df = gradient.f.copy(), gradient.df.copy()
    moved, df.differentiable = _reorder(f, inputs, arguments), False
    vjps = len(gradient.df_input_vjps)
    captured = [moved[at] for at in gradient.df_input_captured_inputs]
    span = slice(vjps, vjps + len(captured))
    df.block.parameters[span] = _sorted_by(captured, df.inputs[span])
    wanted = [moved[at] for at in gradient.df_output_vjps]
    df.block.set_results(_sorted_by(wanted, df.outputs))
    return Gradient(
        f,
        df,
        gradient.f_real_outputs,
        gradient.df_input_vjps,
        sorted(captured),
        gradient.df_input_captured_outputs,
        sorted(wanted),
    )


def _sorted_by(keys: list[int], values: Sequence[Value]) -> list[Value]:
    return [values[at] for at in sorted(range(len(keys)), key=keys.__getitem__)]


def _reorder(graph: Graph, inputs: Sequence[Any], arguments: Sequence[Argument]) -> list[int]:
    """Returns where each input went."""
    graph.differentiable = False  # Its kernels were lowered, even where it was not itself.
    before = list(graph.inputs)
    others = dict(zip(before, inputs, strict=True))
    first = []
    for name, item in arguments:
        value = next((value for value, given in others.items() if given is item), None)
        if value is None:
            value = Value(FLOAT if isinstance(item, float) else type_of(item), None, graph.block)
        others.pop(value, None)
        value.name = value.name or name
        first.append(value)
    graph.block.parameters = [*first, *others]
    place = {value: at for at, value in enumerate(graph.inputs)}
    return [place[value] for value in before]
