"""The threads that Yatta starts in a host: how they start, and how other threads wait for them."""

from __future__ import annotations

import _thread
import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait

_log = logging.getLogger("yatta")

_IDLE_S = 0.1  # a callback thread ends after this long with nothing to do


def start_thread(name: str, function: Callable[[], None]) -> None:
    """Start a daemon, so that only Yatta's own exit hooks decide how long it may delay exit."""
    threading.Thread(target=function, name=name, daemon=True).start()


class Condition(_thread.RLock):  # type: ignore[misc]
    """As much of a `threading.Condition` as Yatta needs.

    The real one is ten objects, and several Python calls for each use. In a future, that came to
    more than the whole of a call to a worker.
    """

    sleepers: tuple[_thread.LockType, ...] = ()

    def wait(self, timeout: float | None = None) -> None:
        sleeper = _thread.allocate_lock()
        sleeper.acquire()
        self.sleepers += (sleeper,)
        self.release()
        try:
            sleeper.acquire(timeout=-1 if timeout is None else max(timeout, 0))
        finally:
            self.acquire()
            self.sleepers = tuple(each for each in self.sleepers if each is not sleeper)

    def notify_all(self) -> None:
        for sleeper in self.sleepers:
            if sleeper.locked():
                sleeper.release()


class CallbackThread:
    """Runs a user's callbacks in order, away from the loop that supervises.

    The thread exists only while there are some to run.
    """

    def __init__(self) -> None:
        self._pending: deque[Callable[[], object]] = deque()
        self._changed = Condition()
        self.is_running = False
        self._thread_id = 0
        self._idle_s = _IDLE_S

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
        if self.is_running and self._thread_id != threading.get_ident():
            done: Future[None] = Future()
            self.put(lambda: done.set_result(None))
            wait([done], timeout_s)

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
