"""Puts the writes of many callers, and a host's round, into one commit.

If that transaction fails before its commit, each of its requests is tried again alone, so that one
that is locked out or refused holds up no other. If the commit itself fails, nobody knows whether it
took effect, and so each caller gets the error.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from enum import Enum, auto
from itertools import groupby, islice
from time import monotonic
from typing import Any

from yatta.db import DatabaseError
from yatta.jobs._errors import JobNotFoundError
from yatta.jobs._job import Job
from yatta.jobs._requests import Answers, Change, Insert, Write
from yatta.jobs._rounds import Rounds
from yatta.jobs._rows import NewJob, Row
from yatta.jobs._stores.base import Store, StoreLockedError

LOCK_TIMEOUT_S = 30.0
_MAX_REQUESTS = 1_000  # in one transaction
_MAX_INSERT_ROWS, _MAX_INSERT_CHARS = 5_000, 16 << 20  # in one statement


class _Stage(Enum):
    BEGINNING = auto()
    WORKING = auto()
    COMMITTING = auto()


class Writer:
    def __init__(self, answers: Answers) -> None:
        self._answers = answers
        self._together: deque[Write[Any]] = deque()
        self._alone: deque[Write[Any]] = deque()

    def __bool__(self) -> bool:
        return bool(self._together or self._alone)

    def add(self, request: Write[Any]) -> None:
        request.give_up_at = monotonic() + LOCK_TIMEOUT_S
        self._together.append(request)

    def write(self, store: Store, rounds: Rounds | None) -> list[Row]:
        """Make one commit, if there is anything to write, and return the rows that it wrote.

        It raises only a failure of the round, whose host must then try again.
        """
        count = min(len(self._together), _MAX_REQUESTS)
        batch = [r for _ in range(count) if not (r := self._together.popleft()).has_departed()]
        if batch or (rounds and rounds.has_writes(store.now())):
            return self._commit(store, batch, rounds, self._together)
        return []

    def write_one_alone(self, store: Store) -> list[Row]:
        if self._alone and not (request := self._alone.popleft()).has_departed():
            return self._commit(store, [request], None, self._alone)
        return []

    def fail_all(self, error: Exception) -> None:
        for queue in self._together, self._alone:
            self._fail(queue, error)
            queue.clear()

    def _commit(
        self,
        store: Store,
        batch: list[Write[Any]],
        rounds: Rounds | None,
        source: deque[Write[Any]],
    ) -> list[Row]:
        stage = _Stage.BEGINNING
        try:
            with store.transaction(writes=True) as now:
                stage = _Stage.WORKING
                outcomes = _apply(store, batch, now)
                after_commit = rounds and rounds.write(store, now)
                stage = _Stage.COMMITTING
        except StoreLockedError as error:
            self._wait_for_lock(batch, error, source if stage is _Stage.BEGINNING else None)
            if rounds and stage is not _Stage.BEGINNING:
                rounds.note_failure()
            return []
        except Exception as error:
            if stage is _Stage.WORKING and (rounds or len(batch) > 1):
                self._alone += batch
            else:
                self._fail(batch, error)
            if stage is _Stage.BEGINNING:
                self.fail_all(error)
            if rounds:
                raise
            return []
        for request, outcome in outcomes:
            self._answers.add(request, outcome)
        if after_commit:
            after_commit()
        return store.written

    def _wait_for_lock(
        self, batch: list[Write[Any]], error: Exception, source: deque[Write[Any]] | None
    ) -> None:
        now = monotonic()
        if expired := [request for request in batch if request.give_up_at <= now]:
            advice = "If the transaction is the caller's own, pass its connection to options()."
            self._fail(
                expired, DatabaseError(f"{error} Gave up after {LOCK_TIMEOUT_S:g} s. {advice}")
            )
        waiting = [request for request in batch if request.give_up_at > now]
        if source is None:
            self._alone += waiting
        else:
            source.extendleft(reversed(waiting))

    def _fail(self, requests: Iterable[Write[Any]], error: Exception) -> None:
        for request in requests:
            self._answers.add(request, copy(error))  # each caller adds its own traceback


def _apply(store: Store, batch: list[Write[Any]], now: int) -> list[tuple[Write[Any], object]]:
    """Make the writes, in the order in which they were asked for."""
    outcomes: list[tuple[Write[Any], object]] = []
    for are_inserts, group in groupby(batch, lambda request: isinstance(request, Insert)):
        requests: list[Any] = list(group)
        if are_inserts:
            outcomes += zip(requests, _insert(store, requests, now), strict=True)
        else:
            outcomes += ((request, _change(store, request, now)) for request in requests)
    return outcomes


def _insert(store: Store, requests: list[Insert], now: int) -> list[list[Job]]:
    jobs = [job for request in requests for job in request.jobs]
    made = iter([Job(row) for some in _statements(jobs) for row in store.insert(some, now)[0]])
    return [list(islice(made, len(request.jobs))) for request in requests]


def _change(store: Store, request: Change[Any], now: int) -> object:
    try:
        return request.work(store, now)
    except (JobNotFoundError, ValueError) as refusal:
        return refusal


def _statements(jobs: Sequence[NewJob]) -> Iterator[Sequence[NewJob]]:
    start = chars = 0
    for end, job in enumerate(jobs, 1):
        chars += len(job.arguments)
        if end == len(jobs) or end - start == _MAX_INSERT_ROWS or chars > _MAX_INSERT_CHARS:
            yield jobs[start:end]
            start, chars = end, 0
