"""Reports as Prometheus metrics. No label holds a pid, so replacements make no new series."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.utils import floatToGoString

from yatta._admin.report import Data
from yatta._admin.verdict import LEVELS
from yatta.runtime._control import BOUNDS_MS

_BOUNDS = [floatToGoString(ms / 1000) for ms in BOUNDS_MS]  # type: ignore[no-untyped-call]
_BATCH_BOUNDS = [*(f"{2**power}.0" for power in range(11)), "+Inf"]
_WORKER_INCIDENTS = ("crash", "kill", "failed_mount")
_MEMBER_INCIDENTS = ("member_exit", "failed_boot")


def of_runtime(report: Data) -> Iterator[Metric]:
    yield from _of_tasks(report, _WORKER_INCIDENTS)
    yield from _of_workers([], [((), each) for each in report["workers"]])
    yield from _of_failures(report)
    yield from _of_pools(report["pools"])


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
    yield from _of_failures(status)
    yield from _of_pools(status["pools"])
    yield from _of_jobs(status["jobs"])
    yield from _of_verdict(status["verdict"])


def _of_tasks(report: Data, kinds: Sequence[str]) -> Iterator[Metric]:
    names = ["subsystem", "handler"]
    outcomes = {
        (each["subsystem"], each["handler"], outcome): count
        for each in report["handlers"]
        for outcome, count in each["outcomes"].items()
    }
    yield _counter("tasks", "Calls that have ended.", [*names, "outcome"], outcomes)

    for phase, meaning in (("queue", "From the call to its start."), ("run", "In the handler.")):
        family = HistogramMetricFamily(f"yatta_task_{phase}_seconds", meaning, labels=names)
        for each in report["handlers"]:
            times = each[f"{phase}_time"]
            buckets = list(zip(_BOUNDS, [*times["buckets"], times["count"]], strict=True))
            family.add_metric(
                _labels(each["subsystem"], each["handler"]), buckets, times["sum_ms"] / 1000
            )
        yield family

    batches = HistogramMetricFamily("yatta_batch_size", "Calls in a batch.", labels=names)
    for each in report["handlers"]:
        if sizes := {int(size): count for size, count in each["batch_sizes"].items()}:
            buckets = [
                (label, sum(count for size, count in sizes.items() if size <= float(label)))
                for label in _BATCH_BOUNDS
            ]
            calls = sum(size * count for size, count in sizes.items())
            batches.add_metric(_labels(each["subsystem"], each["handler"]), buckets, calls)
    yield batches

    # Each starts at zero, or `increase` would miss its first incident.
    incidents = {(kind,): report["incident_counts"].get(kind, 0) for kind in kinds}
    yield _counter("incidents", "Incidents, by kind.", ["kind"], incidents)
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


def _of_failures(report: Data) -> Iterator[Metric]:
    names = ["subsystem", "handler"]
    handlers = {(each["subsystem"], each["handler"]): each for each in report["handlers"]}
    for name, meaning, field in (
        ("tasks_shed", "Calls that found no room in a queue, or expired in it.", "shed"),
        ("workers_killed", "Workers that died or were killed by its fault.", "workers_killed"),
    ):
        yield _counter(name, meaning, names, {key: each[field] for key, each in handlers.items()})
    exceptions = {
        (*key, type_name): count
        for key, each in handlers.items()
        for type_name, count in each["exceptions"].items()
    }
    yield _counter("task_exceptions", "What handlers raised.", [*names, "type"], exceptions)
    kills = {(): report["memory_kills"]}
    yield _counter("memory_kills", "Workers killed at hard_memory_limit_mb.", [], kills)


def _of_pools(pools: Sequence[Data]) -> Iterator[Metric]:
    queued = {(each["name"],): each["queued"] for each in pools}
    yield _gauge("pool_queued", "Calls waiting for one of its workers.", ["pool"], queued)
    waits = {(each["name"],): (each["oldest_queued_ms"] or 0) / 1000 for each in pools}
    yield _gauge("pool_oldest_wait_seconds", "Of its oldest waiting call, or 0.", ["pool"], waits)
    restarts = {(each["name"],): each["restarts"] for each in pools}
    yield _counter("pool_restarts", "Workers that were replaced.", ["pool"], restarts)


def _of_jobs(queues: Sequence[Data]) -> Iterator[Metric]:
    is_up = {(each["name"],): not each["error"] for each in queues}
    yield _gauge("jobs_database_up", "Whether every member can read it.", ["queue"], is_up)
    read = {each["name"]: each for each in queues if each["read_at"] and not each["error"]}
    counts, waits, failures, ticks = (dict[tuple[str, ...], float]() for _ in range(4))
    for name, queue in read.items():
        counts |= {(name, state): count for state, count in queue["counts"].items()}
        waits[name,] = (queue["oldest_wait_ms"] or 0) / 1000
        failures[name,] = max((each["time"] for each in queue["failures"]), default=0)
        ticks |= {(name, each["name"]): each["next_tick"] for each in queue["schedules"]}
    yield _gauge("jobs", "Jobs in the database, by state.", ["queue", "state"], counts)
    yield _gauge("jobs_oldest_wait_seconds", "Since a waiting job fell due.", ["queue"], waits)
    yield _gauge("jobs_last_failure_timestamp_seconds", "Or 0, for none.", ["queue"], failures)
    labels = ["queue", "schedule"]
    yield _gauge("schedule_next_tick_timestamp_seconds", "When it next fires.", labels, ticks)


def _of_verdict(verdict: Data) -> Iterator[Metric]:
    level = {(): LEVELS.index(verdict["level"])}
    yield _gauge("verdict", "0 if all is well, 1 for a warning, and 2 if critical.", [], level)
    findings = Counter(
        (each["level"], each["code"], "a member" if each["scope"] == "member" else each["subject"])
        for each in verdict["findings"]
    )
    yield _gauge("findings", "What is wrong now.", ["level", "code", "subject"], findings)


def _oldest_s(worker: Data) -> float:
    return max((float(task["age_ms"]) for task in worker["tasks"]), default=0.0) / 1000


def _labels(*values: str) -> list[str]:
    """Escape lone surrogates, since a single one in a label would fail the whole scrape."""
    return [each.encode(errors="backslashreplace").decode() for each in values]


def _family(
    kind: type[CounterMetricFamily | GaugeMetricFamily],
    name: str,
    meaning: str,
    labels: list[str],
    values: Mapping[Any, float],
) -> Metric:
    family = kind(f"yatta_{name}", meaning, labels=labels)
    for key, value in values.items():
        family.add_metric(_labels(*key), value)
    return family


_counter = partial(_family, CounterMetricFamily)
_gauge = partial(_family, GaugeMetricFamily)
