"""The life of a task: accepted, sent, perhaps taken back, and settled exactly once."""

from __future__ import annotations

from functools import partial
from heapq import heappush
from typing import Any

from yatta._core import reports
from yatta._core.pool import Pool
from yatta._core.port import Port
from yatta._core.task import SEND_AHEAD_S, Route, Task
from yatta._core.timers import Timers
from yatta._core.worker import Worker
from yatta._errors import QueueFullError

# Tasks that were sent ahead are taken back once they have waited between one and two of these.
PATROL_S = 0.006
# What any task costs a worker, beyond the time that it reports. This caps the send-ahead window.
OVERHEAD_S = SEND_AHEAD_S / 256


class Scheduler:
    def __init__(self, port: Port, timers: Timers, max_queue: int) -> None:
        self._port = port
        self._timers = timers
        self._max_queue = max_queue
        self._last_id = 0
        self._deferred = False
        self.pools: list[Pool] = []
        self.active = 0

    def check_room(self, route: Route) -> None:
        """Raise whatever stands in the way of a call."""
        pool = route.subsystem.pool
        if pool.outage is not None:
            raise reports.outage(route, pool.outage)
        if sum(each.waiting for each in self.pools) >= self._max_queue:
            raise QueueFullError(
                f"{route} was refused: {self._max_queue} tasks are already waiting. "
                "Retry later, add workers or raise max_queue."
            )

    def accept(self, task: Task, now: float) -> None:
        subsystem = task.route.subsystem
        pool = subsystem.pool
        if self.active >= self._max_queue or pool.outage is not None:
            self.check_room(task.route)
        self.active += 1
        task.id = self._last_id = self._last_id + 1
        task.dispatched_at = now
        if task.timeout_ms:
            timers = self._timers
            task.deadline = deadline = now + task.timeout_ms / 1000
            heappush(timers.deadlines, (deadline, task.id, task))
            if deadline < timers.wakes_at:
                timers.wake_by(deadline)
            if len(timers.deadlines) > 2 * self.active + 1024:
                timers.sweep()
        else:
            task.deadline = None
        subsystem.queue.append(task)
        pool.waiting += 1
        if not subsystem.has_turn:
            pool.give_turn(subsystem)
        # An idle worker starts at once. Busy ones get one write for all of this turn's calls.
        if pool.idle and now < self._timers.wakes_at:
            self._dispatch(pool, now)
        elif not self._deferred and (pool.roomy or pool.idle):
            self.dispatch_soon()

    def finish(self, worker: Worker, task_id: int, run_s: float) -> Task | None:
        """Free the place of a task that has ended. Returns it if a caller still waits for it."""
        task = worker.tasks.pop(task_id)
        worker.answered += 1
        worker.pool.release(task)
        route = task.route
        route.cost_s += (run_s + OVERHEAD_S - route.cost_s) * 0.25
        if task.future is None:
            self._timers.clear(task)
            return None
        return task

    def settle(self, task: Task, result: Any, error: BaseException | None = None) -> None:
        """The one place where a call ends."""
        future = task.future
        assert future is not None
        task.future = task.payload = None
        if future.done():
            pass  # cancelled
        elif error is None:
            future.set_result(result)
        else:
            future.set_exception(error)
        self.active -= 1
        if not self.active:
            self._timers.deadlines.clear()
            self._port.idle()

    def reject(self, task: Task, error: BaseException | None) -> None:
        """Settle a task that is queued, or that a worker goes on holding."""
        self.settle(task, None, error)
        if task.worker is None:
            task.route.subsystem.pool.drop(task)

    def recall(self, worker: Worker, now: float) -> int:
        """Queue again whatever the worker has not begun. What it then holds, it has begun."""
        count = worker.link.recall() if worker.tasks else 0
        for _ in range(count):
            worker.pool.requeue(worker.tasks.popitem()[1])
        worker.allowance += count
        if count and worker.alive:
            self.ping(worker, now)
        return count

    def ping(self, worker: Worker, now: float) -> None:
        # One at a time is enough: nothing was sent since a ping that is still unanswered.
        if worker.pinged_at is None:
            worker.pinged_at = now
            worker.pool.offer(worker)
            worker.link.ping()

    def dispatch_soon(self) -> None:
        if not self._deferred:
            self._deferred = True
            self._port.defer()

    def dispatch(self, now: float) -> None:
        self._deferred = False
        for pool in self.pools:
            if pool.turns:
                self._dispatch(pool, now)

    def _dispatch(self, pool: Pool, now: float) -> None:
        if pool.dispatch(now) and pool not in self._timers.alarms:
            self._timers.set(pool, now + PATROL_S, partial(self._patrol, pool))
        if pool.spent:
            self.dispatch_soon()

    def _patrol(self, pool: Pool, now: float) -> None:
        """Take back the tasks that are stuck behind one that was expected to be quick."""
        for worker in pool.workers:
            if len(worker.tasks) > 1:
                first = next(iter(worker.tasks.values()))
                if now - first.sent_at >= PATROL_S and self.recall(worker, now):
                    first.route.cost_s = max(first.route.cost_s, SEND_AHEAD_S)
        if any(len(worker.tasks) > 1 for worker in pool.workers):
            self._timers.set(pool, now + PATROL_S, partial(self._patrol, pool))
