"""What a job queue needs to know of a runtime's handlers."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from math import inf

from yatta._core.task import SubsystemState
from yatta._errors import HandlerNotFoundError
from yatta._launch.interface import Origin
from yatta._wire.handlers import find_handlers
from yatta.runtime._config.settings import Settings
from yatta.runtime._config.subsystem import Subsystem
from yatta.runtime._run.entrypoint import mount_spec
from yatta.runtime._submit.router import Ref


@dataclass(frozen=True, slots=True)
class HandlerCapacity:
    # How many tasks can run at once, under each limit that applies. Handlers that share a limit,
    # as those of one pool do, have the same key for it.
    limits: dict[Hashable, int]
    batch_size: int  # how many jobs make one task, at most
    linger_ms: float  # how long a job may be held back for its batch to fill
    max_ahead: int  # how many of its subsystem's jobs may wait, and still leave room for calls
    timeout_ms: float | None  # if its subsystem has one of its own
    is_down: bool  # whether no worker of its pool can be started
    is_blocked: bool  # whether every place under some limit has long been waiting for a job


def capacities_of(
    subsystem: SubsystemState, definition: Subsystem, settings: Settings, subsystem_count: int
) -> dict[Ref, HandlerCapacity]:
    # Waiting jobs count against the bounds on queues, so they get half of each. A job's arguments
    # can take a megabyte.
    shared = min(settings.max_queue, settings.max_queue_mb) / subsystem_count
    max_ahead = int(min(shared, subsystem.policy.max_queue or inf) / 2)
    pool = subsystem.pool
    limits: dict[Hashable, int] = {
        pool: sum(slot.outage is None for slot in pool.slots) * pool.concurrency,
        subsystem: subsystem.policy.max_concurrency,
    }
    waiting = [w.tasks[n].route for w in pool.workers for n in w.job_waits if n in w.tasks]
    is_blocked = 0 < limits[pool] <= len(waiting) or limits[subsystem] <= sum(
        route.subsystem is subsystem for route in waiting
    )
    is_down = pool.outage is not None
    alone = HandlerCapacity(limits, 1, 0, max_ahead, definition.timeout_ms, is_down, is_blocked)
    batched = {
        name: replace(alone, batch_size=each.max_size, linger_ms=each.linger_ms)
        for name, each in subsystem.batchings.items()
    }
    return {Ref(subsystem.name, name): batched.get(name, alone) for name in subsystem.handlers}


def find_ref(function: object, definitions: Iterable[Subsystem]) -> Ref:
    """The name by which any host can find this handler. It needs no running runtime."""
    origin = Origin(os.getcwd(), tuple(each for each in sys.path if isinstance(each, str)), (), 0)
    found: dict[str, str] = {}
    for each in definitions:
        if module := sys.modules.get(mount_spec(each, origin).module or ""):
            for name, handler in find_handlers(module, (each.setup, each.teardown)).items():
                if handler is function:
                    found.setdefault(each.name, name)
    name = getattr(function, "__qualname__", repr(function))
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"{name} is a generator, so as a job it would do nothing. Return a list.")
    if not found:
        raise HandlerNotFoundError(
            f"{name} is no subsystem's handler, so another host could not find it. "
            "Define a subsystem for its module, and give that to the runtime."
        )
    if len(found) > 1:
        raise ValueError(
            f"{name} is a handler of {' and '.join(found)}. Choose one with ref(graph_id, name)."
        )
    return Ref(*found.popitem())
