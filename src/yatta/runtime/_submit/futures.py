"""The futures of calls that other threads make."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures._base import FINISHED, PENDING, RUNNING
from typing import Any, TypeVar

from yatta._threads import CallbackThread, Condition, LightFuture, green

T = TypeVar("T")

UNFINISHED = PENDING, RUNNING


def run_from_thread(
    coroutine: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop
) -> LightFuture[T]:
    """Like `asyncio.run_coroutine_threadsafe`, with a future for which a greenlet can wait."""
    future = LightFuture[T]()

    def begin() -> None:
        asyncio.futures._chain_future(loop.create_task(coroutine), future)  # type: ignore[attr-defined]

    loop.call_soon_threadsafe(begin)
    return future


class ThreadFuture(LightFuture[Any]):
    """A cheaper `concurrent.futures.Future`, whose done callbacks never run on the loop.

    An outcome that comes after a cancellation is dropped. Most are done before anyone waits, so
    the lock is made on first use. Until then there is no waiter or callback to tell, and a change
    of state needs no lock: this code is compiled, and keeps the GIL from its check to its change.
    """

    __slots__ = (
        "_callback_thread", "_done_callbacks", "_exception", "_lock", "_result", "_state",
        "_waiters",
    )  # fmt: skip

    def __init__(self, callback_thread: CallbackThread) -> None:
        self._lock: Condition | None = None
        self._state = PENDING
        self._result = self._exception = None
        self._callback_thread = callback_thread

    @property
    def _condition(self) -> Condition:  # type: ignore[override]
        if self._lock is None:
            lock, callbacks = Condition(), list[Any]()
            waiters = green.GreenWaiters() if green.is_patched() else []
            if self._lock is None:  # another thread may have run meanwhile
                self._lock, self._waiters, self._done_callbacks = lock, waiters, callbacks
        return self._lock

    def done(self) -> bool:
        return self._state is not PENDING and self._state is not RUNNING

    def may_begin(self) -> bool:
        return True

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        # A greenlet may go on to wait for what the callback does, with nothing else left to run.
        handoff = green.Handoff() if green.is_patched() and not self.done() else None
        super().add_done_callback(fn)
        if handoff is not None:
            super().add_done_callback(lambda _: handoff.call(handoff.close))

    def result(self, timeout: float | None = None) -> Any:
        if self._state is FINISHED and self._exception is None:
            return self._result
        try:
            return super().result(timeout)
        finally:
            del self  # or the exception's traceback would refer to it, and make a cycle

    def set_result(self, result: Any) -> None:
        if self._lock is None and self._state in UNFINISHED:
            self._result, self._state = result, FINISHED
            return
        with self._condition:
            if self._state not in UNFINISHED:
                return
            self._result, self._state = result, FINISHED
            for waiter in self._waiters:
                waiter.add_result(self)
            if self._condition.sleepers:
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

    def mark_as_running(self) -> bool:
        """Says whether it is, and was not cancelled."""
        if self._lock is None and self._state is PENDING:
            self._state = RUNNING
            return True
        with self._condition:
            if self._state is PENDING:
                self._state = RUNNING
            return self._state is RUNNING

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
