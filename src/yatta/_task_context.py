"""What a handler can ask of Yatta, from inside a worker."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from time import monotonic

from yatta._wire import frames
from yatta._wire.specs import Request


class TaskContext:
    """Where a task is worked on. A one-task worker has one, and a many-task worker one for each."""

    __slots__ = ("request", "send", "skew_s", "worker_id")

    def __init__(
        self,
        worker_id: str,
        send: Callable[[int, bytes, int], None],
        request: Request | None = None,
        skew_s: float = 0.0,
    ) -> None:
        self.worker_id = worker_id
        self.send = send
        self.request = request
        self.skew_s = skew_s  # how far this machine's clock is ahead of the host's


current_context: ContextVar[TaskContext | None] = ContextVar("yatta.desk", default=None)
process_context: TaskContext | None = (
    None  # for the threads that handlers start, which inherit no context
)


def find_context() -> TaskContext | None:
    return current_context.get() or process_context


@dataclass(frozen=True, slots=True)
class TaskInfo:
    graph_id: str
    handler: str
    attempt: int  # from 1
    worker_id: str
    _deadline: float | None

    @property
    def remaining_ms(self) -> int | None:
        """None if there is no deadline. Never 0, which to many functions means no limit."""
        if self._deadline is None:
            return None
        return max(1, int((self._deadline - monotonic()) * 1000))


def current_task() -> TaskInfo:
    """The task that this handler is running."""
    task_context = find_context()
    if task_context is None or (request := task_context.request) is None:
        raise RuntimeError("current_task() works only in a handler that a runtime is running.")
    _, (graph_id, handler, _), _, deadline, attempt, _ = request
    deadline = None if deadline is None else deadline + task_context.skew_s
    return TaskInfo(graph_id, handler, attempt, task_context.worker_id, deadline)


def progress(done: float, total: float | None = None) -> None:
    """Have the caller's `on_progress(done, total)` called. With no such caller, do nothing."""
    task_context = find_context()
    if (
        task_context
        and (request := task_context.request)
        and request[5]
        and request[5].reports_progress
    ):
        numbers = _plain(done), None if total is None else _plain(total)
        task_context.send(frames.PROGRESS, pickle.dumps(numbers), request[0])


def _plain(number: float) -> float:
    if not hasattr(number, "__float__"):
        raise TypeError(f"progress() takes numbers, not {number!r}")
    return int(number) if hasattr(number, "__index__") else float(number)
