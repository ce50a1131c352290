"""Every deadline and alarm, behind the one timer that the port provides."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterator
from heapq import heapify, heappop, heappush
from math import inf

from yatta._core.interface import Host
from yatta._core.task import Task

Action = Callable[[float], None]

_LEAST_SWEEP = 1024


class Timers:
    def __init__(self, host: Host) -> None:
        self._host = host
        self.wakes_at = inf
        # Most deadlines come in order, and need no heap. Settled tasks stay until a sweep, so
        # finishing a task costs nothing here.
        self._in_order: deque[Task] = deque()
        self._latest = -inf
        self._heap: list[tuple[float, int, Task]] = []
        self._until_sweep = _LEAST_SWEEP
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
            self._host.wake_at(when)

    def watch(self, task: Task, active: int) -> None:
        deadline = task.deadline
        assert deadline is not None
        if deadline >= self._latest and not task.deadline_from_send:
            self._latest = deadline
            self._in_order.append(task)
        else:
            heappush(self._heap, (deadline, task.id, task))
        if deadline < self.wakes_at:
            self.wake_by(deadline)
        self._until_sweep -= 1
        if not self._until_sweep:
            self._sweep(active)

    def forget_deadlines(self) -> None:
        self._in_order.clear()
        self._heap.clear()
        self._latest = -inf

    def _sweep(self, active: int) -> None:
        self._until_sweep = 2 * active + _LEAST_SWEEP
        if len(self._in_order) + len(self._heap) > 2 * active:
            self._in_order = deque(task for task in self._in_order if task.future is not None)
            self._heap[:] = [entry for entry in self._heap if entry[2].future is not None]
            heapify(self._heap)

    def _next_deadline(self) -> float:
        in_order, heap = self._in_order, self._heap
        return min((in_order and in_order[0].deadline) or inf, heap[0][0] if heap else inf)

    def expired(self, now: float) -> Iterator[Task]:
        if self._next_deadline() > now:
            return  # only an alarm is due, and a sweep is a cheaper way to drop settled tasks
        in_order, heap = self._in_order, self._heap
        while in_order and (in_order[0].future is None or (in_order[0].deadline or 0.0) <= now):
            if (task := in_order.popleft()).future is not None:
                yield task
        while heap and (heap[0][0] <= now or heap[0][2].future is None):
            task = heappop(heap)[2]
            if task.future is None:
                continue
            if task.deadline_from_send and (later := task.postpone(now)) > now:
                heappush(heap, (later, task.id, task))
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
        self.wake_by(min(next_alarm, self._next_deadline()))
