"""An executor's errors, which are also those of the standard pool."""

from __future__ import annotations

from concurrent.futures.process import BrokenProcessPool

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
