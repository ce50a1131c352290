"""What a queue and its views share, and the one interface for the packages above this one."""

from __future__ import annotations

import asyncio
import logging
import os
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from yatta._errors import HandlerNotFoundError, RuntimeClosedError
from yatta.jobs._hosting import Hosting, HostSettings
from yatta.jobs._options import check_name
from yatta.jobs._requests import Read
from yatta.jobs._rows import NewJob
from yatta.jobs._schedules import Schedule
from yatta.jobs._status import COUNT_LIMIT, QueueSummary, summarise
from yatta.jobs._stores.base import Store
from yatta.jobs._thread import DatabaseThread
from yatta.runtime import Runtime
from yatta.runtime._control import Ref, RuntimeControl, control_of

if TYPE_CHECKING:
    from yatta.jobs._queue import JobQueue

__all__ = ["COUNT_LIMIT", "QueueControl", "QueueSummary", "queue_control_of"]

_log = logging.getLogger("yatta")

# Through an application's connection, jobs go in one statement, which must stay of a sane size.
_MAX_GUEST_JOBS, _MAX_GUEST_CHARS = 100_000, 50 << 20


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
        self._hosting: Hosting | None = None
        self._hosting_pid = 0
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
        self._warn_of_unknown_subsystems(runtime)
        self._hosting = Hosting(self.thread, runtime, self._settings, lambda: self._schedules)
        self._hosting_pid = os.getpid()
        try:
            await self._hosting.start()
        except BaseException:
            self._hosting = None
            raise

    def stop_claiming(self) -> None:
        """On the loop, when a stop begins: claim no more, and give back what has not begun."""
        if hosting := self._entered():
            hosting.runner.stop_claiming()

    async def stop(self, drain_timeout_ms: float | None = None) -> None:
        """Give running jobs this long, or else the runtime's time, and cut the rest short.

        The runtime may already have shut down. Then this only writes the last outcomes.
        """
        if (hosting := self._entered()) and self.runtime is not None:
            if drain_timeout_ms is None:
                drain_timeout_ms = control_of(self.runtime).settings.drain_timeout_ms
            try:
                await hosting.stop(drain_timeout_ms / 1000)
            finally:
                self._hosting = None

    async def summary(self) -> QueueSummary:
        """On any loop, whether or not the queue is entered. It raises if the database is away."""
        schedules = self._schedules
        return await self.thread.ask(Read(lambda store, now: summarise(store, now, schedules)))

    # For `JobQueue` and its views.

    def add_schedule(self, schedule: Schedule) -> None:
        if any(each.name == schedule.name for each in self._schedules):
            raise ValueError(f"This queue already has a schedule named {schedule.name!r}")
        # In one order on every host, so that two that fire them cannot deadlock.
        self._schedules = tuple(sorted((*self._schedules, schedule), key=lambda each: each.name))
        self.thread.wake()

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
            self.thread.passes().store.check_connection_type(connection)
        return connection

    def guest_store(self, jobs: Sequence[NewJob]) -> Store:
        """The store, for inserting these jobs through an application's connection."""
        chars = sum(len(job.arguments) for job in jobs)
        if len(jobs) > _MAX_GUEST_JOBS or chars > _MAX_GUEST_CHARS:
            raise ValueError(
                f"With a connection, one call can enqueue at most {_MAX_GUEST_JOBS} jobs and "
                f"{_MAX_GUEST_CHARS >> 20} MiB of arguments. Make several in the same transaction."
            )
        return self.thread.passes().store

    def is_hosted_on_this_loop(self) -> bool:
        hosting = self._entered()
        return hosting is not None and hosting.runner.loop is asyncio._get_running_loop()

    def _warn_of_unknown_subsystems(self, runtime: RuntimeControl) -> None:
        """It is no error, since one may be registered later."""
        if (wanted := self._settings.subsystems) and runtime.is_taking_work():
            for name in sorted(wanted - {ref.graph_id for ref in runtime.job_capacities(wanted)}):
                _log.warning("This queue is to run the jobs of %r, which its runtime lacks.", name)

    def _entered(self) -> Hosting | None:
        hosting = self._hosting
        is_live = (
            hosting and self._hosting_pid == os.getpid() and not hosting.runner.loop.is_closed()
        )
        return hosting if is_live else None
