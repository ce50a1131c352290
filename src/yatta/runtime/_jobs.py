"""What a job queue asks of a runtime."""

from __future__ import annotations

import inspect
import os
import sys
from asyncio import get_running_loop
from collections.abc import Collection, Container, Hashable, Iterable
from dataclasses import dataclass, replace
from math import inf

from yatta._clock import monotonic
from yatta._core.model import SubsystemState
from yatta._errors import HandlerNotFoundError
from yatta._launch.interface import Origin
from yatta._wire.handlers import find_handlers
from yatta._wire.job_policy import NO_POLICY, JobPolicy
from yatta._wire.specs import Entrypoint
from yatta.runtime._config.settings import Settings
from yatta.runtime._config.subsystem import Subsystem
from yatta.runtime._lifecycle import Lifecycle
from yatta.runtime._run.entrypoint import mount_spec
from yatta.runtime._submit.job_run import JobRequest, JobRun, OnStopped, start_jobs
from yatta.runtime._submit.router import Ref


@dataclass(frozen=True, slots=True)
class HandlerCapacity:
    # How many tasks can run at once, under each limit that applies. Handlers that share a limit,
    # as those of one pool do, have the same key for it.
    limits: dict[Hashable, int]
    batch_size: int  # how many jobs make one task, at most
    linger_ms: float  # how long a job may be held back for its batch to fill
    max_ahead: int  # how many of its subsystem's jobs may wait, and still leave room for calls
    timeout_ms: float | None  # if the handler or its subsystem has one of its own
    is_down: bool  # whether no worker of its pool can be started
    is_blocked: bool  # whether every place under some limit has long been waiting for a job
    policy: JobPolicy = NO_POLICY


class JobRunner:
    """Use it on the runtime's loop, except for the methods that say "any thread"."""

    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle

    @property
    def settings(self) -> Settings:
        return self._lifecycle.settings

    def ref_of(self, function: object) -> Ref:
        """Any thread: name a subsystem's handler. This is slow, so keep the answer."""
        return find_ref(function, self.entrypoints())

    def entrypoints(self) -> tuple[Entrypoint, ...]:
        """Any thread: of each subsystem, whether or not it is mounted here. This is slow too."""
        session = self._lifecycle.running
        mounted = session.registered() if session else self.settings.subsystems
        origin = Origin(os.getcwd(), tuple(p for p in sys.path if isinstance(p, str)), (), 0)
        specs = (mount_spec(each, origin) for each in (*mounted, *self.settings.unmounted))
        return tuple((each.graph_id, each.module, each.setup, each.teardown) for each in specs)

    def keep_subsystems(self, names: Collection[str]) -> None:
        """Before the runtime starts: have it mount only these."""
        defined = self.settings.subsystems
        if unknown := sorted(set(names) - {each.name for each in defined}):
            known = ", ".join(each.name for each in defined) or "none"
            raise ValueError(f"The runtime has no subsystem {unknown[0]!r}. It has: {known}.")
        self._lifecycle.settings = replace(
            self.settings,
            subsystems=tuple(each for each in defined if each.name in names),
            unmounted=tuple(each for each in defined if each.name not in names),
        )

    def is_running_here(self) -> bool:
        """Whether it is running, and on the caller's loop."""
        session = self._lifecycle.running
        return session is not None and session.loop is get_running_loop()

    def is_taking_work(self) -> bool:
        """Any thread: whether it is running, and not paused."""
        return self._lifecycle.running is not None and not self._lifecycle.is_paused

    def job_capacities(self, subsystems: Container[str] | None) -> dict[Ref, HandlerCapacity]:
        """Each handler that is mounted: of these subsystems, or else of all."""
        capacities: dict[Ref, HandlerCapacity] = {}
        if session := self._lifecycle.running:
            chosen = [s for s in session.registered() if subsystems is None or s.name in subsystems]
            for each in chosen:
                state = session.router.subsystems[each.name]
                capacities |= _capacities_of(state, each, self.settings, len(chosen))
        return capacities

    def run_jobs(
        self, ref: Ref, requests: Iterable[JobRequest], on_stopped: OnStopped
    ) -> list[JobRun]:
        """It raises if the runtime has stopped. Other refusals go to `on_stopped`."""
        session = self._lifecycle.running_session()
        return start_jobs(session.core, session.intake, ref, requests, on_stopped)

    def keep_only_jobs(self) -> list[str]:
        """Refuse new calls, and cut the others short. Returns the handler of each that was cut."""
        if (session := self._lifecycle.live_session()) is None:
            return []
        self._lifecycle.set_paused(True)
        calls = [task for task in session.core.tasks() if not isinstance(task.future, JobRun)]
        session.core.cut_short(calls, monotonic())
        return [str(call.route) for call in calls]


def _capacities_of(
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
    capacities = dict.fromkeys(subsystem.handlers, alone)
    for name in subsystem.batchings.keys() & capacities.keys():
        batching = subsystem.batchings[name]
        capacities[name] = replace(
            alone, batch_size=batching.max_size, linger_ms=batching.linger_ms
        )
    for name, policy in subsystem.job_policies.items():
        assert isinstance(policy, JobPolicy)
        capacities[name] = replace(
            capacities[name],
            policy=policy,
            timeout_ms=alone.timeout_ms if policy.timeout_ms is None else policy.timeout_ms,
            # A job that is claimed ahead would take a place, and spend a rate, before it began.
            max_ahead=0 if policy.limit else max_ahead,
        )
    return {Ref(subsystem.name, name): each for name, each in capacities.items()}


def find_ref(function: object, entrypoints: Iterable[Entrypoint], own: str | None = None) -> Ref:
    """The name by which any host can find this handler. Among several, `own` is chosen."""
    found: dict[str, str] = {}
    for graph_id, module_name, *hooks in entrypoints:
        if module := sys.modules.get(module_name or ""):
            for name, handler in find_handlers(module, tuple(hooks)).items():
                if handler is function:
                    found.setdefault(graph_id, name)
    if own in found:
        found = {own: found[own]}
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
