"""Stops the work of a call that has ended early, by deadline, cancellation or shutdown."""

from __future__ import annotations

from functools import partial

from yatta._core.scheduler import Scheduler
from yatta._core.supervisor import WorkerSupervisor
from yatta._core.task import PREFETCH_S, Task
from yatta._core.timers import Timers
from yatta._core.worker import RETIRING, STARTING, Worker

STACK_DUMP_S = 0.02  # for a worker to write its stack, before it is killed
INTERRUPT_AGAIN_S = 0.1
LEAST_PATIENCE_S = 0.1  # a loop that is silent for less than this is busy, not blocked
LEAST_SILENCE_S = 2.0  # of a worker that has no task and no mount to be busy with


class TaskStopper:
    def __init__(
        self,
        timers: Timers,
        scheduler: Scheduler,
        supervisor: WorkerSupervisor,
        drain_timeout_s: float,
    ) -> None:
        self._timers = timers
        self._scheduler = scheduler
        self._supervisor = supervisor
        self._drain_timeout_s = drain_timeout_s
        scheduler.on_ping = self._await_pong

    def stop(self, worker: Worker, task: Task, now: float) -> None:
        """Apply `on_timeout` to a task that was settled, and that a recall left on its worker."""
        policy = task.route.subsystem.policy
        if not worker.alive:
            return
        if worker.revoking:
            worker.unstopped.append(task)
            return
        if not worker.multitask:
            if task is not next(reversed(worker.tasks.values())):
                return  # a later task has begun, so this one's reply is on its way
            worker.pace_s = PREFETCH_S  # nothing is sent behind it
            worker.pool.offer(worker)
        if policy.on_timeout == "abandon" and not worker.pool.closed:
            return

        if policy.on_timeout != "kill":
            worker.link.interrupt(task)
        elif worker.multitask:
            self._quarantine(worker, task, now)
        else:
            self._supervisor.kill(worker, _kill_reason(task), now)
            return
        overdue_at = now + policy.kill_grace_ms / 1000
        if worker.multitask:
            self._scheduler.ping(worker, now)
            self._timers.set(task, overdue_at, partial(self._overdue, worker, task))
        else:
            again_at = min(now + INTERRUPT_AGAIN_S, (now + overdue_at) / 2)
            self._timers.set(task, again_at, partial(self._insist, worker, task, overdue_at))

    def review(self, worker: Worker, now: float) -> None:
        """End a retiring worker as soon as no caller needs it."""
        if worker.state is not RETIRING:
            return
        worker.pool.offer_successor(worker)
        if not worker.tasks:
            self._supervisor.stop(worker, now)
        elif worker.stuck_task and all(task.future is None for task in worker.tasks.values()):
            self._supervisor.kill(worker, _kill_reason(worker.stuck_task), now)

    def _await_pong(self, worker: Worker, now: float) -> None:
        if worker.state is not STARTING:
            due_at = now + max(self._drain_timeout_s, LEAST_SILENCE_S)
            self._timers.set((worker, "pong"), due_at, partial(self._check_pong, worker))

    def _check_pong(self, worker: Worker, now: float) -> None:
        """A worker that froze while it held nothing has no task whose deadline would end it."""
        if worker.pinged_at is not None and worker.in_service:
            if worker.tasks or worker.mounting:
                self._await_pong(worker, now)
            else:
                self._supervisor.kill(worker, "it stopped answering while it had no task", now)

    def _insist(self, worker: Worker, task: Task, overdue_at: float, now: float) -> None:
        """Python overlooks a signal that lands just before a blocking call."""
        if worker.alive:
            worker.link.interrupt(task)
            self._timers.set(task, overdue_at, partial(self._overdue, worker, task))

    def _overdue(self, worker: Worker, task: Task, now: float) -> None:
        if worker.alive:
            worker.link.request_stack()
            give_up_at = now + self._drain_timeout_s
            self._timers.set(
                task, now + STACK_DUMP_S, partial(self._force, worker, task, give_up_at)
            )

    def _force(self, worker: Worker, task: Task, give_up_at: float, now: float) -> None:
        """Kill the worker, unless it has other tasks that can still finish."""
        patience_s = max(task.route.subsystem.policy.kill_grace_ms / 1000, LEAST_PATIENCE_S)
        blocked = worker.pinged_at is not None and now - worker.pinged_at >= patience_s
        if not worker.multitask or blocked or now >= give_up_at:
            self._supervisor.kill(worker, _kill_reason(task), now)
        elif not worker.asked_to_stop:
            self._quarantine(worker, task, now)
            if worker.alive:
                self._scheduler.ping(worker, now)
                again_at = min(now + patience_s, give_up_at)
                self._timers.set(task, again_at, partial(self._force, worker, task, give_up_at))

    def _quarantine(self, worker: Worker, task: Task, now: float) -> None:
        worker.stuck_task = task
        self._supervisor.retire(worker, now)
        self.review(worker, now)


def _kill_reason(task: Task) -> str:
    if task.route.subsystem.policy.on_timeout == "kill":
        return f'{task.route} had to stop, and its on_timeout is "kill"'
    return f"{task.route} would not stop after its call had ended"
