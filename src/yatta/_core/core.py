"""The entry point of the core. Each method reports something that has happened."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable

from yatta._core import messages
from yatta._core.admission import Admission
from yatta._core.interface import Environment, Exit
from yatta._core.link import Future
from yatta._core.model import Kill, Pool, SubsystemState, Task, Worker
from yatta._core.mounter import Mounter
from yatta._core.policy import Handlers
from yatta._core.scheduler import Scheduler
from yatta._core.states import CHANNEL_CLOSED, EXITED, READY
from yatta._core.stats import Outcome
from yatta._core.stopper import SLOW_IMPORT_S, TaskStopper
from yatta._core.supervisor import WorkerSupervisor
from yatta._core.timers import Timers
from yatta._errors import RuntimeClosedError

# An interpreter may be slow to boot, however little time its subsystems are allowed for mounting.
MIN_BOOT_TIMEOUT_S = 30.0
# A task that must stop may finish an import first, for as long as a mount may take, up to this.
MAX_IMPORT_TIMEOUT_S = 60.0


class Core:
    def __init__(
        self,
        environment: Environment,
        *,
        max_queue: int,
        mount_timeout_s: float,
        drain_timeout_s: float,
        max_queue_bytes: float,
    ) -> None:
        self.pools: list[Pool] = []
        self.is_inherited = False  # by a fork of the host, which must leave the tasks alone
        self.admission = Admission(self.pools, max_queue, max_queue_bytes)
        self._timers = timers = Timers(environment)
        self.scheduler = scheduler = Scheduler(environment, timers, self.pools, self.admission)
        boot_timeout_s = max(mount_timeout_s, MIN_BOOT_TIMEOUT_S)
        self._supervisor = supervisor = WorkerSupervisor(
            environment, timers, scheduler, boot_timeout_s
        )
        import_timeout_s = min(mount_timeout_s, MAX_IMPORT_TIMEOUT_S)
        self._stopper = TaskStopper(
            timers, scheduler, supervisor, drain_timeout_s, import_timeout_s
        )
        self._mounter = Mounter(environment, timers, supervisor, mount_timeout_s)

    def tasks(self) -> list[Task]:
        """Every task that a caller is waiting for."""
        return [task for pool in self.pools for each in pool.subsystems for task in each.tasks()]

    # What callers do. A call itself goes straight to `scheduler.accept`, to save a step.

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
        """Reject a subsystem's calls, and unmount it."""

        def closed(_: Task | None = None) -> RuntimeClosedError:
            return RuntimeClosedError(f"The subsystem {subsystem.name} was unregistered.")

        self._end_early(subsystem.tasks(), "cancelled", closed, now)
        self._mounter.withdraw(subsystem, closed(), now)
        self._mounter.await_removal(subsystem, done)
        self.dispatch(now)

    def shutdown(self, now: float) -> None:
        """Reject what is left and stop every worker. `pools` is empty once all have exited."""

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

    def expect_kills(self, reason: str, now: float) -> None:
        """Someone is about to end every worker. Take back what they have not begun."""
        for pool in self.pools:
            pool.closed = True
            for worker in pool.workers:
                worker.kill = Kill(reason)
                self.scheduler.revoke(worker, now)

    def cut_short(self, tasks: Iterable[Task], now: float) -> None:
        """Reject these tasks as a shutdown would, but let the others go on."""

        def closed(_: Task) -> RuntimeClosedError:
            return RuntimeClosedError("The drain ran out before this could finish.")

        self._end_early(tasks, "cancelled", closed, now)
        self.dispatch(now)

    def cancel(self, task: Task, now: float) -> None:
        if not (task.is_settled or self.is_inherited):
            self._end_early([task], "cancelled", lambda _: None, now, by_caller=True)
            # Calls are often cancelled in bulk, and one that is sent now may be the next to go.
            self.scheduler.dispatch_soon()

    def kill(self, worker: Worker, reason: str, now: float) -> None:
        self._supervisor.kill(worker, reason, now, clears_tasks=True)
        self.dispatch(now)

    def retire(self, worker: Worker, now: float) -> None:
        """Send the worker no more tasks, and start its successor."""
        self._supervisor.retire(worker, now)
        self.scheduler.dispatch_soon()

    # What workers do. A task's result goes straight to `scheduler.finish` and `scheduler.settle`.
    # Each read from a worker, whatever it held, ends with one `after_replies` and one `dispatch`.

    def after_replies(self, worker: Worker, now: float) -> None:
        """Decide what the worker does next: take tasks, mount, retire or stop."""
        if not (worker.tasks_left or worker.tasks):
            self._supervisor.retire(worker, now)
        if worker.state is READY:
            worker.pool.offer(worker)
        else:
            worker.pool.offer_successor(worker)
            self._stopper.end_if_unneeded(worker, now)
            self._mounter.advance(worker, now)

    def pong(self, worker: Worker) -> None:
        worker.pinged_at = None
        self._timers.clear((worker, "pong"))

    def revoked(self, worker: Worker, count: int, now: float) -> None:
        """A worker on another machine says how many tasks it gave back."""
        ended, worker.revoking = worker.revoking or [], None
        self.scheduler.take_back(worker, count, now)
        for task in ended:
            if task.worker is worker:
                self._stopper.stop(worker, task, now)

    def item_sent(self, task: Task) -> None:
        task.retries = 0  # to run a stream again after a crash would repeat its items

    def import_began(self, worker: Worker, task_id: int, now: float) -> None:
        worker.stopping.imports.setdefault(task_id, now)

    def import_ended(self, worker: Worker, task_id: int, now: float) -> None:
        if now - worker.stopping.imports.pop(task_id, now) >= SLOW_IMPORT_S:
            worker.stopping.import_ended_at = now

    def job_wait(self, worker: Worker, task_id: int, *, has_begun: bool) -> None:
        """A task has long been waiting for a job, or has stopped waiting."""
        worker.job_waits += Counter({task_id: 1 if has_begun else -1})
        self.scheduler.dispatch_soon()

    def mounted(
        self,
        worker: Worker,
        outcome: Handlers | BaseException,
        now: float,
        job_policies: dict[str, object] | None = None,
    ) -> None:
        """A mount or unmount has ended, with the handlers or with an error."""
        self._mounter.on_answer(worker, outcome, job_policies or {}, now)

    def send_failed(self, worker: Worker, now: float) -> None:
        self._supervisor.kill(worker, "a request to it was cut short", now, clears_tasks=True)

    def protocol_error(self, worker: Worker, what: str, now: float) -> None:
        self._supervisor.kill(worker, f"it sent {what}", now)

    def channel_closed(self, worker: Worker, now: float) -> None:
        if worker.move(CHANNEL_CLOSED, now) and worker in worker.slot.retirees:
            self.scheduler.dispatch_soon()  # its successor has just gained capacity

    def exited(self, worker: Worker, exit: Exit, now: float) -> None:
        """Every kind of exit comes through here."""
        asked_to_stop = worker.asked_to_stop
        if worker.move(EXITED, now):
            cause = self._supervisor.handle_exit(worker, exit, asked_to_stop, now)
            self._mounter.on_exit(worker, cause, exit.stack, now)
            self._supervisor.replace(worker, cause, now)
            self._forget_finished_pools()
            self.dispatch(now)

    # What time does.

    def tick(self, now: float) -> None:
        self._timers.wakes_at = now  # the timer has fired, so `dispatch` must set it again
        self.dispatch(now)

    def dispatch(self, now: float) -> None:
        """Do all that is due. Deadlines come first, so that an expired task is never sent."""
        if now >= self._timers.wakes_at:
            self.scheduler.reject_overdue(now)
            self._end_early(self._timers.expired(now), "timeout", messages.timeout, now)
            self._timers.run_alarms(now)
        if self._mounter.is_busy:
            self._mounter.resolve_futures(now)
            self._forget_finished_pools()
        for pool in self.pools:
            while pool.used_up:  # their last tasks may be long, so their successors start now
                self._supervisor.retire(pool.used_up.pop(), now)
        self.scheduler.dispatch(now)
        if self.admission.waiters:
            self.admission.wake_producers()

    def _end_early(
        self,
        tasks: Iterable[Task],
        outcome: Outcome,
        error: Callable[[Task], BaseException | None],
        now: float,
        *,
        by_caller: bool = False,
    ) -> None:
        """Settle each task, and stop its work if it has begun."""
        for task in tasks:
            holder = task.worker
            if holder is not None:
                self.scheduler.revoke(holder, now)  # first, so that the error's `started` is exact
            if not task.is_settled:  # else the revocation found it overdue
                if outcome == "timeout":
                    task.route.subsystem.note_timeout(task, now)
                self.scheduler.reject(task, outcome, error(task), now)
                if task.worker is not None:
                    self._stopper.on_call_ended(task.worker, task, by_caller, now)
            if holder is not None:
                self._stopper.end_if_unneeded(holder, now)

    def _forget_finished_pools(self) -> None:
        self.pools[:] = [pool for pool in self.pools if pool.workers or not pool.closed]
