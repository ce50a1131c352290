"""Every deadline and alarm, behind the one timer that the port provides."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from heapq import heapify, heappop, heappush
from math import inf

from yatta._core.port import Port
from yatta._core.task import Task

Action = Callable[[float], None]


class Timers:
    def __init__(self, port: Port) -> None:
        self._port = port
        self.wakes_at = inf
        # A heap. Settled tasks stay in it until `sweep`, so finishing a task costs nothing here.
        self.deadlines: list[tuple[float, int, Task]] = []
        self.alarms: dict[Hashable, tuple[float, Action]] = {}  # few, and one to an owner

    def set(self, owner: Hashable, when: float, action: Action) -> None:
        self.alarms[owner] = when, action
        self.wake_by(when)

    def clear(self, owner: Hashable) -> None:
        self.alarms.pop(owner, None)

    def wake_by(self, when: float) -> None:
        # Waking early is harmless, so the timer is only ever moved forward.
        if when < self.wakes_at:
            self.wakes_at = when
            self._port.wake_at(when)

    def sweep(self) -> None:
        self.deadlines[:] = [entry for entry in self.deadlines if entry[2].future is not None]
        heapify(self.deadlines)

    def expired(self, now: float) -> Iterator[Task]:
        deadlines = self.deadlines
        if not deadlines or deadlines[0][0] > now:
            return  # only an alarm is due, and `sweep` is a cheaper way to drop settled tasks
        while deadlines and (deadlines[0][0] <= now or deadlines[0][2].future is None):
            task = heappop(deadlines)[2]
            if task.future is None:
                continue
            if task.patient and (later := task.postpone(now)) > now:
                heappush(deadlines, (later, task.id, task))
            else:
                yield task

    def ring(self, now: float) -> None:
        """Run the alarms that are due, and set the timer for whatever comes next."""
        for owner, alarm in [item for item in self.alarms.items() if item[1][0] <= now]:
            if self.alarms.get(owner) is alarm:  # an earlier one may have cleared it
                del self.alarms[owner]
                alarm[1](now)
        self.wakes_at = inf
        next_alarm = min((when for when, _ in self.alarms.values()), default=inf)
        self.wake_by(min(next_alarm, self.deadlines[0][0] if self.deadlines else inf))
