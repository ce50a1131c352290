"""The futures of calls that other threads make."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from concurrent.futures._base import FINISHED, PENDING, RUNNING
from typing import Any, TypeVar

from yatta._threads import CallbackThread, Condition, LightFuture, green

T = TypeVar("T")


def run_from_thread(
    coroutine: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop
) -> LightFuture[T]:
    """Like `asyncio.run_coroutine_threadsafe`, with a future for which a greenlet can wait."""
    future = LightFuture[T]()

    def begin() -> None:
        asyncio.futures._chain_future(loop.create_task(coroutine), future)  # type: ignore[attr-defined]

    loop.call_soon_threadsafe(begin)
    return future


class FutureFields:
    """Those of a `concurrent.futures.Future`, whose own methods use them too.

    Most futures are done before anyone waits, so the lock is made on first use. Until then there is
    no waiter or callback to tell, and a change of state needs no lock: this code is compiled, and
    keeps the GIL from its check to its change.
    """

    _lock: Condition | None
    _state: str
    _result: Any
    _exception: BaseException | None

    @property
    def _condition(self) -> Any:
        if self._lock is None:
            lock, callbacks = Condition(), list[Any]()
            waiters = green.GreenWaiters() if green.is_patched() else []
            if self._lock is None:  # another thread may have run meanwhile
                self._lock, self._waiters, self._done_callbacks = lock, waiters, callbacks
        return self._lock


class ThreadFuture(FutureFields, Future):  # type: ignore[type-arg, override]
    """A cheaper `Future`, whose done callbacks never run on the loop.

    An outcome that comes after a cancellation is dropped.
    """

    _callback_thread: CallbackThread

    def done(self) -> bool:
        return self._state is not PENDING and self._state is not RUNNING

    def may_begin(self) -> bool:
        return True

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        # A greenlet may go on to wait for what the callback does, with nothing else left to run.
        handoff = green.Handoff() if green.is_patched() and not self.done() else None
        Future.add_done_callback(self, fn)
        if handoff is not None:
            Future.add_done_callback(self, lambda _: handoff.call(handoff.close))

    def result(self, timeout: float | None = None) -> Any:
        if self._state is FINISHED and self._exception is None:
            return self._result
        return Future.result(self, timeout)

    def set_result(self, result: Any) -> None:
        self._finish(result, None)

    def set_exception(self, exception: BaseException | None) -> None:
        self._finish(None, exception)

    def mark_as_running(self) -> bool:
        """Says whether it is, and was not cancelled."""
        if self._lock is None and self._state is PENDING:
            self._state = RUNNING
            return True
        with self._condition:
            if self._state is PENDING:
                self._state = RUNNING
            return self._state is RUNNING

    def _finish(self, result: Any, exception: BaseException | None) -> None:
        if self._lock is None and (self._state is PENDING or self._state is RUNNING):
            self._result, self._exception, self._state = result, exception, FINISHED
            return
        with self._condition:
            if self.done():
                return
            self._result, self._exception, self._state = result, exception, FINISHED
            for waiter in self._waiters:
                (waiter.add_result if exception is None else waiter.add_exception)(self)
            self._condition.notify_all()
        if self._done_callbacks:
            self._callback_thread.put(self._invoke_callbacks)  # type: ignore[attr-defined]

    def watch(self, on_end: Callable[[Any], object]) -> None:
        """Like `add_done_callback`, for Yatta's own quick code, which may run on the loop."""
        with self._condition:
            if self.done():
                on_end(self)
            else:
                self._waiters.append(_EndWatcher(on_end))


class _EndWatcher:
    """Has the interface by which `concurrent.futures.wait` watches a future."""

    def __init__(self, on_end: Callable[[Any], object]) -> None:
        self.add_result = self.add_exception = self.add_cancelled = on_end
