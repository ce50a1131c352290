"""Brings what each worker has mounted into line with what its pool should host."""

from __future__ import annotations

from functools import partial
from typing import Any

from yatta._core import messages
from yatta._core.interface import Future, Host, WorkerIncident
from yatta._core.pool import Pool, WorkerSlot
from yatta._core.scheduler import Scheduler
from yatta._core.supervisor import WorkerSupervisor
from yatta._core.task import SubsystemState
from yatta._core.timers import Timers
from yatta._core.worker import CAUGHT_UP, MOUNTING, OUTDATED, STARTING, Worker


class Mounter:
    def __init__(
        self,
        host: Host,
        timers: Timers,
        scheduler: Scheduler,
        supervisor: WorkerSupervisor,
        mount_timeout_s: float,
    ) -> None:
        self._host = host
        self._timers = timers
        self._scheduler = scheduler
        self._supervisor = supervisor
        self._timeout_s = mount_timeout_s
        # With the slots that have mounted it: their workers may retire faster than others start.
        self.arriving: dict[SubsystemState, tuple[Future, set[WorkerSlot]]] = {}
        self.leaving: list[tuple[SubsystemState, Future]] = []

    def add(self, subsystem: SubsystemState, done: Future, now: float) -> None:
        subsystem.pool.subsystems.append(subsystem)
        self.arriving[subsystem] = done, set()
        self._timers.set(subsystem, now + self._timeout_s, partial(self._check_wait, subsystem))
        self._outdate(subsystem.pool, now)

    def withdraw(self, subsystem: SubsystemState, error: BaseException, now: float) -> None:
        """Take a subsystem out of its pool. If it was still arriving, that fails with `error`."""
        pool = subsystem.pool
        if subsystem not in pool.subsystems:
            return
        pool.subsystems.remove(subsystem)
        self._timers.clear(subsystem)
        done, _ = self.arriving.pop(subsystem, (None, None))
        if done is not None and not done.done():
            done.set_exception(error)
        if pool.subsystems:
            self._outdate(pool, now)
        else:
            self._supervisor.close(pool, now)

    def review(self, worker: Worker, now: float) -> None:
        """Give a worker that is behind its next mount or unmount, if it is free to take it."""
        if not _catching_up(worker) or worker.mounting or worker.pinged_at is not None:
            return
        pool = worker.pool
        stale = next((each for each in worker.mounted if each not in pool.subsystems), None)
        missing = next((each for each in pool.subsystems if each not in worker.mounted), None)
        if stale:
            worker.mounting = stale
            worker.link.unmount(stale)
            self._supervisor.allow(worker, self._timeout_s, f"tear down {stale.name}", now)
        elif missing:
            worker.mounting = missing
            worker.link.mount(missing)
            self._supervisor.allow(worker, self._timeout_s, f"mount {missing.name}", now)
        else:
            self._timers.clear(worker)
            if worker.state is STARTING:
                worker.ready_at = now
                worker.slot.was_ever_ready, worker.slot.failed_starts = True, 0
                pool.outage = worker.slot.outage = None
            worker.move(CAUGHT_UP)

    def answered(
        self, worker: Worker, handlers: Any, error: BaseException | None, now: float
    ) -> None:
        """The worker has finished the mount or unmount that it was given."""
        subsystem = worker.mounting
        if subsystem is None or not worker.alive:
            return
        worker.mounting = None
        if not worker.asked_to_stop:
            self._timers.clear(worker)
        if subsystem in worker.mounted:
            worker.mounted.remove(subsystem)
        elif error is None:
            worker.mounted.append(subsystem)
            subsystem.handlers = handlers
            if subsystem in self.arriving:
                self.arriving[subsystem][1].add(worker.slot)
        else:
            failure = messages.failed_mount(subsystem, f"{type(error).__name__}: {error}", error)
            stack = str(error.__cause__) if error.__cause__ else None
            self._host.report(WorkerIncident("failed_mount", worker.id, str(failure), stack))
            if subsystem in self.arriving:
                self.withdraw(subsystem, failure, now)
            elif subsystem in worker.pool.subsystems:
                worker.failure = failure
                if worker.state is STARTING:
                    self._supervisor.stop(worker, now)
                else:
                    self._supervisor.retire(worker, now)

    def lost(self, worker: Worker, cause: str, stack: str | None, now: float) -> None:
        """A subsystem that costs a worker on its way in does not get a second one."""
        if worker.mounting and worker.mounting in self.arriving:
            failure = messages.failed_mount(worker.mounting, cause)
            if stack:
                failure.add_note(stack)
            self.withdraw(worker.mounting, failure, now)

    def announce(self, now: float) -> None:
        """Tell those who wait. A worker that is busy with a task is not waited for."""
        for subsystem, (done, slots) in list(self.arriving.items()):
            pool = subsystem.pool
            # A new pool must reach its full size, but an old one can do without a lost slot.
            never_ready = [slot for slot in pool.slots if not slot.was_ever_ready]
            behind = [each.slot for each in pool.workers if _catching_up(each)]
            if outage := next((each.outage for each in never_ready if each.outage), pool.outage):
                failure = messages.failed_mount(subsystem, str(outage), outage.__cause__)
                self.withdraw(subsystem, failure, now)
            elif slots and not never_ready and all(slot in slots or slot.outage for slot in behind):
                del self.arriving[subsystem]
                self._timers.clear(subsystem)
                _resolve(done)
        for subsystem, done in list(self.leaving):
            pool = subsystem.pool
            if not any(
                pool.closed or (_catching_up(each) and subsystem in (*each.mounted, each.mounting))
                for each in pool.workers
            ):
                self.leaving.remove((subsystem, done))
                _resolve(done)

    def _outdate(self, pool: Pool, now: float) -> None:
        for worker in pool.workers:
            worker.move(OUTDATED)
            self.review(worker, now)

    def _check_wait(self, subsystem: SubsystemState, now: float) -> None:
        pool = subsystem.pool
        # A worker that is starting or mounting has an alarm of its own, which says more.
        if any(map(_catching_up, pool.workers)) or not all(
            slot.was_ever_ready for slot in pool.slots
        ):
            self._timers.set(subsystem, now + self._timeout_s, partial(self._check_wait, subsystem))
        else:
            why = f"no worker fell free within {self._timeout_s * 1000:g} ms (mount_timeout_ms)."
            self.withdraw(subsystem, messages.failed_mount(subsystem, why), now)


def _catching_up(worker: Worker) -> bool:
    if worker.state is MOUNTING:
        return (worker.multitask or not worker.tasks) and (
            worker.pinged_at is None or worker.mounting is not None
        )
    return worker.state is STARTING


def _resolve(future: Future) -> None:
    if not future.done():
        future.set_result(None)
