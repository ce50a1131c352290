"""Stops the work of a call that has ended early, by deadline, cancellation or shutdown.

It escalates: interrupt the task, wait for `kill_grace_ms`, ask for the stack, kill the worker. A
many-task worker is quarantined instead of killed, for as long as its other tasks can still finish.
The grace is extended for a worker that is importing, or is working through a crowd of such tasks.
"""

from __future__ import annotations

from functools import partial
from math import inf

from yatta._core.batches import Batch
from yatta._core.model import Task, Worker
from yatta._core.policy import PREFETCH_S, OnTimeout
from yatta._core.scheduler import Scheduler
from yatta._core.states import QUARANTINED, RETIRING, STARTING, STUCK
from yatta._core.supervisor import WorkerSupervisor
from yatta._core.timers import Timers

STACK_DUMP_S = 0.02  # for a worker to write its stack before it is killed
REPEAT_INTERRUPT_S = 0.1
MIN_BLOCKED_S = 0.1  # a worker's loop that is silent for less than this is busy, not blocked
MAX_QUARANTINED = 2  # in a pool. Each may be spinning, and holds a worker's memory
MIN_FROZEN_S = 2.0  # a worker that has nothing to do may take this long to answer a ping
# A quicker import excuses nothing, or a loop that tries an optional one would never be stopped.
SLOW_IMPORT_S = 0.02


class TaskStopper:
    def __init__(
        self,
        timers: Timers,
        scheduler: Scheduler,
        supervisor: WorkerSupervisor,
        drain_timeout_s: float,
        import_timeout_s: float,
    ) -> None:
        self._timers = timers
        self._scheduler = scheduler
        self._supervisor = supervisor
        self._drain_timeout_s = drain_timeout_s
        self._import_timeout_s = import_timeout_s
        scheduler.on_ping = self._await_pong

    def on_call_ended(self, worker: Worker, task: Task, by_caller: bool, now: float) -> None:
        """A call has been settled, and could not be revoked. `by_caller` if it was cancelled."""
        if task.route.batching is not None and isinstance(batch := task.membership.batch, Batch):
            if not batch.note_member_ended():
                return
            task = batch
        has_own_policy = by_caller and task.route.subsystem.policy.on_cancel is not None
        task.stop_option = "on_cancel" if has_own_policy else "on_timeout"
        self.stop(worker, task, now)

    def stop(self, worker: Worker, task: Task, now: float, *, has_asked: bool = False) -> None:
        """Apply the policy that the task's `stop_option` names."""
        policy, action = task.route.subsystem.policy, _action(task)
        if not worker.alive:
            return
        if worker.revoking is not None:  # we do not yet know whether it has begun
            worker.revoking.append(task)
            return
        if not worker.multitask:
            if task is not next(reversed(worker.tasks.values())):
                return  # a later task has begun, so this one has ended and its reply is on its way
            worker.last_cost_s = PREFETCH_S  # count it as slow, so nothing is prefetched behind it
            worker.pool.offer(worker)
        if action != "interrupt" and not has_asked and _wants_stack(worker, task, now):
            worker.link.request_live_stacks()  # an interrupted task reports its own
            if action == "kill":
                if not worker.multitask:
                    worker.link.request_stack()  # this works in C code too
                kill = partial(self.stop, worker, task, has_asked=True)
                self._timers.set(task, now + STACK_DUMP_S, kill)
                return
        if action == "abandon" and not worker.pool.closed:
            if task.stop_option == "on_cancel" and task.deadline:
                task.stop_option = "on_timeout"
                self._timers.set(task, task.deadline, partial(self.stop, worker, task))
            return

        if action != "kill":
            worker.link.interrupt(task)
        elif task.id in worker.stopping.imports and not worker.pool.closed:
            pass  # otherwise every worker in turn could be killed in the same slow import
        elif worker.multitask:
            self._quarantine(worker, task, now)
        else:
            self._supervisor.kill(worker, _kill_reason(task), now)
            return
        grace_ends_at = now + policy.kill_grace_ms / 1000
        if worker.multitask:
            self._scheduler.ping(worker, now)  # no answer will mean that its loop is blocked
        if worker.multitask or action == "kill":
            self._await_stop(worker, task, grace_ends_at)
        else:
            again_at = min(now + REPEAT_INTERRUPT_S, (now + grace_ends_at) / 2)
            again = partial(self._repeat_interrupt, worker, task, grace_ends_at)
            self._timers.set(task, again_at, again)

    def end_if_unneeded(self, worker: Worker, now: float) -> None:
        """End a retiring worker as soon as no caller is waiting for anything from it."""
        if worker.state not in (RETIRING, QUARANTINED):
            return
        worker.pool.offer_successor(worker)
        if not worker.tasks:
            self._supervisor.stop(worker, now)
        elif worker.state is QUARANTINED and all(t.is_settled for t in worker.tasks.values()):
            assert worker.stopping.stuck_task is not None
            self._supervisor.kill(worker, _kill_reason(worker.stopping.stuck_task), now)

    def _await_pong(self, worker: Worker, now: float) -> None:
        if worker.state is not STARTING:  # the supervisor limits the time that a boot may take
            due_at = now + max(self._drain_timeout_s, MIN_FROZEN_S)
            self._timers.set((worker, "pong"), due_at, partial(self._check_pong, worker))

    def _check_pong(self, worker: Worker, now: float) -> None:
        """Kill a worker that froze while idle. It holds no task whose deadline would end it."""
        if worker.pinged_at is not None and worker.in_service:
            if worker.tasks or worker.mounts.in_progress:
                self._await_pong(worker, now)
            else:
                self._supervisor.kill(worker, "it stopped answering while it had no task", now)

    def _repeat_interrupt(
        self, worker: Worker, task: Task, grace_ends_at: float, now: float
    ) -> None:
        """Signal once more, since Python overlooks a signal that lands just before it blocks."""
        if worker.alive:
            worker.link.interrupt(task)
            self._await_stop(worker, task, grace_ends_at)

    def _await_stop(self, worker: Worker, task: Task, grace_ends_at: float) -> None:
        self._timers.set(task, grace_ends_at, partial(self._end_grace, worker, task, grace_ends_at))

    def _end_grace(self, worker: Worker, task: Task, first_due_at: float, now: float) -> None:
        """Move on to force, unless the worker shows that it will come to this task."""
        if not worker.alive:
            return
        record, allowed_s = worker.stopping, _silence_allowed_s(task)
        give_up_at = first_due_at + self._drain_timeout_s
        wait_until = min(
            _imported_at(worker, now) + allowed_s, first_due_at + self._import_timeout_s
        )
        if worker.multitask:
            wait_until = max(wait_until, min(record.task_ended_at + allowed_s, give_up_at))
        if wait_until > now:
            self._timers.set(task, wait_until, partial(self._end_grace, worker, task, first_due_at))
        else:
            worker.link.request_stack()
            self._timers.set(
                task, now + STACK_DUMP_S, partial(self._force, worker, task, give_up_at)
            )

    def _force(self, worker: Worker, task: Task, give_up_at: float, now: float) -> None:
        """Kill the worker, unless it has other tasks that can still finish.

        Each gets until its own deadline, or until `give_up_at` if it has none.
        """
        blocked_after_s = _silence_allowed_s(task)
        pinged_at = worker.pinged_at
        heard_at = max(worker.answered_at, _imported_at(worker, now))
        blocked = pinged_at is not None and now - max(pinged_at, heard_at) >= blocked_after_s
        others = (each for each in worker.tasks.values() if not each.is_settled)
        if not worker.multitask or blocked:
            # Any task may be the one that blocks a loop.
            self._supervisor.kill(worker, _kill_reason(task), now, clears_tasks=not blocked)
        elif now >= give_up_at and not any(each.deadline for each in others):
            self._supervisor.kill(worker, _kill_reason(task), now, clears_tasks=True)
        elif not worker.asked_to_stop:
            self._quarantine(worker, task, now)
            if worker.alive:
                self._scheduler.ping(worker, now)
                again_at = min(now + blocked_after_s, give_up_at if now < give_up_at else inf)
                self._timers.set(task, again_at, partial(self._force, worker, task, give_up_at))

    def _quarantine(self, worker: Worker, task: Task, now: float) -> None:
        worker.stopping.stuck_task = task
        self._supervisor.retire(worker, now)
        worker.move(STUCK, now)
        self.end_if_unneeded(worker, now)
        stuck = [each for each in worker.pool.workers if _is_stuck(each)]
        if len(stuck) > MAX_QUARANTINED:
            oldest = min(stuck, key=lambda each: each.history[STUCK])
            assert oldest.stopping.stuck_task is not None
            reason = f"{_kill_reason(oldest.stopping.stuck_task)}, and two more workers are stuck"
            self._supervisor.kill(oldest, reason, now, clears_tasks=True)


def _imported_at(worker: Worker, now: float) -> float:
    """The last moment at which a slow import was in progress."""
    is_importing = now - min(worker.stopping.imports.values(), default=now) >= SLOW_IMPORT_S
    return now if is_importing else worker.stopping.import_ended_at


def _is_stuck(worker: Worker) -> bool:
    return worker.state is QUARANTINED and any(t.is_settled for t in worker.tasks.values())


def _wants_stack(worker: Worker, task: Task, now: float) -> bool:
    return worker.slot.needs.has_live_stacks and task.has_timed_out(now) and not worker.pool.closed


def _silence_allowed_s(task: Task) -> float:
    return max(task.route.subsystem.policy.kill_grace_ms / 1000, MIN_BLOCKED_S)


def _action(task: Task) -> OnTimeout:
    action: OnTimeout = getattr(task.route.subsystem.policy, task.stop_option)
    return action


def _kill_reason(task: Task) -> str:
    if _action(task) == "kill":
        return f'{task.route} had to stop, and its {task.stop_option} is "kill"'
    return f"{task.route} would not stop after its call had ended"
