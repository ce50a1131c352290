"""What a handler can call from inside a worker: `current_task()`, `progress()` and the like."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

from yatta._clock import monotonic
from yatta._wire import frames
from yatta._wire.specs import Request, WorkerInfo


class TaskContext:
    """The request that is being run, and the way to send frames about it to the host.

    A one-task worker has a single context, and changes its `request` for each task. A many-task
    worker makes one for each task. Outside any task, as in a setup hook, `request` is None.
    """

    __slots__ = ("deliver_interrupt", "request", "send", "worker")

    def __init__(
        self,
        worker: WorkerInfo,
        send: Callable[[int, bytes, int], None],
        request: Request | None = None,
    ) -> None:
        self.worker = worker
        self.send = send
        self.request = request
        self.deliver_interrupt: Callable[[], None] | None = None  # see `raise_if_interrupted`


current_context: ContextVar[TaskContext | None] = ContextVar("yatta.task_context", default=None)
# The fallback for threads that a handler starts, which inherit no context variables.
process_context: TaskContext | None = None
is_fork_server = False


def find_context() -> TaskContext | None:
    """The calling code's task context, or None outside a worker."""
    return current_context.get() or process_context


def in_a_handler() -> bool:
    return find_context() is not None


def in_a_helper_process() -> bool:
    """Whether this is a worker or a fork server."""
    return is_fork_server or in_a_handler()


NO_CALLS_FROM_HANDLERS = (
    "A handler cannot call the runtime that runs it: that belongs to the host process. "
    "Call the other function directly, or return to the caller and make the next call from there."
)


@dataclass(frozen=True, slots=True)
class TaskInfo:
    """What `current_task()` tells a handler about the task that it is running."""

    graph_id: str
    handler: str
    attempt: int  # counts from 1
    worker_id: str
    _deadline: float | None
    job_id: str | None = None

    @property
    def remaining_ms(self) -> int | None:
        """The time left until the deadline, or None if there is no deadline.

        It is never 0, because many functions take a timeout of 0 to mean no limit.
        """
        if self._deadline is None:
            return None
        return max(1, int((self._deadline - monotonic()) * 1000))


def current_task() -> TaskInfo:
    """The task that this handler is running."""
    task_context = find_context()
    if task_context is None or (request := task_context.request) is None:
        raise RuntimeError("current_task() works only in a handler that a runtime is running.")
    _, (graph_id, handler, _), _, deadline, attempt, extras = request
    job_id, attempt = (extras and extras.job) or (None, attempt)
    return TaskInfo(graph_id, handler, attempt, task_context.worker.id, deadline, job_id)


def current_worker() -> WorkerInfo:
    """The worker that is running this handler, `setup` or import."""
    if (task_context := find_context()) is None:
        raise RuntimeError(
            "current_worker() works only in a worker: in a handler, in a hook, or as it imports "
            "a subsystem. The host, and a module in `preload`, belong to no worker."
        )
    return task_context.worker


def progress(done: float, total: float | None = None) -> None:
    """Have the caller's `on_progress(done, total)` called. With no such caller, do nothing."""
    task_context = find_context()
    if task_context is None or (request := task_context.request) is None:
        return
    task_id, _, _, _, _, extras = request
    if extras is not None and extras.reports_progress:
        numbers = _builtin_number(done), None if total is None else _builtin_number(total)
        task_context.send(frames.PROGRESS, pickle.dumps(numbers), task_id)
    raise_if_interrupted()


def note_job_wait(*, has_begun: bool) -> None:
    """Tell the host that this task has long been waiting for a job, or has stopped waiting."""
    task_context = find_context()
    if task_context is not None and task_context.request is not None:
        task_context.send(frames.JOB_WAIT, b"1" if has_begun else b"", task_context.request[0])


def _builtin_number(number: float) -> float:
    """Convert any kind of number, such as NumPy's, to a built-in `int` or `float`."""
    if not hasattr(number, "__float__"):
        raise TypeError(f"progress() takes numbers, not {number!r}")
    return int(number) if hasattr(number, "__index__") else float(number)


def raise_if_interrupted() -> None:
    """Raise `TaskInterrupted` if the host has asked this thread's task to stop.

    A signal never raises it inside Yatta's own code. So code of ours that a handler calls often, or
    that waits, calls this at a point where an exception is safe. Outside a task it does nothing.
    """
    task_context = find_context()
    if task_context is not None and task_context.deliver_interrupt is not None:
        task_context.deliver_interrupt()
