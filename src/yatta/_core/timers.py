"""Every deadline and alarm, behind the one timer that the host provides."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterator
from heapq import heapify, heappop, heappush
from math import inf
from typing import NamedTuple

from yatta._core.interface import Environment
from yatta._core.model import Task
from yatta._core.policy import FROM_CALL, FROM_SEND

_MIN_TASKS_BETWEEN_SWEEPS = 1024
_append = deque[Task].append  # to look a method up costs as much as to call it


class Alarm(NamedTuple):
    when: float
    action: Callable[[float], None]  # is given the time


class Timers:
    """Deadlines belong to tasks, and are many. Alarms are few, and each owner has at most one."""

    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        self.wakes_at = inf
        self.alarms: dict[Hashable, Alarm] = {}
        # Most deadlines arrive in the order in which they fall due, and need no heap. A settled
        # task stays here until a sweep, so that finishing a task costs nothing.
        self._in_order: deque[Task] = deque()
        self._latest = -inf  # the last deadline in `_in_order`
        self._heap: list[tuple[float, int, Task]] = []
        self._queue_timeouts: list[tuple[float, int, Task]] = []  # another heap

    def set(self, owner: Hashable, when: float, action: Callable[[float], None]) -> None:
        self.alarms[owner] = Alarm(when, action)
        self._wake_by(when)

    def clear(self, owner: Hashable) -> None:
        self.alarms.pop(owner, None)

    def watch(self, task: Task, deadline: float) -> None:
        """Give the task a deadline, at which `expired` yields it."""
        task.deadline = task.watched_until = deadline
        if deadline >= self._latest:
            self._latest = deadline
            _append(self._in_order, task)
        else:
            heappush(self._heap, (deadline, task.id, task))
        if deadline < self.wakes_at:
            self._wake_by(deadline)

    def watch_wait(self, task: Task) -> None:
        """Have `overdue` yield the task when its `queue_timeout_ms` has passed."""
        when = task.accepted_at + task.queue_timeout_ms / 1000
        heappush(self._queue_timeouts, (when, task.id, task))
        self._wake_by(when)

    def sweep(self, active: int) -> None:
        """Remove the settled tasks, once they far outnumber the active ones. The cost is flat."""
        watched = len(self._in_order) + len(self._heap) + len(self._queue_timeouts)
        if watched > 4 * active + _MIN_TASKS_BETWEEN_SWEEPS:
            in_order, self._in_order = self._in_order, deque()
            for task in in_order:
                if task.future is not None:  # a settled task has none
                    _append(self._in_order, task)
            for heap in (self._heap, self._queue_timeouts):
                heap[:] = [(at, n, task) for at, n, task in heap if not task.is_settled]
                heapify(heap)

    def overdue(self, now: float) -> Iterator[Task]:
        return _pop_due(self._queue_timeouts, now)

    def forget_deadlines(self) -> None:
        """Every task has been settled."""
        self._in_order.clear()
        self._heap.clear()
        self._queue_timeouts.clear()
        self._latest = -inf

    def expired(self, now: float) -> Iterator[Task]:
        if self._next_deadline() > now:
            return  # only an alarm is due, and settled tasks are cheaper to remove in a sweep
        for task in self._due(now):
            if task.timing is not FROM_CALL:
                task.deadline = _true_deadline(task, now)
            if task.deadline > now:
                self.watch(task, task.deadline)
            elif task.deadline:
                yield task

    def run_alarms(self, now: float) -> None:
        """Run the alarms that are due, and set the timer for whatever comes next."""
        due = [(owner, alarm) for owner, alarm in self.alarms.items() if alarm.when <= now]
        for owner, alarm in due:
            if self.alarms.get(owner) is alarm:  # an earlier one may have cleared it
                del self.alarms[owner]
                alarm.action(now)
        self.wakes_at = inf
        next_alarm = min((alarm.when for alarm in self.alarms.values()), default=inf)
        self._wake_by(min(next_alarm, self._next_deadline()))

    def _due(self, now: float) -> Iterator[Task]:
        in_order, heap = self._in_order, self._heap
        while in_order and (in_order[0].is_settled or in_order[0].watched_until <= now):
            if not (task := in_order.popleft()).is_settled:
                yield task
        yield from _pop_due(heap, now)

    def _wake_by(self, when: float) -> None:
        # The timer is only ever made earlier. Waking too soon is harmless, and far cheaper than
        # resetting the timer whenever a task ends.
        if when < self.wakes_at:
            self.wakes_at = when
            self._environment.wake_at(when)

    def _next_deadline(self) -> float:
        heaps = self._heap, self._queue_timeouts
        soonest = min((when for heap in heaps for when, _, _ in heap[:1]), default=inf)
        return min(soonest, self._in_order[0].watched_until if self._in_order else inf)


def _pop_due(heap: list[tuple[float, int, Task]], now: float) -> Iterator[Task]:
    while heap and (heap[0][0] <= now or heap[0][2].is_settled):
        if not (task := heappop(heap)[2]).is_settled:
            yield task


def _true_deadline(task: Task, now: float) -> float:
    """The true deadline of a task that is not timed from its call, when an old one is due."""
    if task.started:
        return task.deadline
    if task.timing is FROM_SEND:
        return 0.0  # it was revoked, and gets a new one when it is sent again
    # A task ahead of it may run to its deadline and then use its grace. Only a longer gap than
    # that, with a margin, shows that other work is holding the series up.
    timeout_s = task.timeout_ms / 1000
    grace_s = task.route.subsystem.policy.kill_grace_ms / 1000
    return min(now + timeout_s, task.route.sent_at + 2 * timeout_s + grace_s)
