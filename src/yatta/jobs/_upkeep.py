"""What every host does for the whole queue, apart from running jobs.

It fires schedules, releases held jobs, takes over from dead hosts, fails jobs that have expired,
and deletes old ones. It reads first, and so takes the write lock only when there is something to
write. Each kind of write has a transaction of its own, so that one which fails holds up no claim.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from math import inf

from yatta.db import DatabaseError
from yatta.jobs._rows import SECOND, GroupLine, Row, ScheduleRow
from yatta.jobs._schedules import Schedule, stored_tick_after
from yatta.jobs._stores.store import Store
from yatta.jobs._stores.table import MAX_ROWS, StoreLockedError

_log = logging.getLogger("yatta")

_SWEEP_S = 0.5
_CONFIRM_S = 0.1  # a dead host's workers are killed a moment after it, and must be gone too
_AFTER_OUTAGE_S = 1.0  # the other hosts get this long to reconnect, and to write their outcomes
_MAX_PRUNE_S = 10.0
_PRUNE_AGAIN_S = 0.05
_PRUNE_ROWS = 1_000
_RECHECK_PARKED_S = 10.0
_LOCKED_RETRY = SECOND // 4  # before another try at a schedule whose row was locked


class Upkeep:
    def __init__(
        self,
        keep_ms: float,
        clock: Callable[[], float],
        jitter: Callable[[], float],
        on_ended: Callable[[list[Row]], None],
    ) -> None:
        # The host replaces these two, from its own thread.
        self.schedules: Sequence[Schedule] = ()
        self.subsystems: Collection[str] = ()
        self.has_other_hosts = False  # as of the last sweep; any thread may read it
        self.has_key_hints = False
        self._keep_ms = keep_ms
        self._clock, self._jitter, self._on_ended = clock, jitter, on_ended
        self._sweep_at = self._prune_at = self._recheck_parked_at = 0.0
        self._next_ticks: dict[str, int] = {}  # of the schedules that have been declared
        self._declared: set[str] = set()
        self._undeclared: dict[str, tuple[ScheduleRow, int]] = {}  # each with its next tick
        self._suspects: set[str] = set()
        self._dead: set[str] = set()
        self._prunable: list[int] = []
        self._is_prune_failing = self._has_expired = False
        self._parked: list[GroupLine] = []
        self._last_group = ""

    def due_at(self) -> float:
        return min(self._sweep_at, self._prune_at)

    def idle_s(self, now: int) -> float:
        """How long until it has something to write, unless a poll finds more."""
        ticks = (self._next_ticks.get(each.name, now) for each in self.schedules)
        if self.has_key_hints or self._has_expired:
            return 0
        return (min(ticks, default=inf) - now) / SECOND

    def note_outage(self) -> None:
        self._suspects.clear()
        self._sweep_at = self._prune_at = self._clock() + _AFTER_OUTAGE_S

    def poll(self, store: Store, own_hosts: set[str], began: float) -> None:
        """`began` is when this poll did, so that the next sweep falls on a poll and adds none."""
        is_thorough = began >= self._prune_at
        if began >= self._sweep_at:
            self._sweep(store, own_hosts, is_thorough)
            self._sweep_at = began + (_CONFIRM_S if self._suspects - self._dead else _SWEEP_S)
        if is_thorough:
            self._find_undeclared(store)
            self._find_parked(store)
            self._prunable = store.prunable(self._keep_ms, _PRUNE_ROWS)
            pause_s = min(max(self._keep_ms / 2000, _SWEEP_S), _MAX_PRUNE_S)
            has_more = len(self._prunable) >= _PRUNE_ROWS
            self._prune_at = began + (_PRUNE_AGAIN_S if has_more else pause_s)

    def write(self, store: Store) -> Iterator[None]:
        """Act on what is due, yielding after each commit. What fails is found again by a poll."""
        dead, prunable, has_key_hints = self._dead, self._prunable, self.has_key_hints
        self._dead, self._prunable, self.has_key_hints = set(), [], False
        has_expired, parked = self._has_expired, self._parked
        self._has_expired, self._parked = False, []
        if dead:
            with store.transaction(writes=True):
                lost = store.take_over(dead, self._jitter)
            self._on_ended(lost)
            yield
        if self._tick(store):
            yield
        if has_key_hints:
            with store.transaction(writes=True):
                store.admit_by_key()
            yield
        if has_expired:
            with store.transaction(writes=True):
                expired = store.expire()
            self._has_expired = len(expired) == MAX_ROWS
            self._on_ended(expired)
            yield
        if parked:
            with store.transaction(writes=True):
                store.hint(parked)
            yield
        if prunable:
            self._prune(store, prunable)

    def _tick(self, store: Store) -> bool:
        now, here = store.now(), {each.name for each in self.schedules}
        due = [each for each in self.schedules if self._next_ticks.get(each.name, now) <= now]
        passed = [
            row
            for name, (row, tick) in self._undeclared.items()
            if tick <= now and name not in here and row.graph_id in self.subsystems
        ]
        if not (due or passed):
            return False
        with store.transaction(writes=True):
            ticks = {s.name: store.fire(s, declares=s.name not in self._declared) for s in due}
            for row in passed:
                store.pass_over(row.name)
        self._declared.update(name for name, tick in ticks.items() if tick)
        self._next_ticks |= {name: tick or now + _LOCKED_RETRY for name, tick in ticks.items()}
        self._undeclared |= {row.name: (row, stored_tick_after(row, store.time)) for row in passed}
        return True

    def _find_undeclared(self, store: Store) -> None:
        """Only the ticks that pass from now on count, since all hosts may have been down before."""
        known, self._undeclared = self._undeclared, {}
        for row in store.schedules():
            if row.name not in self._declared:
                old, tick = known.get(row.name, (None, 0))
                if not (
                    old and old.definition == row.definition and row.graph_id in self.subsystems
                ):
                    tick = stored_tick_after(row, store.time)
                self._undeclared[row.name] = row, tick

    def _find_parked(self, store: Store) -> None:
        """A deploy may have taken away the limit at which they wait, and no hint would tell."""
        if self._clock() >= self._recheck_parked_at:
            self._recheck_parked_at = self._clock() + _RECHECK_PARKED_S
            self._parked, self._last_group = store.parked_after(self._last_group)

    def _prune(self, store: Store, prunable: list[int]) -> None:
        """This can fail for good, as under a foreign key, and must hold up no job when it does."""
        try:
            with store.transaction(writes=True):
                store.prune(prunable, self._keep_ms)
        except StoreLockedError:
            pass
        except DatabaseError as error:
            self._prune_at = self._clock() + _MAX_PRUNE_S
            if not self._is_prune_failing:
                _log.error("Old jobs cannot be deleted. %s", error)
            self._is_prune_failing = True
        else:
            self._is_prune_failing = False

    def _sweep(self, store: Store, own_hosts: set[str], is_thorough: bool) -> None:
        suspects: set[str] = set()
        # In this order, because a host registers before it claims.
        holders, self.has_key_hints, self._has_expired = store.survey()
        if (holders := holders - own_hosts) or is_thorough or self._suspects:
            live, lapsed = store.hosts()
            self.has_other_hosts = bool(live.keys() - own_hosts)
            suspects = (holders - live.keys()) | (lapsed - own_hosts)
        self._dead, self._suspects = suspects & self._suspects, suspects
