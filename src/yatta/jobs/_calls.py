"""Database calls: what a caller asks of the database loop, and how the answer gets back.

An *operation* serves many calls at once, with an outcome for each argument: a result, or an
exception to raise. It refuses a call only before it has written anything for it.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Generic, TypeVar

from yatta import _checks as check
from yatta._errors import PayloadError
from yatta._wire.json_values import arguments_to_json
from yatta.jobs._errors import JobNotFoundError, not_found
from yatta.jobs._filter import Filter
from yatta.jobs._job import Job, parse_id
from yatta.jobs._options import check_name
from yatta.jobs._rows import RUNNING, NewJob, Row, statements
from yatta.jobs._rules import BEHIND_KEY
from yatta.jobs._stores.enqueue import Inserted
from yatta.jobs._stores.store import Store

T = TypeVar("T")

AnyFuture = asyncio.Future[Any] | concurrent.futures.Future[Any]
Operation = Callable[[Store, list[Any]], Iterable[object]]

MAX_LIST = 1_000
PENDING = object()  # the outcome of a call that must be made again when its job has ended


@dataclass(slots=True, eq=False)
class DatabaseCall(Generic[T]):
    operation: Operation
    argument: Any
    writes: bool | None  # None if it needs no transaction
    future: AnyFuture = field(init=False)  # set when it is handed to the loop
    give_up_at: float = field(init=False)  # if the database is still locked by then

    def is_abandoned(self) -> bool:
        future = self.future
        return future.done() or (
            isinstance(future, asyncio.Future) and future.get_loop().is_closed()
        )


def answer(outcomes: Iterable[tuple[DatabaseCall[Any], object]]) -> None:
    """Each event loop is woken once, for all of its callers."""
    by_loop: defaultdict[asyncio.AbstractEventLoop, list[tuple[AnyFuture, object]]]
    by_loop = defaultdict(list)
    for call, outcome in outcomes:
        if isinstance(future := call.future, asyncio.Future):
            by_loop[future.get_loop()].append((future, outcome))
        else:
            _resolve([(future, outcome)])
    for loop, answers in by_loop.items():
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(_resolve, answers)


def _resolve(answers: list[tuple[AnyFuture, object]]) -> None:
    for future, outcome in answers:
        try:
            if isinstance(outcome, BaseException):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)
        except (asyncio.InvalidStateError, concurrent.futures.InvalidStateError):
            pass  # its caller has gone


def run(work: Callable[[Store], T], *, writes: bool | None) -> DatabaseCall[T]:
    return DatabaseCall(_run_each, work, writes)


def prepare() -> DatabaseCall[None]:
    """Make or migrate the tables, waiting if another process is doing so."""
    return run(lambda store: None, writes=False)


def enqueue(jobs: Sequence[NewJob]) -> DatabaseCall[list[Job]]:
    if jobs[0].unique_key is None and jobs[0].reserved_id is None:
        return DatabaseCall(_insert_together, jobs, writes=True)
    return run(lambda store: snapshots(store.insert(jobs)), writes=True)


def snapshots(inserted: Inserted) -> list[Job]:
    return [Job(row, inserted.is_duplicate) for row in inserted.rows]


def get(job_id: str) -> DatabaseCall[Job]:
    number = parse_id(job_id)
    return run(lambda store: _job(store, number), writes=False)


def wait(job_id: str) -> DatabaseCall[Row]:
    return DatabaseCall(_ended_rows, parse_id(job_id), writes=False)


def change(verb: Callable[[Store, int], None], job_id: str) -> DatabaseCall[Job]:
    number = parse_id(job_id)

    def work(store: Store) -> Job:
        verb(store, number)
        return _job(store, number)

    return run(work, writes=True)


def retry(job_id: str, accept_changes: bool) -> DatabaseCall[Job]:
    check.flag("accept_changes", accept_changes)
    return change(lambda store, number: store.retry(number, accept_changes), job_id)


def send(job_id: str, name: str, value: object) -> DatabaseCall[Job]:
    check_name("name", name, "the event's name")
    try:
        text = arguments_to_json([value], {})
    except ValueError as error:
        why = str(error).replace("args[0]", "value", 1)
        raise PayloadError(f"The event {name!r} cannot be stored: {why}.") from None
    return change(lambda store, number: store.send(number, name, text), job_id)


def newest(which: Filter, limit: int, after: str | None) -> DatabaseCall[list[Job]]:
    check.count("limit", limit, 1, MAX_LIST)
    before_id = 2**62 if after is None else parse_id(after)
    return run(lambda store: list(map(Job, store.newest(which, before_id, limit))), writes=False)


def tree(job_id: str) -> DatabaseCall[dict[str, list[Job]]]:
    def work(store: Store) -> dict[str, list[Job]]:
        found = store.tree(parse_id(job_id), store.wholes)
        return {str(parent_id): list(map(Job, rows)) for parent_id, rows in found.items()}

    return run(work, writes=False)


def is_deadlocked(job_id: str, waiter_id: str | None) -> DatabaseCall[bool]:
    """Whether the job has not begun, and every place that could run it is waiting for a job.

    For a job that is held behind the waiter, which has its unique key, that is the only place.
    """
    number = parse_id(job_id)

    def work(store: Store) -> bool:
        row = store.get([number]).get(number)
        if row is None or row.ended_at is not None or (row.state == RUNNING and row.worker_id):
            return False
        waiters = store.get(
            [parse_id(waiter_id)] if row.hold == BEHIND_KEY and waiter_id else []
        ).values()
        if any(each and each.unique_key == row.unique_key for each in waiters):
            return True
        name, hosts = (row.graph_id, row.handler), store.hosts()[0].values()
        blocked = [each[name] for each in hosts if each and name in each]
        return bool(blocked) and all(blocked) and None not in hosts

    return run(work, writes=False)


def _job(store: Store, number: int) -> Job:
    if (row := store.get([number]).get(number)) is None:
        raise not_found(number)
    return Job(row)


def _run_each(store: Store, works: list[Callable[[Store], object]]) -> Iterator[object]:
    for work in works:
        try:
            yield work(store)
        except (JobNotFoundError, ValueError) as refusal:
            yield refusal


def _ended_rows(store: Store, ids: list[int]) -> Iterator[object]:
    rows = store.get(set(ids), only_ended=True)
    return ((rows[each] or PENDING) if each in rows else not_found(each) for each in ids)


def _insert_together(store: Store, lists: list[Sequence[NewJob]]) -> list[list[Job]]:
    jobs = [job for each in lists for job in each]
    made = iter([Job(row) for some in statements(jobs) for row in store.insert(some).rows])
    return [list(islice(made, len(each))) for each in lists]
