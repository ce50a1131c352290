"""Immutable pictures of a runtime. Taking one never touches a worker."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from yatta._core.model import Pool, SubsystemState, Worker
from yatta._core.states import GONE


@dataclass(frozen=True, slots=True)
class WorkerHealth:
    id: str
    role: str
    pid: int | None
    state: str


@dataclass(frozen=True, slots=True)
class Health:
    ready: bool
    reason: str | None  # why not
    workers: tuple[WorkerHealth, ...]


@dataclass(frozen=True, slots=True)
class SubsystemTopology:
    name: str
    role: str
    handlers: tuple[str, ...]
    worker_ids: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Topology:
    cpu_workers: int
    io_workers: int
    subsystems: tuple[SubsystemTopology, ...]


def in_slot_order(pools: Iterable[Pool]) -> list[Worker]:
    slots = (slot for pool in pools for slot in pool.slots)
    workers = (each for slot in slots for each in (*slot.retirees, slot.worker))
    return [each for each in workers if each is not None and each.state is not GONE]


def workers_of(pools: Iterable[Pool]) -> tuple[WorkerHealth, ...]:
    return tuple(
        WorkerHealth(worker.id, worker.pool.role, worker.link.pid, worker.public_state)
        for worker in in_slot_order(pools)
    )


def outage_in(pools: Iterable[Pool]) -> str | None:
    """Names the subsystems that are down. The cause is left to the log: a probe may show this."""
    names = [each.name for pool in pools if pool.outage for each in pool.subsystems]
    return f"no worker can be started for {', '.join(names)}" if names else None


def topology_of(subsystem: SubsystemState) -> SubsystemTopology:
    pool = subsystem.pool
    worker_ids = tuple(slot.name for slot in pool.slots)
    handlers = tuple(sorted(subsystem.handlers))
    return SubsystemTopology(subsystem.name, pool.role, handlers, worker_ids)
