"""A runtime's metrics as JSON data, which can be sent to a supervisor, added up and shown.

Any thread may ask. So this changes nothing, and copies a collection before it walks through it.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from heapq import nsmallest
from itertools import pairwise
from math import inf, sqrt
from typing import Any

from yatta._clock import monotonic
from yatta._core.model import Pool, SubsystemState, Worker
from yatta._core.stats import BOUNDS_S, Distribution, HandlerStats, StatsTable
from yatta.runtime._observe.snapshots import in_slot_order

Data = dict[str, Any]

MAX_INCIDENTS = 50
MAX_TASKS = 10  # shown for one worker: the oldest

# The documented buckets. Each of their bounds is also one of the core's, which are finer.
BOUNDS_MS = (
    0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 25.0, 50.0, 100.0, 250.0, 500.0,
    1e3, 2.5e3, 5e3, 1e4, 3e4, 6e4, 3e5, inf,
)  # fmt: skip
# In a report, each of the core's buckets is named by its geometric middle.
_EDGES_S = (BOUNDS_S[0], *BOUNDS_S[:-1], BOUNDS_S[-2])
MIDDLES_MS = [f"{sqrt(low * high) * 1000:.3g}" for low, high in pairwise(_EDGES_S)]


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


def describe(history: History, pools: Iterable[Pool], active: int) -> Data:
    now, pools = monotonic(), list(pools)
    return {
        # The loop may run on meanwhile. `Ledger` needs these counts to be older than the list.
        "incident_counts": dict(history.incidents.counts.copy()),
        "incidents": tuple(history.incidents),
        "active": active,
        "queued": sum(pool.waiting for pool in pools),
        "handlers": [
            {"subsystem": subsystem, "handler": handler} | _of_handler(stats)
            for subsystem, table in sorted(history.stats_table.copy().items())
            for handler, stats in sorted(table.copy().items())
        ],
        "workers": [_of_worker(worker, now) for worker in in_slot_order(pools)],
        "pools": [_of_pool(pool, now) for pool in pools if pool.slots],
    }


def documented(handler: Data) -> Data:
    """A handler's entry, or a sum of entries, with the outcomes and buckets that users see."""
    entry = handler.copy()
    outcomes = entry["outcomes"] = entry["outcomes"].copy()
    full, expired = outcomes.pop("full"), outcomes.pop("expired")
    outcomes["refused"] += full
    outcomes["timeout"] += expired
    entry["shed"] = full + expired
    for phase in ("queue", "run"):
        counts = [(float(middle), count) for middle, count in entry.pop(f"{phase}_ms").items()]
        *buckets, total = (sum(n for ms, n in counts if ms <= bound) for bound in BOUNDS_MS)
        sum_ms = entry.pop(f"{phase}_sum_ms")
        entry[f"{phase}_time"] = {"count": total, "sum_ms": sum_ms, "buckets": buckets}
    return entry


def _of_handler(stats: HandlerStats) -> Data:
    timeout = stats.last_timeout
    return {
        "outcomes": stats.outcomes(),
        "exceptions": dict(stats.error_types.copy()),
        "batch_sizes": {str(size): n for size, n in sorted(stats.batch_sizes.copy().items())},
        "workers_killed": stats.workers_lost,
        "last_timeout": timeout and {"time": timeout[0], "stack": timeout[1]},
        **_of_times("queue", stats.queued),
        **_of_times("run", stats.ran),
    }


def _of_times(phase: str, times: Distribution) -> Data:
    counts, total_s = times.read()
    return {
        f"{phase}_ms": {MIDDLES_MS[index]: count for index, count in counts.items()},
        # Whole numbers of 1/1024 ms add up exactly in any order, so a total can never dip.
        f"{phase}_sum_ms": round(total_s * 1000 * 1024) / 1024,
    }


def _of_worker(worker: Worker, now: float) -> Data:
    memory_bytes, cpu_s = worker.link.usage() or (None, None)
    running = list(worker.tasks.copy().values())[: None if worker.multitask else 1]
    return {
        "id": worker.id,
        "role": worker.pool.role,
        "pool": _name_of(worker.pool),
        "pid": worker.link.pid,
        "state": worker.public_state,
        "memory_bytes": memory_bytes,
        "cpu_ms": None if cpu_s is None else cpu_s * 1000,
        "restarts": worker.slot.starts - 1,
        "running": len(running),
        # Since it last ended a task.
        "idle_ms": max(now - worker.answered_at, 0.0) * 1000 if worker.answered_at > 0 else None,
        "tasks": [
            {
                "id": str(task.id),
                "subsystem": task.route.subsystem.name,
                "handler": task.route.handler,
                "age_ms": max(now - worker.began_at(task), 0.0) * 1000,
                "remaining_ms": (task.deadline - now) * 1000 if task.deadline else None,
                # Callers that wait for it: none if it is being stopped, and several in a batch.
                "calls": sum(call.future is not None for call in task.calls()),
            }
            for task in nsmallest(MAX_TASKS, running, key=worker.began_at)
        ],
    }


def _of_pool(pool: Pool, now: float) -> Data:
    subsystems = list(pool.subsystems)
    places = len(pool.slots) * pool.concurrency
    backlogs = list(filter(None, (_backlog_of(each, places, now) for each in subsystems)))
    return {
        "name": _name_of(pool),
        "role": pool.role,
        "subsystems": [each.name for each in subsystems if each.name != pool.role],
        "places": places,
        "queued": pool.waiting,
        "oldest_queued_ms": max((each["oldest_queued_ms"] for each in backlogs), default=None),
        "backlogs": backlogs,
        "outage": pool.outage is not None,
    }


def _backlog_of(subsystem: SubsystemState, places: int, now: float) -> Data | None:
    queues, limit = list(subsystem.queues.values()), subsystem.policy.max_concurrency
    if not (times := list(filter(None, (queue.order.oldest_accepted_at() for queue in queues)))):
        return None
    return {
        "subsystem": subsystem.name,
        "queued": subsystem.waiting,
        "oldest_queued_ms": max(now - min(times), 0.0) * 1000,
        "limit": limit if subsystem.capacity <= 0 and limit < places else None,  # if it is at that
    }


def _name_of(pool: Pool) -> str:
    return pool.name if pool.role == "dedicated" else pool.role
