"""A service's status, as text for a terminal. Every judgement in it is the server's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from time import localtime, strftime

from yatta._admin.report import Data, name_of
from yatta._admin.text import duration, listing, plural, printable, quoted

_MAX_EVENTS = 10


def render(status: Data) -> str:
    """Format the JSON of `/status` as the verdict, tables, the timeline and any live stacks."""
    members = status["members"]
    where = f" on {status['url']}" if status["url"] else ""
    headline = printable(
        f"{status['app']} is {status['state']}{where}, "
        f"up {duration(status['uptime_ms'])}: {status['active']} active, {status['queued']} queued"
    )
    if status["jobs"]:
        headline += f", {plural(sum(each['due'] for each in status['jobs']), 'job')} due"
    sections = [
        [headline, *_verdict(status["verdict"])],
        _table([_member_row(each) for each in members]),
        _table([_worker_row(member, each) for member in members for each in member["workers"]]),
        _table([_pool_row(each) for each in status["pools"]]),
        _table([_handler_row(each) for each in status["handlers"]]),
        *(section for queue in status["jobs"] for section in _queue(queue)),
        list(_timeline(status)),
        *(section for member in members for section in _live_stacks(member)),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _verdict(verdict: Data) -> Iterator[str]:
    yield printable(verdict["summary"])
    for each in verdict["findings"]:
        yield printable(f"  {each['level']}: {each['text']} Since {_date(each['since'])}.")


def _member_row(member: Data) -> Data:
    return {
        "member": member["pid"],
        "slot": member["slot"],
        "state": member["state"] + (", STALE" if member["stale"] else ""),
        "up": duration(member["uptime_ms"]),
        "active": member["active"],
        "queued": member["queued"],
    }


def _worker_row(member: Data, worker: Data) -> Data:
    running = None
    if worker["tasks"]:
        task, others = worker["tasks"][0], worker["running"] - 1
        running = f"{name_of(task)} for {duration(task['age_ms'])}"
        running += f", and {others} more" if others else ""
    return {
        "member": member["pid"],
        "worker": worker["id"],
        "pid": worker["pid"],
        "state": worker["state"],
        "memory": worker["memory_bytes"] and f"{worker['memory_bytes'] / 2**20:.0f} MiB",
        "cpu": _duration(worker["cpu_ms"]),
        "restarts": worker["restarts"],
        "running": running,
    }


def _pool_row(pool: Data) -> Data:
    return {
        "pool": pool["name"],
        "verdict": pool["level"],
        "workers": pool["workers"],
        "running": f"{pool['running']} of {pool['places']}",
        "waiting": pool["queued"],
        "longest wait": _duration(pool["oldest_queued_ms"]),
        "restarts": pool["restarts"],
    }


def _handler_row(handler: Data) -> Data:
    figures = handler["overall"]
    others = {name: figures[name] for name in ("refused", "cancelled") if figures[name]}
    notes = [listing(figures["exceptions"] | others)]
    if figures["mean_batch"]:
        notes.append(f"batches of {figures['mean_batch']:.3g}")
    return {
        "handler": handler["name"],
        "verdict": handler["level"],
        "ok": figures["ok"],
        "raised": figures["raised"],
        "timed out": figures["timed_out"],
        "workers killed": figures["workers_killed"],
        "calls lost": figures["lost"],
        "shed": figures["shed"],
        "wait p95": _duration(figures["queue_p95_ms"]),
        "run p95": _duration(figures["run_p95_ms"]),
        "notes": "; ".join(filter(None, notes)) or None,
    }


def _queue(queue: Data) -> Iterator[list[str]]:
    counts = queue["counts"].copy()
    row = {"job queue": queue["name"], "verdict": queue["level"], "due": queue["due"]}
    row["not yet due"] = counts.pop("waiting", 0) - queue["due"]
    for state, count in counts.items():
        row[state] = f"{count}+" if count == queue["count_limit"] else count
    row["longest wait"] = _duration(queue["oldest_wait_ms"])
    yield _table([row | {"as of": queue["read_at"] and _date(queue["read_at"])}])
    yield _table([_backlog_row(each) for each in queue["handlers"]])
    yield _table([_failure_row(each) for each in queue["failures"]])
    yield _table([_schedule_row(each) for each in queue["schedules"]])
    yield ["For every job, and its error, run `yatta jobs list` or `yatta jobs dashboard`."]


def _backlog_row(handler: Data) -> Data:
    trend = handler["trend"] if handler["due"] else None
    return {
        "jobs of": handler["name"],
        "due": handler["due"],
        "trend": None if trend is None else f"{trend:+,.0f}/min",
        "longest wait": _duration(handler["oldest_wait_ms"]),
        "not yet due": handler["scheduled"],
        "running": handler["running"],
        "held": handler["held"],
    }


def _failure_row(job: Data) -> Data:
    ended = _date(job["time"])
    return {"failed job": job["id"], "handler": job["name"], "error": job["type"], "ended": ended}


def _schedule_row(schedule: Data) -> Data:
    return {
        "schedule": schedule["name"],
        "cron": f"{schedule['cron']} ({schedule['timezone']})",
        "next tick": _date(schedule["next_tick"]),
    }


def _timeline(status: Data) -> Iterator[str]:
    entries, incidents = status["timeline"], sum(status["incident_counts"].values())
    latest = sorted(entries, key=lambda each: -each["last"])[:_MAX_EVENTS]
    yield (
        f"TIMELINE (the latest {len(latest)} of {len(entries)}; "
        f"{plural(incidents, 'incident')} since the start)"
    )
    for each in latest:
        dates = " to ".join(dict.fromkeys([_date(each["first"]), _date(each["last"])]))
        times = f", {each['count']:,} times" if each["count"] > 1 else ""
        yield printable(f"{dates}, {each['kind']}{times}: {each['text']}")
        if each["stack"]:
            yield from quoted(each["stack"])


def _live_stacks(member: Data) -> Iterator[list[str]]:
    if member["stack"]:
        yield [f"The loop of member {member['pid']} is blocked:", *quoted(member["stack"])]
    for worker in member["workers"]:
        for task in worker["tasks"]:
            if "stack" in task:  # only if they were asked for
                heading = f"{name_of(task)} has run for {duration(task['age_ms'])} "
                heading += f"on {worker['id']} of member {member['pid']}:"
                yield [printable(heading), *quoted(task["stack"] or "It gave no stack.")]


def _table(rows: Sequence[Data]) -> list[str]:
    """Align rows in columns, under headings made from the first row's keys."""
    if not rows:
        return []
    lines = [[printable(name).upper() for name in rows[0]]]
    lines += [["-" if v is None else printable(str(v)) for v in row.values()] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


def _duration(ms: float | None) -> str | None:
    return None if ms is None else duration(ms)


def _date(time: float) -> str:
    return strftime("%Y-%m-%d %H:%M:%S", localtime(time))
