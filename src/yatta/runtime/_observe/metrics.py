"""What has happened, and what is happening. Asking never touches a worker.

Any thread may ask. So this changes nothing, and copies a collection before it walks through it.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from heapq import nsmallest
from time import monotonic
from types import MappingProxyType

from yatta._core.model import Pool, Task, Worker
from yatta._core.stats import BOUNDS_S, Distribution, HandlerStats, StatsTable
from yatta.runtime._observe.snapshots import in_slot_order

MAX_INCIDENTS = 50
MAX_TASKS = 10  # shown for one worker: the oldest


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
class Incident:
    time: float  # seconds since the epoch
    kind: str
    worker_id: str
    cause: str
    stack: str | None
    subsystem: str | None = None  # of the handler at fault, if that is known
    handler: str | None = None
    is_over_memory: bool = False  # it was killed for passing `hard_memory_limit_mb`


@dataclass(frozen=True, slots=True)
class Metrics:
    active: int
    queued: int
    handlers: tuple[HandlerMetrics, ...]
    workers: tuple[WorkerMetrics, ...]
    incidents: tuple[Incident, ...]


class Incidents(deque[Incident]):
    """The latest incidents, and how many there have ever been of each kind."""

    def __init__(self) -> None:
        super().__init__(maxlen=MAX_INCIDENTS)
        self.counts = Counter[str]()

    def append(self, incident: Incident, /) -> None:
        self.counts[incident.kind] += 1
        super().append(incident)


@dataclass(frozen=True)
class History:
    """Kept by the runtime, so that counts go on across a shutdown and a new start."""

    stats_table: StatsTable = field(default_factory=StatsTable)
    incidents: Incidents = field(default_factory=Incidents)


def measure(history: History, pools: Iterable[Pool], active: int) -> Metrics:
    now, pools = monotonic(), list(pools)
    handlers = tuple(
        _of_handler(subsystem, handler, stats)
        for subsystem, stats_table in sorted(history.stats_table.copy().items())
        for handler, stats in sorted(stats_table.copy().items())
    )
    workers = tuple(_of_worker(worker, now) for worker in in_slot_order(pools))
    queued = sum(pool.waiting for pool in pools)
    return Metrics(active, queued, handlers, workers, tuple(history.incidents))


def _of_handler(subsystem: str, handler: str, stats: HandlerStats) -> HandlerMetrics:
    outcomes = MappingProxyType[str, int]({**stats.outcomes})  # type: ignore[dict-item]
    sizes = MappingProxyType(dict(sorted(dict(stats.batch_sizes).items())))
    return HandlerMetrics(
        subsystem, handler, outcomes, _histogram(stats.queued), _histogram(stats.ran), sizes
    )


def _histogram(times: Distribution) -> Histogram:
    times = times.folded()
    buckets = tuple((bound * 1000, times.at_most(bound)) for bound in BOUNDS_S)
    return Histogram(sum(times.counts.values()), times.total_s * 1000, buckets)


def running_tasks(worker: Worker) -> list[Task]:
    return list(worker.tasks.copy().values())[: None if worker.multitask else 1]


def _of_worker(worker: Worker, now: float) -> WorkerMetrics:
    memory_bytes, cpu_s = worker.link.usage() or (None, None)
    running = running_tasks(worker)
    tasks = tuple(
        RunningTask(
            task.route.subsystem.name,
            task.route.handler,
            max(now - worker.began_at(task), 0.0) * 1000,
        )
        for task in nsmallest(MAX_TASKS, running, key=worker.began_at)
    )
    return WorkerMetrics(
        id=worker.id,
        role=worker.pool.role,
        pid=worker.link.pid,
        state=worker.public_state,
        memory_bytes=memory_bytes,
        cpu_ms=None if cpu_s is None else cpu_s * 1000,
        restarts=worker.slot.starts - 1,
        running=len(running),
        tasks=tasks,
    )
