"""The life of a task: accepted, sent, perhaps revoked, and settled exactly once."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial

from yatta._core import messages
from yatta._core.admission import Admission
from yatta._core.batches import Batch
from yatta._core.dispatch import outranked_workers, share_out
from yatta._core.interface import Environment
from yatta._core.model import Pool, Route, Task, TaskQueue, Worker
from yatta._core.policy import FROM_SEND, PREFETCH_S
from yatta._core.queue import KeyOrder
from yatta._core.states import ENDED, GONE, QUEUED, RELEASE, REQUEUE, SETTLE, UNWANTED
from yatta._core.stats import Outcome
from yatta._core.timers import Timers
from yatta._errors import QueueFullError

# A prefetched task is revoked, and given to another worker, after between one and two of these.
REBALANCE_S = 0.006
# What any task costs a worker beyond the run time that it reports. It caps prefetching at 256.
OVERHEAD_S = PREFETCH_S / 256

_append = deque[Task].append  # to look a method up costs as much as to call it


class Scheduler:
    def __init__(
        self, environment: Environment, timers: Timers, pools: list[Pool], admission: Admission
    ) -> None:
        self._environment = environment
        self._timers = timers
        self._pools = pools
        self._admission = admission
        self._last_id = 0
        self._deferred = False  # a dispatch has been asked for, and is still to come
        self.active = 0  # tasks that have been accepted and not settled
        self.on_ping: Callable[[Worker, float], None] = lambda *_: None

    def accept(self, task: Task, now: float) -> None:
        """Queue a task that `make_room` has found room for, unless no worker can be started."""
        queue = task.queue
        subsystem = queue.subsystem
        pool = subsystem.pool
        if (outage := queue.slot.outage if queue.slot else pool.outage) is not None:
            raise messages.outage(task.route, outage)
        if task.size_bytes:
            pool.waiting_bytes += task.size_bytes
        self.active += 1
        task.id = self._last_id = self._last_id + 1
        task.accepted_at = now
        if task.timeout_ms and task.timing is not FROM_SEND:
            self._timers.watch(task, now + float(task.timeout_ms) / 1000)
        else:
            task.deadline = 0.0
        if task.queue_timeout_ms:
            self._timers.watch_wait(task)
        if pool.has_priorities and queue.slot is not None:
            _keep_key_order(task)
        _append(queue.tasks, task)
        subsystem.waiting += 1
        pool.waiting += 1
        if not queue.has_turn:
            pool.give_turn(queue)
        # An idle worker gets the task at once. Busy ones get all the calls that are made in this
        # turn of the loop in one write, which is much cheaper than a write for each. So do batches.
        if self._deferred:
            pass
        elif pool.idle and now < self._timers.wakes_at and task.route.batching is None:
            self._dispatch(pool, now)
        else:
            self.dispatch_soon()

    def finish(self, worker: Worker, task: Task, began_at: float, run_s: float) -> bool:
        """Note that a worker has ended a task. Says whether a caller still waits for it."""
        del worker.tasks[task.id]
        worker.answered_at = began_at + run_s
        task.state, task.worker = RELEASE[task.state], None
        route = task.route
        worker.pool.add_capacity(route.subsystem, 1)
        route.cost_s += (run_s + OVERHEAD_S - route.cost_s) * 0.25
        queued_s = began_at - task.accepted_at
        route.stats.time(queued_s if queued_s > 0.0 else 0.0, run_s)
        if task.state is ENDED:
            self._timers.clear(task)  # it has stopped, so its worker need not be killed
            worker.stopping.task_ended_at = worker.answered_at
            return False
        return True

    def finish_batch(
        self, worker: Worker, batch: Batch, began_at: float, run_s: float, has_failed: bool
    ) -> list[Task]:
        """Like `finish`. Returns the members that are to be settled, and not to run again."""
        del worker.tasks[batch.id]
        worker.answered_at = began_at + run_s
        if batch.state is UNWANTED:
            self._timers.clear(batch)
            worker.stopping.task_ended_at = worker.answered_at
        return self.end_run(worker, batch, batch.split() if has_failed else [], began_at, run_s)

    def end_run(
        self, worker: Worker, task: Task, again: list[Task], began_at: float, run_s: float
    ) -> list[Task]:
        """Count a run, and requeue the calls in `again`. Returns the others that still wait."""
        stats, requeued = task.route.stats, set(again)
        if isinstance(task, Batch):
            stats.batch_sizes[len(task.members)] += 1
        ended = [call for call in task.calls() if call not in requeued]
        for call in ended:
            stats.time(max(began_at - call.accepted_at, 0.0), run_s)
        _requeue(task, again)
        return [call for call in ended if not call.is_settled]

    def hold(self, task: Task, on_ended_early: Callable[[], object]) -> None:
        """Keep track of a RETURNED task whose outcome is slow to load, until `stop_holding`."""
        task.route.subsystem.loading[task] = on_ended_early

    def stop_holding(self, task: Task) -> None:
        task.route.subsystem.loading.pop(task, None)

    def settle(
        self, task: Task, outcome: Outcome, result: object, error: BaseException | None = None
    ) -> None:
        """The one place where a call ends."""
        future = task.future
        assert future is not None
        task.state = SETTLE[task.state]
        task.future = task.payload = None
        task.route.stats.count(outcome)
        if future.done():
            pass  # its caller cancelled it
        elif error is None:
            future.set_result(result)
        else:
            if outcome == "error":
                task.route.stats.note_error(error)
            future.set_exception(error)
        self.active -= 1
        if not self.active:
            self._on_idle()

    def reject(self, task: Task, outcome: Outcome, error: BaseException | None, now: float) -> None:
        """Settle a task that is queued or loading, or that a worker goes on holding."""
        was_queued = task.state is QUEUED
        self.settle(
            task, "expired" if was_queued and outcome == "timeout" else outcome, None, error
        )
        if on_ended_early := task.route.subsystem.loading.pop(task, None):
            on_ended_early()
        elif was_queued:
            task.route.stats.queued.add(now - task.accepted_at)
            _count_waiting(task, -1)
            task.queue.note_dropped()
            if task.route.batching is not None:  # its queue may have been lingering for its sake
                task.route.subsystem.pool.give_turn(task.queue)

    def reject_overdue(self, now: float) -> None:
        """Fail the tasks that have not begun within their `queue_timeout_ms`."""
        for task in self._timers.overdue(now):
            if task.worker is not None:
                self.revoke(task.worker, now)  # `take_back` rejects it, if it had not begun
            elif task.is_overdue(now):
                self.reject(task, "full", messages.overdue(task), now)

    def revoke(self, worker: Worker, now: float) -> None:
        """Put back in the queue whatever the worker has not begun.

        Afterwards it has begun all that it still holds, unless it is still `revoking`.
        """
        if worker.tasks and (worker.revoking is None or worker.state is GONE):
            count = worker.link.revoke()
            if count is None:
                worker.revoking = []
                worker.pool.offer(worker)
            else:
                self.take_back(worker, count, now)

    def take_back(self, worker: Worker, count: int, now: float) -> None:
        """Requeue the last `count` tasks that the worker was sent, which it will never begin."""
        for _ in range(min(count, len(worker.tasks))):  # the worker's word is not trusted
            task = worker.give_back()
            waiting = [call for call in task.calls() if not call.is_settled]
            _requeue(task, waiting)
            for call in waiting:
                if call.is_overdue(now):
                    self.reject(call, "full", messages.overdue(call), now)
        if count and worker.alive:
            self.ping(worker, now)
        worker.pool.offer_successor(worker)

    def ping(self, worker: Worker, now: float) -> None:
        """Send the worker no task until it has read all that it has been sent so far."""
        # An unanswered ping serves as well as a new one, because no task has been sent since.
        if worker.pinged_at is None:
            worker.pinged_at = now
            worker.pool.offer(worker)
            worker.link.ping()
            self.on_ping(worker, now)

    def dispatch_soon(self) -> None:
        """Hold tasks back until the end of this turn of the loop, and then send them together."""
        if not self._deferred:
            self._deferred = True
            self._environment.defer()

    def make_room(self, route: Route, size_bytes: int, now: float) -> None:
        """Raise if a call would not fit, even without the tasks that wait only for `dispatch`."""
        try:
            self._admission.check_room(route, size_bytes)
        except QueueFullError:
            pool = route.subsystem.pool
            if not ((pool.idle or pool.has_capacity) and now < self._timers.wakes_at):
                raise
        else:
            return
        self._dispatch(pool, now)
        self._admission.check_room(route, size_bytes)

    def dispatch(self, now: float) -> None:
        self._deferred = False
        if self.active:
            for pool in self._pools:
                if pool.turns or pool.slots_with_tasks or pool.isolated:
                    self._dispatch(pool, now)
            self._timers.sweep(self.active)

    def _on_idle(self) -> None:
        self._timers.forget_deadlines()
        self._environment.idle()

    def _dispatch(self, pool: Pool, now: float) -> None:
        if pool.has_priorities:
            for worker in outranked_workers(pool):
                self.revoke(worker, now)
        if share_out(pool, now, self._prepare) and pool not in self._timers.alarms:
            self._timers.set(pool, now + REBALANCE_S, partial(self._rebalance, pool))
        if pool.used_up:
            self.dispatch_soon()  # `Core.dispatch` retires them
        while pool.lingering:
            queue, due_at = pool.lingering.pop()
            self._timers.set(queue, due_at, partial(_end_linger, queue))

    def _prepare(self, task: Task, now: float) -> bool:
        """Start the deadline of a task that is timed from now, as it is about to be sent."""
        if task.timing is FROM_SEND and task.future and not task.future.may_begin():
            self.reject(task, "cancelled", None, now)
            return False
        task.route.sent_at = now
        if task.timeout_ms and task.attempt == 1:
            if not task.deadline:
                self._timers.watch(task, now + float(task.timeout_ms) / 1000)
            else:
                task.deadline = now + float(task.timeout_ms) / 1000
        return True

    def _rebalance(self, pool: Pool, now: float) -> None:
        """Revoke the tasks that are stuck behind one that was expected to be quick."""
        for worker in pool.workers:
            if len(worker.tasks) > 1:
                first = next(iter(worker.tasks.values()))
                if now - first.sent_at >= REBALANCE_S + worker.link.lag_s:
                    held = len(worker.tasks)
                    self.revoke(worker, now)
                    if len(worker.tasks) < held or worker.revoking is not None:
                        first.route.cost_s = max(first.route.cost_s, PREFETCH_S)
        if any(len(worker.tasks) > 1 for worker in pool.workers):
            self._timers.set(pool, now + REBALANCE_S, partial(self._rebalance, pool))


def _requeue(task: Task, calls: list[Task]) -> None:
    """Release a task that has left `worker.tasks`, and put these of its calls back in front."""
    subsystem = task.route.subsystem
    task.release()
    for call in reversed(calls):
        call.state = REQUEUE[call.state]
        call.queue.tasks.appendleft(call)
        _count_waiting(call, +1)
    subsystem.pool.add_capacity(subsystem, 1)
    for call in calls:
        subsystem.pool.give_turn(call.queue)


def _count_waiting(task: Task, sign: int) -> None:
    subsystem = task.route.subsystem
    subsystem.waiting += sign
    subsystem.pool.waiting += sign
    subsystem.pool.waiting_bytes += sign * task.size_bytes


def _keep_key_order(task: Task) -> None:
    """Before a task for one slot is queued, raise earlier ones of its key to its priority."""
    queue, subsystem = task.queue, task.route.subsystem
    if subsystem.key_order is None:
        subsystem.key_order = KeyOrder([t for t in subsystem.tasks() if t.queue.slot])
    for earlier in subsystem.key_order.add(task):
        old_queue, earlier.queue = earlier.queue, queue
        if earlier.state is QUEUED:
            queue.tasks.append(earlier)
            old_queue.note_dropped()


def _end_linger(queue: TaskQueue, now: float) -> None:
    queue.subsystem.pool.give_turn(queue)
