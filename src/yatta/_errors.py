"""Every way in which Yatta can end a call. Each says what happened, to whom, and what to try."""

from __future__ import annotations

from signal import Signals
from typing import Any


def rebuild(
    kind: type[BaseException], args: tuple[Any, ...], fields: dict[str, Any]
) -> BaseException:
    """Recreate an exception without calling its `__init__`.

    Pickle would pass `args` to `__init__`, which is wrong for a class with other parameters.
    """
    error = kind.__new__(kind, *args)
    error.args = args
    for name, value in fields.items():
        object.__setattr__(error, name, value)
    return error


class YattaError(Exception):
    """The base of every error that Yatta raises on its own account."""

    def __reduce__(self) -> tuple[Any, ...]:
        return rebuild, (type(self), self.args, vars(self))


class WorkerCrashError(YattaError):
    """The worker died. `started=False` guarantees that the handler did not run and never will."""

    def __init__(
        self,
        message: str,
        *,
        worker_id: str,
        role: str,
        pid: int | None = None,
        exit_code: int | None = None,
        signal: Signals | int | None = None,
        started: bool = True,
        stack: str | None = None,
    ) -> None:
        super().__init__(message)
        self.worker_id = worker_id
        self.role = role
        self.pid = pid
        self.exit_code = exit_code
        self.signal = signal
        self.started = started
        self.stack = stack
        if stack:
            self.add_note(stack)


class MemoryLimitError(WorkerCrashError):
    """The worker was killed because it held more than `hard_memory_limit_mb`."""

    def __init__(self, message: str, *, limit_mb: int, used_mb: int, **crash: Any) -> None:
        super().__init__(message, **crash)
        self.limit_mb = limit_mb
        self.used_mb = used_mb


class TaskTimeoutError(YattaError):
    """The deadline passed.

    This is not a `TimeoutError`, because from a future that means "still running".
    """

    def __init__(
        self, message: str, *, graph_id: str, handler: str, timeout_ms: float, started: bool = True
    ) -> None:
        super().__init__(message)
        self.graph_id = graph_id
        self.handler = handler
        self.timeout_ms = timeout_ms
        self.started = started


class MountError(YattaError):
    """A subsystem could not be imported or set up. `__cause__` holds the worker's traceback."""

    def __init__(self, message: str, *, graph_id: str) -> None:
        super().__init__(message)
        self.graph_id = graph_id


class HandlerNotFoundError(YattaError):
    """No such subsystem, or no such handler in it. The message lists those that exist."""


class PayloadError(YattaError):
    """An argument or a result could not be passed between the host and a worker."""


class RemoteError(YattaError):
    """Stands in for an exception that the host cannot rebuild, or must not raise in a caller.

    If it is safe to raise, it also has those of the original's bases and attributes that can cross.
    """

    def __init__(self, message: str, *, type_name: str, traceback: str = "") -> None:
        super().__init__(f"{type_name}: {message}" if message else type_name)
        self.type_name = type_name
        self.message = message
        self.traceback = traceback


class QueueFullError(YattaError):
    """The call met a bound on waiting tasks, or its `queue_timeout_ms`. It never ran."""


class RuntimeClosedError(YattaError):
    """The runtime, or the subsystem, is not running."""


class WorkPausedError(YattaError):
    """`pause_work()` is in force."""


class TaskInterrupted(BaseException):
    """Raised inside a plain handler whose caller has gone. `except Exception` does not catch it."""


class WorkerTraceback(Exception):
    """A traceback from a worker, as text, to be chained under the error that a caller sees."""

    def __str__(self) -> str:
        return f"in the worker\n{self.args[0].rstrip()}"
