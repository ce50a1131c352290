"""An executor's futures, which are cheaper than the standard ones and have its errors."""

from __future__ import annotations

import _thread
from concurrent.futures import Future
from concurrent.futures._base import PENDING
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from yatta._errors import MemoryLimitError, MountError, WorkerCrashError, rebuild


class BrokenWorkerError(WorkerCrashError, BrokenProcessPool):
    """A crash, as code written for the standard pool catches it. This pool is not broken by one."""


class BrokenMemoryError(MemoryLimitError, BrokenProcessPool):
    """The same, for a worker that passed `hard_memory_limit_mb`."""


class BrokenStartError(MountError, BrokenProcessPool):
    """Workers cannot be started, as when the initializer fails."""


_BROKEN = {
    WorkerCrashError: BrokenWorkerError,
    MemoryLimitError: BrokenMemoryError,
    MountError: BrokenStartError,
}


def as_broken(error: BaseException) -> BaseException:
    """The same error as a `BrokenProcessPool` too, if the standard pool would raise that."""
    if type(error) not in _BROKEN:
        return error
    broken = rebuild(_BROKEN[type(error)], error.args, vars(error))
    broken.__cause__ = error.__cause__
    return broken


class _Condition(_thread.RLock):  # type: ignore[misc]
    """As much of a `threading.Condition` as a future needs.

    The real one is ten objects, and several Python calls for each use. That came to more than the
    whole of a call to a worker.
    """

    _waiters: tuple[_thread.LockType, ...] = ()

    def wait(self, timeout: float | None = None) -> None:
        waiter = _thread.allocate_lock()
        waiter.acquire()
        self._waiters += (waiter,)
        self.release()
        try:
            waiter.acquire(timeout=-1 if timeout is None else max(timeout, 0))
        finally:
            self.acquire()
            self._waiters = tuple(each for each in self._waiters if each is not waiter)

    def notify_all(self) -> None:
        for waiter in self._waiters:
            if waiter.locked():
                waiter.release()


class ExecutorFuture(Future[Any]):
    def __init__(self) -> None:
        self._condition = _Condition()  # type: ignore[assignment]
        self._state = PENDING
        self._result = self._exception = None
        self._waiters = []
        self._done_callbacks: list[Any] = []

    def set_exception(self, exception: BaseException | None) -> None:
        super().set_exception(None if exception is None else as_broken(exception))
