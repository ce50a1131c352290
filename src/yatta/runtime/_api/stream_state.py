"""What the readers of an async stream and of a blocking one both do."""

from __future__ import annotations

from yatta._core.model import Task
from yatta._errors import PayloadError
from yatta._wire import values
from yatta._wire.frames import MIN_ITEM_BYTES, STREAM_WINDOW_BYTES
from yatta._wire.values import Packed

_KILL_S = 1.0  # how long after the grace it may take to kill a worker and see it exit


class Credit:
    """A worker sends only a window of items ahead, so it must be told how much has been read."""

    _unreported = 0

    def earn(self, item: Packed) -> int:
        """Count an item as read. Returns the weight to report now, which is mostly 0."""
        weight = self._unreported + max(len(item or b""), MIN_ITEM_BYTES)
        self._unreported = 0 if weight * 2 >= STREAM_WINDOW_BYTES else weight
        return weight - self._unreported


def send_credit(task: Task | None, weight: int) -> None:
    """On the loop. A weight of 0 says that the reader has left.

    That is needed because no interrupt reaches a generator that waits for credit at a `yield`.
    """
    if task is not None and task.worker is not None:
        task.worker.link.credit(task, weight)


def stopping_time_s(task: Task) -> float:
    """How long to wait for the generator's `finally`."""
    return task.route.subsystem.policy.kill_grace_ms / 1000 + _KILL_S


def cannot_load(task: Task | None, error: Exception) -> PayloadError:
    return values.cannot_cross(f"An item of {task and task.route}", "unpickled in the host", error)
