"""What the tracer needs from the code that runs the user's Python, and how it gives up."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from autodiff.ir.errors import Location
from autodiff.ir.graph import Block, Value
from autodiff.ir.sizes import Size


class Unsupported(BaseException):
    """Capture cannot go on. Not an `Exception`, so that the user's handlers cannot swallow it.

    `needs` holds the run-time numbers, if any, whose concrete values would have let it go on.
    """

    def __init__(self, reason: str, needs: tuple[Value, ...] = ()) -> None:
        super().__init__(reason)
        self.reason, self.needs = reason, needs


class FirstStepOnly(Unsupported):
    """A loop's body cannot do this, but it may not have to once a first step is peeled off."""


class SizeVaries(Unsupported):
    """A step needs sizes that change. A loop is tried with fixed ones first, which run faster.

    `body` is the block of that loop, unless it is the innermost.
    """

    def __init__(
        self, reason: str, needs: tuple[Value, ...] = (), body: Block | None = None, size: Size = 0
    ) -> None:
        super().__init__(reason, needs)
        self.body, self.size = body, size


class Source(NamedTuple):
    """Where an object that capture did not make comes from.

    `code` yields it in guard code, and is evaluated many times. `path` names it for the user, and
    is the same in every compilation of the function.
    """

    code: str
    path: str


class Host(Protocol):
    def location(self) -> Location | None:
        """The line of the user's code that is running."""

    def in_user_code(self) -> bool:
        """Whether the code that is running is the user's own, and not an installed library's."""

    def source_of(self, item: Any) -> Source | None:
        """None for an object that was made during capture, or reached by an unknown path."""

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run the user's Python as part of the capture."""

    def attribute(self, item: Any, name: str) -> Any:
        """`getattr`, with guards."""

    def call_pure(self, function: Callable[..., Any], *args: Any) -> Any:
        """As `call`, but if it changes Python state, undo that and raise `Unsupported`."""

    def grad_of(self, tensor: Any, source: Source) -> Any:
        """The `.grad` that a real tensor has at this point of the call."""

    def set_grad(self, tensor: Any, source: Source, grad: Any) -> None:
        """The real tensor gets it after the run."""

    def rely_on_gradient(self, value: Value) -> None:
        """Raise `Unsupported` if this value requires a gradient on some paths only."""

    def guess_for_line(self, topic: str) -> int | None:
        """A number for checks that this line makes, or None if one of them has failed before."""

    def before_use(self, storage: Any) -> None:
        """A tensor with this storage is read, or asked about."""

    def note_array(self, storage: Any, array: Any) -> None:
        """In eager, the storage would be this NumPy array's memory."""

    def before_write(self, storage: Any) -> None:
        """Raise `Unsupported` if this storage must stay as it is."""

    def expose(self, item: Any) -> Any:
        """Nested containers as plain ones that may be read directly. It guards their contents."""
