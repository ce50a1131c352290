"""The request that each of a queue's methods makes."""

from __future__ import annotations

from collections.abc import Sequence

from yatta import _checks as check
from yatta.jobs import _rules as rules
from yatta.jobs._errors import not_found
from yatta.jobs._job import Job, parse_id
from yatta.jobs._requests import Change, Insert, Read, Wait, Write
from yatta.jobs._rows import STATES, NewJob, Row
from yatta.jobs._stores.base import MAX_ROWS, Inserted, Store

MAX_LIST = 1_000


def enqueue(jobs: Sequence[NewJob]) -> Write[list[Job]]:
    if jobs[0].unique_key is None:
        return Insert(jobs)
    return Change(lambda store, now: snapshots(store.insert(jobs, now)))


def snapshots(inserted: Inserted) -> list[Job]:
    rows, is_duplicate = inserted
    return [Job(row, is_duplicate) for row in rows]


def prepare() -> Change[None]:
    """Make the tables, waiting if another process is doing so."""
    return Change(lambda store, now: None)


def wait(job_id: str, timeout_ms: float) -> Wait:
    check.duration("timeout_ms", timeout_ms)
    return Wait(parse_id(job_id))


def still_going(job_id: str, timeout_ms: float) -> TimeoutError:
    return TimeoutError(f"Job {job_id} did not end within {timeout_ms:g} ms. It was not cancelled.")


def get(job_id: str) -> Read[Job]:
    number = parse_id(job_id)
    return Read(lambda store, _: Job(_only(store.get([number]), number)))


def cancel(job_id: str) -> Change[Job]:
    number = parse_id(job_id)

    def work(store: Store, now: int) -> Job:
        row = _only(store.lock([number]), number)
        if (cancelled := rules.cancel(row, now)) is not row:
            store.save([cancelled])
        return Job(_only(store.get([number]), number))

    return Change(work)


def retry(job_id: str) -> Change[Job]:
    number = parse_id(job_id)

    def work(store: Store, now: int) -> Job:
        row = _only(store.lock([number]), number)
        if (retried := rules.retry(row, now)) is not row:
            if row.unique_key is not None and (holder := store.holder_of(row.unique_key)):
                raise ValueError(
                    f"Job {number} cannot be retried while job {holder.id}, "
                    f"which has the same unique key, is {holder.state}."
                )
            store.save([retried])
        return Job(_only(store.get([number]), number))

    return Change(work)


def newest(state: str | None, limit: int, after: str | None) -> Read[list[Job]]:
    if state is not None:
        check.choice("state", state, STATES)
    check.count("limit", limit, 1, MAX_LIST)
    first_before = 2**62 if after is None else parse_id(after)

    def work(store: Store, _: int) -> list[Job]:
        rows: list[Row] = []
        while wanted := min(limit - len(rows), MAX_ROWS):
            page = store.newest(state, rows[-1].id if rows else first_before, wanted)
            rows += page
            if len(page) < wanted:
                break
        return list(map(Job, rows))

    return Read(work)


def _only(rows: list[Row], job_id: int) -> Row:
    if not rows:
        raise not_found(job_id)
    return rows[0]
