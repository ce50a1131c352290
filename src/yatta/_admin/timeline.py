"""Dated events. One that repeats extends its entry, and so cannot push the others out."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from itertools import count
from typing import Literal

from yatta._admin.report import Data

Level = Literal["info", "ok", "warning", "critical"]
Scope = Literal["service", "member", "pool", "subsystem", "handler", "jobs"]  # of a subject

MAX_ENTRIES = 200
GAP_S = 90  # after this long without a repeat, the next one begins a new entry


@dataclass(frozen=True)
class TimelineEvent:
    """Events repeat each other if they are equal, which leaves their wording out of account."""

    kind: str
    scope: Scope
    subject: str
    text: str = field(compare=False)
    level: Level = field(default="warning", compare=False)
    stack: str | None = field(default=None, compare=False)
    variant: object = None  # what else tells it from others, such as an exception's type


@dataclass(eq=False)
class _TimelineEntry:
    id: int
    event: TimelineEvent
    first: float
    last: float
    count: int = 0
    stack: str | None = None  # the first that there was


class Timeline:
    def __init__(self) -> None:
        self._ids = count(1)
        self._entries: list[_TimelineEntry] = []
        self._latest: dict[TimelineEvent, _TimelineEntry] = {}

    def note(self, time: float, event: TimelineEvent, times: int = 1) -> None:
        """Record that `event` has happened, so many times."""
        self._extend(event, time, time).count += times

    def note_condition(self, since: float, now: float, event: TimelineEvent) -> None:
        """Record that something is still wrong. Its entry has the latest wording."""
        self._extend(event, since, now).event = event

    def add_stack(self, time: float, event: TimelineEvent, stack: str) -> None:
        """Give a stack that was taken at `time` to the entry of that time, if it has none."""
        if (entry := self._latest.get(event)) and time > entry.first - GAP_S:
            entry.stack = entry.stack or stack

    def entries(self) -> list[Data]:
        """In the order in which they began."""
        return [
            {
                "id": each.id,
                "kind": each.event.kind,
                "scope": each.event.scope,
                "subject": each.event.subject,
                "level": each.event.level,
                "text": each.event.text,
                "first": each.first,
                "last": each.last,
                "count": max(each.count, 1),
                "stack": each.stack,
            }
            for each in sorted(self._entries, key=lambda each: each.first)
        ]

    def _extend(self, event: TimelineEvent, first: float, last: float) -> _TimelineEntry:
        entry = self._latest.get(event)
        if entry is None or first - entry.last > GAP_S:
            if len(self._entries) >= MAX_ENTRIES:
                self._evict()
            entry = self._latest[event] = _TimelineEntry(next(self._ids), event, first, last)
            self._entries.append(entry)
        entry.first, entry.last = min(entry.first, first), max(entry.last, last)
        entry.stack = entry.stack or event.stack
        return entry

    def _evict(self) -> None:
        """Drop the stalest entry of the commonest kind, so that a rare event outlives a flood."""
        ((kind, _),) = Counter(each.event.kind for each in self._entries).most_common(1)
        of_kind = (each for each in self._entries if each.event.kind == kind)
        entry = min(of_kind, key=lambda each: each.last)
        self._entries.remove(entry)
        if self._latest.get(entry.event) is entry:
            del self._latest[entry.event]
