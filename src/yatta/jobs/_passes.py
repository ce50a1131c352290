"""What the database thread does. In each *pass* it serves the reads that have come, polls if that
is due, and makes one commit. The longer a commit takes, the more the next one carries.
"""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from math import inf
from time import monotonic
from typing import Any

from yatta.db import DatabaseError
from yatta.jobs._errors import JobNotFoundError
from yatta.jobs._requests import Answers, Errand, Read, StoreRequest, Wait, Write
from yatta.jobs._rounds import Rounds
from yatta.jobs._rows import Row
from yatta.jobs._stores.base import Store, StoreLockedError
from yatta.jobs._waiters import Waiters
from yatta.jobs._writer import LOCK_TIMEOUT_S, Writer

_log = logging.getLogger("yatta")

_RETRY_S = 0.25  # after the store has failed
# Between two polls: at least this long, and several times what the last one took, up to a bound.
_MIN_POLL_GAP_S, _POLL_GAP_FACTOR, _MAX_POLL_GAP_S = 0.025, 5, 0.5


class Passes:
    """All that the thread knows between one pass and the next."""

    def __init__(self, store: Store, wake: Callable[[], None]) -> None:
        self.store = store
        self.rounds: Rounds | None = None  # while the queue is entered
        self._wake = wake
        self._answers = Answers()
        self._writer = Writer(self._answers)
        self._waiters = Waiters(self._answers)
        self._postponed: list[StoreRequest[Any]] = []  # reads that found the store locked
        self._locked_since: float | None = None
        self._polled_at = self._may_poll_at = self._retry_at = -inf
        self._needs_look = self._is_failing = False

    def is_busy(self) -> bool:
        return bool(self.rounds or self._writer or self._waiters or self._postponed)

    def hasten_poll(self) -> None:
        """Any thread."""
        if not self._needs_look:
            self._needs_look = True
            self._wake()

    def run(self, requests: list[StoreRequest[Any]]) -> float:
        """Make one pass, and say how long the thread may then sleep."""
        postponed, self._postponed = self._postponed, []
        self._accept([*(each for each in postponed if not each.has_departed()), *requests])
        self._answers.send()
        if self.rounds:
            self.rounds.host.leave_if_abandoned(self.store)
        rounds = self.rounds if monotonic() >= self._retry_at else None
        try:
            if monotonic() >= self._poll_at():
                self._poll(rounds)
            self._note_written(self._writer.write(self.store, rounds))
            self._note_written(self._writer.write_one_alone(self.store))
            if rounds:
                with suppress(StoreLockedError):
                    self._note_written(rounds.upkeep.write(self.store))
            return self._sleep_s()
        except Exception as error:
            self._note_failure(error)
            return 0 if self._writer else _RETRY_S
        finally:
            self._answers.send()

    def _accept(self, requests: list[StoreRequest[Any]]) -> None:
        reads: deque[Read[Any]] = deque()
        waits: list[Wait] = []
        for request in requests:
            if isinstance(request, Write):
                self._writer.add(request)
            elif isinstance(request, Read):
                reads.append(request)
            elif isinstance(request, Wait):
                waits.append(request)
            elif isinstance(request, Errand):
                try:
                    self._answers.add(request, request.work(self.store))
                except Exception as error:
                    self._answers.add(request, error)
        if reads or waits:
            self._read(reads, waits)
        if not self._postponed:
            self._locked_since = None

    def _read(self, reads: deque[Read[Any]], waits: list[Wait]) -> None:
        try:
            with self.store.transaction(writes=False) as now:
                while reads:
                    try:
                        self._answers.add(reads[0], reads[0].work(self.store, now))
                    except JobNotFoundError as error:
                        self._answers.add(reads[0], error)
                    reads.popleft()
                if waits:
                    self._waiters.add(self.store, waits)
                    waits = []
        except Exception as error:
            # As when another process is making the tables.
            if isinstance(error, StoreLockedError):
                self._locked_since = self._locked_since or monotonic()
                if monotonic() < self._locked_since + LOCK_TIMEOUT_S:
                    self._postponed = [*reads, *waits]
                    return
            for request in (*reads, *waits):
                self._answers.add(request, copy(error))

    def _poll_at(self) -> float:
        if not (self.rounds or self._waiters):
            return inf
        interval_s = self.store.WAIT_POLL_S if self._waiters else self.store.POLL_S
        at = self._polled_at + interval_s
        if self._needs_look or (self.rounds and self.rounds.needs_look()):
            at = -inf
        elif self.rounds:
            at = min(at, self.rounds.upkeep.due_at())
        return max(at, self._may_poll_at, self._retry_at)

    def _poll(self, rounds: Rounds | None) -> None:
        self._polled_at = began = monotonic()
        needs_look, self._needs_look = self._needs_look, False
        needs_look |= self.store.has_changed() or bool(rounds and rounds.needs_look())
        self._waiters.drop_departed()
        if needs_look or (rounds and began >= rounds.upkeep.due_at()):
            with self.store.transaction(writes=False) as now:
                if needs_look:
                    self._waiters.look(self.store)
                if rounds and needs_look:
                    rounds.look(self.store)
                if rounds and began >= rounds.upkeep.due_at():
                    rounds.upkeep.look(self.store, now, rounds.busy_hosts(), began)
            self._answers.send()
        gap_s = min(_POLL_GAP_FACTOR * (monotonic() - began), _MAX_POLL_GAP_S)
        self._may_poll_at = began + max(gap_s, _MIN_POLL_GAP_S)

    def _note_written(self, rows: list[Row]) -> None:
        if rows:
            self._needs_look |= self._waiters.note_written(rows)
            if self.rounds:
                self.rounds.note_written(rows)
            if self._is_failing:
                self._is_failing = False
                _log.info("The job queue can use its database again.")
        self._answers.send()

    def _note_failure(self, error: Exception) -> None:
        self._retry_at, self._needs_look = monotonic() + _RETRY_S, True
        if self.rounds:
            self.rounds.note_failure()
            self.rounds.upkeep.note_outage()
        if not self._is_failing:
            self._is_failing = True
            unexpected = None if isinstance(error, DatabaseError) else error
            _log.error("%s The job queue will keep trying.", error, exc_info=unexpected)

    def _sleep_s(self) -> float:
        if self._writer or self._postponed:
            return 0
        sleep_s = self._poll_at() - monotonic()
        if self.rounds and monotonic() >= self._retry_at:
            if self.rounds.has_writes(now := self.store.now()):
                return 0
            sleep_s = min(sleep_s, self.rounds.seconds_until_due(now))
        return sleep_s
