"""The one door into the core: each method is something that happened."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from yatta._core import messages
from yatta._core.interface import Exit, Future, Host
from yatta._core.mounter import Mounter
from yatta._core.scheduler import Scheduler
from yatta._core.stats import Outcome
from yatta._core.stopper import TaskStopper
from yatta._core.supervisor import WorkerSupervisor
from yatta._core.task import SubsystemState, Task
from yatta._core.timers import Timers
from yatta._core.worker import CHANNEL_CLOSED, EXITED, READY, Worker
from yatta._errors import RuntimeClosedError

# An interpreter may be slow to boot however little its subsystems are allowed for mounting.
LEAST_BOOT_TIMEOUT_S = 30.0


class Core:
    def __init__(
        self, host: Host, *, max_queue: int, mount_timeout_s: float, drain_timeout_s: float
    ) -> None:
        self._timers = timers = Timers(host)
        self.scheduler = scheduler = Scheduler(host, timers, max_queue)
        boot_timeout_s = max(mount_timeout_s, LEAST_BOOT_TIMEOUT_S)
        self._supervisor = supervisor = WorkerSupervisor(host, timers, scheduler, boot_timeout_s)
        self._stopper = TaskStopper(timers, scheduler, supervisor, drain_timeout_s)
        self._mounter = Mounter(host, timers, scheduler, supervisor, mount_timeout_s)
        self.pools = scheduler.pools

    # What callers do. A call itself goes straight to `scheduler.accept`.

    def add(self, subsystem: SubsystemState, done: Future, now: float) -> None:
        """Mount a subsystem. A pool starts with its first subsystem, and ends with its last."""
        pool = subsystem.pool
        if pool not in self.pools:
            self.pools.append(pool)
            for slot in pool.slots:
                self._supervisor.start(pool, slot, now)
        self._mounter.add(subsystem, done, now)
        self.dispatch(now)

    def remove(self, subsystem: SubsystemState, done: Future, now: float) -> None:
        def closed(_: Task | None = None) -> RuntimeClosedError:
            return RuntimeClosedError(f"The subsystem {subsystem.name} was unregistered.")

        self._end_early(subsystem.tasks(), "cancelled", closed, now)
        self._mounter.withdraw(subsystem, closed(), now)
        self._mounter.leaving.append((subsystem, done))
        self.dispatch(now)

    def shutdown(self, now: float) -> None:
        """Reject what is left and dismiss every worker. `pools` is empty once all have exited."""

        def closed(_: Task | None = None) -> RuntimeClosedError:
            return RuntimeClosedError("The runtime was shut down before this could finish.")

        for pool in self.pools:
            pool.closed = True
            for subsystem in pool.subsystems:
                self._end_early(subsystem.tasks(), "cancelled", closed, now)
            self._supervisor.close(pool, now)
            for subsystem in list(pool.subsystems):
                self._mounter.withdraw(subsystem, closed(), now)
        self._forget_finished_pools()
        self.dispatch(now)

    def cancel(self, task: Task, now: float) -> None:
        if task.future is not None:
            self._end_early([task], "cancelled", lambda _: None, now)
            self.scheduler.dispatch_soon()  # cancellations come in crowds

    # What workers do. Replies to tasks go to `scheduler.finish`. After any replies comes one
    # `heard`, and then a `dispatch`.

    def heard(self, worker: Worker, now: float) -> None:
        if worker.over_memory_limit or not (worker.tasks_left or worker.tasks):
            self._supervisor.retire(worker, now)
        if worker.state is READY:
            worker.pool.offer(worker)
        else:
            worker.pool.offer_successor(worker)
            self._stopper.review(worker, now)
            self._mounter.review(worker, now)

    def pong(self, worker: Worker) -> None:
        worker.pinged_at = None
        self._timers.clear((worker, "pong"))

    def revoked(self, worker: Worker, count: int, now: float) -> None:
        worker.revoking = False
        self.scheduler.take_back(worker, count, now)
        unstopped, worker.unstopped = worker.unstopped, []
        for task in unstopped:
            if task.worker is worker:
                self._stopper.stop(worker, task, now)

    def over_memory_limit(self, worker: Worker) -> None:
        worker.over_memory_limit = True

    def mounted(
        self, worker: Worker, handlers: Any, error: BaseException | None, now: float
    ) -> None:
        self._mounter.answered(worker, handlers, error, now)

    def garbled(self, worker: Worker, why: str, now: float) -> None:
        self._supervisor.kill(worker, f"it sent {why}", now)

    def channel_closed(self, worker: Worker, now: float) -> None:
        if worker.move(CHANNEL_CLOSED):
            worker.cut_off_at = now

    def exited(self, worker: Worker, exit: Exit, now: float) -> None:
        """Every kind of exit comes through here."""
        if worker.move(EXITED):
            cause = self._supervisor.handle_exit(worker, exit, now)
            self._mounter.lost(worker, cause, exit.stack, now)
            self._supervisor.replace(worker, cause, now)
            self._forget_finished_pools()
            self.dispatch(now)

    # What time does.

    def tick(self, now: float) -> None:
        self._timers.wakes_at = now  # the timer has fired, and `ring` will set it again
        self.dispatch(now)

    def dispatch(self, now: float) -> None:
        """Move everything on. Deadlines come first, so that an expired task is never sent."""
        if now >= self._timers.wakes_at:
            self._end_early(self._timers.expired(now), "timeout", messages.timeout, now)
            self._timers.ring(now)
        if self._mounter.arriving or self._mounter.leaving:
            self._mounter.announce(now)
            self._forget_finished_pools()
        for pool in self.pools:
            while pool.spent:  # their tasks may be long, so their successors start now
                self._supervisor.retire(pool.spent.pop(), now)
        self.scheduler.dispatch(now)

    def _end_early(
        self,
        tasks: Iterable[Task],
        outcome: Outcome,
        error: Callable[[Task], BaseException | None],
        now: float,
    ) -> None:
        for task in tasks:
            holder = task.worker
            if holder is not None:
                self.scheduler.revoke(holder, now)
            self.scheduler.reject(task, outcome, error(task), now)
            if task.worker is not None:
                self._stopper.stop(task.worker, task, now)
            if holder is not None:
                self._stopper.review(holder, now)

    def _forget_finished_pools(self) -> None:
        self.pools[:] = [pool for pool in self.pools if pool.workers or not pool.closed]
