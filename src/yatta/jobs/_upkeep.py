"""What every host does for the whole queue: take over from dead hosts, and delete old jobs."""

from __future__ import annotations

import logging
from collections.abc import Callable
from time import monotonic

from yatta.db import DatabaseError
from yatta.jobs import _rules as rules
from yatta.jobs._rows import Row
from yatta.jobs._stores.base import Store, StoreLockedError

_log = logging.getLogger("yatta")

_SWEEP_S = 0.5
_CONFIRM_S = 0.1  # a dead host's workers are killed a moment after it, and must be gone too
_AFTER_OUTAGE_S = 1.0  # the other hosts get this long to reconnect, and to write their outcomes
_MAX_PRUNE_S = 10.0
_PRUNE_AGAIN_S = 0.05
_PRUNE_ROWS = 1_000


class Upkeep:
    """It reads first, and so takes the write lock only when there is something to write."""

    def __init__(self, keep_ms: float, jitter: Callable[[], float]) -> None:
        self.has_other_hosts = False  # as of the last look at them; any thread may read it
        self._keep_ms = keep_ms
        self._jitter = jitter
        self._sweep_at = self._prune_at = 0.0
        self._suspects: set[str] = set()
        self._dead: set[str] = set()
        self._expired: list[tuple[list[int], int]] = []
        self._is_prune_failing = False

    def due_at(self) -> float:
        return min(self._sweep_at, self._prune_at)

    def note_outage(self) -> None:
        self._suspects.clear()
        self._sweep_at = self._prune_at = monotonic() + _AFTER_OUTAGE_S

    def look(self, store: Store, now: int, own_hosts: set[str], began: float) -> None:
        """`began` is when this poll did, so that the next sweep falls on a poll and adds none."""
        if began >= self._sweep_at:
            self._sweep(store, own_hosts, is_thorough=began >= self._prune_at)
            self._sweep_at = began + (_CONFIRM_S if self._suspects - self._dead else _SWEEP_S)
        if began >= self._prune_at:
            self._expired = [
                (ids, time)
                for state, time in rules.expiry_times(self._keep_ms, now).items()
                if (ids := store.expired(state, time, _PRUNE_ROWS))
            ]
            pause_s = min(max(self._keep_ms / 2000, _SWEEP_S), _MAX_PRUNE_S)
            has_more = any(len(ids) == _PRUNE_ROWS for ids, _ in self._expired)
            self._prune_at = began + (_PRUNE_AGAIN_S if has_more else pause_s)

    def write(self, store: Store) -> list[Row]:
        """Act on what `look` found, and return the rows written. If this fails, it looks again."""
        dead, expired = self._dead, self._expired
        self._dead, self._expired = set(), []
        if expired:
            self._prune(store, expired)
        if not dead:
            return []
        with store.transaction(writes=True) as now:
            store.forget_hosts(dead)
            rows = store.lock([job_id for host in dead for job_id, *_ in store.held_by(host)])
            store.save([rules.lose(r, now, self._jitter()) for r in rows if r.host in dead])
        return store.written

    def _prune(self, store: Store, expired: list[tuple[list[int], int]]) -> None:
        """This can fail for good, as under a foreign key, and must hold up no job when it does."""
        try:
            with store.transaction(writes=True):
                for ids, ended_before in expired:
                    store.delete(ids, ended_before)
        except StoreLockedError:
            pass
        except DatabaseError as error:
            self._prune_at = monotonic() + _MAX_PRUNE_S
            if not self._is_prune_failing:
                _log.error("Old jobs cannot be deleted. %s", error)
            self._is_prune_failing = True
        else:
            self._is_prune_failing = False

    def _sweep(self, store: Store, own_hosts: set[str], *, is_thorough: bool) -> None:
        suspects: set[str] = set()
        # In this order, because a host registers before it claims.
        if (holders := store.holders() - own_hosts) or is_thorough or self._suspects:
            live, lapsed = store.live_hosts()
            self.has_other_hosts = bool(live - own_hosts)
            suspects = (holders - live) | (lapsed - own_hosts)
        self._dead, self._suspects = suspects & self._suspects, suspects
