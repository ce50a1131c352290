"""The futures of calls that other threads make."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures._base import FINISHED, PENDING, RUNNING
from typing import Any

from yatta._threads import CallbackThread, Condition

UNFINISHED = PENDING, RUNNING


class ThreadFuture(Future[Any]):
    """A cheaper `concurrent.futures.Future`, whose done callbacks never run on the loop.

    An outcome that comes after a cancellation is dropped.
    """

    __slots__ = ("_callback_thread",)

    def __init__(self, callback_thread: CallbackThread) -> None:
        self._condition = Condition()  # type: ignore[assignment]
        self._state = PENDING
        self._result = self._exception = None
        self._waiters = []
        self._done_callbacks: list[Any] = []
        self._callback_thread = callback_thread

    def done(self) -> bool:
        return self._state not in UNFINISHED

    def result(self, timeout: float | None = None) -> Any:
        if self._state is FINISHED and self._exception is None:
            return self._result
        try:
            return super().result(timeout)
        finally:
            del self  # or the exception's traceback would refer to it, and make a cycle

    def set_result(self, result: Any) -> None:
        with self._condition:
            if self._state not in UNFINISHED:
                return
            self._result, self._state = result, FINISHED
            for waiter in self._waiters:
                waiter.add_result(self)
            if self._condition.sleepers:  # type: ignore[attr-defined]
                self._condition.notify_all()
        if self._done_callbacks:
            self._callback_thread.put(self._invoke_callbacks)  # type: ignore[attr-defined]

    def set_exception(self, exception: BaseException | None) -> None:
        with self._condition:
            if self._state not in UNFINISHED:
                return
            self._exception, self._state = exception, FINISHED
            for waiter in self._waiters:
                waiter.add_exception(self)
            self._condition.notify_all()
        if self._done_callbacks:
            self._callback_thread.put(self._invoke_callbacks)  # type: ignore[attr-defined]

    def watch(self, on_end: Callable[[Any], object]) -> None:
        """Like `add_done_callback`, for Yatta's own quick code, which may run on the loop."""
        with self._condition:
            if self.done():
                on_end(self)
            else:
                self._waiters.append(_EndWatcher(on_end))  # type: ignore[arg-type]


class _EndWatcher:
    """Has the interface by which `concurrent.futures.wait` watches a future."""

    def __init__(self, on_end: Callable[[Any], object]) -> None:
        self.add_result = self.add_exception = self.add_cancelled = on_end
