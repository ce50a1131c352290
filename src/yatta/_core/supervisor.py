"""Starts workers, ends them, and replaces those that die."""

from __future__ import annotations

from functools import partial
from math import inf
from typing import Literal

from yatta._core import messages
from yatta._core.interface import Exit, Host, WorkerIncident
from yatta._core.pool import Pool, WorkerSlot
from yatta._core.scheduler import Scheduler
from yatta._core.timers import Timers
from yatta._core.worker import ASKED_TO_STOP, KILLED, RETIRED, Worker
from yatta._errors import YattaError

STRIKES = 3  # starts that may fail in a row before Yatta backs off
FIRST_BACKOFF_S = 0.1
LONGEST_BACKOFF_S = 2.0
EARLY_DEATH_S = 1.0
UNFINISHED_MOUNT_S = 1.0
TEARDOWN_S = 4.0  # leaves time to kill and reap within the five seconds that shutdown promises


class WorkerSupervisor:
    def __init__(
        self, host: Host, timers: Timers, scheduler: Scheduler, boot_timeout_s: float
    ) -> None:
        self._host = host
        self._timers = timers
        self._scheduler = scheduler
        self._boot_timeout_s = boot_timeout_s

    def start(self, pool: Pool, slot: WorkerSlot, now: float) -> None:
        worker = slot.worker = Worker(pool, slot)
        slot.starts += 1
        pool.workers.append(worker)
        worker.link = self._host.spawn(worker)
        self._scheduler.ping(worker, now)  # the answer says that it has booted
        self.allow(worker, self._boot_timeout_s, "start", now)

    def allow(self, worker: Worker, seconds: float, what: str, now: float) -> None:
        """Kill the worker unless its alarm is cleared in time."""
        kill_reason = f"it did not {what} within {seconds * 1000:g} ms"
        self._timers.set(worker, now + seconds, partial(self.kill, worker, kill_reason))

    def kill(self, worker: Worker, kill_reason: str, now: float) -> None:
        if worker.move(KILLED):
            worker.kill_reason = kill_reason
            self._scheduler.revoke(worker, now)
            worker.link.kill()

    def retire(self, worker: Worker, now: float) -> None:
        """Close the worker to new tasks, and start its successor without waiting for it."""
        if not worker.pool.closed and worker.move(RETIRED):
            if worker.tasks_left:  # else it keeps the last tasks that it was allowed
                self._scheduler.revoke(worker, now)
            worker.slot.retirees.append(worker)
            self.start(worker.pool, worker.slot, now)
            if not worker.tasks:
                self.stop(worker, now)

    def stop(self, worker: Worker, now: float, seconds: float = TEARDOWN_S) -> None:
        if worker.move(ASKED_TO_STOP):
            worker.asked_to_stop = True
            worker.link.stop()
            self.allow(worker, seconds, "stop", now)

    def close(self, pool: Pool, now: float) -> None:
        """Dismiss every worker of a pool that has no live task, and start no more."""
        pool.closed = True
        for slot in pool.slots:
            self._timers.clear(slot)
        for worker in pool.workers:
            # A mount may take a minute, and one that never finished has nothing to tear down.
            self.stop(worker, now, UNFINISHED_MOUNT_S if worker.mounting else TEARDOWN_S)

    def handle_exit(self, worker: Worker, exit: Exit, now: float) -> str:
        """Account for every task of a worker that is GONE. Returns the cause of its death."""
        pool, slot = worker.pool, worker.slot
        pool.workers.remove(worker)
        self._timers.clear(worker)
        self._timers.clear((worker, "pong"))
        self._scheduler.revoke(worker, now)
        running = list(worker.tasks.values())
        worker.tasks.clear()
        if worker in slot.retirees:
            slot.retirees.remove(worker)
            pool.offer_successor(worker)
        cause = messages.describe_exit(worker, exit, running)
        if running or not worker.asked_to_stop or exit.code != 0:
            kind: Literal["kill", "crash"] = "kill" if worker.kill_reason else "crash"
            self._host.report(WorkerIncident(kind, worker.id, cause, exit.stack))

        for task in reversed(running):
            self._timers.clear(task)
            if task.future is not None and task.attempt <= task.retries:
                task.attempt += 1
                pool.requeue(task)
                continue
            if task.future is not None:
                error = messages.crash(worker, exit, cause, task)
                self._scheduler.settle(task, "crash", None, error)
            began_at = worker.began_at(task)
            task.route.stats.time(began_at - task.dispatched_at, max(now - began_at, 0.0))
            pool.release(task)

        if slot.worker is worker and worker.ready_at is not None:
            expected = worker.kill_reason is not None or worker.mounting is not None
            has_worked = running or worker.answered_at > -inf
            died_young = not has_worked and now - worker.ready_at < EARLY_DEATH_S
            slot.early_deaths = slot.early_deaths + 1 if died_young else 0
            if not expected:
                self._reject_stranded(worker, exit, cause, now)
        return cause

    def _reject_stranded(self, worker: Worker, exit: Exit, cause: str, now: float) -> None:
        died_at = now if worker.cut_off_at is None else worker.cut_off_at
        stranded = worker.pool.queued(worker.slot)
        if not any(other.in_service for other in worker.pool.workers):
            stranded += worker.pool.queued(None)
        for task in stranded:
            fails_fast = task.route.subsystem.policy.on_crash == "reject" and not task.retries
            if fails_fast and task.dispatched_at <= died_at:
                self._scheduler.reject(
                    task, "crash", messages.crash(worker, exit, cause, task), now
                )

    def replace(self, worker: Worker, cause: str, now: float) -> None:
        """Fill the slot of a worker that was buried: at once, unless that keeps failing."""
        pool, slot = worker.pool, worker.slot
        if slot.worker is not worker or pool.closed:
            return
        slot.worker = None
        if worker.ready_at is None:
            slot.failed_starts += 1
            if slot.failed_starts >= STRIKES and not worker.overlaps:
                self._declare_outage(pool, slot, worker.failure or YattaError(cause), now)
        excess = max(slot.failed_starts, slot.early_deaths) - STRIKES
        if excess < 0:
            self.start(pool, slot, now)
        else:
            delay_s = min(FIRST_BACKOFF_S * 2 ** min(excess, 10), LONGEST_BACKOFF_S)
            self._timers.set(slot, now + delay_s, partial(self.start, pool, slot))

    def _declare_outage(
        self, pool: Pool, slot: WorkerSlot, cause: BaseException, now: float
    ) -> None:
        slot.outage = cause
        stranded = pool.queued(slot)
        if all(each.outage for each in pool.slots):
            pool.outage = cause
            stranded += pool.queued(None)
        for task in stranded:
            self._scheduler.reject(task, "refused", messages.outage(task.route, cause), now)
