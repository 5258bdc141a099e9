"""Which axes of which nests, and which strides of which buffers, are one dimension of the data."""

from collections.abc import Iterable
from typing import NamedTuple

from attrs import Factory, define

from autodiff.ir.estimates import estimate
from autodiff.ir.sizes import Size, substitute
from autodiff.kernels.addresses import Steps, steps_along
from autodiff.kernels.description import Axis, Buffer, Nest, computed_in, own_accesses


class Stride(NamedTuple):
    buffer: Buffer
    step: Size


@define(eq=False)
class Dimension:
    """Such as the batch. Each of the axes walks one of the strides, and so on by turns."""

    axes: list[tuple[Nest, Axis]] = Factory(list)
    strides: list[Stride] = Factory(list)


def own_steps(offset: Size, nest: Nest) -> Steps:
    """Apart from the indices that come from data."""
    return steps_along(substitute(offset, dict.fromkeys(computed_in(offset), 0)), nest.axes)


def dimensions_of(nests: Iterable[Nest]) -> list[Dimension]:
    owners: dict[Stride, Dimension] = {}
    found: dict[Dimension, None] = {}
    for nest in nests:
        walked: list[dict[Stride, None]] = [{} for _ in nest.axes]
        for buffer, offset in own_accesses(nest):
            for strides, step in zip(walked, own_steps(offset, nest), strict=True):
                if step is not None and step != 0:
                    strides[Stride(buffer, -step if estimate(step) < 0 else step)] = None
        for axis, strides in zip(nest.axes, walked, strict=True):
            met = dict.fromkeys(owners[stride] for stride in strides if stride in owners)
            whole = max(met, key=lambda each: len(each.axes), default=None) or Dimension()
            added = [stride for stride in strides if stride not in owners]
            for part in (part for part in met if part is not whole):
                whole.axes += part.axes
                added += part.strides
                del found[part]
            whole.axes.append((nest, axis))
            whole.strides += added
            owners.update(dict.fromkeys(added, whole))
            found[whole] = None
    return list(found)
