"""Counts of a queue's jobs. They have no arguments, results or messages in them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from yatta.jobs._filter import is_paused
from yatta.jobs._job import Job, to_datetime
from yatta.jobs._rows import STATES, WAITING, Name
from yatta.jobs._schedules import Schedule
from yatta.jobs._stores.store import Store

COUNT_LIMIT = 100_000  # of ended jobs, so that a summary stays cheap however many are kept
_FAILURES = 10


@dataclass(frozen=True, slots=True)
class HandlerCounts:
    graph_id: str
    handler: str
    due: int = 0
    scheduled: int = 0  # waiting for its time; or, as a workflow, for its steps or an event
    running: int = 0
    done: int = 0
    failed: int = 0
    cancelled: int = 0
    oldest_wait_ms: float | None = None  # since the first of those that are due fell due
    held: Literal["paused", "no host", "limit", "unique"] | None = None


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
    counts: dict[str, int]  # by state; `COUNT_LIMIT` ended jobs means that many or more
    handlers: tuple[HandlerCounts, ...]
    failures: tuple[FailureSummary, ...]  # the latest first
    schedules: tuple[ScheduleSummary, ...]  # those that this process declares


def count_handlers(store: Store, limit: int | None = None) -> dict[str, HandlerCounts]:
    """Each that has a job, or that is paused on a live host."""
    hosts, pauses = store.hosts()[0].values(), store.pauses()
    found: defaultdict[Name, dict[str, Any]] = defaultdict(dict)
    found.update((name, {}) for each in hosts for name in each or () if is_paused(name, pauses))
    for section in store.sections():
        counts = found[section[1:]]
        if section[0] != WAITING:
            counts[section[0]] = store.count_section(section, limit)
        else:
            counts["due"], counts["scheduled"], first = store.count_waiting(section[1:])
            counts["oldest_wait_ms"] = None if first is None else (store.time - first) / 1000
    at_limits = store.handlers_at_limits() if any(c.get("due") for c in found.values()) else ()
    followers = store.count_followers()
    for name, counts in found.items():
        if is_paused(name, pauses):
            counts["held"] = "paused"
        elif counts.get("due") and all(each is not None and name not in each for each in hosts):
            counts["held"] = "no host"
        elif 0 < counts.get("due", 0) <= followers.get(name, 0):
            counts["held"] = "unique"
        elif counts.get("due") and name in at_limits:
            counts["held"] = "limit"
    return {".".join(name): HandlerCounts(*name, **found[name]) for name in sorted(found)}


def summarise(store: Store, schedules: Iterable[Schedule]) -> QueueSummary:
    now, handlers = store.time, tuple(count_handlers(store, COUNT_LIMIT).values())
    ended = {s: min(sum(getattr(each, s) for each in handlers), COUNT_LIMIT) for s in STATES[1:]}
    return QueueSummary(
        {WAITING: sum(each.due + each.scheduled for each in handlers), **ended},
        handlers,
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
