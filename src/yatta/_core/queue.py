"""The order in which waiting tasks begin.

- A queue of higher priority goes first. Queues of equal priority take turns, one task at a time, so
  that a flood in one subsystem cannot starve another.
- Within a queue, the oldest goes first.
- While a subsystem is overloaded, a task that has used half of its deadline is *stale*, and is
  passed over. Otherwise each task would begin just before its deadline, and none would finish.
- Tasks with equal keys keep their order, whatever their priorities.
"""

from __future__ import annotations

from collections import deque
from typing import Generic, Protocol, TypeVar

from yatta._core.states import QUEUED, SETTLED, TaskState

_MIN_KEYS_BETWEEN_SWEEPS = 1024


class Ranked(Protocol):
    priority: int


class Owner(Ranked, Protocol):
    @property
    def order(self) -> object: ...


class Queued(Protocol):
    """What a queue needs to know of a task."""

    id: int
    key: int
    accepted_at: float
    state: TaskState

    @property
    def queue(self) -> Owner: ...
    def is_stale(self, now: float) -> bool: ...


T = TypeVar("T", bound=Queued)
Q = TypeVar("Q", bound=Ranked)


class RoundRobin(deque[Q]):
    """The queues that compete for the same workers, in the order in which they are served."""

    def join(self, queue: Q) -> None:
        """Put a queue behind all those of its priority or higher."""
        place = len(self)
        while place and self[place - 1].priority < queue.priority:
            place -= 1
        self.insert(place, queue)

    def outranks(self, other: RoundRobin[Q]) -> bool:
        """Whether both have a task, and this one's has the higher priority."""
        return bool(self and other) and self[0].priority > other[0].priority


class OrderedQueue(Generic[T]):
    """Waiting tasks of one priority.

    Removing a task from the middle would take linear time. So one that has ended, or has moved to
    another queue, stays where it is until it reaches the head or such tasks are half of the queue.
    """

    __slots__ = ("dropped", "stale", "tasks")

    def __init__(self) -> None:
        self.tasks: deque[T] = deque()
        self.stale: deque[T] = deque()  # those that were passed over, oldest first
        self.dropped = 0  # how many of all these only wait to be removed

    def count(self) -> int:
        return len(self.tasks) + len(self.stale) - self.dropped

    def waiting(self) -> list[T]:
        return [task for task in (*self.stale, *self.tasks) if self._holds(task)]

    def oldest_accepted_at(self) -> float | None:
        """Any thread."""
        heads = (next(filter(self._holds, each.copy()), None) for each in (self.stale, self.tasks))
        return min((each.accepted_at for each in heads if each), default=None)

    def head(self, now: float, is_overloaded: bool) -> T | None:
        """Bring the task that should begin next to the head of `tasks`, and return it."""
        tasks, stale = self.tasks, self.stale
        if stale and not is_overloaded:
            tasks.extendleft(reversed(stale))
            stale.clear()
        while tasks:
            if not self._holds(tasks[0]):
                self.dropped -= 1
                tasks.popleft()
            elif is_overloaded and tasks[0].is_stale(now):
                stale.append(tasks.popleft())
            else:
                return tasks[0]
        while stale:  # nothing fresher waits, and the newest of these has the best chance
            if self._holds(task := stale.pop()):
                tasks.append(task)
                return task
            self.dropped -= 1
        return None

    def note_dropped(self) -> None:
        """One of its tasks has ended, or has moved to another queue."""
        self.dropped += 1
        if self.dropped * 2 > len(self.tasks) + len(self.stale):
            for each in (self.tasks, self.stale):
                kept = list(filter(self._holds, each))
                each.clear()
                each.extend(kept)
            self.dropped = 0

    def _holds(self, task: T) -> bool:
        return task.state is QUEUED and task.queue.order is self


class KeyOrder(Generic[T]):
    """The active tasks of each key, oldest first. A subsystem needs it only to mix priorities."""

    def __init__(self, tasks: list[T]) -> None:
        self._by_key: dict[int, list[T]] = {}
        self._index(sorted(tasks, key=lambda task: task.id))

    def add(self, task: T) -> list[T]:
        """Add a task, and return the earlier ones that it would overtake, oldest first."""
        self._until_sweep -= 1
        if not self._until_sweep:
            self._index([each for line in self._by_key.values() for each in line])
        line = self._by_key.setdefault(task.key, [])
        # The caller raises those to this task's priority, so priorities never rise along a line.
        start = len(line)
        while start and line[start - 1].queue.priority < task.queue.priority:
            start -= 1
        line[start:] = overtaken = [each for each in line[start:] if each.state not in SETTLED]
        line.append(task)
        return overtaken

    def _index(self, tasks: list[T]) -> None:
        active = [task for task in tasks if task.state not in SETTLED]
        self._until_sweep = 2 * len(active) + _MIN_KEYS_BETWEEN_SWEEPS
        self._by_key = {}
        for task in active:
            self._by_key.setdefault(task.key, []).append(task)
