"""A summary of a queue for a status page. It has no arguments, results or messages in it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

from yatta.jobs._job import Job, to_datetime
from yatta.jobs._rows import STATES
from yatta.jobs._schedules import Schedule
from yatta.jobs._stores.store import Store

COUNT_LIMIT = 100_000  # counting stops here, so that a summary is cheap whatever the queue's size
_FAILURES = 10


@dataclass(frozen=True, slots=True)
class FailureSummary:
    id: str
    graph_id: str
    handler: str
    ended_at: datetime | None
    type_name: str | None


@dataclass(frozen=True, slots=True)
class ScheduleSummary:
    name: str
    cron: str
    timezone: str
    next_tick: datetime


@dataclass(frozen=True, slots=True)
class QueueSummary:
    counts: dict[str, int]  # by state; `COUNT_LIMIT` means that many or more
    oldest_wait_ms: float | None  # since the oldest waiting job fell due, if any has
    unhandled: str | None  # the handler of the oldest such job that no live host could run
    failures: tuple[FailureSummary, ...]  # the latest first
    schedules: tuple[ScheduleSummary, ...]  # those that this process declares


def summarise(store: Store, schedules: Iterable[Schedule]) -> QueueSummary:
    now = store.time
    due = sorted((head.run_at, head[:2]) for head in store.heads() if head.run_at <= now)
    hosts = store.hosts()[0].values()
    unhandled = (name for _, name in due if all(h is not None and name not in h for h in hosts))
    return QueueSummary(
        {state: store.count(state, COUNT_LIMIT) for state in STATES},
        (now - due[0][0]) / 1000 if due else None,
        next(map(".".join, unhandled), None),
        tuple(_failure(Job(row)) for row in store.latest_failures(_FAILURES)),
        tuple(
            ScheduleSummary(each.name, each.cron, each.timezone, to_datetime(each.tick_after(now)))
            for each in schedules
        ),
    )


def _failure(job: Job) -> FailureSummary:
    error = job.attempts[-1].error if job.attempts else None
    type_name = error.type_name if error else None
    return FailureSummary(job.id, job.graph_id, job.handler, job.ended_at, type_name)
