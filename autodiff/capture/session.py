"""One capture: runs a function with hooks, and is the tracer's host while it does."""

import sys
import traceback
import types
import weakref
from collections import Counter
from collections.abc import Iterator
from itertools import filterfalse
from typing import Any, NamedTuple

import torch

from autodiff.capture.assumptions import Assumptions, Guesses
from autodiff.capture.autograd.backward_state import BackwardState
from autodiff.capture.autograd.conditional_grad import ConditionalGrad
from autodiff.capture.autograd.custom_functions import Context
from autodiff.capture.blame import NeedsPython
from autodiff.capture.calling import calls, opaque
from autodiff.capture.control import branches
from autodiff.capture.control.lists import segments
from autodiff.capture.control.loops import LoopOutcome
from autodiff.capture.control.snapshots import Snapshot
from autodiff.capture.control.unions import Either
from autodiff.capture.deferral import Deferral, NotingState, Variants
from autodiff.capture.faults import acts_for_user, check_expected
from autodiff.capture.frame import EndedFrame, Frame
from autodiff.capture.guards import GuardCode, History
from autodiff.capture.memory.path_dependent.aliases import AliasWatch
from autodiff.capture.memory.storage import Storage
from autodiff.capture.numbers.proxies import Number
from autodiff.capture.objects import attributes, containers, formatting, operators, places
from autodiff.capture.objects.external_state import ExternalState
from autodiff.capture.objects.grad_places import GRAD
from autodiff.capture.objects.places import MISSING
from autodiff.capture.objects.ranges import Range
from autodiff.capture.objects.steps import Lazy, used_again
from autodiff.capture.objects.structure import ATOMS, Form, Sealed, take_apart
from autodiff.capture.objects.text import Text
from autodiff.capture.origins import (
    is_compiler_file,
    is_framework,
    is_framework_file,
    is_library_file,
    is_optimiser_file,
    location_of,
)
from autodiff.capture.rewriting.expressions import FRAME
from autodiff.capture.rewriting.liveness import Site
from autodiff.capture.tensors.ambient import Ambient
from autodiff.capture.tensors.host import Source, Unsupported
from autodiff.capture.tensors.proxy import Proxy
from autodiff.capture.tensors.tracer import Tracer
from autodiff.ir.errors import Location
from autodiff.ir.graph import Value

_PROXIES = (torch.Tensor, Number)


class CaptureOptions(NamedTuple):
    variants: Variants | None = None  # Given for steps that run ahead of Python.
    takes_every_arm: bool = False  # Whether an arm in a loop that fails is not simply left out.
    is_region: bool = False  # Whether Python runs the code round it.


class Capture(Assumptions):
    """`unrolled` has the loops and branches that an earlier attempt ruled out, and why."""

    def __init__(
        self,
        history: History,
        unrolled: dict[Any, BaseException],
        guesses: Guesses,
        scope: Any,
        options: CaptureOptions = CaptureOptions(),  # noqa: B008
    ) -> None:
        super().__init__(guesses)
        self.unrolled, self.main_globals = unrolled, scope
        self.aliases = AliasWatch(self)
        self.tracer = Tracer(self, history)
        self.conditional_grad = ConditionalGrad()
        self.item_gradients = self.tracer.autograd.items
        self.guards = GuardCode()
        variants, self.takes_every_arm, self.is_region = options
        state = ExternalState if variants is None else NotingState
        self.external = state(self.guards, self.tracer)
        self.backward_state = BackwardState(self)
        self.loops: list[LoopOutcome] = []
        self.suspects: list[Site] = []  # Rolled loops that left symbolic values behind.
        self.replays: list[Any] = []
        self.deferral = None if variants is None else Deferral(self, variants)
        self.draws: list[tuple[Source, str]] = []
        self.stands_for: dict[int, tuple[Any, torch.Tensor]] = {}
        self.context_depths: Counter[Any] = Counter()  # Of each `ContextVar`: sets less resets.
        self.own_classes: set[type] = set()  # Those that the function defines.
        self.own_code: set[int] = set()  # Likewise, the identities of functions' code.
        self.generator_hooks: list[types.CellType] = []
        self.generators: weakref.WeakSet[Any] = weakref.WeakSet()
        self.has_run_unseen_code = self.is_over = False
        self.raiser: types.FrameType | None = None  # The frame that last began a `raise`.

    # The tracer's host.

    def location(self) -> Location | None:
        """The innermost line of the user's own code, or failing that of a library's."""
        frame: Any = sys._getframe(1)
        library = None
        while frame is not None and frame.f_code is not Capture.run.__code__:
            code = frame.f_code
            if not is_library_file(code.co_filename):
                return location_of(frame)
            if FRAME in code.co_freevars and not is_framework(frame.f_globals.get("__name__")):
                library = library or location_of(frame)
            frame = frame.f_back
        return library

    def source_of(self, item: Any) -> Source | None:
        return self.external.source_of(item)

    def call(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        return calls.call(self, callee, args, kwargs)

    def grad_of(self, tensor: torch.Tensor, source: Source) -> Any:
        return self.external.read(self.external.grad_place(tensor, source), GRAD)

    def set_grad(self, tensor: torch.Tensor, source: Source, grad: Any) -> None:
        self.external.write(self.external.grad_place(tensor, source), GRAD, grad)

    def rely_on_gradient(self, value: Value) -> None:
        self.conditional_grad.check(value, in_loop=bool(self.rolling))

    def before_use(self, storage: Storage) -> None:
        self.aliases.note_use(storage.root)

    def note_array(self, storage: Storage, array: Any) -> None:
        self.aliases.note_array(storage, array)

    def before_write(self, storage: Storage) -> None:
        self.backward_state.check_write(storage)
        if self.deferral is not None:
            self.deferral.note_write(storage)

    def call_pure(self, function: Any, *args: Any) -> Any:
        # A `ctx` is made for this call, so it may be written to, but what it holds may not.
        held = [list(vars(arg).values()) for arg in args if isinstance(arg, Context)]
        with Snapshot(self, [function, held]) as snapshot:
            try:
                with self.external.noting_reads() as reads:
                    result = self.call(function, *args)
                changes = snapshot.changes()
                paths = [change.path for change in changes.places.values()]
                paths += [addition.path for addition in changes.additions.values()]
                if paths:
                    raise Unsupported(f"code that runs in the backward pass changes `{paths[0]}`")
            except BaseException:
                snapshot.restore()
                raise
        self.backward_state.keep(reads)
        return result

    # Running.

    def run(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        modes, result = self.modes(), self.call(function, *args, **kwargs)
        if self.modes() != modes:
            raise Unsupported("it leaves a torch mode or a context variable changed")
        self._close_generators(modes)
        return result

    def _close_generators(self, modes: Any) -> None:
        """Capture may keep one alive that eager closes earlier, so closing must do nothing."""
        if unfinished := [each for each in self.generators if each.gi_suspended]:
            snapshot = Snapshot(self, ())
            for generator in unfinished:
                generator.close()
            if snapshot.changed_holders() or snapshot.written_storages() or self.modes() != modes:
                raise Unsupported(
                    "a generator that is left unfinished has effects when it is freed"
                )

    def end(self) -> None:
        """Take back all writes. An unfinished generator must not make more when it is freed."""
        self.is_over = True
        for cell in self.generator_hooks:
            cell.cell_contents = EndedFrame(cell.cell_contents.function)
        self.external.undo_all()

    def frame(self, function: Any, cells: dict[str, types.CellType], sites: list[Site]) -> Frame:
        is_user = not is_framework_file(function.__code__.co_filename)
        return Frame(self, function, cells, sites, is_user)

    def is_frame(self, item: Any) -> bool:
        return isinstance(item, Frame)

    def in_user_code(self) -> bool:
        return (file := next(_running_files(), None)) is not None and not is_framework_file(file)

    def in_optimiser(self) -> bool:
        return is_optimiser_file(next(filterfalse(is_compiler_file, _running_files()), ""))

    def attribute(self, item: Any, name: str) -> Any:
        return attributes.get_attribute(self, item, name)

    def call_method(self, item: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a method that Python looks up on the type."""
        member = attributes.class_member(self, type(item).__mro__, name)
        if member is MISSING:
            raise TypeError(f"'{self.visible_type(item).__name__}' object has no `{name}`")
        if isinstance(member, (types.FunctionType, *calls.DESCRIPTORS)):
            return self.call(member, item, *args, **kwargs)
        return self.call(self.attribute(item, name), *args, **kwargs)

    def callback(self, item: Any) -> Any:
        """`item`, such that it is captured even if native code calls it."""
        return Callback(self, item) if callable(item) and not isinstance(item, Callback) else item

    # Views of values.

    def visible_type(self, item: Any) -> type:
        if isinstance(item, Number):
            return item.python_type
        if isinstance(item, Lazy):
            return item.cls
        if isinstance(item, calls.Inlined) and isinstance(item, torch.nn.Module):
            return self.visible_type(item.unwrap(self))
        if isinstance(item, torch.Tensor):
            self.external.guard_type(item)
        return _STANDS_FOR.get(type(item), type(item))

    def concrete(self, item: Any) -> Any:
        if isinstance(item, Either):
            self.assume(self.negate(item.is_first), "a value is still what it started as")
            return item.second
        return item.concrete() if isinstance(item, (Text, Range)) else item

    def key(self, item: Any) -> Any:
        """`item` as it may be hashed and compared."""
        if type(item) in ATOMS:
            return item
        if isinstance(item, Number):
            return item.specialize()
        if isinstance(item, (Either, Text)):
            return self.key(self.concrete(item))
        if type(item) in (tuple, torch.Size):
            return type(item)([self.key(part) for part in segments.expand(self, item)])
        if isinstance(places.class_attribute(type(item), "__eq__"), types.FunctionType):
            opaque.Reach(self).visit(item)
        self.external.hashed(item)
        return self.concrete(item)

    def items(self, container: Any) -> Any:
        return self.external.items(container, self.external.owns(container) and self.in_user_code())

    def expose(self, item: Any) -> Any:
        if type(item) in ATOMS or isinstance(item, _PROXIES):
            return item
        return containers.expose(self, item, self.concrete, {})

    def take_apart(self, item: Any) -> tuple[Form, list[Any]] | None:
        """As `structure.take_apart`, with guards if the object is external."""
        parts = take_apart(item)
        if parts is None or not self.external.owns(item):
            return parts
        if not places.is_holder(item):
            return None
        children = self.external.items(item) if places.base_of(item) else []
        children = list(children.values()) if isinstance(children, dict) else children
        if (state := self.external.attributes_of(item)) is not None:
            children += self.external.items(state).values()
        return parts[0], children + [self.external.read(item, name) for name in parts[0].slots]

    @acts_for_user
    def apply(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Arithmetic on numbers, any of which may be symbolic."""
        if not kwargs and any(isinstance(arg, _PROXIES) for arg in args):
            result = self.tracer.numbers.apply(function, *args)
            if result is not NotImplemented:
                return result
        return function(*args, **kwargs)

    # Effects that cannot be taken back.

    def replay(self, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Make this call after each run."""
        if self.deferral is not None:
            raise NeedsPython(f"`{function.__name__}` must keep its order with what Python runs")
        self.external.fix(function, function.__name__)
        named = {k: v if k == "file" else formatting.frozen(self, v) for k, v in kwargs.items()}
        self.replays.append((function, formatting.frozen(self, tuple(args)), named))

    def draw(self, generator: Source, code: str, kind: type) -> Any:
        if self.external.snapshots:
            raise NeedsPython("Python's random numbers are drawn in a loop or a run-time branch")
        self.draws.append((generator, code))
        return self.tracer.runtime_number(kind, f"draw{len(self.draws) - 1}")

    def advance(self, iterator: Any) -> None:
        if source := self.external.source_of(iterator):
            raise NeedsPython(f"the iterator `{source.path}` outlives the call")
        if overrun := self.external.overrun.get(id(iterator)):
            raise used_again(overrun[1])
        if any(id(iterator) in snapshot.objects for snapshot in self.external.snapshots):
            raise Unsupported("an iterator is advanced in a loop or a run-time branch")

    # Control flow.

    def modes(self) -> tuple[Any, ...]:
        return Ambient.now(), self.context_depths.total()

    def item(self, owner: Any, key: Any) -> Any:
        return operators.get_item(self, owner, key)

    def truth(self, item: Any) -> Any:
        return operators.truth(self, item)

    def choose(self, condition: Any, then: Any, otherwise: Any) -> Any:
        return branches.choose(self, condition, then, otherwise)

    # Errors.

    def was_raising(self, error: BaseException) -> bool:
        """Whether the error is the user's own, or came up while theirs was being worded."""
        return any(frame is self.raiser for frame, _ in traceback.walk_tb(error.__traceback__))

    def before_catching(self, error: BaseException) -> None:
        """The user's handler must see only errors that eager raises too."""
        self.raiser = None
        check_expected(error)
        if self.tracer.has_raised(error):
            raise Unsupported(f"it catches an error from a tensor operation: {error}")
        if isinstance(error, NameError) and self.suspects:
            raise Unsupported(f"it catches a NameError after a loop: {error}")


def _running_files() -> Iterator[str]:
    """Those of the functions being captured, innermost first."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        if FRAME in frame.f_code.co_freevars:
            yield frame.f_code.co_filename
        frame = frame.f_back


class Callback(Sealed):
    def __init__(self, capture: Capture, function: Any) -> None:
        self.capture, self.function = capture, function

    def reachable(self) -> list[Any]:
        return [self.function]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.capture.call(self.function, *args, **kwargs)


_STANDS_FOR: dict[type, type] = {Proxy: torch.Tensor, Range: range, Text: str}
