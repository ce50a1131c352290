"""Decides which jobs a host claims, and how many. Like the rules, this reads no clock.

A host claims as many jobs as it has free places. Beyond that it *claims ahead*, since a commit
costs more than a trivial job: as many of a handler's jobs as it has just finished quickly. Those
cost an attempt if the host dies, so a job on its last attempt is claimed only for a free place.
"""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from math import floor, inf
from typing import Protocol

from yatta._wire.job_policy import JobPolicy
from yatta.jobs._rows import MILLISECOND, ClaimedJob, Head, Line, Name

QUICK = 25 * MILLISECOND  # the longest run that counts as quick
_AHEAD = 100 * MILLISECOND  # about this much work is claimed ahead
_MAX_AHEAD = 1_000
_MAX_AT_ONCE = 500
_PATIENCE_S = 5.0


def patience_s(job: ClaimedJob) -> float:
    """How long a host keeps a job that it cannot begin, as when calls have all of its workers.

    The job loses its turn when it is requeued, so this doubles each time. Otherwise it would
    never begin if every host were busy with calls that take longer.
    """
    return _PATIENCE_S * 2.0 ** min(max(job.requeues or 0, 0), 20)


class Capacity(Protocol):
    @property
    def limits(self) -> Mapping[Hashable, int]:
        """The places under each limit that applies. Handlers that share a limit share its key."""

    @property
    def batch_size(self) -> int: ...

    @property
    def linger_ms(self) -> float: ...

    @property
    def max_ahead(self) -> int: ...

    @property
    def policy(self) -> JobPolicy: ...


Capacities = Mapping[Name, Capacity]
CountHeld = Callable[[], Counter[Name]]  # it takes a while, and is not needed unless a job is due


class ClaimPlanner:
    def __init__(self, max_running: int | None) -> None:
        self._max_running = max_running or inf
        # Where each run of claimable jobs starts. A claim searches from there, and so does not
        # wade through the dead index entries that PostgreSQL keeps for an old transaction.
        self.heads: dict[Line, Head] = {}
        self.needs_heads = True  # whether the store may have heads that are not known here
        self._fruitless: set[Head] = set()  # those from which the last claim got nothing
        self._served_at: dict[Line, int] = {}
        # When each handler's latest quick jobs ended.
        self.quick_ends: defaultdict[Name, deque[int]] = defaultdict(
            lambda: deque(maxlen=_MAX_AHEAD)
        )

    def set_heads(self, heads: Iterable[Head]) -> None:
        self.heads = {head[:4]: head for head in heads}
        self._fruitless.intersection_update(self.heads.values())
        self.needs_heads = False

    def note_claimable(self, heads: Iterable[Head]) -> None:
        """Learn from this process's own writes, which no poll will report."""
        for head in heads:
            if (known := self.heads.get(line := head[:4])) is None:
                self.heads[line] = head
            elif head[4:6] <= known[4:6]:
                self.heads[line] = head._replace(blocked_until=known.blocked_until)

    def unblock(self) -> None:
        for line, head in self.heads.items():
            if head.blocked_until:
                self.heads[line] = head._replace(blocked_until=0)

    def next_due(self, now: int) -> float:
        """When the next delayed job falls due, or a rate allows another."""
        times = (max(head.run_at, head.blocked_until) for head in self.heads.values())
        return min((each for each in times if each > now), default=inf)

    def wants_jobs(self, capacities: Capacities, count_held: CountHeld, now: int) -> bool:
        due = self._due(capacities, now)
        return bool(due) and any(self._openings(due, capacities, count_held(), now, set()))

    def choose(
        self,
        capacities: Capacities,
        count_held: CountHeld,
        now: int,
        claim: Callable[[Head, int, int], tuple[int, Head | None]],
    ) -> None:
        """Claim from each head in turn. `claim` returns how many it took, and the next head."""
        held, full = count_held(), set[Hashable]()
        due = self._due(capacities, now)
        for head, free, limit in self._openings(due, capacities, held, now, full):
            is_sharing = not head.is_grouped and head.priority in _priorities_of_groups(due)
            count, next_head = claim(head, free, (limit + 1) // 2 if is_sharing else limit)
            if count:
                self._served_at[head[:4]] = now
            held[head[:2]] += count
            if next_head is None:
                del self.heads[head[:4]]
                # Delayed jobs may come next. But a head that a poll has found again is locked, and
                # to poll for it at once would be to spin.
                self.needs_heads |= count > 0 or head not in self._fruitless
                if not count:
                    self._fruitless.add(head)
            else:
                self.heads[head[:4]] = next_head
                if next_head.blocked_until <= now:
                    # The jobs of a later head must not overtake those that are left.
                    full.add(_free_places(head[:2], capacities, held)[1])

    def _due(self, capacities: Capacities, now: int) -> list[Head]:
        """Beside groups, a line of jobs with no group takes its turns as one more."""
        heads = (head for head in self.heads.values() if head[:2] in capacities)
        due = [head for head in heads if head.run_at <= now and head.blocked_until <= now]
        shared = _priorities_of_groups(due)

        def place(head: Head) -> tuple[int, ...]:
            is_sharing = not head.is_grouped and head.priority in shared
            turn_at = max(head.run_at, self._served_at.get(head[:4], 0) if is_sharing else 0)
            return -head.priority, turn_at, head.run_at, head.id

        return sorted(due, key=place)

    def _openings(
        self,
        due: list[Head],
        capacities: Capacities,
        held: Counter[Name],
        now: int,
        full: set[Hashable],
    ) -> Iterator[tuple[Head, int, int]]:
        """Each head that may be claimed from, in order, with its free places and its limit."""
        for head in due:
            name = head[:2]
            if full.isdisjoint(capacities[name].limits):
                free, tightest = _free_places(name, capacities, held)
                ahead = self._may_claim_ahead(name, now) if head.attempts_left > 1 else 0
                ahead = min(ahead, capacities[name].max_ahead)
                limit = min(free + ahead, self._max_running - held.total(), _MAX_AT_ONCE)
                if limit > 0:
                    yield head, max(free, 0), int(limit)
                else:
                    full.add(tightest)  # or quick jobs, claimed ahead, would never leave it a place

    def _may_claim_ahead(self, name: Name, now: int) -> int:
        ends = self.quick_ends.get(name) or deque()
        while ends and ends[0] < now - _AHEAD:
            ends.popleft()
        return len(ends)


def _priorities_of_groups(heads: list[Head]) -> set[int]:
    return {head.priority for head in heads if head.is_grouped}


def _free_places(name: Name, capacities: Capacities, held: Counter[Name]) -> tuple[int, Hashable]:
    """How many more of this handler's jobs could begin now, and the limit that sets that."""
    free = {key: float(places) for key, places in capacities[name].limits.items()}
    for other, count in held.items():
        if capacity := capacities.get(other):
            used = count / capacity.batch_size
            if capacity.linger_ms and other != name:
                used = floor(used)  # a batch that is waiting to fill has no worker yet
            for key in free.keys() & capacity.limits.keys():
                free[key] -= used
    tightest = min(free, key=free.__getitem__)
    return floor(free[tightest] * capacities[name].batch_size + 1e-6), tightest
