"""A service's status, as text for a terminal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import inf

from yatta._admin.report import BOUNDS_MS, Data, quantile_ms
from yatta._admin.text import printable, quoted

_MAX_INCIDENTS = 5


def render(status: Data) -> str:
    """Format the JSON of `/status` as a headline and tables."""
    members = status["members"]
    headline = (
        f"{status['app']} is {status['state']} on {status['url']}, "
        f"up {_duration(status['uptime_ms'])}: {status['active']} active, {status['queued']} queued"
    )
    sections = [
        [printable(headline)],
        _table([_member_row(each) for each in members]),
        *(list(_member_warnings(each)) for each in members),
        _table([_worker_row(member, each) for member in members for each in member["workers"]]),
        _table([_handler_row(each) for each in status["handlers"]]),
        list(_incidents(status)),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _member_row(member: Data) -> Data:
    return {
        "member": member["pid"],
        "slot": member["slot"],
        "state": member["state"] + (", STALE" if member["stale"] else ""),
        "up": _duration(member["uptime_ms"]),
        "active": member["active"],
        "queued": member["queued"],
    }


def _member_warnings(member: Data) -> Iterator[str]:
    """Lines that explain why a member is stale or not ready. A healthy one has none."""
    if member["stale"]:
        yield f"Member {member['pid']} has not answered for {_duration(member['silent_ms'])}."
        if member["stack"]:
            yield from quoted(member["stack"])
    elif member["unready"] and member["state"] == "serving":
        yield printable(f"Member {member['pid']} is not ready: {member['unready']}.")


def _worker_row(member: Data, worker: Data) -> Data:
    running = None
    if worker["tasks"]:
        task, others = worker["tasks"][0], worker["running"] - 1
        running = f"{task['subsystem']}.{task['handler']} for {_duration(task['age_ms'])}"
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


def _handler_row(handler: Data) -> Data:
    return {
        "handler": f"{handler['subsystem']}.{handler['handler']}",
        **handler["outcomes"],
        "queue p95": _p95(handler["queue_time"]),
        "run p95": _p95(handler["run_time"]),
    }


def _incidents(status: Data) -> Iterator[str]:
    latest = status["incidents"][::-1][:_MAX_INCIDENTS]
    if latest:
        yield f"INCIDENTS (the latest {len(latest)} of {sum(status['incident_counts'].values())})"
    for each in latest:
        ago = _duration(max(status["time"] - each["time"], 0) * 1000)
        yield printable(f"{ago} ago, {each['kind']} in member {each['member']}: {each['cause']}")
        if each["stack"]:
            yield from quoted(each["stack"])


def _table(rows: Sequence[Data]) -> list[str]:
    """Align rows in columns, under headings made from the first row's keys."""
    if not rows:
        return []
    lines = [[printable(name).upper() for name in rows[0]]]
    lines += [["-" if v is None else printable(str(v)) for v in row.values()] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]


def _p95(histogram: Data) -> str | None:
    """The 95th percentile, as the bound of the histogram bucket that holds it."""
    bound_ms = quantile_ms(histogram, 0.95)
    if bound_ms is None:
        return None
    return f">{_duration(BOUNDS_MS[-1])}" if bound_ms == inf else f"<={_duration(bound_ms)}"


def _duration(ms: float | None) -> str | None:
    if ms is None:
        return None
    for unit, size_ms in (("d", 86_400_000), ("h", 3_600_000), ("min", 60_000), ("s", 1000)):
        if ms >= size_ms:
            return f"{ms / size_ms:.3g} {unit}"
    return f"{round(ms, 2) if ms < 10 else round(ms):g} ms"
