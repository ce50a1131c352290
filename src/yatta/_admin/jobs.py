"""Job queues: what a member reports of each, and what the supervisor makes of those reports."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import asdict
from math import inf
from time import monotonic, time
from typing import Any

from yatta._admin import events
from yatta._admin.report import Data
from yatta._admin.timeline import Timeline
from yatta._pages.trend import Trends

# Between two readings: at least this long, and many times what the last one took, up to a bound.
# A reading counts rows.
MIN_GAP_S, _GAP_FACTOR, _MAX_GAP_S = 2.0, 20, 10.0
UNANSWERED_S = 5.0  # a reading that has taken this long counts as failed

_HANDLER_FIELDS = "name", "due", "scheduled", "running", "oldest_wait_ms", "held"
_UNREAD: Data = {
    "read_at": None,
    "counts": {},
    "count_limit": None,
    "oldest_wait_ms": None,
    "unhandled": None,
    "due": 0,
    "handlers": [],
    "failures": [],
    "schedules": [],
}


class QueueReader:
    """In a member: reads one queue in the background, so that no report waits for a database."""

    def __init__(self, name: str, summary: Callable[[], Awaitable[Any]], count_limit: int) -> None:
        self._name = name
        self._summary = summary
        self._count_limit = count_limit
        self._latest = _UNREAD
        self._error: str | None = None
        self._reading: asyncio.Task[None] | None = None
        self._began_at, self._due_at = inf, -inf

    def refresh(self) -> None:
        """On the loop: begin a reading, if one is due."""
        if monotonic() >= self._due_at:
            self._began_at, self._due_at = monotonic(), inf
            self._reading = asyncio.create_task(self._read())

    def report(self) -> Data:
        """Any thread: the last reading that worked, and the `error` if a later one has not."""
        is_late = monotonic() - self._began_at >= UNANSWERED_S
        return self._latest | {"name": self._name, "error": "no answer" if is_late else self._error}

    async def _read(self) -> None:
        gap_s = MIN_GAP_S
        try:
            summary = asdict(await self._summary())
            self._latest = _described(summary) | {"count_limit": self._count_limit}
            self._error = None
            gap_s = max(gap_s, min(_GAP_FACTOR * (monotonic() - self._began_at), _MAX_GAP_S))
        except Exception as error:
            self._error = type(error).__name__
        self._began_at, self._due_at = inf, monotonic() + gap_s


def _described(summary: Data) -> Data:
    handlers = [{"name": f"{h['graph_id']}.{h['handler']}", **h} for h in summary["handlers"]]
    return {
        "read_at": time(),
        "counts": summary["counts"],
        "oldest_wait_ms": max((h["oldest_wait_ms"] for h in handlers if h["due"]), default=None),
        "unhandled": next((h["name"] for h in handlers if h["held"] == "no host"), None),
        "due": sum(each["due"] for each in handlers),
        "handlers": [
            {field: each[field] for field in _HANDLER_FIELDS}
            for each in handlers
            if each["due"] or each["scheduled"] or each["running"] or each["held"]
        ],
        "failures": [
            {
                "id": each["id"],
                "name": f"{each['graph_id']}.{each['handler']}",
                "time": each["ended_at"].timestamp(),
                "type": each["type_name"],
            }
            for each in summary["failures"]
        ],
        "schedules": [
            each | {"next_tick": each["next_tick"].timestamp()} for each in summary["schedules"]
        ],
    }


class Queues:
    """In the supervisor: one entry for each queue, though every member reads the same database."""

    def __init__(self, timeline: Timeline, now: float) -> None:
        self._timeline = timeline
        self._began = now
        self._latest: dict[str, Data] = {}
        self._noted_until: dict[str, float] = {}
        self._trends = defaultdict[str, Trends](Trends)

    def combine(self, members: Iterable[Data]) -> list[Data]:
        """Take each queue's newest reading, and put its new failures in the timeline."""
        errors: dict[str, str | None] = {}
        for member in members:
            for queue in member["jobs"]:
                name = queue["name"]
                self._latest.setdefault(name, _UNREAD)
                self._noted_until.setdefault(name, self._began)
                if (queue["read_at"] or 0) > (self._latest[name]["read_at"] or 0):
                    self._note_failures(queue)
                    self._latest[name] = self._with_trends(queue)
                # A blocked loop also leaves a reading unanswered, and one that drains makes none.
                is_reading = member["state"] == "serving" and not member["stale"]
                errors[name] = errors.get(name) or (queue["error"] if is_reading else None)
        return [self._latest[name] | {"name": name, "error": errors[name]} for name in errors]

    def _with_trends(self, queue: Data) -> Data:
        due = {each["name"]: each["due"] for each in queue["handlers"]}
        trends = self._trends[queue["name"]].note(queue["read_at"], due)
        return queue | {"handlers": [h | {"trend": trends[h["name"]]} for h in queue["handlers"]]}

    def _note_failures(self, queue: Data) -> None:
        name, failed = queue["name"], queue["counts"]["failed"]
        new = [each for each in queue["failures"] if each["time"] > self._noted_until[name]]
        for each in new:
            self._timeline.note(each["time"], events.of_failed_job(name, each))
            self._noted_until[name] = max(self._noted_until[name], each["time"])
        # A reading lists only the latest failures, but it counts them all.
        unlisted = failed - self._latest[name]["counts"].get("failed", failed) - len(new)
        if unlisted > 0:
            self._timeline.note(queue["read_at"], events.of_unlisted_jobs(name), unlisted)
