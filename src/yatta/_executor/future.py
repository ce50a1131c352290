"""A `concurrent.futures.Future` that costs a fraction as much to make and to finish.

The standard one's `threading.Condition` is ten objects and several Python calls for each use,
which came to more than the whole of a call to a worker.
"""

from __future__ import annotations

import _thread
from concurrent.futures import Future
from concurrent.futures._base import PENDING
from typing import Any


class _Condition(_thread.RLock):  # type: ignore[misc]
    """As much of one as a future needs."""

    _sleepers: tuple[_thread.LockType, ...] = ()

    def wait(self, timeout: float | None = None) -> None:
        bell = _thread.allocate_lock()
        bell.acquire()
        self._sleepers += (bell,)
        self.release()
        try:
            bell.acquire(timeout=-1 if timeout is None else max(timeout, 0))
        finally:
            self.acquire()
            self._sleepers = tuple(each for each in self._sleepers if each is not bell)

    def notify_all(self) -> None:
        for bell in self._sleepers:
            if bell.locked():
                bell.release()


class LightFuture(Future[Any]):
    def __init__(self) -> None:
        self._condition = _Condition()  # type: ignore[assignment]
        self._state = PENDING
        self._result = self._exception = None
        self._waiters = []
        self._done_callbacks: list[Any] = []
