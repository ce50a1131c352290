"""Starts workers, ends them, and replaces those that die."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from math import inf
from typing import Literal

from yatta._core import blame, messages
from yatta._core.batches import Batch
from yatta._core.interface import Environment, Exit, WorkerIncident
from yatta._core.model import Kill, Pool, Task, Worker, WorkerSlot
from yatta._core.scheduler import Scheduler
from yatta._core.states import ASKED_TO_STOP, CAUGHT_UP, CHANNEL_CLOSED, KILLED, RETIRED
from yatta._core.timers import Timers
from yatta._errors import YattaError

FAILURES_BEFORE_BACKOFF = 3  # failed starts, or early deaths, in a row
FIRST_BACKOFF_S = 0.1
MAX_BACKOFF_S = 2.0
EARLY_DEATH_S = 1.0  # after it was ready, having run nothing
STOP_DURING_MOUNT_S = 1.0
TEARDOWN_S = 4.0  # leaves time to kill and reap within the five seconds that shutdown promises


class WorkerSupervisor:
    def __init__(
        self, environment: Environment, timers: Timers, scheduler: Scheduler, boot_timeout_s: float
    ) -> None:
        self._environment = environment
        self._timers = timers
        self._scheduler = scheduler
        self._boot_timeout_s = boot_timeout_s

    def start(self, pool: Pool, slot: WorkerSlot, now: float) -> None:
        worker = Worker(pool, slot, now)
        worker.link = self._environment.spawn(worker)
        slot.worker = worker  # only now, since any thread may read it for the metrics
        slot.starts += 1
        pool.workers.append(worker)
        self._scheduler.ping(worker, now)  # the answer says that it has booted
        self.set_time_limit(worker, self._boot_timeout_s, "start", now)

    def set_time_limit(self, worker: Worker, seconds: float, what: str, now: float) -> None:
        """Kill the worker after this long, unless its alarm has been cleared or replaced."""
        reason = f"it did not {what} within {seconds * 1000:g} ms"
        self._timers.set(worker, now + seconds, partial(self.kill, worker, reason))

    def kill(self, worker: Worker, reason: str, now: float, *, clears_tasks: bool = False) -> None:
        """`clears_tasks` says that none of its tasks that callers still wait for is at fault."""
        if worker.move(KILLED, now):
            worker.kill = Kill(reason, clears_tasks)
            self._scheduler.revoke(worker, now)
            worker.link.kill()

    def retire(self, worker: Worker, now: float) -> None:
        """Close the worker to new tasks, and start its successor without waiting for it to end."""
        if not worker.pool.closed and worker.move(RETIRED, now):
            # One that retires for `max_tasks_per_worker` keeps the last tasks that it was allowed.
            if worker.tasks_left:
                self._scheduler.revoke(worker, now)
            # An exclusive worker keeps its slot, and `replace` follows its exit.
            if not worker.pool.is_exclusive:
                worker.slot.retirees.append(worker)
                self.start(worker.pool, worker.slot, now)
            if not worker.tasks:
                self.stop(worker, now)

    def stop(self, worker: Worker, now: float, seconds: float = TEARDOWN_S) -> None:
        """Ask the worker to tear down and exit, and kill it if it has not after `seconds`."""
        if worker.move(ASKED_TO_STOP, now):
            worker.link.stop()
            self.set_time_limit(worker, seconds, "stop", now)

    def close(self, pool: Pool, now: float) -> None:
        """Stop every worker of a pool whose calls have all ended, and start no more."""
        pool.closed = True
        for slot in pool.slots:
            self._timers.clear(slot)
        for worker in pool.workers:
            # A mount may take a minute, and is not worth waiting for: it would only be torn down.
            self.stop(worker, now, STOP_DURING_MOUNT_S if worker.mounts.in_progress else TEARDOWN_S)

    def handle_exit(self, worker: Worker, exit: Exit, asked_to_stop: bool, now: float) -> str:
        """Requeue or fail every task of a worker that is GONE. Returns the cause of its exit."""
        pool, slot, ready_at = worker.pool, worker.slot, worker.history.get(CAUGHT_UP)
        pool.workers.remove(worker)
        self._timers.clear(worker)
        self._timers.clear((worker, "pong"))
        self._scheduler.revoke(worker, now)
        running = list(worker.tasks.values())
        worker.tasks.clear()
        if worker in slot.retirees:
            slot.retirees.remove(worker)
            slot.retiree_exited_at = now
        if exit.memory:
            worker.kill = Kill(messages.over_hard_limit(exit.memory))
        cause = messages.describe_exit(worker, exit, running)
        # At a shutdown, a worker exits with any thread that was cut short and would not stop.
        if (running and not pool.closed) or not asked_to_stop or exit.code != 0:
            kind: Literal["kill", "crash"] = "kill" if worker.kill else "crash"
            incident = WorkerIncident(kind, worker.id, cause, exit.stack)
            if route := blame.at_fault(worker, running, exit):
                route.stats.workers_lost += 1
                incident = replace(incident, subsystem=route.subsystem.name, handler=route.handler)
            self._environment.report(replace(incident, is_over_memory=exit.memory is not None))

        blame.tell_suspects(worker, running, exit)
        for task in reversed(running):  # so that those which are requeued keep their order
            self._timers.clear(task)
            again = _to_run_again(task, running)
            began_at = worker.began_at(task)
            run_s = max(now - began_at, 0.0)
            for call in self._scheduler.end_run(worker, task, again, began_at, run_s):
                self._scheduler.settle(
                    call, "crash", None, messages.crash(worker, exit, cause, call, True)
                )

        if slot.worker is worker and ready_at is not None and RETIRED not in worker.history:
            has_worked = running or worker.answered_at > -inf
            died_early = not has_worked and now - ready_at < EARLY_DEATH_S
            slot.early_deaths = slot.early_deaths + 1 if died_early else 0
            if worker.kill is None and worker.mounts.in_progress is None:
                self._reject_stranded(worker, exit, cause, now)
        return cause

    def replace(self, worker: Worker, cause: str, now: float) -> None:
        """Fill the slot of a worker that has exited: at once, unless that keeps failing."""
        pool, slot = worker.pool, worker.slot
        if slot.worker is not worker or pool.closed:
            return
        slot.worker = None
        if CAUGHT_UP not in worker.history:
            slot.failed_starts += 1
            # While a predecessor lives, a failure may only mean that it holds a port or a lock.
            is_excused = slot.retirees or slot.retiree_exited_at > worker.started_at
            if slot.failed_starts >= FAILURES_BEFORE_BACKOFF and not is_excused:
                self._declare_outage(pool, slot, worker.mounts.failure or YattaError(cause), now)
        excess = max(slot.failed_starts, slot.early_deaths) - FAILURES_BEFORE_BACKOFF
        if excess < 0:
            self.start(pool, slot, now)
        else:
            delay_s = min(FIRST_BACKOFF_S * 2 ** min(excess, 10), MAX_BACKOFF_S)
            self._timers.set(slot, now + delay_s, partial(self.start, pool, slot))

    def _reject_stranded(self, worker: Worker, exit: Exit, cause: str, now: float) -> None:
        """Apply `on_crash="reject"` to the queued tasks that no other worker can take."""
        died_at = worker.history.get(CHANNEL_CLOSED, now)
        stranded = worker.pool.queued(worker.slot)
        if not any(other.in_service for other in worker.pool.workers):
            stranded += worker.pool.queued(None)
        for task in stranded:
            batching = task.route.batching
            is_spared = task.retries or (batching and batching.split_on_failure)
            fails_fast = task.route.subsystem.policy.on_crash == "reject" and not is_spared
            if fails_fast and task.accepted_at <= died_at:
                error = messages.crash(worker, exit, cause, task, task.started)
                self._scheduler.reject(task, "crash", error, now)

    def _declare_outage(
        self, pool: Pool, slot: WorkerSlot, cause: BaseException, now: float
    ) -> None:
        """Fail the calls that need this slot, now and until a worker of it is ready again."""
        slot.outage = cause
        stranded = pool.queued(slot)
        if all(each.outage for each in pool.slots):
            pool.outage = cause
            stranded += pool.queued(None)
        for task in stranded:
            self._scheduler.reject(task, "refused", messages.outage(task.route, cause), now)


def _to_run_again(task: Task, running: list[Task]) -> list[Task]:
    """The calls of a crashed task that get another attempt: in a smaller batch, or as retries."""
    if isinstance(task, Batch) and (again := task.split_after_crash(running)):
        return again
    again = [call for call in task.calls() if not call.is_settled and call.attempt <= call.retries]
    for call in again:
        call.attempt += 1
    return again
