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
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from yatta._core.pool import WorkerSlot
    from yatta._core.task import Batching, SubsystemState, Task

_MIN_KEYS_BETWEEN_SWEEPS = 1024


class TaskQueue:
    """The waiting tasks of one subsystem and one priority: for any worker, or for one slot alone.

    Removing a task from the middle would take linear time. So one that has ended, or has moved to
    another queue, stays where it is until it reaches the head or such tasks are half of the queue.
    """

    __slots__ = (
        "batching", "dropped", "has_turn", "max_company", "priority", "slot", "stale", "subsystem",
        "tasks", "turns",
    )  # fmt: skip

    def __init__(
        self,
        subsystem: SubsystemState,
        slot: WorkerSlot | None,
        priority: int,
        batching: Batching | None,
        max_company: int | None,
    ) -> None:
        self.subsystem = subsystem
        self.slot = slot
        self.priority = priority
        self.batching = batching  # if it is for the calls of one batched handler alone
        self.max_company = max_company  # for crash suspects: the most calls that may share a worker
        self.tasks: deque[Task] = deque()
        self.stale: deque[Task] = deque()  # those that were passed over, oldest first
        self.dropped = 0  # how many of all these only wait to be removed
        self.turns: Turns = (slot or subsystem.pool).turns  # the rotation that it joins
        if max_company and subsystem.pool.multitask:
            self.turns = subsystem.pool.isolated.setdefault((max_company, batching), Turns())
        self.has_turn = False  # whether it is in `turns` now

    def count(self) -> int:
        return len(self.tasks) + len(self.stale) - self.dropped

    def waiting(self) -> list[Task]:
        return [task for task in (*self.stale, *self.tasks) if self._holds(task)]

    def oldest_accepted_at(self) -> float | None:
        """Any thread."""
        heads = (next(filter(self._holds, each.copy()), None) for each in (self.stale, self.tasks))
        return min((each.accepted_at for each in heads if each), default=None)

    def oldest_id(self) -> int:
        return self.tasks[0].id if self.tasks else 0

    def head(self, now: float) -> Task | None:
        """Bring the task that should begin next to the head of `tasks`, and return it."""
        tasks, stale = self.tasks, self.stale
        is_overloaded = self.slot is None and now < self.subsystem.overloaded_until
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
            self.tasks = deque(filter(self._holds, self.tasks))
            self.stale = deque(filter(self._holds, self.stale))
            self.dropped = 0
            self.leave_turns_if_empty()

    def leave_turns_if_empty(self) -> None:
        if self.has_turn and not (self.tasks or self.stale):
            self.has_turn = False
            self.turns.remove(self)

    def _holds(self, task: Task) -> bool:
        return task.future is not None and task.queue is self


class Turns(deque[TaskQueue]):
    """The queues that compete for the same workers, in the order in which they are served."""

    def join(self, queue: TaskQueue) -> None:
        """Put a queue behind all those of its priority or higher."""
        place = len(self)
        while place and self[place - 1].priority < queue.priority:
            place -= 1
        self.insert(place, queue)

    def outranks(self, other: Turns) -> bool:
        """Whether both have a task, and this one's has the higher priority."""
        return bool(self and other) and self[0].priority > other[0].priority


class KeyOrder:
    """The active tasks of each key, oldest first. A subsystem needs it only to mix priorities."""

    def __init__(self, tasks: list[Task]) -> None:
        self._by_key: dict[int, list[Task]] = {}
        self._index(sorted(tasks, key=lambda task: task.id))

    def add(self, task: Task) -> list[Task]:
        """Add a task, and return the earlier ones that it would overtake, oldest first."""
        self._until_sweep -= 1
        if not self._until_sweep:
            self._index([each for line in self._by_key.values() for each in line])
        line = self._by_key.setdefault(task.key, [])
        # The caller raises those to this task's priority, so priorities never rise along a line.
        start = len(line)
        while start and line[start - 1].queue.priority < task.queue.priority:
            start -= 1
        line[start:] = overtaken = [each for each in line[start:] if each.future is not None]
        line.append(task)
        return overtaken

    def _index(self, tasks: list[Task]) -> None:
        active = [task for task in tasks if task.future is not None and task.queue.slot is not None]
        self._until_sweep = 2 * len(active) + _MIN_KEYS_BETWEEN_SWEEPS
        self._by_key = {}
        for task in active:
            self._by_key.setdefault(task.key, []).append(task)
