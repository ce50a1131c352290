"""What a queue and its views share, and the one interface for the packages above this one."""

from __future__ import annotations

import asyncio
import logging
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from math import inf
from typing import Any, Protocol, TypeVar

from yatta._django_tests import has_test_environment
from yatta._errors import HandlerNotFoundError, RuntimeClosedError
from yatta.jobs import _calls as calls
from yatta.jobs import _rules as rules
from yatta.jobs._context import store_context
from yatta.jobs._filter import Filter
from yatta.jobs._host import HostSettings, JobHost
from yatta.jobs._job import Job, awaited_by, stored_result
from yatta.jobs._operations import (
    Filters,
    Preview,
    change_all,
    checked_filter,
    event_value,
    handler_text,
    preview,
)
from yatta.jobs._options import JobOptions
from yatta.jobs._policies import stored_name
from yatta.jobs._rows import NewJob
from yatta.jobs._schedules import Schedule
from yatta.jobs._status import COUNT_LIMIT, QueueSummary, summarise
from yatta.jobs._stores import location
from yatta.jobs._stores.enqueue import run_at_once
from yatta.jobs._stores.scratch import ScratchStore
from yatta.jobs._stores.store import Store
from yatta.jobs._thread import DatabaseThread
from yatta.jobs._waiting import block_for
from yatta.runtime import Runtime
from yatta.runtime._control import JobRunner, Ref, job_runner_of

__all__ = [
    "COUNT_LIMIT",
    "Filters",
    "QueueControl",
    "QueueSummary",
    "awaited_by",
    "event_value",
    "queue_control_of",
    "stored_result",
]

T = TypeVar("T")

_log = logging.getLogger("yatta")

# Through an application's connection, jobs go in one statement, which must stay of a sane size.
_MAX_JOINED_JOBS, _MAX_JOINED_CHARS = 100_000, 50 << 20
_MAX_REFS = 1_000  # a program can make names up as it runs


class AnyQueue(Protocol):
    _shared: QueueControl


def queue_control_of(queue: AnyQueue) -> QueueControl:
    return queue._shared


class QueueControl:
    def __init__(
        self,
        database: str | os.PathLike[str],
        runtime: Runtime | None,
        settings: HostSettings,
        defaults: JobOptions,
    ) -> None:
        self.runtime, self.defaults = runtime, defaults
        self._own_thread = DatabaseThread(location.store_maker(database))
        self._own_reader = DatabaseThread(location.store_maker(database))
        self._django_tests_thread = DatabaseThread(ScratchStore)
        self._scratch_thread: DatabaseThread | None = None
        self._is_manual = False
        self._file = location.sqlite_file(database)
        self._postgres_place: str | None = None
        self._settings = settings
        self._schedules: tuple[Schedule, ...] = ()
        self._refs: dict[object, Ref] = {}
        self._host: JobHost | None = None
        self._host_pid = 0
        self._logged: set[str] = set()
        for thread in self._own_thread, self._own_reader, self._django_tests_thread:
            weakref.finalize(self, thread.close)

    @property
    def thread(self) -> DatabaseThread:
        """The way to the store that is in use now: the queue's own, or a scratch one."""
        if self._scratch_thread is not None:
            return self._scratch_thread
        # Django's test runner has no hook, and a test may use its project's queue before anything
        # has imported `yatta.django`. So the queue has to ask, though that package is above it.
        runner = has_test_environment() and import_module("yatta.django._test_runner")
        if runner and runner.needs_scratch_store(self):
            return self._django_tests_thread
        return self._own_thread

    @property
    def reader(self) -> DatabaseThread:
        """For counts and searches, which would hold up claims if they shared their connection."""
        return self._own_reader if (thread := self.thread) is self._own_thread else thread

    @property
    def schedules(self) -> tuple[Schedule, ...]:
        return self._schedules

    # For tests.

    @contextmanager
    def scratch(
        self, clock: Callable[[], int] | None = None, *, is_manual: bool = False
    ) -> Iterator[None]:
        """Use an empty store in memory for the block. `clock` gives microseconds since 1970.

        With `is_manual`, only `run_until_idle` runs jobs.
        """
        if self._entered() is not None:
            raise RuntimeError("This queue is running jobs, so its store cannot be replaced.")
        outer, self._is_manual = (self._scratch_thread, self._is_manual), is_manual
        self._scratch_thread = thread = DatabaseThread(partial(ScratchStore, clock))
        try:
            yield
        finally:
            self._scratch_thread, self._is_manual = outer
            thread.close()

    def declare_schedules(self) -> None:
        """As a host does when it starts, so that the ticks from now on are owed."""
        for each in self._schedules:
            self._run(partial(Store.fire, schedule=each, declares=True), writes=True)

    async def run_until_idle(self, runtime: Runtime) -> list[Job]:
        """On that runtime's loop, for a scratch store. Returns the jobs that ended."""
        thread = self.thread
        store, began_at = thread.loop().store, thread.now()
        assert isinstance(store, ScratchStore)
        host = JobHost(thread, job_runner_of(runtime), self._settings, self._schedules)
        await host.start()
        try:
            await host.until_idle()
        finally:
            await host.stop(0)
        ended = await thread.call(calls.run(lambda _: store.ended_since(began_at), writes=False))
        return list(map(Job, ended))

    def is_scratch(self) -> bool:
        return self.thread is not self._own_thread

    # For a framework that has transactions of its own. These block.

    def is_in_file(self, path: str) -> bool:
        return self._file is not None and location.is_same_file(self._file, path)

    def can_enqueue_through(self, connection: Any) -> bool:
        """Whether a connection reaches this queue's own tables. Its transaction is unharmed."""
        if self.is_scratch():
            return False
        store = self.thread.loop().store
        try:
            store.check_connection(connection)
        except TypeError:  # it is of another kind of database, or another driver
            return False
        if self._file is not None:
            return location.is_connected_to_file(connection, self._file)
        # The store is asked first, because that makes the tables. It is asked again after a
        # mismatch, because its server may have restarted since.
        ask_store = partial(self._run, location.postgres_place_of_store, writes=False)
        self._postgres_place = self._postgres_place or ask_store()
        place = location.postgres_place_of_connection(connection)
        if place not in (None, self._postgres_place):
            self._postgres_place = ask_store()
        return place == self._postgres_place

    def reserve(self, job: NewJob) -> tuple[Job, Callable[[], object]]:
        """Give a job with no unique key its id. Returns how it will look, and what stores it."""
        job_id, now = self._run(lambda store: (store.reserve_id(), store.time), writes=True)
        reserved, thread = job._replace(reserved_id=job_id), self.thread
        snapshot = Job(rules.enqueue(reserved, job_id, now))
        return snapshot, lambda: block_for(thread.submit(calls.enqueue([reserved])))

    def _run(self, work: Callable[[Store], T], *, writes: bool) -> T:
        return block_for(self.thread.submit(calls.run(work, writes=writes)))

    # For a server. `async with jobs` is `start`, then `stop`.

    async def start(self) -> None:
        """Begin to run jobs. It raises if the database cannot be used."""
        if self.runtime is None:
            raise RuntimeError(
                "To run jobs, a queue needs a runtime: JobQueue(..., runtime=runtime)"
            )
        if self._is_manual:
            return
        if self._entered() is not None:
            raise RuntimeError("This queue has already been entered.")
        runtime = job_runner_of(self.runtime)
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
                drain_timeout_ms = job_runner_of(self.runtime).settings.drain_timeout_ms
            try:
                await host.stop(drain_timeout_ms / 1000)
            finally:
                self._host = None

    async def summary(self) -> QueueSummary:
        """On any loop, whether or not the queue is entered. It raises if the database is away."""
        schedules = self._schedules
        return await self.reader.call(calls.run(lambda s: summarise(s, schedules), writes=False))

    def tree(self, job_id: str) -> dict[str, list[Job]]:
        """The steps of a workflow and of those below it, by their parent's id. It blocks."""
        return block_for(self.thread.submit(calls.tree(job_id)))

    def pauses(self) -> list[str]:
        return self._run(Store.pauses, writes=False)

    def preview(self, action: str, filters: Filters) -> tuple[Preview, Callable[[], int]]:
        """How many jobs a bulk action would touch, and what then applies it. Both block."""
        which = self.filter(f"{action}_all", filters)
        seen = run_at_once(preview(self.block_for, action, which))
        return seen, lambda: run_at_once(change_all(self.block_for, action, which, seen))

    # For `JobQueue` and its views.

    def add_schedule(self, schedule: Schedule) -> None:
        if any(each.name == schedule.name for each in self._schedules):
            raise ValueError(f"This queue already has a schedule named {schedule.name!r}")
        # In one order on every host, so that two that fire them cannot deadlock.
        self._schedules = tuple(sorted((*self._schedules, schedule), key=lambda each: each.name))
        if host := self._entered():
            host.set_schedules(self._schedules)

    def ref_of(self, function: object) -> Ref:
        try:
            return self._refs[function]
        except (KeyError, TypeError):
            pass
        if name := stored_name(function):
            if isinstance(function, Ref) and len(self._refs) < _MAX_REFS:
                self._refs[function] = function
            return Ref(*name)
        if not callable(function):
            raise TypeError(f"Expected a handler, or ref(graph_id, name), not {function!r}")
        if self.runtime is None:
            raise HandlerNotFoundError(
                "This queue has no runtime in which to look for that handler. "
                "Name it with ref(graph_id, name)."
            )
        self._refs[function] = ref = self.ref_of(job_runner_of(self.runtime).ref_of(function))
        return ref

    def filter(self, method: str, filters: Filters) -> Filter:
        return checked_filter(method, filters, self.ref_of)

    def pause(
        self, handler: object, verb: Callable[[Store, str], None]
    ) -> calls.DatabaseCall[None]:
        name = handler_text(handler, self.ref_of)
        return calls.run(lambda store: verb(store, name), writes=True)

    def context(self) -> str | None:
        """What a job that is enqueued now should know of its enqueuer."""
        return store_context(job_runner_of(self.runtime).settings.context if self.runtime else ())

    def checked(self, connection: object) -> object:
        if connection is not None and not self.is_scratch():
            self.thread.loop().store.check_connection(connection)
        return connection

    async def insert(
        self, jobs: Sequence[NewJob], connection: object, *, may_suspend: bool
    ) -> list[Job]:
        """Without `may_suspend` it blocks instead, and needs no loop."""
        call = self.thread.call if may_suspend else self.block_for
        if connection is None or self.is_scratch():  # no connection reaches a scratch store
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

    async def block_for(self, call: calls.DatabaseCall[T]) -> T:
        return block_for(self.thread.submit(call))

    def is_hosted_on_this_loop(self) -> bool:
        host = self._entered()
        return host is not None and host.loop is asyncio._get_running_loop()

    def _log_unknown_names(self, runtime: JobRunner) -> None:
        """Neither stops the queue, since a subsystem may be registered, or replaced, later."""
        mounted = runtime.job_capacities(None)
        subsystems = {ref.graph_id for ref in mounted}
        defined = {graph_id for graph_id, *_ in runtime.entrypoints()}
        problems = [
            (
                logging.WARNING,
                f"This queue is to run the jobs of {name!r}, which its runtime lacks.",
            )
            for name in sorted((self._settings.subsystems or set()) - defined)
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
