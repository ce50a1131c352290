"""The wording of what went wrong: what happened, to whom, and what to try."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from signal import SIGKILL, Signals

from yatta._core.interface import Exit, MemoryExcess
from yatta._core.model import Route, SubsystemState, Task, Worker
from yatta._errors import (
    MemoryLimitError,
    MountError,
    QueueFullError,
    TaskTimeoutError,
    WorkerCrashError,
)

_SIGNALS = {member.value: member for member in Signals}


def describe_exit(worker: Worker, exit: Exit, running: list[Task]) -> str:
    """One sentence for the log, and for the error of each call that the worker was running."""
    if worker.kill and not exit.memory:
        return f"{worker} was killed by Yatta: {worker.kill.reason}."
    if exit.memory:
        how = "was killed by Yatta"
    elif exit.trouble:
        how = exit.trouble
    elif exit.signal is not None:
        name = _SIGNALS[exit.signal].name if exit.signal in _SIGNALS else f"signal {exit.signal}"
        how = f"was killed by {name}"
    elif exit.code is not None:
        how = f"exited with code {exit.code}"
    else:
        how = "died, with an unknown exit status,"
    if running:
        how += f" while running {', '.join(dict.fromkeys(str(task.route) for task in running))}"
    elif worker.mounts.in_progress:
        how += f" while mounting {worker.mounts.in_progress.name}"
    if exit.memory:
        return f"{worker} {how}: {over_hard_limit(exit.memory)}."
    from_outside = exit.signal == SIGKILL and not exit.trouble
    advice = " Yatta did not send the signal; check the memory limit." if from_outside else ""
    return f"{worker} {how.rstrip(',')}.{advice}"


def crash(worker: Worker, exit: Exit, cause: str, task: Task, started: bool) -> WorkerCrashError:
    kind: Callable[..., WorkerCrashError] = (
        partial(MemoryLimitError, **exit.memory._asdict()) if exit.memory else WorkerCrashError
    )
    return kind(
        cause if started else f"{cause} This call to {task.route} had not begun.",
        worker_id=worker.id,
        role=worker.pool.role,
        pid=worker.link.pid,
        exit_code=exit.code,
        signal=None if exit.signal is None else _SIGNALS.get(exit.signal, exit.signal),
        started=started,
        stack=exit.stack,
    )


def timeout(task: Task) -> TaskTimeoutError:
    where = (
        "while running. Raise timeout_ms if it needs longer"
        if task.started
        else "before it began, and will not run. Its workers were busy or starting"
    )
    return TaskTimeoutError(
        f"{task.route} passed its deadline of {task.timeout_ms:g} ms {where}.",
        graph_id=task.route.subsystem.name,
        handler=task.route.handler,
        timeout_ms=task.timeout_ms,
        started=task.started,
    )


def queue_full(route: Route | None, what: str, option: str) -> QueueFullError:
    return QueueFullError(
        f"{route or 'A call'} was refused: {what}. Retry later, add workers or raise {option}."
    )


def overdue(task: Task) -> QueueFullError:
    what = f"it waited {task.queue_timeout_ms:g} ms without beginning, and will not run"
    return queue_full(task.route, what, "queue_timeout_ms")


def over_hard_limit(memory: MemoryExcess) -> str:
    return f"it held {memory.used_mb} MB, and hard_memory_limit_mb is {memory.limit_mb}"


def failed_mount(
    subsystem: SubsystemState, why: str, cause: BaseException | None = None
) -> MountError:
    error = MountError(f"{subsystem.name} could not be mounted: {why}", graph_id=subsystem.name)
    error.__cause__ = cause
    return error


def outage(route: Route, cause: BaseException) -> MountError:
    name = route.subsystem.name
    error = MountError(f"{name} has no worker, and Yatta keeps trying: {cause}", graph_id=name)
    error.__cause__ = cause.__cause__
    return error
