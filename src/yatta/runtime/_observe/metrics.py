"""What `get_metrics` returns: a report, as immutable objects."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from types import MappingProxyType
from typing import Any

from yatta.runtime._observe.report import BOUNDS_MS, Data, Incident, documented


@dataclass(frozen=True, slots=True)
class Histogram:
    count: int
    sum_ms: float
    buckets: tuple[tuple[float, int], ...]  # a bound in ms, and how many were at or under it


@dataclass(frozen=True, slots=True)
class HandlerMetrics:
    subsystem: str
    handler: str
    outcomes: Mapping[str, int]
    queue_time: Histogram
    run_time: Histogram
    batch_sizes: Mapping[int, int] = field(default_factory=dict)  # how many of each size


@dataclass(frozen=True, slots=True)
class RunningTask:
    subsystem: str
    handler: str
    age_ms: float


@dataclass(frozen=True, slots=True)
class WorkerMetrics:
    id: str
    role: str
    pid: int | None
    state: str
    memory_bytes: int | None
    cpu_ms: float | None
    restarts: int
    running: int
    tasks: tuple[RunningTask, ...]


@dataclass(frozen=True, slots=True)
class Metrics:
    active: int
    queued: int
    handlers: tuple[HandlerMetrics, ...]
    workers: tuple[WorkerMetrics, ...]
    incidents: tuple[Incident, ...]


def from_report(report: Data) -> Metrics:
    handlers = tuple(_of_handler(documented(each)) for each in report["handlers"])
    workers = tuple(
        _pick(WorkerMetrics, each, tasks=tuple(_pick(RunningTask, task) for task in each["tasks"]))
        for each in report["workers"]
    )
    return Metrics(report["active"], report["queued"], handlers, workers, report["incidents"])


def _of_handler(entry: Data) -> HandlerMetrics:
    return HandlerMetrics(
        entry["subsystem"],
        entry["handler"],
        MappingProxyType(entry["outcomes"]),
        _histogram(**entry["queue_time"]),
        _histogram(**entry["run_time"]),
        MappingProxyType({int(size): count for size, count in entry["batch_sizes"].items()}),
    )


def _histogram(count: int, sum_ms: float, buckets: list[int]) -> Histogram:
    return Histogram(count, sum_ms, tuple(zip(BOUNDS_MS, [*buckets, count], strict=True)))


def _pick(kind: Any, entry: Data, **replaced: object) -> Any:
    """Make a dataclass from those keys of an entry that are its fields."""
    return kind(**{each.name: entry[each.name] for each in fields(kind)} | replaced)
