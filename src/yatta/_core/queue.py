"""The order in which waiting tasks begin.

Within one queue, the oldest goes first. Queues that compete for the same workers take turns, one
task at a time, so that a flood in one subsystem cannot starve another. `Pool._take` takes them.
"""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from yatta._core.pool import WorkerSlot
    from yatta._core.task import SubsystemState, Task


class TaskQueue:
    """The waiting tasks of one subsystem: those for any worker, or those for one slot alone."""

    __slots__ = ("dropped", "has_turn", "slot", "subsystem", "tasks", "turns")

    def __init__(self, subsystem: SubsystemState, slot: WorkerSlot | None) -> None:
        self.subsystem = subsystem
        self.slot = slot
        self.tasks: deque[Task] = deque()
        self.dropped = 0  # how many of `tasks` are settled, and only wait to be removed
        self.turns: deque[TaskQueue] = (slot or subsystem.pool).turns  # the rotation that it joins
        self.has_turn = False  # whether it is in `turns` now

    def waiting(self) -> list[Task]:
        return [task for task in self.tasks if task.future is not None]

    def note_dropped(self) -> None:
        """One of the tasks was settled where it stood.

        Removing it from the middle would take linear time. So settled tasks stay until they are
        half of the queue, and then all go at once.
        """
        self.dropped += 1
        if self.dropped * 2 > len(self.tasks):
            self.tasks = deque(self.waiting())
            self.dropped = 0
            if self.has_turn and not self.tasks:
                self.has_turn = False
                self.turns.remove(self)
