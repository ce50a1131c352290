"""What each view of the dashboard shows. Times are seconds since 1970, and ids are text."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from math import inf
from time import monotonic
from typing import Any, cast

from yatta._pages.trend import Trends
from yatta.jobs import _calls as calls
from yatta.jobs._control import QueueControl
from yatta.jobs._errors import not_found
from yatta.jobs._filter import Filter
from yatta.jobs._history import SLEEP, WaitsFor
from yatta.jobs._job import Job, awaited_by, parse_id
from yatta.jobs._operations import ACTIONS, Filters, preview
from yatta.jobs._rows import FAILED, NEVER, SECOND, WAITING, Row, parsed
from yatta.jobs._rules import AT_LIMIT, BEHIND_GROUP, BEHIND_KEY
from yatta.jobs._schedules import Schedule, stored_tick_after
from yatta.jobs._status import count_handlers
from yatta.jobs._stores.store import Store

Data = dict[str, Any]

_PAGE_ROWS = 50
_BRIEF_CHARS = 200
_ERRORS_OF_EACH = 20  # types, for one handler
_MAX_SHOWN_CHARS = 100_000
# Counts are shared by all visitors for this many times as long as they took, and at least a second.
_KEPT_FACTOR = 20
_HOLDS = {
    BEHIND_KEY: "a job with the same unique key",
    BEHIND_GROUP: "its turn in its group",
    AT_LIMIT: "room under its limit",
}


class Views:
    def __init__(self, queue: QueueControl) -> None:
        self._queue = queue
        self._trends = Trends()
        self._kept: dict[str, tuple[float, Data]] = {}  # by view, with the time that each goes

    async def show(self, query: dict[str, str]) -> Data:
        given = cast(Filters, {name: query.get(name) or None for name in Filters.__annotations__})
        match query:
            case {"view": "job"}:
                return await self._read(partial(_job, parse_id(query.get("id", "").strip())))
            case {"view": "jobs"}:
                before_id = parse_id(query["after"]) if query.get("after") else NEVER
                return await self._read(partial(_jobs, self._queue.filter("", given), before_id))
            case {"view": "count", "action": action} if action in ACTIONS:
                which = self._queue.filter("", given)
                seen = await preview(self._queue.reader.call, action, which)
                return {"count": seen.jobs, "steps": seen.steps, "agreed": list(map(str, seen))}
            case {"view": "failures"}:
                return await self._shared("failures", _failures)
            case {"view": "system"}:
                return await self._read(partial(_system, self._queue.schedules))
        return await self._shared("handlers", self._handlers)

    def forget(self) -> None:
        """After an action, which its operator expects to see."""
        self._kept = {}

    async def _read(self, view: Callable[[Store], Data]) -> Data:
        call = calls.run(lambda store: view(store) | {"time": store.time / SECOND}, writes=False)
        return await self._queue.reader.call(call)

    async def _shared(self, name: str, view: Callable[[Store], Data]) -> Data:
        def read(store: Store) -> Data:
            kept, began = self._kept, monotonic()
            if began >= kept.get(name, (-inf,))[0]:
                data = view(store)
                kept[name] = began + max(_KEPT_FACTOR * (monotonic() - began), 1), data
            return kept[name][1]

        return await self._read(read)

    def _handlers(self, store: Store) -> Data:
        counts = count_handlers(store)
        trends = self._trends.note(monotonic(), {name: each.due for name, each in counts.items()})
        return {
            "handlers": [
                asdict(each) | {"name": name, "trend": trends[name]}
                for name, each in counts.items()
            ],
            "pauses": store.pauses(),
        }


def _failures(store: Store) -> Data:
    found: list[Data] = [
        {"name": ".".join(name), "type": type_name, "state": state, "count": count, "id": job_id}
        for state in (FAILED, WAITING)
        for name, type_name, count, job_id in store.count_errors(state, _ERRORS_OF_EACH)
    ]
    newest = {row.id: _brief(row) for row in store.briefs([each["id"] for each in found])}
    found = [each | {"id": str(each["id"]), "newest": newest.get(each["id"])} for each in found]
    return {"failures": sorted(found, key=lambda each: (each["state"] != FAILED, -each["count"]))}


def _jobs(which: Filter, before_id: int, store: Store) -> Data:
    ids = store.find(which, before_id, _PAGE_ROWS + 1)
    rows = reversed(store.briefs(ids[:_PAGE_ROWS]))
    return {"jobs": list(map(_brief, rows)), "has_more": len(ids) > _PAGE_ROWS}


def _job(job_id: int, store: Store) -> Data:
    if (row := store.get([job_id]).get(job_id)) is None:
        raise not_found(job_id)
    job, tree, stored = Job(row), store.tree(job_id, store.briefs), parsed(row.arguments)
    args, kwargs = stored[:2] if isinstance(stored, list) and len(stored) > 1 else (None, None)
    event = WaitsFor.of(row.waits_for).event

    def steps_of(parent: Row) -> list[Data]:
        return [_brief(each) | {"steps": steps_of(each)} for each in tree.get(parent.id, ())]

    return {
        "job": _brief(row)
        | {
            "args": _pretty(args) if isinstance(args, list) else None,
            "kwargs": _pretty(kwargs) if kwargs else None,
            "result": row.result and _pretty(parsed(row.result)),
            "unstored": parsed(row.result_types) if row.result is None else None,
            "priority": row.priority,
            "attempts_left": row.attempts_left,
            "enqueued_at": row.enqueued_at / SECOND,
            "failed_id": row.failed_id and str(row.failed_id),
            "event": event[0] if event and SLEEP not in event[0] else "",
            "attempts": [
                asdict(each)
                | {"began_at": each.began_at.timestamp()}
                | {"ended_at": each.ended_at and each.ended_at.timestamp()}
                for each in job.attempts
            ],
            "steps": steps_of(row),
        }
    }


def _system(declared: Sequence[Schedule], store: Store) -> Data:
    stored, (hosts, _), running = store.schedules(), store.hosts(), store.count_running()
    rows = {row.name: row for row in stored}
    rows |= {each.name: each.declare(rows.get(each.name), store.time) for each in declared}
    return {
        "schedules": [
            {
                "name": name,
                "cron": row.cron,
                "timezone": row.timezone,
                "next_tick": tick / SECOND
                if (tick := stored_tick_after(row, store.time)) < NEVER
                else None,
                "job_id": row.job_id and str(row.job_id),
                "is_declared": any(each.name == name for each in declared),
            }
            for name, row in sorted(rows.items())
        ],
        "limits": [
            asdict(use.limit)
            | {
                "handlers": sorted(map(".".join, store.handlers_under(use.limit))),
                "now_running": use.running.total(),
                "begun": sum(count for _, count in use.starts),
            }
            for use in store.limits()
        ],
        "hosts": [
            {
                "id": host,
                "running": running[host],
                "handlers": sorted(map(".".join, handlers or ())),
            }
            for host, handlers in sorted(hosts.items())
        ],
    }


def _brief(row: Row) -> Data:
    job = Job(row)
    error = job.attempts[-1].error if job.attempts else None
    return {
        "id": job.id,
        "name": f"{job.graph_id}.{job.handler}",
        "state": job.state,
        "arguments": _in_brief(row.arguments or ""),
        "group": job.group,
        "parent_id": job.parent_id,
        "is_workflow": row.waits_for is not None,
        "progress": job.progress,
        "waits_for": awaited_by(job) or _HOLDS.get(row.hold or ""),
        "attempt": row.attempt,
        "run_at": None if row.run_at == NEVER else job.run_at.timestamp(),
        "ended_at": job.ended_at and job.ended_at.timestamp(),
        "error": error and {"type_name": error.type_name, "message": error.message[:300]},
    }


def _in_brief(arguments: str) -> str:
    """As they are written in a call. Of long ones, a list reads only the beginning."""
    match parsed(arguments[:_BRIEF_CHARS]):
        case [list(args), dict(kwargs), *_]:
            text = partial(json.dumps, ensure_ascii=False)
            return (
                f"({', '.join([*map(text, args), *(f'{k}={text(v)}' for k, v in kwargs.items())])})"
            )
    return f"({arguments[2:_BRIEF_CHARS]}…)"


def _pretty(value: object) -> str:
    """As text, since JavaScript would round a large whole number."""
    text = json.dumps(value, indent=2, ensure_ascii=False)
    more = len(text) - _MAX_SHOWN_CHARS
    return text if more <= 0 else f"{text[:_MAX_SHOWN_CHARS]}\n[and {more:,} more characters]"
