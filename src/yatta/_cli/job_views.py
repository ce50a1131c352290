"""Jobs as `yatta jobs` prints them. Any text in a row may be a stranger's, so all is escaped."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from datetime import datetime
from typing import TYPE_CHECKING

from yatta._admin.text import printable, quoted
from yatta._wire.json_values import to_json

if TYPE_CHECKING:
    from yatta.jobs import Job

_MAX_CELL_CHARS = 80


def as_data(job: Job) -> dict[str, object]:
    return {
        "id": job.id,
        "graph_id": job.graph_id,
        "handler": job.handler,
        "group": job.group,
        "args": _plain(job.args),
        "kwargs": _plain(job.kwargs),
        "state": job.state,
        "progress": job.progress,
        "result": _plain(job.result),
        "enqueued_at": _iso(job.enqueued_at),
        "run_at": _iso(job.run_at),
        "ended_at": _iso(job.ended_at),
        "attempts": [
            asdict(each) | {"began_at": _iso(each.began_at), "ended_at": _iso(each.ended_at)}
            for each in job.attempts
        ],
    }


def sentence(job: Job) -> str:
    return printable(f"Job {job.id} ({_name(job)}) is {job.state}.")


def table(jobs: Iterable[Job]) -> str:
    rows = [["ID", "STATE", "HANDLER", "ATTEMPTS", "DUE", "LAST ERROR"]]
    for job in jobs:
        attempts = job.attempts
        error = attempts[-1].error if attempts else None
        why = f"{error.type_name}: {error.message}" if error else ""
        cells = job.id, job.state, _name(job), str(len(attempts)), _time(job.run_at), why
        rows.append(list(map(_cell, cells)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def details(job: Job) -> str:
    progress = job.progress and " of ".join(str(n) for n in job.progress if n is not None)
    fields = {
        "id": job.id,
        "handler": _name(job),
        "group": job.group,
        "state": job.state,
        "args": _value(job.args),
        "kwargs": _value(job.kwargs),
        "enqueued": _time(job.enqueued_at),
        "due": _time(job.run_at),
        "ended": job.ended_at and _time(job.ended_at),
        "progress": progress,
        "result": _value(job.result) if job.state == "done" else None,
    }
    lines = [printable(f"{name:10}{value}") for name, value in fields.items() if value]
    return "\n".join([*lines, *_attempt_lines(job)])


def _attempt_lines(job: Job) -> Iterator[str]:
    for attempt in job.attempts:
        where = f" on {attempt.worker_id}" if attempt.worker_id else ""
        end = f"ended {_time(attempt.ended_at)}" if attempt.ended_at else "has not ended"
        yield ""
        yield printable(f"An attempt began {_time(attempt.began_at)}{where}, and {end}.")
        if error := attempt.error:
            yield from quoted(f"{error.type_name}: {error.message}")
            if error.traceback:
                yield from quoted(f"\n{error.traceback}")


def _name(job: Job) -> str:
    return f"{job.graph_id}.{job.handler}"


def _cell(text: str) -> str:
    text = printable(text[: _MAX_CELL_CHARS + 1])
    return text if len(text) <= _MAX_CELL_CHARS else f"{text[: _MAX_CELL_CHARS - 3]}..."


def _value(value: object) -> str:
    return json.dumps(_plain(value), ensure_ascii=False)


def _plain(value: object) -> object:
    """As it is stored, without its types."""
    return json.loads(to_json(value, "", sys.maxsize)[0])


def _time(moment: datetime) -> str:
    return moment.isoformat(timespec="seconds").replace("+00:00", "Z")


def _iso(moment: datetime | None) -> str | None:
    return None if moment is None else moment.isoformat()
