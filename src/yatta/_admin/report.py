"""The metrics of one process as plain JSON data, which can be sent, added up and shown."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict
from operator import add
from typing import Any

from yatta.runtime import Runtime
from yatta.runtime._control import BOUNDS_S, Histogram, control_of

Data = dict[str, Any]

BOUNDS_MS = [bound * 1000 for bound in BOUNDS_S[:-1]]  # JSON has no infinity: `count` stands for it
TIMES = ("queue_time", "run_time")
_MAX_TEXT = 16_000


def describe(runtimes: Iterable[Runtime]) -> Data:
    """One report for all of these runtimes. Any thread may ask for it."""
    handlers, workers, incidents = [], [], []
    counts = Counter[str]()
    active = queued = 0
    for number, runtime in enumerate(dict.fromkeys(runtimes)):
        metrics = runtime.get_metrics()
        prefix = f"{number + 1}/" if number else ""  # each runtime has its own cpu-1
        active += metrics.active
        queued += metrics.queued
        counts.update(control_of(runtime).incident_counts())
        handlers += [
            {
                "subsystem": _encodable(each.subsystem),
                "handler": _encodable(each.handler),
                "outcomes": dict(each.outcomes),
                "queue_time": _histogram(each.queue_time),
                "run_time": _histogram(each.run_time),
                "batch_sizes": {str(size): count for size, count in each.batch_sizes.items()},
            }
            for each in metrics.handlers
        ]
        workers += [asdict(each) | {"id": prefix + _encodable(each.id)} for each in metrics.workers]
        incidents += [
            {
                "time": each.time,
                "kind": each.kind,
                "worker_id": prefix + each.worker_id,
                "cause": _shortened(each.cause),
                "stack": each.stack and _shortened(each.stack),
            }
            for each in metrics.incidents
        ]
    return {
        "active": active,
        "queued": queued,
        "handlers": total(handlers),
        "workers": workers,
        "incidents": incidents,
        "incident_counts": dict(counts),
    }


def total(handlers: Iterable[Data]) -> list[Data]:
    """Add up those that have the same names. The arguments are left as they were."""
    totals: dict[tuple[str, str], Data] = {}
    for each in handlers:
        name = each["subsystem"], each["handler"]
        totals[name] = _sum(totals[name], each) if name in totals else each
    return [totals[name] for name in sorted(totals)]


def quantile_ms(histogram: Data, share: float) -> float | None:
    """The bound of the bucket that the quantile is in."""
    if not histogram["count"]:
        return None
    pairs = zip(BOUNDS_MS, histogram["buckets"], strict=True)
    return next((ms for ms, count in pairs if count >= share * histogram["count"]), BOUNDS_S[-1])


def _sum(one: Data, other: Data) -> Data:
    outcomes = {name: count + other["outcomes"][name] for name, count in one["outcomes"].items()}
    times = {
        time: {
            "count": one[time]["count"] + other[time]["count"],
            "sum_ms": one[time]["sum_ms"] + other[time]["sum_ms"],
            "buckets": list(map(add, one[time]["buckets"], other[time]["buckets"])),
        }
        for time in TIMES
    }
    # A member that an older release started, before a rolling restart, reports no sizes.
    sizes = Counter[str](one.get("batch_sizes")) + Counter[str](other.get("batch_sizes"))
    return one | {"outcomes": outcomes, "batch_sizes": dict(sizes)} | times


def _histogram(histogram: Histogram) -> Data:
    buckets = [count for _, count in histogram.buckets[:-1]]
    # Whole numbers of 1/1024 ms add up exactly in any order, so a total can never dip.
    sum_ms = round(histogram.sum_ms * 1024) / 1024
    return {"count": histogram.count, "sum_ms": sum_ms, "buckets": buckets}


def _encodable(name: str) -> str:
    """Escape lone surrogates, since a single one in a label would fail the whole scrape."""
    return name.encode(errors="backslashreplace").decode()


def _shortened(text: str) -> str:
    half = _MAX_TEXT // 2  # the line that matters may be at either end
    return text if len(text) <= _MAX_TEXT else f"{text[:half]}\n[...]\n{text[-half:]}"
