"""The metrics of one process as plain JSON data, which can be sent, added up and shown.

After an upgrade and a rolling restart, a supervisor reads the reports of another release. So a
field is only ever added: readers ignore what they do not know, and `complete` fills in the rest.
"""

from __future__ import annotations

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from itertools import pairwise
from math import sqrt
from operator import add, itemgetter
from typing import Any

from yatta.runtime import Metrics, Runtime
from yatta.runtime._control import BOUNDS_S, FINE_BOUNDS_S, Details, Histogram, status_of

Data = dict[str, Any]

BOUNDS_MS = [bound * 1000 for bound in BOUNDS_S[:-1]]  # JSON has no infinity: `count` stands for it
_TIMES = ("queue_time", "run_time")
_NUMBERS = ("shed", "workers_killed")
_COUNTERS = ("outcomes", "exceptions", "batch_sizes", "queue_ms", "run_ms")
_MAX_TEXT = 16_000

# A fine bucket is named by its geometric middle, so a reader need not know the sender's bounds.
_EDGES_S = (FINE_BOUNDS_S[0], *FINE_BOUNDS_S[:-1], FINE_BOUNDS_S[-2])
_MIDDLES_MS = [f"{sqrt(low * high) * 1000:.3g}" for low, high in pairwise(_EDGES_S)]


def describe(runtimes: Iterable[Runtime]) -> Data:
    """One report for all of these runtimes. Any thread may ask for it."""
    handlers, workers, pools, incidents = (list[Data]() for _ in range(4))
    counts = Counter[str]()
    active = queued = 0
    for prefix, runtime in _prefixed(runtimes):
        # The loop runs on between these. `Ledger` relies on the counts being the older.
        counts.update(status_of(runtime).incident_counts())
        metrics, details = runtime.get_metrics(), status_of(runtime).details()
        active += metrics.active
        queued += metrics.queued
        handlers += _handlers(metrics, details)
        workers += _workers(prefix, metrics, details)
        pools += _pools(prefix, details)
        incidents += _incidents(prefix, metrics)
    return {
        "active": active,
        "queued": queued,
        "handlers": total(handlers),
        "workers": workers,
        "pools": pools,
        "incidents": incidents,
        "incident_counts": dict(counts),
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


def complete(report: Data) -> Data:
    """A copy that has every field, even if an older release sent it, or none has come yet."""
    handler: Data = dict.fromkeys(_NUMBERS, 0) | {name: {} for name in _COUNTERS}
    handler["last_timeout"] = None
    task = {"id": None, "remaining_ms": None}
    incident = {"subsystem": None, "handler": None, "is_over_memory": False}
    empty: Data = {"active": 0, "queued": 0, "unready": None, "stack": None}
    empty |= {"pools": [], "jobs": [], "cut_short": {}}
    return {
        **empty,
        **report,
        "handlers": [handler | each for each in report.get("handlers", ())],
        "incidents": [incident | each for each in report.get("incidents", ())],
        "workers": [
            {"pool": None, "idle_ms": None}
            | worker
            | {"tasks": [task | each for each in worker["tasks"]]}
            for worker in report.get("workers", ())
        ],
    }


def total(handlers: Iterable[Data]) -> list[Data]:
    """Add up those that have the same names. The arguments are left as they were."""
    totals: dict[tuple[str, str], Data] = {}
    for each in handlers:
        name = each["subsystem"], each["handler"]
        totals[name] = _sum(totals[name], each) if name in totals else each
    return [totals[name] for name in sorted(totals)]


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


def encodable(name: str) -> str:
    """Escape lone surrogates, since a single one in a label would fail the whole scrape."""
    return name.encode(errors="backslashreplace").decode()


def _prefixed(runtimes: Iterable[Runtime]) -> Iterator[tuple[str, Runtime]]:
    """Each runtime has its own cpu-1, so those after the first get a prefix for their names."""
    for index, runtime in enumerate(dict.fromkeys(runtimes)):
        yield f"{index + 1}/" if index else "", runtime


def _handlers(metrics: Metrics, details: Details) -> Iterator[Data]:
    for each in metrics.handlers:
        more = details.handlers[each.subsystem, each.handler]
        timeout = more.last_timeout
        yield {
            "subsystem": encodable(each.subsystem),
            "handler": encodable(each.handler),
            "outcomes": more.outcomes,
            "queue_time": _histogram(each.queue_time),
            "run_time": _histogram(each.run_time),
            "batch_sizes": {str(size): count for size, count in each.batch_sizes.items()},
            "exceptions": {encodable(name): count for name, count in more.error_types.items()},
            "shed": more.shed,
            "workers_killed": more.workers_lost,
            "queue_ms": {_MIDDLES_MS[index]: count for index, count in more.queue_time.items()},
            "run_ms": {_MIDDLES_MS[index]: count for index, count in more.run_time.items()},
            "last_timeout": timeout and {"time": timeout[0], "stack": timeout[1]},
        }


def _workers(prefix: str, metrics: Metrics, details: Details) -> Iterator[Data]:
    found = {(each.id, each.pid): (pool, each) for pool in details.pools for each in pool.workers}
    for worker in metrics.workers:
        entry = asdict(worker) | {"id": prefix + encodable(worker.id)}
        if (worker.id, worker.pid) in found:  # or else it has only just started or gone
            pool, more = found[worker.id, worker.pid]
            tasks = [
                asdict(task)
                | {"subsystem": encodable(task.subsystem), "handler": encodable(task.handler)}
                | {"id": f"{prefix}{task.id}"}
                for task in more.tasks
            ]
            entry |= {"pool": prefix + encodable(pool.name), "running": more.running}
            entry |= {"idle_ms": more.idle_ms, "tasks": tasks}
        yield entry


def _pools(prefix: str, details: Details) -> Iterator[Data]:
    for pool in details.pools:
        if pool.places:
            yield {
                "name": prefix + encodable(pool.name),
                "role": pool.role,
                "subsystems": [encodable(name) for name in pool.subsystems if name != pool.role],
                "places": pool.places,
                "queued": pool.queued,
                "oldest_queued_ms": pool.oldest_queued_ms,
                "outage": pool.outage,
            }


def _incidents(prefix: str, metrics: Metrics) -> Iterator[Data]:
    for each in metrics.incidents:
        yield asdict(each) | {
            "worker_id": prefix + encodable(each.worker_id),
            "cause": _shortened(each.cause),
            "stack": each.stack and _shortened(each.stack),
            "subsystem": each.subsystem and encodable(each.subsystem),
            "handler": each.handler and encodable(each.handler),
        }


def _sum(one: Data, other: Data) -> Data:
    times = {
        time: {
            "count": one[time]["count"] + other[time]["count"],
            "sum_ms": one[time]["sum_ms"] + other[time]["sum_ms"],
            "buckets": list(map(add, one[time]["buckets"], other[time]["buckets"])),
        }
        for time in _TIMES
    }
    timeouts = filter(None, (one["last_timeout"], other["last_timeout"]))
    return {
        **one,
        **times,
        **{name: one[name] + other[name] for name in _NUMBERS},
        **{name: _add_counts(one[name], other[name]) for name in _COUNTERS},
        "last_timeout": max(timeouts, key=itemgetter("time"), default=None),
    }


def _add_counts(one: Mapping[str, int], other: Mapping[str, int]) -> dict[str, int]:
    """Unlike a sum of `Counter`s, this keeps the zeros."""
    return {name: one.get(name, 0) + other.get(name, 0) for name in {**one, **other}}


def _histogram(histogram: Histogram) -> Data:
    buckets = [count for _, count in histogram.buckets[:-1]]
    # Whole numbers of 1/1024 ms add up exactly in any order, so a total can never dip.
    sum_ms = round(histogram.sum_ms * 1024) / 1024
    return {"count": histogram.count, "sum_ms": sum_ms, "buckets": buckets}


def _shortened(text: str) -> str:
    half = _MAX_TEXT // 2  # the line that matters may be at either end
    return text if len(text) <= _MAX_TEXT else f"{text[:half]}\n[...]\n{text[-half:]}"
