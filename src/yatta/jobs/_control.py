"""What a queue and its views share, and the one interface for the packages above this one."""

from __future__ import annotations

import asyncio
import logging
import os
import weakref
from collections.abc import Callable, Sequence
from math import inf
from typing import TYPE_CHECKING, TypeVar

from yatta._errors import HandlerNotFoundError, RuntimeClosedError
from yatta.jobs import _calls as calls
from yatta.jobs._host import HostSettings, JobHost
from yatta.jobs._job import Job
from yatta.jobs._options import check_name
from yatta.jobs._rows import NewJob
from yatta.jobs._schedules import Schedule
from yatta.jobs._status import COUNT_LIMIT, QueueSummary, summarise
from yatta.jobs._stores.store import Store
from yatta.jobs._thread import DatabaseThread
from yatta.jobs._waiting import block_for
from yatta.runtime import Runtime
from yatta.runtime._control import Ref, RuntimeControl, control_of

if TYPE_CHECKING:
    from yatta.jobs._queue import JobQueue

__all__ = ["COUNT_LIMIT", "QueueControl", "QueueSummary", "queue_control_of"]

T = TypeVar("T")

_log = logging.getLogger("yatta")

# Through an application's connection, jobs go in one statement, which must stay of a sane size.
_MAX_JOINED_JOBS, _MAX_JOINED_CHARS = 100_000, 50 << 20


def queue_control_of(queue: JobQueue) -> QueueControl:
    return queue._shared


class QueueControl:
    def __init__(
        self, make_store: Callable[[], Store], runtime: Runtime | None, settings: HostSettings
    ) -> None:
        self.runtime = runtime
        self.thread = DatabaseThread(make_store)
        self._settings = settings
        self._schedules: tuple[Schedule, ...] = ()
        self._refs: dict[object, Ref] = {}
        self._host: JobHost | None = None
        self._host_pid = 0
        self._logged: set[str] = set()
        weakref.finalize(self, self.thread.close)

    # For a server. `async with jobs` is `start`, then `stop`.

    async def start(self) -> None:
        """Begin to run jobs. It raises if the database cannot be used."""
        if self.runtime is None:
            raise RuntimeError(
                "To run jobs, a queue needs a runtime: JobQueue(..., runtime=runtime)"
            )
        if self._entered() is not None:
            raise RuntimeError("This queue has already been entered.")
        runtime = control_of(self.runtime)
        if not runtime.is_running_here():
            raise RuntimeClosedError(
                "The queue's runtime is not running on this loop. Use `async with runtime, jobs`."
            )
        self._log_unknown_names(runtime)
        self._host = JobHost(self.thread, runtime, self._settings, self._schedules)
        self._host_pid = os.getpid()
        try:
            await self._host.start()
        except BaseException:
            self._host = None
            raise

    def stop_claiming(self) -> None:
        """On the loop, when a stop begins: claim no more, and give back what has not begun."""
        if host := self._entered():
            host.stop_claiming()

    async def let_jobs_end(self, until: float) -> None:
        """Claim no more, and wait for each running job until its own deadline.

        One with no deadline is cut short at `until`, on the monotonic clock. `stop` must follow.
        """
        if host := self._entered():
            await host.let_jobs_end(until)

    async def stop(self, drain_timeout_ms: float | None = None) -> None:
        """Give running jobs this long, or else the runtime's time, and cut the rest short.

        The runtime may already have shut down. Then this only writes the last outcomes.
        """
        if (host := self._entered()) and self.runtime is not None:
            if drain_timeout_ms is None:
                drain_timeout_ms = control_of(self.runtime).settings.drain_timeout_ms
            try:
                await host.stop(drain_timeout_ms / 1000)
            finally:
                self._host = None

    async def summary(self) -> QueueSummary:
        """On any loop, whether or not the queue is entered. It raises if the database is away."""
        schedules = self._schedules
        return await self.thread.call(calls.run(lambda s: summarise(s, schedules), writes=False))

    # For `JobQueue` and its views.

    def add_schedule(self, schedule: Schedule) -> None:
        if any(each.name == schedule.name for each in self._schedules):
            raise ValueError(f"This queue already has a schedule named {schedule.name!r}")
        # In one order on every host, so that two that fire them cannot deadlock.
        self._schedules = tuple(sorted((*self._schedules, schedule), key=lambda each: each.name))
        if host := self._entered():
            host.set_schedules(self._schedules)

    def ref_of(self, function: object) -> Ref:
        if isinstance(function, Ref):
            check_name("graph_id", function.graph_id, "a subsystem's name")
            check_name("handler", function.handler, "a handler's name")
            return function
        try:
            return self._refs[function]
        except (KeyError, TypeError):
            pass
        if not callable(function):
            raise TypeError(f"Expected a handler, or ref(graph_id, name), not {function!r}")
        if self.runtime is None:
            raise HandlerNotFoundError(
                "This queue has no runtime in which to look for that handler. "
                "Name it with ref(graph_id, name)."
            )
        self._refs[function] = ref = self.ref_of(control_of(self.runtime).ref_of(function))
        return ref

    def checked(self, connection: object) -> object:
        if connection is not None:
            self.thread.loop().store.check_connection(connection)
        return connection

    async def insert(
        self, jobs: Sequence[NewJob], connection: object, *, may_suspend: bool
    ) -> list[Job]:
        """Without `may_suspend` it blocks instead, and needs no loop."""

        async def call(each: calls.DatabaseCall[T]) -> T:
            return (
                await self.thread.call(each) if may_suspend else block_for(self.thread.submit(each))
            )

        if connection is None:
            return await call(calls.enqueue(jobs))
        chars = sum(len(job.arguments) for job in jobs)
        if len(jobs) > _MAX_JOINED_JOBS or chars > _MAX_JOINED_CHARS:
            raise ValueError(
                f"With a connection, one call can enqueue at most {_MAX_JOINED_JOBS} jobs and "
                f"{_MAX_JOINED_CHARS >> 20} MiB of arguments. Make several in the same transaction."
            )
        store = self.thread.loop().store
        if not store.check_connection(connection):
            await call(calls.prepare())
        made = await store.insert_in_callers_transaction(connection, jobs, may_suspend=may_suspend)
        if store.poll_interval_s(is_hosting=False, is_waiting=False) < inf:
            self.thread.keep_running()  # the store is watching for that transaction's end
        return calls.snapshots(made)

    def is_hosted_on_this_loop(self) -> bool:
        host = self._entered()
        return host is not None and host.loop is asyncio._get_running_loop()

    def _log_unknown_names(self, runtime: RuntimeControl) -> None:
        """Neither stops the queue, since a subsystem may be registered, or replaced, later."""
        mounted = runtime.job_capacities(None)
        subsystems = {ref.graph_id for ref in mounted}
        problems = [
            (
                logging.WARNING,
                f"This queue is to run the jobs of {name!r}, which its runtime lacks.",
            )
            for name in sorted((self._settings.subsystems or set()) - subsystems)
        ]
        for each in self._schedules:
            graph_id, handler = name = each.job[:2]
            if graph_id in subsystems and name not in mounted:
                lack = f"the subsystem {graph_id!r} has no handler {handler!r}"
                problems.append((logging.ERROR, f"The schedule {each.name!r} cannot run: {lack}."))
        for level, problem in problems:
            if problem not in self._logged:  # a server enters the queue once just to check it
                self._logged.add(problem)
                _log.log(level, "%s", problem)

    def _entered(self) -> JobHost | None:
        host = self._host
        is_live = host and self._host_pid == os.getpid() and not host.loop.is_closed()
        return host if is_live else None
