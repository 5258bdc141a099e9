"""Running a check in a thread of its own, which has none of the caller's torch modes."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")


def in_own_thread(name: str, function: Callable[[], Result]) -> Result:
    """Not through an executor, which refuses work once the main thread has ended."""
    outcome: Future[Result] = Future()

    def work() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=work, name=name)
    thread.start()
    thread.join()
    return outcome.result()
