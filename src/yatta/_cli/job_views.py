"""Jobs as `yatta jobs` prints them. Any text in a row may be a stranger's, so all is escaped."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from datetime import datetime
from typing import TYPE_CHECKING, Any

from yatta._admin.text import duration, printable, quoted
from yatta._wire.json_values import to_json

if TYPE_CHECKING:
    from yatta.jobs import Job

    Tree = dict[str, list[Job]]  # steps, by their parent's id

_MAX_CELL_CHARS = 80


def as_data(job: Job, tree: Tree | None = None) -> dict[str, object]:
    steps = [as_data(each, tree) for each in (tree or {}).get(job.id, ())]
    return {
        "id": job.id,
        "graph_id": job.graph_id,
        "handler": job.handler,
        "group": job.group,
        "parent_id": job.parent_id,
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
        **({"steps": steps} if steps else {}),
    }


def sentence(job: Job) -> str:
    return printable(f"Job {job.id} ({_name(job)}) is {job.state}.")


def table(jobs: Iterable[Job]) -> str:
    rows = [["ID", "STATE", "HANDLER", "ATTEMPTS", "DUE", "LAST ERROR"]]
    for job in jobs:
        count, due = str(len(job.attempts)), _time(job.run_at)
        cells = job.id, job.state, _name(job), count, due, _last_error(job)
        rows.append(list(map(_cell, cells)))
    return _aligned(rows)


def counts(found: dict[str, dict[str, Any]]) -> str:
    numbers = "due", "scheduled", "running", "done", "failed", "cancelled"
    rows = [["HANDLER", *map(str.upper, numbers), "LONGEST WAIT", "HELD"]]
    for name, each in found.items():
        wait = "" if each["oldest_wait_ms"] is None else duration(each["oldest_wait_ms"])
        rows.append([printable(name), *(str(each[n]) for n in numbers), wait, each["held"] or ""])
    return _aligned(rows) if found else ""


def _aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def details(job: Job, tree: Tree) -> str:
    progress = job.progress and " of ".join(str(n) for n in job.progress if n is not None)
    fields = {
        "id": job.id,
        "handler": _name(job),
        "group": job.group,
        "step of": job.parent_id,
        "state": _state(job),
        "args": _value(job.args),
        "kwargs": _value(job.kwargs),
        "enqueued": _time(job.enqueued_at),
        "due": _time(job.run_at),
        "ended": job.ended_at and _time(job.ended_at),
        "progress": progress,
        "result": _value(job.result) if job.state == "done" else None,
    }
    lines = [printable(f"{name:10}{value}") for name, value in fields.items() if value]
    if steps := list(_tree_lines(job, tree, "")):
        lines += ["", *steps]
    return "\n".join([*lines, *_attempt_lines(job)])


def _tree_lines(parent: Job, tree: Tree, indent: str) -> Iterator[str]:
    steps = tree.get(parent.id, [])
    hidden = int(parent.progress[1] or 0) - len(steps) if steps and parent.progress else 0
    for step in steps:
        is_last = step is steps[-1] and hidden <= 0
        arguments = [*map(_value, step.args), *(f"{k}={_value(v)}" for k, v in step.kwargs.items())]
        call = f"{_name(step)}({_cell(', '.join(arguments))})"
        why = _cell(_last_error(step)) if step.state != "done" else ""
        line = f"{indent}{'└─' if is_last else '├─'} {step.id}  {call}  {_state(step)}  {why}"
        yield printable(line.rstrip())
        yield from _tree_lines(step, tree, indent + ("   " if is_last else "│  "))
    if hidden > 0:
        yield f"{indent}└─ and {hidden:,} more"


def _state(job: Job) -> str:
    from yatta.jobs._control import awaited_by

    return f"{job.state} for {awaited}" if (awaited := awaited_by(job)) else job.state


def _last_error(job: Job) -> str:
    error = job.attempts[-1].error if job.attempts else None
    return f"{error.type_name}: {error.message}" if error else ""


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
    return json.loads(to_json(value, "value", sys.maxsize)[0])


def _time(moment: datetime) -> str:
    return moment.isoformat(timespec="seconds").replace("+00:00", "Z")


def _iso(moment: datetime | None) -> str | None:
    return None if moment is None else moment.isoformat()
