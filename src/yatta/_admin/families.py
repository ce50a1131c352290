"""Reports as Prometheus metrics. No label holds a pid, so replacements make no new series."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.utils import floatToGoString

from yatta._admin.report import Data
from yatta.runtime._control import BOUNDS_S

_BOUNDS = [floatToGoString(bound) for bound in BOUNDS_S]  # type: ignore[no-untyped-call]
_BATCH_BOUNDS = [*(f"{2**power}.0" for power in range(11)), "+Inf"]
_WORKER_INCIDENTS = ("crash", "kill", "failed_mount")
_MEMBER_INCIDENTS = ("member_exit", "failed_boot")


def of_runtime(report: Data) -> Iterator[Metric]:
    yield from _of_tasks(report, _WORKER_INCIDENTS)
    yield from _of_workers([], [((), each) for each in report["workers"]])


def of_service(status: Data) -> Iterator[Metric]:
    members = status["members"]
    yield from _of_tasks(status, _WORKER_INCIDENTS + _MEMBER_INCIDENTS)
    workers = [((str(member["slot"]),), each) for member in members for each in member["workers"]]
    yield from _of_workers(["slot"], workers)
    states = Counter(dict.fromkeys([("starting",), ("serving",), ("draining",)], 0))
    states.update((each["state"],) for each in members)
    yield _gauge("members", "Members, by state.", ["state"], states)
    stale = sum(each["stale"] for each in members)
    yield _gauge("members_stale", "Members whose loop is not answering.", [], {(): stale})


def _of_tasks(report: Data, kinds: Sequence[str]) -> Iterator[Metric]:
    names = ["subsystem", "handler"]
    tasks = CounterMetricFamily("yatta_tasks", "Calls that have ended.", labels=[*names, "outcome"])
    for each in report["handlers"]:
        for outcome, count in each["outcomes"].items():
            tasks.add_metric([each["subsystem"], each["handler"], outcome], count)
    yield tasks

    for phase, meaning in (("queue", "From the call to its start."), ("run", "In the handler.")):
        family = HistogramMetricFamily(f"yatta_task_{phase}_seconds", meaning, labels=names)
        for each in report["handlers"]:
            times = each[f"{phase}_time"]
            buckets = list(zip(_BOUNDS, [*times["buckets"], times["count"]], strict=True))
            family.add_metric([each["subsystem"], each["handler"]], buckets, times["sum_ms"] / 1000)
        yield family

    batches = HistogramMetricFamily("yatta_batch_size", "Calls in a batch.", labels=names)
    for each in report["handlers"]:
        if sizes := {int(size): count for size, count in each.get("batch_sizes", {}).items()}:
            buckets = [
                (label, sum(count for size, count in sizes.items() if size <= float(label)))
                for label in _BATCH_BOUNDS
            ]
            calls = sum(size * count for size, count in sizes.items())
            batches.add_metric([each["subsystem"], each["handler"]], buckets, calls)
    yield batches

    incidents = CounterMetricFamily("yatta_incidents", "Incidents, by kind.", labels=["kind"])
    for kind in kinds:  # each starts at zero, or `increase` would miss its first incident
        incidents.add_metric([kind], report["incident_counts"].get(kind, 0))
    yield incidents
    yield _gauge("tasks_active", "Calls running or queued.", [], {(): report["active"]})
    yield _gauge("tasks_queued", "Calls waiting for a worker.", [], {(): report["queued"]})


def _of_workers(scope: list[str], workers: list[tuple[Any, Data]]) -> Iterator[Metric]:
    states = Counter((each["role"], each["state"]) for _, each in workers)
    yield _gauge("workers", "Workers, by role and state.", ["role", "state"], states)

    # A worker that is retiring shares its name with its successor.
    by_name: dict[tuple[str, ...], list[Data]] = {}
    for where, each in workers:
        by_name.setdefault((*where, each["id"]), []).append(each)
    for name, meaning, combine, read in (
        ("memory_bytes", "Resident memory.", sum, lambda w: w["memory_bytes"] or 0),
        ("cpu_seconds", "CPU time of this process.", sum, lambda w: (w["cpu_ms"] or 0) / 1000),
        ("restarts", "How often it has been replaced.", max, lambda w: w["restarts"]),
        ("oldest_task_seconds", "Age of its oldest running task, or 0.", max, _oldest_s),
    ):
        values = {labels: combine(map(read, group)) for labels, group in by_name.items()}
        yield _gauge(f"worker_{name}", meaning, [*scope, "worker"], values)


def _oldest_s(worker: Data) -> float:
    return max((float(task["age_ms"]) for task in worker["tasks"]), default=0.0) / 1000


def _gauge(name: str, meaning: str, labels: list[str], values: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(f"yatta_{name}", meaning, labels=labels)
    for key, value in values.items():
        family.add_metric(key, value)
    return family
