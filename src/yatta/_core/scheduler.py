"""The life of a task: accepted, sent, perhaps taken back, and settled exactly once."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from yatta._core import messages
from yatta._core.interface import Host
from yatta._core.pool import Pool
from yatta._core.stats import Outcome
from yatta._core.task import PREFETCH_S, Task
from yatta._core.timers import Timers
from yatta._core.worker import GONE, Worker
from yatta._errors import QueueFullError

# Tasks that were sent ahead are taken back once they have waited between one and two of these.
REBALANCE_S = 0.006
# What any task costs a worker, beyond the time that it reports. This caps the send-ahead window.
OVERHEAD_S = PREFETCH_S / 256


class Scheduler:
    def __init__(self, host: Host, timers: Timers, max_queue: int) -> None:
        self._host = host
        self._timers = timers
        self._max_queue = max_queue
        self._last_id = 0
        self._deferred = False
        self.pools: list[Pool] = []
        self.active = 0
        self.on_ping: Callable[[Worker, float], None] = lambda *_: None

    def _check_room(self, task: Task) -> None:
        """Raise whatever stands in the way of a call."""
        route = task.route
        if outage := (task.queue.slot or route.subsystem.pool).outage:
            raise messages.outage(route, outage)
        if sum(each.waiting for each in self.pools) >= self._max_queue:
            raise QueueFullError(
                f"{route} was refused: {self._max_queue} tasks are already waiting. "
                "Retry later, add workers or raise max_queue."
            )

    def accept(self, task: Task, now: float) -> None:
        queue = task.queue
        pool = queue.subsystem.pool
        if self.active >= self._max_queue or (queue.slot or pool).outage is not None:
            self._check_room(task)
        self.active += 1
        task.id = self._last_id = self._last_id + 1
        task.dispatched_at = now
        if task.timeout_ms:
            task.deadline = now + task.timeout_ms / 1000
            self._timers.watch(task, self.active)
        else:
            task.deadline = None
        queue.tasks.append(task)
        pool.waiting += 1
        if not queue.has_turn:
            pool.give_turn(queue)
        # An idle worker starts at once. Busy ones get one write for all of this turn's calls.
        if self._deferred:
            pass
        elif pool.idle and now < self._timers.wakes_at:
            self._dispatch(pool, now)
        elif pool.has_capacity or pool.idle:
            self.dispatch_soon()

    def finish(self, worker: Worker, task: Task, began_at: float, run_s: float) -> bool:
        """Free the place of a task that has ended. Says whether a caller still waits for it."""
        del worker.tasks[task.id]
        worker.answered_at = began_at + run_s
        worker.pool.release(task)
        route = task.route
        route.cost_s += (run_s + OVERHEAD_S - route.cost_s) * 0.25
        queued_s = began_at - task.dispatched_at
        route.stats.time(queued_s if queued_s > 0.0 else 0.0, run_s)
        if task.future is None:
            self._timers.clear(task)
            return False
        return True

    def settle(
        self, task: Task, outcome: Outcome, result: Any, error: BaseException | None = None
    ) -> None:
        """The one place where a call ends."""
        future = task.future
        assert future is not None
        task.future = task.payload = None
        task.route.stats.outcomes[outcome] += 1
        if future.done():
            pass  # cancelled
        elif error is None:
            future.set_result(result)
        else:
            future.set_exception(error)
        self.active -= 1
        if not self.active:
            self._timers.forget_deadlines()
            self._host.idle()

    def reject(self, task: Task, outcome: Outcome, error: BaseException | None, now: float) -> None:
        """Settle a task that is queued, or that a worker goes on holding."""
        self.settle(task, outcome, None, error)
        if task.worker is None:
            task.route.stats.time(now - task.dispatched_at)
            task.route.subsystem.pool.drop(task)

    def revoke(self, worker: Worker, now: float) -> None:
        """Queue again whatever the worker has not begun.

        What it then holds, it has begun; unless it is `recalling`, and has yet to say.
        """
        if worker.tasks and (not worker.revoking or worker.state is GONE):
            count = worker.link.revoke()
            if count is None:
                worker.revoking = True
                worker.pool.offer(worker)
            else:
                self.take_back(worker, count, now)

    def take_back(self, worker: Worker, count: int, now: float) -> None:
        for _ in range(count):
            task = worker.tasks.popitem()[1]
            if task.future is None:
                worker.pool.release(task)
            else:
                worker.pool.requeue(task)
        worker.tasks_left += count
        if count and worker.alive:
            self.ping(worker, now)
        if worker.slot.worker is not worker:
            worker.pool.offer_successor(worker)

    def ping(self, worker: Worker, now: float) -> None:
        # One at a time is enough: nothing was sent since a ping that is still unanswered.
        if worker.pinged_at is None:
            worker.pinged_at = now
            worker.pool.offer(worker)
            worker.link.ping()
            self.on_ping(worker, now)

    def dispatch_soon(self) -> None:
        if not self._deferred:
            self._deferred = True
            self._host.defer()

    def dispatch(self, now: float) -> None:
        self._deferred = False
        for pool in self.pools:
            if pool.turns or pool.wanted:
                self._dispatch(pool, now)

    def _dispatch(self, pool: Pool, now: float) -> None:
        if pool.dispatch(now) and pool not in self._timers.alarms:
            self._timers.set(pool, now + REBALANCE_S, partial(self._rebalance, pool))
        if pool.spent:
            self.dispatch_soon()

    def _rebalance(self, pool: Pool, now: float) -> None:
        """Take back the tasks that are stuck behind one that was expected to be quick."""
        for worker in pool.workers:
            if len(worker.tasks) > 1:
                first = next(iter(worker.tasks.values()))
                if now - first.sent_at >= REBALANCE_S + worker.link.lag_s:
                    held = len(worker.tasks)
                    self.revoke(worker, now)
                    if len(worker.tasks) < held or worker.revoking:
                        first.route.cost_s = max(first.route.cost_s, PREFETCH_S)
        if any(len(worker.tasks) > 1 for worker in pool.workers):
            self._timers.set(pool, now + REBALANCE_S, partial(self._rebalance, pool))
