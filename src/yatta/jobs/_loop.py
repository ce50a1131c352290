"""The database loop, which is all that uses a queue's own connection.

In each step it serves the reads that have come, polls if that is due, and makes one commit for the
callers' writes and the producer's. The longer a commit takes, the more the next one carries.

If that transaction fails before its commit, each call is tried again alone, so that one which is
locked out or refused holds up no other. If the commit itself fails, nobody knows whether it took
effect, and so each caller gets the error.
"""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import copy
from enum import Enum, auto
from itertools import groupby
from math import inf
from operator import attrgetter
from typing import Any, NamedTuple

from yatta.db import DatabaseError
from yatta.jobs._calls import PENDING, DatabaseCall, answer
from yatta.jobs._producer import Producer
from yatta.jobs._stores.store import Store
from yatta.jobs._stores.table import StoreLockedError
from yatta.jobs._upkeep import Upkeep

_log = logging.getLogger("yatta")

Call = DatabaseCall[Any]

_LOCK_TIMEOUT_S = 30.0
_LOCK_WARNING_S = 5.0
_MAX_CALLS = 1_000  # in one transaction
_RETRY_S = 0.25  # after the store has failed
# Between two polls: at least this long, and several times what the last one took, up to a bound.
_MIN_POLL_GAP_S, _POLL_GAP_FACTOR, _MAX_POLL_GAP_S = 0.025, 5, 0.5


class HostWork(NamedTuple):
    """What the loop also does while the queue is entered."""

    producer: Producer
    upkeep: Upkeep
    before_step: Callable[[], None] = lambda: None


class _Stage(Enum):
    BEGINNING = auto()
    WORKING = auto()
    COMMITTING = auto()


class DatabaseLoop:
    def __init__(self, store: Store, clock: Callable[[], float]) -> None:
        self.store = store
        self.host: HostWork | None = None
        self.is_poll_wanted = False  # any thread may set it
        self._clock = clock
        self._reads: deque[Call] = deque()
        self._writes: deque[Call] = deque()
        self._alone: deque[Call] = deque()
        self._waits: dict[int, list[Call]] = {}  # by the job that has yet to end
        self._polled_at = self._may_poll_at = self._retry_at = -inf
        self._lock_warning_at: float | None = None  # while the producer is locked out
        self._is_failing = False

    def is_busy(self) -> bool:
        return bool(self._reads or self._writes or self._alone) or self._poll_at() < inf

    def step(self, calls: Iterable[Call]) -> float:
        """Do what is due, and say how long the thread may then sleep."""
        self._accept(calls)
        if self.host:
            self.host.before_step()
        host = self.host if self._clock() >= self._retry_at else None
        try:
            self._serve(self._reads, len(self._reads), writes=False)
            if self._clock() >= self._poll_at():
                self._poll(host)
            # A job that is enqueued here can be claimed in the same commit.
            has_work = host and (host.producer.has_work(self.store.now()) or self._writes)
            self._serve(self._writes, _MAX_CALLS, host.producer if host and has_work else None)
            self._serve(self._alone, 1)
            if host:
                with suppress(StoreLockedError):
                    for _ in host.upkeep.write(self.store):
                        self._after_commit()
            return self._sleep_s()
        except Exception as error:
            self._note_failure(error)
            return 0 if self._reads or self._writes or self._alone else _RETRY_S

    def _accept(self, calls: Iterable[Call]) -> None:
        give_up_at = self._clock() + _LOCK_TIMEOUT_S
        for call in calls:
            call.give_up_at = give_up_at
            if call.writes is not None:
                (self._writes if call.writes else self._reads).append(call)
                continue
            try:
                answer(self._apply([call]))
            except Exception as error:
                _fail([call], error)

    def _serve(
        self, source: deque[Call], most: int, producer: Producer | None = None, writes: bool = True
    ) -> None:
        """One transaction. It raises only for the producer, whose work must then be tried again."""
        taken = (source.popleft() for _ in range(min(len(source), most)))
        batch = [call for call in taken if not call.is_abandoned()]
        if not (batch or producer):
            return
        stage = _Stage.BEGINNING
        try:
            with self.store.transaction(writes=writes):
                stage = _Stage.WORKING
                outcomes = self._apply(batch)
                on_commit = producer and producer.write(self.store)
                stage = _Stage.COMMITTING
        except StoreLockedError as error:
            self._note_locked(batch, error, source if stage is _Stage.BEGINNING else None)
            if producer and stage is _Stage.BEGINNING:
                self._warn_if_locked_out(error)
            elif producer:
                producer.note_failure()
            return
        except Exception as error:
            if stage is _Stage.WORKING and writes and (producer or len(batch) > 1):
                self._alone += batch
            else:
                _fail(batch, error)
            while stage is _Stage.BEGINNING and writes and (self._writes or self._alone):
                _fail([(self._writes or self._alone).popleft()], error)
            if producer:
                raise
            return
        if on_commit:
            self._lock_warning_at = None
            on_commit()
        self._answer(outcomes)
        if writes:
            self._after_commit()

    def _apply(self, batch: list[Call]) -> list[tuple[Call, object]]:
        outcomes: list[tuple[Call, object]] = []
        for operation, group in groupby(batch, attrgetter("operation")):
            calls = list(group)
            results = operation(self.store, [call.argument for call in calls])
            outcomes += zip(calls, results, strict=True)
        return outcomes

    def _answer(self, outcomes: list[tuple[Call, object]]) -> None:
        for call, outcome in outcomes:
            if outcome is PENDING:
                self._waits.setdefault(call.argument, []).append(call)
        answer(each for each in outcomes if each[1] is not PENDING)

    def _after_commit(self) -> None:
        changes = self.store.changes
        if self.host:
            self.host.producer.note_changes(changes)
            self.host.upkeep.has_key_hints |= changes.has_key_hints
        if self._is_failing:
            self._is_failing = False
            _log.info("The job queue can use its database again.")
        if self._waits and (ended := self._waits.keys() & changes.ended):
            try:
                with self.store.transaction(writes=False):
                    self._check_waits(ended)
            except DatabaseError:
                self.is_poll_wanted = True

    def _check_waits(self, ids: Iterable[int]) -> None:
        ids = list(ids)
        calls = [call for each in ids for call in self._waits[each] if not call.is_abandoned()]
        outcomes = self._apply(calls)
        for each in ids:
            del self._waits[each]
        self._answer(outcomes)

    def _poll_at(self) -> float:
        interval_s = self.store.poll_interval_s(
            is_hosting=self.host is not None, is_waiting=bool(self._waits)
        )
        if interval_s == inf:
            return inf
        at = self._polled_at + interval_s
        if self.is_poll_wanted or (self.host and self.host.producer.needs_poll()):
            at = -inf
        elif self.host:
            at = min(at, self.host.upkeep.due_at())
        return max(at, self._may_poll_at, self._retry_at)

    def _poll(self, host: HostWork | None) -> None:
        """Find out what other processes have done."""
        self._polled_at = began = self._clock()
        is_wanted, self.is_poll_wanted = self.is_poll_wanted, False
        is_wanted |= self.store.has_changed() or bool(host and host.producer.needs_poll())
        is_upkeep_due = host and began >= host.upkeep.due_at()
        if not is_wanted:
            gone = [n for n, calls in self._waits.items() if all(c.is_abandoned() for c in calls)]
            self._check_waits(gone)
        if (is_wanted and (host or self._waits)) or is_upkeep_due:
            with self.store.transaction(writes=False):
                if is_wanted:
                    self._check_waits(self._waits)
                if host and is_wanted:
                    host.producer.poll(self.store)
                if host and is_upkeep_due:
                    host.upkeep.poll(self.store, host.producer.own_hosts(), began)
        gap_s = min(_POLL_GAP_FACTOR * (self._clock() - began), _MAX_POLL_GAP_S)
        self._may_poll_at = began + max(gap_s, _MIN_POLL_GAP_S)

    def _note_locked(self, batch: list[Call], error: Exception, source: deque[Call] | None) -> None:
        """Put the calls back where they were, or else behind those that go alone."""
        now = self._clock()
        advice = "If the transaction is the caller's own, pass its connection to options()."
        timeout = DatabaseError(f"{error} Gave up after {_LOCK_TIMEOUT_S:g} s. {advice}")
        _fail((call for call in batch if call.give_up_at <= now), timeout)
        for call in reversed(batch) if source is not None else batch:
            if call.give_up_at <= now:
                pass
            elif source is not None:
                source.appendleft(call)
            else:
                (self._alone if call.writes else self._reads).append(call)

    def _warn_if_locked_out(self, error: Exception) -> None:
        now = self._clock()
        self._lock_warning_at = self._lock_warning_at or now + _LOCK_WARNING_S
        if now >= self._lock_warning_at:
            self._lock_warning_at = inf
            _log.warning("%s This host can begin and end no job until that is over.", error)

    def _note_failure(self, error: Exception) -> None:
        self._retry_at, self.is_poll_wanted = self._clock() + _RETRY_S, True
        if self.host:
            self.host.producer.note_failure()
            self.host.upkeep.note_outage()
        if not self._is_failing:
            self._is_failing = True
            unexpected = None if isinstance(error, DatabaseError) else error
            _log.error("%s The job queue will keep trying.", error, exc_info=unexpected)

    def _sleep_s(self) -> float:
        if self._reads or self._writes or self._alone:
            return 0
        sleep_s = self._poll_at() - self._clock()
        if self.host and self._clock() >= self._retry_at:
            now = self.store.now()
            sleep_s = min(sleep_s, self.host.producer.idle_s(now), self.host.upkeep.idle_s(now))
        return sleep_s


def _fail(calls: Iterable[Call], error: Exception) -> None:
    answer((call, copy(error)) for call in calls)  # each caller adds its own traceback
