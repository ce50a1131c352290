"""A host's work on the database thread. A *round* writes outcomes, fires schedules and claims.

Nothing in memory relies on a write until its commit has returned. A commit whose answer was lost
may still have taken effect: its reports are then written again, which changes nothing, and its
claims are found by `look`, and given back.
"""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from math import inf
from time import monotonic
from typing import NamedTuple, Protocol

from yatta.jobs import _rules as rules
from yatta.jobs._claims import QUICK, Capacity, ClaimPlanner, Name
from yatta.jobs._lease import Lease
from yatta.jobs._rows import CANCELLED, RUNNING, SECOND, AttemptReport, Row, Verdict, arguments_of
from yatta.jobs._schedules import Schedule
from yatta.jobs._stores.base import MAX_ROWS, Store
from yatta.jobs._upkeep import Upkeep

ClaimKey = tuple[int, int]  # a job's id, and its `claims`

_DOUBT_S = 120.0  # how long after a failure its commit might still come to light
_jitter = random.Random().random  # the program may have seeded the shared generator


class Claim(NamedTuple):
    row: Row
    args: list[object]
    kwargs: dict[str, object]
    is_ahead: bool
    lease: Lease
    claimed_at: float  # the row's `began_at`, on the monotonic clock


class JobHost(Protocol):
    """The side that runs on the loop. These are called from the database thread."""

    def capacities(self) -> Mapping[Name, Capacity]: ...
    def schedules(self) -> Iterable[Schedule]: ...
    def lease(self) -> Lease: ...
    def leave_if_abandoned(self, store: Store) -> None: ...
    def start_soon(self, claims: list[Claim]) -> None: ...
    def cancel_soon(self, keys: list[ClaimKey]) -> None: ...


class Rounds:
    def __init__(self, host: JobHost, max_running: int | None, keep_ms: float) -> None:
        self.reports: deque[AttemptReport] = deque()  # any thread may add to it
        self.upkeep = Upkeep(keep_ms, _jitter)
        self.host = host
        self._planner = ClaimPlanner(max_running, MAX_ROWS)
        self._held: dict[ClaimKey, Claim] = {}  # until its outcome has been written
        self._unwritten: dict[ClaimKey, AttemptReport] = {}
        self._next_ticks: dict[str, int] = {}  # of the schedules that have been declared
        self._has_cancellations = False
        self._doubts_until = -inf

    def is_empty(self) -> bool:
        return not (self._held or self._unwritten or self.reports)

    def needs_look(self) -> bool:
        """Whether this process's own writes have left something to find out."""
        return self._planner.needs_heads or self._has_cancellations

    def busy_hosts(self) -> set[str]:
        """The ids, past and present, under which this host may have work running."""
        return {self.host.lease().host, *(claim.lease.host for claim in self._held.values())}

    def seconds_until_due(self, now: int) -> float:
        ticks = (tick for tick in self._next_ticks.values() if tick > now)
        return (min(self._planner.next_due(now), min(ticks, default=inf)) - now) / SECOND

    def look(self, store: Store) -> None:
        """Find out what other processes have enqueued, cancelled or taken over."""
        self._planner.set_heads(store.heads())
        if self._held or monotonic() < self._doubts_until:
            host = self.host.lease().host
            states = {(job_id, claims): state for job_id, claims, state in store.held_by(host)}
            if unwanted := [
                key
                for key, claim in self._held.items()
                if claim.lease.host == host and states.get(key) != RUNNING
            ]:
                self.host.cancel_soon(unwanted)
            for key in states.keys() - self._held.keys():
                self._unwritten[key] = AttemptReport(*key, Verdict.NOT_BEGUN)
        self._has_cancellations = False

    def note_written(self, rows: list[Row]) -> None:
        self._planner.note_written(rows)
        self._has_cancellations |= any(row.state == CANCELLED and row.host for row in rows)

    def note_failure(self) -> None:
        self._planner.needs_heads = True
        self._doubts_until = monotonic() + _DOUBT_S

    def has_writes(self, now: int) -> bool:
        self._collect_reports(now)
        if self._unwritten or self._due_schedules(now):
            return True
        return self._planner.wants_jobs(self._capacities(), now)

    def write(self, store: Store, now: int) -> Callable[[], None]:
        """Make this round's writes, and return what to call once they are committed."""
        began_at = monotonic()
        self._collect_reports(now)
        self._settle(store, now)
        next_ticks = {each.name: self._fire(store, each, now) for each in self._due_schedules(now)}
        self._planner.note_written(store.written)
        claims = self._claim(store, now, began_at)

        def after_commit() -> None:
            for key, report in self._unwritten.items():
                if report.verdict is not Verdict.STILL_RUNNING:
                    self._held.pop(key, None)
            self._unwritten.clear()
            self._next_ticks |= next_ticks
            for claim in claims:
                row = claim.row
                self._held[row.id, row.claims] = claim
                self._planner.note_claimed((row.graph_id, row.handler))
            if claims:
                self.host.start_soon(claims)

        return after_commit

    def _capacities(self) -> Mapping[Name, Capacity]:
        return self.host.capacities() if self.host.lease().is_valid() else {}

    def _collect_reports(self, now: int) -> None:
        while self.reports:
            report = self.reports.popleft()
            self._unwritten[key := (report.job_id, report.claims)] = report
            if report.verdict is not Verdict.STILL_RUNNING:
                row, began, stopped = self._held[key].row, report.began_at, report.stopped_at
                was_quick = began is not None and stopped is not None and stopped - began < QUICK
                self._planner.note_stopped((row.graph_id, row.handler), was_quick, now)

    def _settle(self, store: Store, now: int) -> None:
        rows = {row.id: row for row in store.lock({job_id for job_id, _ in self._unwritten})}
        changed = []
        for report in self._unwritten.values():
            row = rows.get(report.job_id)
            if row and (settled := rules.settle(row, report, now, _jitter())) is not row:
                changed.append(settled)
        store.save(changed)

    def _claim(self, store: Store, now: int, claimed_at: float) -> list[Claim]:
        lease, claims, rows = self.host.lease(), [], []
        for waiting, is_ahead in self._planner.choose(self._capacities(), now, store.lock_due):
            row = rules.claim(waiting, lease.host, now)
            if (arguments := arguments_of(row)) is None:
                row = rules.fail_as_corrupt(row, now)
            else:
                claims.append(Claim(row, *arguments, is_ahead, lease, claimed_at))
            rows.append(row)
        store.save(rows)
        return claims

    def _due_schedules(self, now: int) -> list[Schedule]:
        return [each for each in self.host.schedules() if self._next_ticks.get(each.name, 0) <= now]

    def _fire(self, store: Store, schedule: Schedule, now: int) -> int:
        """Returns its next tick."""
        row = stored = store.lock_schedule(schedule.declare(None, now))
        if schedule.name not in self._next_ticks:
            row = schedule.declare(row, now)
        last_job = next(iter(store.lock([] if row.job_id is None else [row.job_id])), None)
        row, job = schedule.fire(row, last_job, now)
        if job is not None:
            [made], _ = store.insert([job], now)
            row = row._replace(job_id=made.id)
        if row != stored:
            store.save_schedule(row)
        return schedule.tick_after(row.settled_until)
