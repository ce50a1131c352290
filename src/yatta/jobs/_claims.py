"""Decides which jobs a host claims, and how many. Like the rules, this reads no clock.

A host claims as many jobs as it has free places. Beyond that it *claims ahead*, since a commit
costs more than a trivial job: as many of a handler's jobs as it has just finished quickly. Those
cost an attempt if the host dies, so a job on its last attempt is claimed only for a free place.
"""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from itertools import takewhile
from math import floor, inf
from typing import Protocol

from yatta.jobs import _rules as rules
from yatta.jobs._rows import MILLISECOND, Head, Row, head_of

Name = tuple[str, str]  # a graph id and a handler

QUICK = 25 * MILLISECOND  # the longest run that counts as quick
_AHEAD = 100 * MILLISECOND  # about this much work is claimed ahead
_MAX_AHEAD = 400
_PATIENCE_S = 5.0


def patience_s(claimed: Row) -> float:
    """How long a host keeps a job that it cannot begin, as when calls have all of its workers.

    The job loses its turn when it is given back, so this doubles each time. Otherwise it would
    never begin if every host were busy with calls that take longer.
    """
    times_given_back = claimed.claims - claimed.attempt
    return _PATIENCE_S * 2.0 ** min(max(times_given_back, 0), 20)


class Capacity(Protocol):
    @property
    def limits(self) -> Mapping[Hashable, int]:
        """The places under each limit that applies. Handlers that share a limit share its key."""

    @property
    def batch_size(self) -> int: ...

    @property
    def max_ahead(self) -> int: ...


class ClaimPlanner:
    def __init__(self, max_running: int | None, max_at_once: int) -> None:
        self._max_running = max_running or inf
        self._max_at_once = max_at_once
        # Where each run of claimable jobs starts. A claim searches from there, and so does not
        # wade through the dead index entries that PostgreSQL keeps for an old transaction.
        self._heads: dict[tuple[str, str, int], Head] = {}
        self._held: Counter[Name] = Counter()
        self._quick_ends: defaultdict[Name, deque[int]] = defaultdict(
            lambda: deque(maxlen=_MAX_AHEAD)
        )
        self.needs_heads = True  # whether the store may have heads that are not known here

    def set_heads(self, heads: Iterable[Head]) -> None:
        self._heads = {head[:3]: head for head in heads}
        self.needs_heads = False

    def note_written(self, rows: Iterable[Row]) -> None:
        """Learn from this process's own writes, which no poll will report."""
        heads = self._heads
        for row in filter(rules.is_claimable, rows):
            known = heads.get(key := (row.graph_id, row.handler, row.priority))
            if known is None or (row.run_at, row.id) <= (known.run_at, known.id):
                heads[key] = head_of(row)

    def note_claimed(self, name: Name) -> None:
        self._held[name] += 1

    def note_stopped(self, name: Name, was_quick: bool, now: int) -> None:
        self._held[name] -= 1
        if was_quick:
            self._quick_ends[name].append(now)

    def next_due(self, now: int) -> float:
        """When the next delayed job falls due."""
        return min((head.run_at for head in self._heads.values() if head.run_at > now), default=inf)

    def wants_jobs(self, capacities: Mapping[Name, Capacity], now: int) -> bool:
        return any(self._openings(capacities, self._held, now, set()))

    def choose(
        self,
        capacities: Mapping[Name, Capacity],
        now: int,
        lock_due: Callable[[Head, int, int], list[Row]],
    ) -> list[tuple[Row, bool]]:
        """The jobs to claim, each with whether that is ahead. It does not count them as held."""
        chosen: list[tuple[Row, bool]] = []
        held, full = self._held.copy(), set[Hashable]()
        for head, free, limit in self._openings(capacities, held, now, full):
            rows = lock_due(head, now, limit + 1)  # one more, to be the next head
            count = min(free, limit)
            taken = rows[:count] + list(takewhile(lambda r: r.attempts_left > 1, rows[count:limit]))
            chosen += ((row, index >= free) for index, row in enumerate(taken))
            held[head[:2]] += len(taken)
            if len(taken) < len(rows):
                self._heads[head[:3]] = head_of(rows[len(taken)])
                # The jobs of a later head must not overtake those that are left.
                full |= self._free_places(head[:2], capacities, held)[1]
            else:
                del self._heads[head[:3]]
                self.needs_heads = True  # delayed jobs may come next
        return chosen

    def _openings(
        self,
        capacities: Mapping[Name, Capacity],
        held: Counter[Name],
        now: int,
        full: set[Hashable],
    ) -> Iterator[tuple[Head, int, int]]:
        """Each head that may be claimed from, in order, with its free places and its limit."""
        due = (h for h in self._heads.values() if h.run_at <= now and h[:2] in capacities)
        for head in sorted(due, key=lambda head: (-head.priority, head.run_at, head.id)):
            name = head[:2]
            if full.isdisjoint(capacities[name].limits):
                free, tightest = self._free_places(name, capacities, held)
                ahead = self._may_claim_ahead(name, now) if head.attempts_left > 1 else 0
                ahead = min(ahead, capacities[name].max_ahead)
                limit = min(free + ahead, self._max_running - held.total(), self._max_at_once)
                if limit > 0:
                    yield head, max(free, 0), int(limit)
                else:
                    full |= tightest  # or quick jobs, claimed ahead, would never leave it a place

    def _free_places(
        self, name: Name, capacities: Mapping[Name, Capacity], held: Counter[Name]
    ) -> tuple[int, set[Hashable]]:
        """How many more of this handler's jobs could begin now, and the limit that sets that."""
        free = {key: float(places) for key, places in capacities[name].limits.items()}
        for other, count in held.items():
            if count and (capacity := capacities.get(other)):
                for key in free.keys() & capacity.limits.keys():
                    free[key] -= count / capacity.batch_size
        tightest = min(free, key=free.__getitem__)
        return floor(free[tightest] * capacities[name].batch_size + 1e-6), {tightest}

    def _may_claim_ahead(self, name: Name, now: int) -> int:
        ends = self._quick_ends.get(name) or deque()
        while ends and ends[0] < now - _AHEAD:
            ends.popleft()
        return len(ends)
