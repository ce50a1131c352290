"""The callers who are waiting for jobs to end. One query serves them all."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from yatta.jobs._errors import not_found
from yatta.jobs._requests import Answers, Wait
from yatta.jobs._rows import CANCELLED, DONE, FAILED, Row
from yatta.jobs._stores.base import Store

_ENDED = DONE, FAILED, CANCELLED


class Waiters:
    def __init__(self, answers: Answers) -> None:
        self._answers = answers
        self._by_id: dict[int, list[Wait]] = {}

    def __bool__(self) -> bool:
        return bool(self._by_id)

    def add(self, store: Store, waits: Sequence[Wait]) -> None:
        """If this first look fails, so do these callers. Later ones are simply repeated."""
        outcomes = _outcomes(store, {wait.job_id for wait in waits})
        for wait in waits:
            self._by_id.setdefault(wait.job_id, []).append(wait)
        self._answer(outcomes)

    def drop_departed(self) -> None:
        self._by_id = {
            job_id: left
            for job_id, waits in self._by_id.items()
            if (left := [wait for wait in waits if not wait.has_departed()])
        }

    def look(self, store: Store) -> None:
        if self._by_id:
            self._answer(_outcomes(store, set(self._by_id)))

    def note_written(self, rows: Iterable[Row]) -> bool:
        """Answer from this process's own writes. True if a look is needed for the rest."""
        if not self._by_id:
            return False
        awaited = [row for row in rows if row.id in self._by_id and row.state in _ENDED]
        # An error carries the whole job, and these rows may have been read without arguments.
        self._answer({row.id: row for row in awaited if row.state == DONE})
        return any(row.state != DONE for row in awaited)

    def _answer(self, outcomes: dict[int, Row] | dict[int, Row | None]) -> None:
        for job_id, row in outcomes.items():
            for wait in self._by_id.pop(job_id, ()):
                self._answers.add(wait, not_found(job_id) if row is None else row)


def _outcomes(store: Store, ids: set[int]) -> dict[int, Row | None]:
    """The rows of those jobs that have ended, and None for those that do not exist."""
    states = store.states(ids)
    ended = {job_id for job_id, state in states.items() if state in _ENDED}
    outcomes: dict[int, Row | None] = dict.fromkeys(ended | (ids - states.keys()))
    for row in store.get(ended):
        outcomes[row.id] = row
        if row.state not in _ENDED:  # it was retried just now
            del outcomes[row.id]
    return outcomes
