"""How a block ended. After a run-time branch, that may itself be known only at run time."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from autodiff.capture.control.templates import ANY
from autodiff.ir import ops

if TYPE_CHECKING:
    from autodiff.capture.session import Capture

ONWARD, BREAK, CONTINUE, RETURN, FINISHED = range(5)
"""`FINISHED` is a `while` loop whose test has failed."""


class Jump(NamedTuple):
    """`code` is one of `kinds`. `value` is what `RETURN` returns. A plain fall-through is None."""

    kinds: frozenset[int]
    code: Any
    value: Any = ANY


def jump(kinds: frozenset[int], code: Any = None, value: Any = ANY) -> Jump | None:
    if kinds == {ONWARD}:
        return None
    return Jump(kinds, min(kinds) if len(kinds) == 1 else code, value if RETURN in kinds else ANY)


def certain(kind: int, value: Any = ANY) -> Jump:
    return Jump(frozenset([kind]), kind, value)


def spelled_out(ending: Jump | None) -> Jump:
    return certain(ONWARD) if ending is None else ending


def may_go_on(ending: Jump | None) -> bool:
    return ending is None or ONWARD in ending.kinds


def having_jumped(ending: Jump) -> Jump | None:
    """`ending`, once it is known not to fall through."""
    return jump(ending.kinds - {ONWARD}, ending.code, ending.value)


def unless(capture: Capture, condition: Any, kind: int) -> Jump | None:
    """Falls through if `condition` holds."""
    if isinstance(condition, bool):
        return None if condition else certain(kind)
    code = ops.where(capture.tracer.value_of(condition), ONWARD, kind)
    return Jump(frozenset([ONWARD, kind]), capture.tracer.wrap(code))


def goes_on(capture: Capture, ending: Jump | None) -> Any:
    if ending is None or ONWARD not in ending.kinds:
        return ending is None
    code = capture.tracer.value_of(ending.code)
    if code.node is not None and code.op is ops.where and code.node.args[1] == ONWARD:
        if code.node.inputs[2].is_constant and code.node.args[2] != ONWARD:
            return capture.tracer.wrap(code.node.inputs[0])
    return ending.code == ONWARD


def renamed(capture: Capture, ending: Jump | None, names: dict[int, int]) -> Jump | None:
    if ending is None or ending.kinds.isdisjoint(names):
        return ending
    kinds = frozenset(names.get(kind, kind) for kind in ending.kinds)
    code = None
    if len(kinds) > 1:
        code = old = capture.tracer.value_of(ending.code)
        for kind in sorted(ending.kinds.intersection(names)):
            code = ops.where(ops.eq(old, kind), names[kind], code)
        code = capture.tracer.wrap(code)
    return jump(kinds, code, ending.value)
