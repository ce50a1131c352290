"""What a handler can ask of Yatta, from inside a worker."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from time import monotonic

from yatta._wire import frames
from yatta._wire.specs import Order


class Desk:
    """Where a task is worked on. A one-task worker has one, and a many-task worker one for each."""

    __slots__ = ("order", "send", "skew_s", "worker_id")

    def __init__(
        self,
        worker_id: str,
        send: Callable[[int, bytes, int], None],
        order: Order | None = None,
        skew_s: float = 0.0,
    ) -> None:
        self.worker_id = worker_id
        self.send = send
        self.order = order
        self.skew_s = skew_s  # how far this machine's clock is ahead of the host's


current_desk: ContextVar[Desk | None] = ContextVar("yatta.desk", default=None)
process_desk: Desk | None = None  # for the threads that handlers start, which inherit no context


def find_desk() -> Desk | None:
    return current_desk.get() or process_desk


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
    desk = find_desk()
    if desk is None or (order := desk.order) is None:
        raise RuntimeError("current_task() works only in a handler that a runtime is running.")
    _, (graph_id, handler, _), _, deadline, attempt, _ = order
    deadline = None if deadline is None else deadline + desk.skew_s
    return TaskInfo(graph_id, handler, attempt, desk.worker_id, deadline)


def progress(done: float, total: float | None = None) -> None:
    """Have the caller's `on_progress(done, total)` called. With no such caller, do nothing."""
    desk = find_desk()
    if desk and (order := desk.order) and order[5] and order[5].reports_progress:
        numbers = _plain(done), None if total is None else _plain(total)
        desk.send(frames.PROGRESS, pickle.dumps(numbers), order[0])


def _plain(number: float) -> float:
    if not hasattr(number, "__float__"):
        raise TypeError(f"progress() takes numbers, not {number!r}")
    return int(number) if hasattr(number, "__index__") else float(number)
