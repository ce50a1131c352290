"""Keeps what each worker has mounted in line with the subsystems that its pool has.

To mount a subsystem is to import its module and run its `setup`. A worker is given one mount or
unmount at a time, and takes no task until it has caught up.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from functools import partial

from yatta._core import messages
from yatta._core.interface import Environment, WorkerIncident
from yatta._core.link import Future
from yatta._core.model import Pool, SubsystemState, Worker, WorkerSlot
from yatta._core.policy import Handlers
from yatta._core.states import CAUGHT_UP, MOUNTING, OUTDATED, STARTING
from yatta._core.supervisor import WorkerSupervisor
from yatta._core.timers import Timers


@dataclass(slots=True)
class Addition:
    """A subsystem whose registration has yet to succeed or fail."""

    done: Future
    # Slots and not workers, because workers may retire faster than the rest of the pool starts.
    mounted_in: set[WorkerSlot] = field(default_factory=set)


class Mounter:
    def __init__(
        self,
        environment: Environment,
        timers: Timers,
        supervisor: WorkerSupervisor,
        mount_timeout_s: float,
    ) -> None:
        self._environment = environment
        self._timers = timers
        self._supervisor = supervisor
        self._timeout_s = mount_timeout_s
        self._additions: dict[SubsystemState, Addition] = {}
        # Workers mount and unmount in order, so only the oldest of each pool can be decided next.
        self._pending_additions: dict[Pool, deque[SubsystemState]] = {}
        self._pending_removals: dict[Pool, deque[tuple[SubsystemState, Future]]] = {}
        self.is_busy = False  # whether `resolve_futures` has anything to look at

    def add(self, subsystem: SubsystemState, done: Future, now: float) -> None:
        pool = subsystem.pool
        pool.subsystems[subsystem] = None
        for worker in pool.workers:
            worker.mounts.to_mount[subsystem] = None
        self._additions[subsystem] = Addition(done)
        self._pending_additions.setdefault(pool, deque()).append(subsystem)
        self.is_busy = True
        self._timers.set(subsystem, now + self._timeout_s, partial(self._check_wait, subsystem))
        self._mark_outdated(pool, now)

    def await_removal(self, subsystem: SubsystemState, done: Future) -> None:
        """Resolve `done` when the workers that are free have unmounted a withdrawn subsystem."""
        self._pending_removals.setdefault(subsystem.pool, deque()).append((subsystem, done))
        self.is_busy = True

    def withdraw(self, subsystem: SubsystemState, error: BaseException, now: float) -> None:
        """Take a subsystem out of its pool. If it was being added, that fails with `error`."""
        pool = subsystem.pool
        if subsystem not in pool.subsystems:
            return
        del pool.subsystems[subsystem]
        for worker in pool.workers:
            worker.mounts.to_mount.pop(subsystem, None)
            if subsystem in worker.mounts.done:
                worker.mounts.to_unmount[subsystem] = None
        self._timers.clear(subsystem)
        addition = self._additions.pop(subsystem, None)
        if addition is not None and not addition.done.done():
            addition.done.set_exception(error)
        if pool.subsystems:
            self._mark_outdated(pool, now)
        else:
            self._supervisor.close(pool, now)

    def advance(self, worker: Worker, now: float) -> None:
        """Give a worker that is behind its next mount or unmount, if it is free to take it."""
        pool, mounts = worker.pool, worker.mounts
        if not _is_catching_up(worker) or mounts.in_progress:
            return
        if worker.pinged_at is not None:
            return
        if stale := next(iter(mounts.to_unmount), None):
            mounts.in_progress = stale
            worker.link.unmount(stale)
            self._supervisor.set_time_limit(worker, self._timeout_s, f"tear down {stale.name}", now)
        elif missing := next(iter(mounts.to_mount), None):
            mounts.in_progress = missing
            worker.link.mount(missing)
            self._supervisor.set_time_limit(worker, self._timeout_s, f"mount {missing.name}", now)
        else:
            self._timers.clear(worker)
            if worker.state is STARTING:
                worker.slot.was_ever_ready, worker.slot.failed_starts = True, 0
                pool.outage = worker.slot.outage = None
            worker.move(CAUGHT_UP, now)

    def on_answer(
        self,
        worker: Worker,
        outcome: Handlers | BaseException,
        job_policies: dict[str, object],
        now: float,
    ) -> None:
        """The worker has finished the mount or unmount that it was given."""
        mounts = worker.mounts
        subsystem = mounts.in_progress
        if subsystem is None or not worker.alive:
            return
        mounts.in_progress = None
        if not worker.asked_to_stop:  # else the alarm is the time limit for stopping
            self._timers.clear(worker)
        if subsystem in mounts.done:
            mounts.done.remove(subsystem)
            del mounts.to_unmount[subsystem]
        elif isinstance(outcome, BaseException):
            self._on_failure(worker, subsystem, outcome, now)
        else:
            mounts.done.add(subsystem)
            mounts.to_mount.pop(subsystem, None)
            if subsystem not in worker.pool.subsystems:  # it was withdrawn meanwhile
                mounts.to_unmount[subsystem] = None
            subsystem.handlers, subsystem.job_policies = tuple(outcome), job_policies
            # A successor reports the same options, and calls must go on sharing one object.
            batchings = {name: each for name, each in outcome.items() if each}
            subsystem.batchings = batchings | subsystem.batchings
            if subsystem in self._additions:
                self._additions[subsystem].mounted_in.add(worker.slot)

    def on_exit(self, worker: Worker, cause: str, stack: str | None, now: float) -> None:
        """Fail a new subsystem whose mount killed a worker, before it can kill another."""
        subsystem = worker.mounts.in_progress
        if subsystem and subsystem in self._additions:
            failure = messages.failed_mount(subsystem, cause)
            if stack:
                failure.add_note(stack)
            self.withdraw(subsystem, failure, now)

    def resolve_futures(self, now: float) -> None:
        """End the additions and removals that are decided. A busy worker is not waited for."""
        for pool, additions in list(self._pending_additions.items()):
            while additions and self._end_addition(additions[0], now):
                additions.popleft()
            if not additions:
                del self._pending_additions[pool]
        for pool, removals in list(self._pending_removals.items()):
            while removals and _end_removal(*removals[0]):
                removals.popleft()
            if not removals:
                del self._pending_removals[pool]
        self.is_busy = bool(self._pending_additions or self._pending_removals)

    def _end_addition(self, subsystem: SubsystemState, now: float) -> bool:
        """Says whether it has ended."""
        if (addition := self._additions.get(subsystem)) is None:
            return True
        pool, mounted_in = subsystem.pool, addition.mounted_in
        # A new pool must reach its full size. An old one can do without a slot that is down.
        never_ready = [slot for slot in pool.slots if not slot.was_ever_ready]
        behind = [each.slot for each in pool.workers if _is_catching_up(each)]
        if outage := next((each.outage for each in never_ready if each.outage), pool.outage):
            failure = messages.failed_mount(subsystem, str(outage), outage.__cause__)
            self.withdraw(subsystem, failure, now)
        elif mounted_in and not never_ready and all(s in mounted_in or s.outage for s in behind):
            del self._additions[subsystem]
            self._timers.clear(subsystem)
            _resolve(addition.done)
        return subsystem not in self._additions

    def _on_failure(
        self, worker: Worker, subsystem: SubsystemState, error: BaseException, now: float
    ) -> None:
        """A new subsystem is refused. One that has worked before costs this worker its place."""
        failure = messages.failed_mount(subsystem, f"{type(error).__name__}: {error}", error)
        stack = str(error.__cause__) if error.__cause__ else None
        self._environment.report(WorkerIncident("failed_mount", worker.id, str(failure), stack))
        if subsystem in self._additions:
            self.withdraw(subsystem, failure, now)
        elif subsystem in worker.pool.subsystems:
            worker.mounts.failure = failure
            if worker.state is STARTING:
                self._supervisor.stop(worker, now)
            else:
                self._supervisor.retire(worker, now)

    def _mark_outdated(self, pool: Pool, now: float) -> None:
        for worker in pool.workers:
            worker.move(OUTDATED, now)
            self.advance(worker, now)

    def _check_wait(self, subsystem: SubsystemState, now: float) -> None:
        """Fail an addition that has waited `mount_timeout_ms` for any worker to fall free."""
        pool = subsystem.pool
        # A worker that is starting or mounting has a time limit of its own, with a better message.
        is_starting = not all(slot.was_ever_ready for slot in pool.slots)
        if is_starting or any(map(_is_catching_up, pool.workers)):
            self._timers.set(subsystem, now + self._timeout_s, partial(self._check_wait, subsystem))
        else:
            why = f"no worker fell free within {self._timeout_s * 1000:g} ms (mount_timeout_ms)."
            self.withdraw(subsystem, messages.failed_mount(subsystem, why), now)


def _is_catching_up(worker: Worker) -> bool:
    """Whether the worker is behind its pool, and is not kept from mounting by other work."""
    if worker.state is MOUNTING:
        is_free = worker.multitask or not worker.tasks
        is_responsive = worker.pinged_at is None or worker.mounts.in_progress is not None
        return is_free and is_responsive
    return worker.state is STARTING


def _end_removal(subsystem: SubsystemState, done: Future) -> bool:
    """Says whether it has ended."""
    pool = subsystem.pool
    if any(pool.closed or _is_unmounting(each, subsystem) for each in pool.workers):
        return False
    _resolve(done)
    return True


def _is_unmounting(worker: Worker, subsystem: SubsystemState) -> bool:
    mounts = worker.mounts
    return _is_catching_up(worker) and (subsystem in mounts.done or subsystem is mounts.in_progress)


def _resolve(future: Future) -> None:
    if not future.done():
        future.set_result(None)
