"""The reports of several runtimes, and of several members, added up."""

from __future__ import annotations

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from operator import itemgetter
from typing import Any

from yatta.runtime import Runtime
from yatta.runtime._control import MAX_INCIDENTS, status_of

Data = dict[str, Any]

_NUMBERS = ("workers_killed", "queue_sum_ms", "run_sum_ms")
_COUNTERS = ("outcomes", "exceptions", "batch_sizes", "queue_ms", "run_ms")
_MAX_TEXT = 16_000


def describe(runtimes: Iterable[Runtime]) -> Data:
    """One report for all of these runtimes. Any thread may ask for it."""
    reports = [_renamed(prefix, status_of(each).report()) for prefix, each in _prefixed(runtimes)]
    return {
        "active": sum(each["active"] for each in reports),
        "queued": sum(each["queued"] for each in reports),
        "workers": [worker for each in reports for worker in each["workers"]],
        "pools": [pool for each in reports for pool in each["pools"]],
        **combine_totals(reports),
    }


async def live_stacks(runtimes: Iterable[Runtime]) -> dict[str, str]:
    """On the runtimes' loop: the stack of each running task, by its `id` in a report."""
    controls = {prefix: status_of(runtime) for prefix, runtime in _prefixed(runtimes)}
    answers = await asyncio.gather(*(control.live_stacks() for control in controls.values()))
    return {
        f"{prefix}{task_id}": stack
        for prefix, stacks in zip(controls, answers, strict=True)
        for task_id, stack in stacks.items()
    }


def combine_totals(reports: Iterable[Data]) -> Data:
    """Add up the handlers and the incidents. The arguments are left as they were."""
    handlers: dict[tuple[str, str], Data] = {}
    incidents, counts = [], Counter[str]()
    for report in reports:
        for each in report["handlers"]:
            name = each["subsystem"], each["handler"]
            handlers[name] = _sum(handlers[name], each) if name in handlers else each
        incidents += report["incidents"]
        counts.update(report["incident_counts"])
    return {
        "handlers": [handlers[name] for name in sorted(handlers)],
        "incidents": sorted(incidents, key=itemgetter("time"))[-MAX_INCIDENTS:],
        "incident_counts": dict(counts),
    }


def combine_pools(reports: Iterable[Data], restarts: Mapping[str, int]) -> list[Data]:
    """Each member has its own pools. Those of one name become one."""
    pools, workers = defaultdict[str, list[Data]](list), defaultdict[str, list[Data]](list)
    for report in reports:
        for pool in report["pools"]:
            pools[pool["name"]].append(pool)
        for worker in report["workers"]:
            workers[worker["pool"]].append(worker)
    return [
        {
            "name": name,
            "role": alike[-1]["role"],
            "subsystems": alike[-1]["subsystems"],
            "workers": len(workers[name]),
            "running": sum(each["running"] for each in workers[name]),
            "places": sum(each["places"] for each in alike),
            "queued": sum(each["queued"] for each in alike),
            "oldest_queued_ms": max(each["oldest_queued_ms"] or 0 for each in alike) or None,
            "restarts": restarts.get(name, 0),
        }
        for name, alike in pools.items()
    ]


def name_of(item: Data) -> str:
    """The full name of the handler of a task, of an incident, or of a handler's own entry."""
    return f"{item['subsystem']}.{item['handler']}"


def _prefixed(runtimes: Iterable[Runtime]) -> Iterator[tuple[str, Runtime]]:
    """Each runtime has its own cpu-1, so those after the first get a prefix for their names."""
    for index, runtime in enumerate(dict.fromkeys(runtimes)):
        yield f"{index + 1}/" if index else "", runtime


def _renamed(prefix: str, report: Data) -> Data:
    for worker in report["workers"]:
        worker["pool"] = prefix + worker["pool"]
        for each in (worker, *worker["tasks"]):
            each["id"] = prefix + each["id"]
    for pool in report["pools"]:
        pool["name"] = prefix + pool["name"]
    report["incidents"] = [
        asdict(each)
        | {"worker_id": prefix + each.worker_id, "cause": _shortened(each.cause)}
        | {"stack": each.stack and _shortened(each.stack)}
        for each in report["incidents"]
    ]
    return report


def _sum(one: Data, other: Data) -> Data:
    timeouts = filter(None, (one["last_timeout"], other["last_timeout"]))
    return {
        **one,
        **{name: one[name] + other[name] for name in _NUMBERS},
        **{name: _add_counts(one[name], other[name]) for name in _COUNTERS},
        "last_timeout": max(timeouts, key=itemgetter("time"), default=None),
    }


def _add_counts(one: Mapping[str, int], other: Mapping[str, int]) -> dict[str, int]:
    """Unlike a sum of `Counter`s, this keeps the zeros."""
    return {name: one.get(name, 0) + other.get(name, 0) for name in {**one, **other}}


def _shortened(text: str) -> str:
    half = _MAX_TEXT // 2  # the line that matters may be at either end
    return text if len(text) <= _MAX_TEXT else f"{text[:half]}\n[...]\n{text[-half:]}"
