"""What the admin port needs beyond `Metrics`. None of it is public. Any thread may ask."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from heapq import nsmallest
from time import monotonic

from yatta._core.model import Pool, Worker
from yatta._core.stats import HandlerStats, StatsTable
from yatta.runtime._observe.metrics import MAX_TASKS, running_tasks
from yatta.runtime._observe.snapshots import in_slot_order


@dataclass(frozen=True, slots=True)
class HandlerDetails:
    outcomes: dict[str, int]  # as in `Metrics`, but read together with `shed`, a part of them
    error_types: dict[str, int]
    shed: int  # calls that found no room in a queue, or expired there; among refused and timeout
    workers_lost: int  # that it crashed, or that had to be killed on its account
    # How many calls were in each bucket, by the index of its upper bound in `FINE_BOUNDS_S`.
    queue_time: dict[int, int]
    run_time: dict[int, int]
    last_timeout: tuple[float, str] | None  # seconds since the epoch, and the handler's stack


@dataclass(frozen=True, slots=True)
class TaskDetails:
    id: int  # within one start of one runtime
    subsystem: str
    handler: str
    age_ms: float
    remaining_ms: float | None  # below 0 if it runs on past its deadline
    calls: int  # how many callers wait for it: none if it is being stopped, and several in a batch


@dataclass(frozen=True, slots=True)
class WorkerDetails:
    id: str
    pid: int | None
    state: str
    running: int
    idle_ms: float | None  # since it last ended a task
    tasks: list[TaskDetails]  # the oldest few


@dataclass(frozen=True, slots=True)
class PoolDetails:
    name: str  # "cpu-pool", "io-pool", or the name of a dedicated subsystem
    role: str
    places: int  # how many tasks it can run at once
    subsystems: list[str]
    queued: int
    oldest_queued_ms: float | None
    outage: bool  # no worker can be started; an incident says why
    workers: list[WorkerDetails]


@dataclass(frozen=True, slots=True)
class Details:
    handlers: dict[tuple[str, str], HandlerDetails]  # by subsystem and handler
    pools: list[PoolDetails]


def gather(stats_table: StatsTable, pools: Iterable[Pool]) -> Details:
    now = monotonic()
    handlers = {
        (subsystem, handler): _of_handler(stats)
        for subsystem, table in stats_table.copy().items()
        for handler, stats in table.copy().items()
    }
    return Details(handlers, [_of_pool(pool, now) for pool in list(pools)])


def count_active(pools: Iterable[Pool]) -> dict[str, int]:
    """On the loop: how many calls of each handler have not ended, the most first."""
    subsystems = (each for pool in pools for each in pool.subsystems)
    counts = Counter(str(task.route) for each in subsystems for task in each.tasks())
    return dict(counts.most_common())


def _of_handler(stats: HandlerStats) -> HandlerDetails:
    outcomes, shed = {**stats.outcomes}, stats.shed
    return HandlerDetails(
        {str(name): count for name, count in outcomes.items()},
        dict(stats.error_types),
        shed,
        stats.workers_lost,
        stats.queued.folded().counts,
        stats.ran.folded().counts,
        stats.last_timeout,
    )


def _of_pool(pool: Pool, now: float) -> PoolDetails:
    subsystems = list(pool.subsystems)
    queues = [queue for each in subsystems for queue in list(each.queues.values())]
    oldest_at = min(filter(None, (queue.oldest_accepted_at() for queue in queues)), default=None)
    return PoolDetails(
        name=pool.name if pool.role == "dedicated" else pool.role,
        role=pool.role,
        places=len(pool.slots) * pool.concurrency,
        subsystems=[each.name for each in subsystems],
        queued=pool.waiting,
        oldest_queued_ms=oldest_at and max(now - oldest_at, 0.0) * 1000,
        outage=pool.outage is not None,
        workers=[_of_worker(worker, now) for worker in in_slot_order([pool])],
    )


def _of_worker(worker: Worker, now: float) -> WorkerDetails:
    running = running_tasks(worker)
    tasks = [
        TaskDetails(
            task.id,
            task.route.subsystem.name,
            task.route.handler,
            max(now - worker.began_at(task), 0.0) * 1000,
            task.deadline and (task.deadline - now) * 1000,
            sum(call.future is not None for call in task.calls()),
        )
        for task in nsmallest(MAX_TASKS, running, key=worker.began_at)
    ]
    idle_ms = max(now - worker.answered_at, 0.0) * 1000 if worker.answered_at > 0 else None
    pid = worker.link.pid
    return WorkerDetails(worker.id, pid, worker.public_state, len(running), idle_ms, tasks)
