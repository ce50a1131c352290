"""`JobQueue`, and the view that its `options` returns."""

from __future__ import annotations

import asyncio
import builtins
import os
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from datetime import tzinfo
from itertools import islice
from typing import Any, ParamSpec, Self, TypeVar, Unpack, overload

from yatta import _checks as check
from yatta.jobs import _calls as calls
from yatta.jobs._blocking import BlockingJobQueue
from yatta.jobs._control import QueueControl
from yatta.jobs._host import HostSettings
from yatta.jobs._job import Job
from yatta.jobs._operations import Filters, HandlerName, change_all
from yatta.jobs._options import Group, JobOptions, check_name
from yatta.jobs._rows import NewJob
from yatta.jobs._schedules import Schedule, as_cron, zone_name
from yatta.jobs._status import HandlerCounts, count_handlers
from yatta.jobs._stores.store import Store
from yatta.jobs._view import WithJobOptions
from yatta.jobs._waiting import await_job
from yatta.runtime import Runtime
from yatta.runtime._control import Ref

P = ParamSpec("P")
A = TypeVar("A")

_MIN_LEASE_MS = 100
_ITEMS_PER_TURN = 500  # of `enqueue_many`, that are encoded before the loop is let run


class Enqueuer(WithJobOptions["Enqueuer"]):
    """Enqueues jobs with one set of options."""

    def _view(self, options: JobOptions) -> Enqueuer:
        return Enqueuer(self._shared, options)

    @overload
    async def enqueue(self, function: Ref, /, *args: Any, **kwargs: Any) -> Job: ...
    @overload
    async def enqueue(
        self, function: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs
    ) -> Job: ...
    async def enqueue(self, function: Any, /, *args: Any, **kwargs: Any) -> Job:
        """Store a job. It has been committed when this returns, unless there is a `connection`."""
        job = self._new_job(function, args, kwargs)
        return (await self._insert([job]))[0]

    async def enqueue_many(
        self, function: Ref | Callable[[A], object], items: Iterable[A], /
    ) -> list[Job]:
        """Store one job for each item, all or none."""
        pending = self._new_jobs(function, items)
        jobs: list[NewJob] = []
        while some := list(islice(pending, _ITEMS_PER_TURN)):
            jobs += some
            await asyncio.sleep(0)
        return await self._insert(jobs) if jobs else []

    def _insert(self, jobs: Sequence[NewJob]) -> Awaitable[list[Job]]:
        return self._shared.insert(jobs, self._job_options.connection, may_suspend=True)


class JobQueue(Enqueuer):
    """Durable jobs, in a SQLite file or a PostgreSQL database. Making one opens nothing.

    It runs jobs only inside `async with`. Its other methods work in any process, on any loop.
    """

    def __init__(
        self,
        database: str | os.PathLike[str],
        *,
        runtime: Runtime | None = None,
        subsystems: Iterable[str] | None = None,
        max_running: int | None = None,
        timeout_ms: float = 1_800_000,
        lease_ms: float = 30_000,
        keep_ms: float = 7 * 86_400_000,
        max_attempts: int | None = None,
        backoff_ms: float | None = None,
    ) -> None:
        if runtime is not None and not isinstance(runtime, Runtime):
            raise TypeError(f"runtime must come from create_runtime(), not be {runtime!r}")
        names = None if subsystems is None else check.several("subsystems", subsystems)
        for name in names or ():
            check.text("each of subsystems", name, "a subsystem's name")
        if max_running is not None:
            check.count("max_running", max_running, 1)
        check.duration("timeout_ms", timeout_ms)
        check.duration("keep_ms", keep_ms)
        check.duration("lease_ms", lease_ms)
        if lease_ms < _MIN_LEASE_MS:
            raise ValueError(f"lease_ms must be {_MIN_LEASE_MS} or more, not {lease_ms!r}")
        chosen = None if names is None else frozenset(names)
        defaults = JobOptions().with_defaults(max_attempts, backoff_ms)
        backoff_ms = None if backoff_ms is None else defaults.template.backoff_ms
        settings = HostSettings(
            chosen, max_running, timeout_ms, lease_ms, keep_ms, max_attempts, backoff_ms
        )
        super().__init__(QueueControl(database, runtime, settings, defaults), defaults)
        self.blocking = BlockingJobQueue(self._shared)  # the same methods, for code with no loop

    async def __aenter__(self) -> Self:
        await self._shared.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._shared.stop()

    def schedule(
        self,
        name: str,
        function: Ref | Callable[..., object],
        *,
        cron: str | None = None,
        every_ms: int | None = None,
        timezone: str | tzinfo = "UTC",
        args: Iterable[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        priority: int | None = None,
        timeout_ms: float | None = None,
        max_attempts: int | None = None,
        backoff_ms: float | None = None,
        group: Group | None = None,
        expires_ms: float | None = None,
    ) -> None:
        """While this queue is entered, make a job at each tick of `cron`, or every `every_ms`."""
        check_name("name", name, "the schedule's name")
        if kwargs is not None and not isinstance(kwargs, Mapping):
            raise TypeError(f"kwargs must be a dict, not {kwargs!r}")
        options = self._job_options.overridden(
            None,
            None,
            priority,
            timeout_ms,
            max_attempts,
            backoff_ms,
            group=group,
            expires_ms=expires_ms,
        )
        ref = self._shared.ref_of(function)
        job = options.new_job(ref, check.several("args", args), dict(kwargs or {}))
        schedule = Schedule(as_cron(cron, every_ms), zone_name(timezone), name, job)
        schedule.check(time.time_ns() // 1000)
        self._shared.add_schedule(schedule)

    async def get(self, job_id: str, /) -> Job:
        return await self._shared.thread.call(calls.get(job_id))

    async def wait(self, job_id: str, /, timeout_ms: float = 0) -> Any:
        """The job's result, once it has ended. A timeout of 0 is none. This never cancels it."""
        return await await_job(self._shared.thread, job_id, timeout_ms)

    async def cancel(self, job_id: str, /) -> Job:
        """Cancel a job that waits or runs, on whichever host. One that has ended is left alone."""
        return await self._shared.thread.call(calls.change(Store.cancel, job_id))

    async def retry(self, job_id: str, /, *, accept_changes: bool = False) -> Job:
        """Give a failed or cancelled job fresh attempts. Any other is left alone."""
        return await self._shared.thread.call(calls.retry(job_id, accept_changes))

    async def send(self, job_id: str, name: str, value: object = None, /) -> Job:
        """Give a workflow an event, which is kept until it calls `receive` with that name."""
        return await self._shared.thread.call(calls.send(job_id, name, value))

    async def list(
        self, *, limit: int = 50, after: str | None = None, **filters: Unpack[Filters]
    ) -> builtins.list[Job]:
        """Jobs, newest first. For the next page, give the last one's id as `after`."""
        return await self._shared.thread.call(
            calls.newest(self._shared.filter("list", filters), limit, after)
        )

    async def retry_all(self, **filters: Unpack[Filters]) -> int:
        """Like the next two, it needs a filter, and returns how many jobs it has changed."""
        return await self._change_all("retry", filters)

    async def cancel_all(self, **filters: Unpack[Filters]) -> int:
        return await self._change_all("cancel", filters)

    async def delete_all(self, **filters: Unpack[Filters]) -> int:
        return await self._change_all("delete", filters)

    async def pause(self, handler: HandlerName, /) -> None:
        """No host begins its jobs, or a whole subsystem's, until `resume`. Running ones go on."""
        await self._shared.thread.call(self._shared.pause(handler, Store.pause))

    async def resume(self, handler: HandlerName, /) -> None:
        await self._shared.thread.call(self._shared.pause(handler, Store.resume))

    async def counts(self) -> dict[str, HandlerCounts]:
        """By handler, as "mail.send"."""
        return await self._shared.reader.call(calls.run(count_handlers, writes=False))

    async def _change_all(self, action: str, filters: Filters) -> int:
        which = self._shared.filter(f"{action}_all", filters)
        return await change_all(self._shared.thread.call, action, which)
