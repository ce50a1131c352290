"""A host's producer: in each commit it settles the attempts that have stopped, and claims more.

Nothing in memory relies on a write until its commit has returned. A commit whose answer was lost
may still have taken effect: its reports are then written again, which changes nothing, and its
claims are found by `poll`, and given back.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import inf
from operator import attrgetter
from typing import Any

from yatta._wire.job_policy import JobPolicy
from yatta.jobs._filter import is_paused
from yatta.jobs._lease import Lease
from yatta.jobs._planner import QUICK, Capacity, ClaimPlanner
from yatta.jobs._rows import RUNNING, SECOND, AttemptReport, ClaimedJob, Head, Name, Verdict
from yatta.jobs._stores.store import Store
from yatta.jobs._stores.table import MAX_BYTES, Changes

ClaimKey = tuple[int, int]  # a job's id, and its `claims`

_RECHECK_S = 120.0  # how long after a failure its commit might still come to light
_LOCKED_RETRY_S = 0.1  # before another try at the outcome of a job whose row was locked
_REPUBLISH_S = 10.0
_MIN_HINT_RETRY_S, _MAX_HINT_RETRY_S = 0.005, 0.5

_name = attrgetter("name")


@dataclass(slots=True, eq=False)
class Claim:
    """A job that this host holds, from the commit of its claim until its attempt has stopped."""

    job: ClaimedJob
    name: Name
    policy: JobPolicy
    is_ahead: bool
    lease: Lease
    stored_at: int  # the time of the claim, by the store's clock
    claimed_at: float  # the same, by the host's
    # The host's own notes.
    run: Any = None
    stopped_for: tuple[str, str] | None = None  # the error to store, if the host has stopped it
    is_requeued: bool = False
    reported: tuple[str | None, str | None] = (None, None)  # its worker and its progress


class Producer:
    """It runs in the database loop. Any thread may read `held` and `pauses`,
    add to `reports`, and `offer`."""

    def __init__(
        self,
        lease: Callable[[], Lease],
        is_taking_work: Callable[[], bool],
        max_running: int | None,
        clock: Callable[[], float],
        jitter: Callable[[], float],
        on_claimed: Callable[[list[Claim]], None],
        on_unwanted: Callable[[list[Claim]], None],
    ) -> None:
        self.held: dict[ClaimKey, Claim] = {}
        self.reports: deque[AttemptReport] = deque()
        self.planner = ClaimPlanner(max_running)
        self.pauses: list[str] = []
        self._lease, self._clock, self._jitter = lease, clock, jitter
        self._is_taking_work = is_taking_work
        self._on_claimed, self._on_unwanted = on_claimed, on_unwanted
        self._offer: tuple[Mapping[Name, Capacity], float] = {}, -inf
        self._unwritten: dict[ClaimKey, AttemptReport] = {}
        self._locked: dict[ClaimKey, AttemptReport] = {}  # also unwritten, until the next try
        self._retry_locked_at = self._recheck_claims_until = -inf
        self._needs_poll = self._has_polled = False
        self._published: dict[Name, JobPolicy] = {}
        self._republish_at = -inf
        self._follow_hints_at, self._hint_retry_s = inf, _MIN_HINT_RETRY_S

    def offer(self, capacities: Mapping[Name, Capacity], until: float) -> None:
        """Say for which handlers to claim. A host whose loop is blocked lets this run out."""
        self._offer = capacities, until

    def is_empty(self) -> bool:
        return not (self.held or self.reports or self._unwritten or self._locked)

    def own_hosts(self) -> set[str]:
        """The ids, past and present, under which this host may have work running."""
        return {self._lease().host, *(claim.lease.host for claim in self.held.values())}

    def needs_poll(self) -> bool:
        """Whether this process's own writes have left something to find out."""
        return self.planner.needs_heads or self._needs_poll

    def poll(self, store: Store) -> None:
        """Find out what other processes have enqueued, cancelled or taken over."""
        self.planner.set_heads(store.heads())
        self._has_polled = True  # until then, a job made here could overtake older ones
        self.pauses = store.pauses()
        if store.has_hints():
            self._follow_hints_at = -inf
        if self.held or self._clock() < self._recheck_claims_until:
            lease = self._lease()
            states = store.held_by(lease.host)
            ours = ((key, claim) for key, claim in self.held.items() if claim.lease is lease)
            if unwanted := [claim for key, claim in ours if states.get(key) != RUNNING]:
                self._on_unwanted(unwanted)
            for key in states.keys() - self.held.keys() - self._locked.keys():
                self._unwritten.setdefault(key, AttemptReport(*key, Verdict.NOT_BEGUN))
        self._needs_poll = False

    def note_changes(self, changes: Changes) -> None:
        self.planner.note_claimable(changes.claimable)
        self._needs_poll |= changes.needs_poll
        self.pauses += changes.paused
        self.planner.needs_heads |= changes.has_parked  # other fronts may follow that one
        if changes.may_unblock:
            self.planner.unblock()
        if changes.has_hints:
            self._follow_hints_at = -inf
        elif changes.has_locked_hints:
            self._follow_hints_at = min(self._follow_hints_at, self._clock() + self._hint_retry_s)

    def note_failure(self) -> None:
        self.planner.needs_heads = True
        self._recheck_claims_until = self._clock() + _RECHECK_S

    def has_work(self, now: int) -> bool:
        self._collect_reports(now)
        if self._unwritten or self._clock() >= self._follow_hints_at:
            return True
        capacities, count_held = self._demand()
        # A job may fail elsewhere, by expiring, before this host has claimed any.
        is_urgent = any(policy.on_failure for policy in self._unpublished(capacities).values())
        return is_urgent or self.planner.wants_jobs(capacities, count_held, now)

    def idle_s(self, now: int) -> float:
        """How long until it has work, unless something wakes it."""
        if self.has_work(now):
            return 0
        retry_s = self._retry_locked_at - self._clock() if self._locked else inf
        return min(
            (self.planner.next_due(now) - now) / SECOND,
            retry_s,
            self._follow_hints_at - self._clock(),
        )

    def write(self, store: Store) -> Callable[[], None]:
        """Settle and claim. Returns what to call once that is committed."""
        claimed_at, lease = self._clock(), self._lease()
        self._collect_reports(store.time)
        reports, changes = self._next_reports(), store.changes
        capacities, count_held = self._demand()
        if claimed_at >= self._republish_at:  # a host with other code may have come and gone
            self._published, self._republish_at = {}, claimed_at + _REPUBLISH_S
        if policies := self._unpublished(capacities):
            store.publish(policies)
        locked = store.settle(reports, self._jitter) if reports else set()
        if follows_hints := changes.has_hints or claimed_at >= self._follow_hints_at:
            store.follow_hints()
        # The rows that this transaction has made claimable may be claimed in it.
        self.planner.note_claimable(changes.claimable)
        if changes.may_unblock:
            self.planner.unblock()
            changes.may_unblock = False
        claims: list[Claim] = []

        def claim(head: Head, free: int, limit: int) -> tuple[int, Head | None]:
            name, time = head[:2], store.time
            policy = capacities[name].policy
            jobs, next_head = store.claim(head, lease.host, free, limit, policy)
            claims.extend(
                Claim(job, name, policy, index >= free, lease, time, claimed_at)
                for index, job in enumerate(jobs)
            )
            return len(jobs), next_head

        self.planner.choose(capacities, count_held, store.time, claim)
        if changes.claimable and claims:  # nobody need hear of those that were claimed here
            taken = {claim.job.id for claim in claims}
            changes.claimable[:] = (r for r in changes.claimable if r.id not in taken)

        def on_commit() -> None:
            self._published |= policies
            if follows_hints:
                longer_s = min(2 * self._hint_retry_s, _MAX_HINT_RETRY_S)
                self._hint_retry_s = longer_s if changes.has_locked_hints else _MIN_HINT_RETRY_S
                self._follow_hints_at = inf
            for report in reports:
                del self._unwritten[report[:2]]
            if locked:
                self._locked |= {each[:2]: each for each in reports if each.id in locked}
                self._retry_locked_at = self._clock() + _LOCKED_RETRY_S
            if claims:
                self.held.update({claim.job[:2]: claim for claim in claims})
                self._on_claimed(claims)

        return on_commit

    def _demand(self) -> tuple[Mapping[Name, Capacity], Callable[[], Counter[Name]]]:
        (capacities, until), now = self._offer, self._clock()
        is_offered = self._has_polled and now < until
        may_claim = is_offered and self._is_taking_work() and not self._lease().is_at_risk(now)
        if self.pauses:
            capacities = {
                n: each for n, each in capacities.items() if not is_paused(n, self.pauses)
            }
        return capacities if may_claim else {}, lambda: Counter(map(_name, self.held.values()))

    def _unpublished(self, capacities: Mapping[Name, Capacity]) -> dict[Name, JobPolicy]:
        known = self._published
        return {n: each.policy for n, each in capacities.items() if each.policy != known.get(n)}

    def _collect_reports(self, now: int) -> None:
        if self._locked and self._clock() >= self._retry_locked_at:
            self._unwritten, self._locked = self._locked | self._unwritten, {}
        reports, unwritten, held = self.reports, self._unwritten, self.held
        while reports:
            job_id, claims, verdict, began_at, stopped_at, *_ = report = reports.popleft()
            unwritten[key := (job_id, claims)] = report
            if self._locked:
                self._locked.pop(key, None)
            if verdict is not Verdict.STILL_RUNNING:
                name = held.pop(key).name
                if began_at and stopped_at and stopped_at - began_at < QUICK:
                    self.planner.quick_ends[name].append(now)

    def _next_reports(self) -> list[AttemptReport]:
        reports, room = [], MAX_BYTES
        for report in self._unwritten.values():
            reports.append(report)
            if (room := room - len(report.result or report.error or "")) <= 0:
                break
        return reports
