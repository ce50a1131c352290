"""The threads that Yatta starts in a host: how they start, and how other threads wait for them.

`green` has what that takes under gevent.
"""

from __future__ import annotations

import _thread
import logging
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from concurrent.futures._base import PENDING
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from yatta._threads import green

T = TypeVar("T")

_log = logging.getLogger("yatta")

_IDLE_S = 0.1  # a callback thread ends after this long with nothing to do
# Python overlooks a Ctrl-C that lands just before a wait, so the main thread wakes this often.
_SIGNAL_CHECK_S = 0.2


def start_thread(name: str, function: Callable[[], None]) -> None:
    """Start a daemon, so that only Yatta's own exit hooks decide how long it may delay exit."""
    if not green.is_patched("_thread"):
        threading.Thread(target=function, name=name, daemon=True).start()
        return

    def run() -> None:
        try:
            function()
        finally:
            green.end_thread()

    green.unpatched(_thread).start_new_thread(run, ())


def held_lock() -> Any:
    """A lock on which to sleep until another thread releases it. No greenlet runs meanwhile."""
    lock = green.unpatched(_thread).allocate_lock()
    lock.acquire()
    return lock


class RLock(_thread.RLock):  # type: ignore[misc]
    """A real lock, even under gevent, that no Ctrl-C in a `with` statement leaves held."""

    if sys.version_info >= (3, 14):

        def __enter__(self) -> None:
            # A Ctrl-C can land after a built-in `__enter__` has returned, but before the `with`
            # block has begun, and leave the lock held for ever. After one in Python, it cannot.
            try:
                self.acquire()
            except BaseException:
                if self._is_owned():
                    self.release()
                raise


class Condition(RLock):  # type: ignore[misc]
    """As much of a `threading.Condition` as Yatta needs.

    The real one is ten objects, and several Python calls for each use. In a future, that came to
    more than the whole of a call to a worker. And gevent's is not made for real threads. Here the
    lock is always a real one, so a greenlet must not yield while it holds it, except in `wait`.
    """

    sleepers: tuple[Any, ...] = ()

    def wait(self, timeout: float | None = None) -> None:
        is_green = green.is_greenlet()
        sleeper = green.GreenSleeper() if is_green else held_lock()
        self.sleepers += (sleeper,)
        try:
            self.release()  # inside the `try`, since a Ctrl-C can land as soon as it returns
            if timeout is not None or is_green:
                sleeper.acquire(timeout=-1 if timeout is None else max(timeout, 0))
            elif not sleeper.acquire(timeout=_SIGNAL_CHECK_S):
                is_main = threading.get_ident() == threading.main_thread().ident
                while not sleeper.acquire(timeout=_SIGNAL_CHECK_S if is_main else -1):
                    pass
        finally:
            self.acquire()
            self.sleepers = tuple(each for each in self.sleepers if each is not sleeper)

    def notify_all(self) -> None:
        for sleeper in self.sleepers:
            if sleeper.locked():
                sleeper.release()


class Flag:
    """A `threading.Event` that works between real threads, even under gevent."""

    def __init__(self) -> None:
        self._changed = Condition()
        self._is_set = False

    def is_set(self) -> bool:
        return self._is_set

    def set(self) -> None:
        with self._changed:
            self._is_set = True
            self._changed.notify_all()

    def clear(self) -> None:
        self._is_set = False

    def wait(self, timeout: float | None = None) -> bool:
        with self._changed:
            if self._is_set:
                return True
            self._changed.wait(timeout)
            return timeout is None or self._is_set


class LightFuture(Future[T]):
    """A `Future` with that `Condition`, for which any thread or greenlet may wait."""

    def __init__(self) -> None:
        self._condition = Condition()  # type: ignore[assignment]
        self._state = PENDING
        self._result = self._exception = None
        self._waiters = green.GreenWaiters() if green.is_patched() else []
        self._done_callbacks: list[Any] = []


class CallbackThread:
    """Runs a user's callbacks in order, away from the loop that supervises.

    The thread exists only while there are some to run. Under gevent it is a greenlet, as the
    callbacks will expect.
    """

    def __init__(self) -> None:
        self._pending: deque[Callable[[], object]] = deque()
        self._changed = Condition()
        self.is_running = False
        self._thread_id = 0
        self._idle_s = _IDLE_S
        self.feeders: set[CallbackThread] = set()  # others, which have yet to `put` something here
        if green.is_patched():
            green.note_hub()

    def put(self, callback: Callable[[], object], max_pending: int | None = None) -> None:
        """With `max_pending` callbacks already waiting, this one replaces the newest."""
        with self._changed:
            if max_pending is not None and len(self._pending) >= max_pending:
                self._pending.pop()
            self._pending.append(callback)
            self._changed.notify_all()
            was_running, self.is_running = self.is_running, True
        if not was_running:
            try:
                if not green.spawn(self._run):
                    start_thread("yatta-callbacks", self._run)
            except RuntimeError:  # the interpreter is exiting, or no thread is left
                self._idle_s = 0
                self._run()

    def close(self) -> None:
        """Let the thread end as soon as it has nothing to do."""
        with self._changed:
            self._idle_s = 0
            self._changed.notify_all()

    def join(self, timeout_s: float | None = None) -> None:
        """Wait for the callbacks that have been put, unless one of them is the caller."""
        until = None if timeout_s is None else monotonic() + timeout_s
        for each in (*self.feeders.copy(), self):
            if each.is_running and each._thread_id != threading.get_ident():
                done = LightFuture[None]()
                each.put(partial(done.set_result, None))
                wait([done], until and until - monotonic())

    def _run(self) -> None:
        self._thread_id = threading.get_ident()
        while self._await_callback():
            try:
                self._pending.popleft()()
            except BaseException:
                _log.exception("A callback failed.")

    def _await_callback(self) -> bool:
        with self._changed:
            if not self._pending:
                self._changed.wait(self._idle_s)
            if not self._pending:
                self.is_running, self._thread_id = False, 0
            return self.is_running
