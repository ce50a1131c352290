"""One run of a runtime, from `start` to `shutdown`, on one loop."""

from __future__ import annotations

import asyncio
import os
import sys
from asyncio import _get_running_loop
from dataclasses import dataclass
from time import monotonic
from typing import Any

from yatta._core import task as core
from yatta._core.pool import Pool
from yatta._core.task import Task
from yatta._errors import PayloadError, RuntimeClosedError
from yatta._launch.interface import Origin
from yatta._launch.local import LocalLauncher
from yatta._wire import values
from yatta._wire.frames import SLACK_BYTES
from yatta._wire.parcels import TooLargeError
from yatta._wire.specs import MountSpec
from yatta._wire.values import pack
from yatta.runtime._driver import Driver
from yatta.runtime._entrypoint import host_script, mount_spec
from yatta.runtime._router import Router, carries_function
from yatta.runtime._settings import Settings
from yatta.runtime._subsystem import Subsystem


@dataclass(frozen=True, slots=True)
class Options:
    timeout_ms: float | None = None
    retries: int | None = None


class Call(asyncio.Future[Any]):
    """Hears of its cancellation at once, and without the cost of a done callback for each task."""

    __slots__ = ("_session", "_task")
    _session: Session
    _task: Task

    def cancel(self, msg: Any | None = None) -> bool:
        if not super().cancel(msg):
            return False
        self._session.core.cancel(self._task, monotonic())
        return True


class Session:
    def __init__(self, settings: Settings) -> None:
        self.loop = asyncio.get_running_loop()
        self.settings = settings
        path = tuple(entry for entry in sys.path if isinstance(entry, str))
        self._origin = Origin(os.getcwd(), path, settings.preload)
        self._max_bytes = settings.max_payload_bytes
        script = host_script()
        self._launcher = LocalLauncher(self._origin, settings.max_payload_bytes + SLACK_BYTES)
        self._driver = Driver(settings, self._launcher, script, self._check_vacant)
        self.core = self._driver.core
        self.router = Router(has_script=script is not None)
        self._accept = self.core.scheduler.accept
        self._names: set[str] = set()  # taken, from the start of a mount to the end of an unmount
        self._vacant: asyncio.Future[None] = self.loop.create_future()
        self.closing: asyncio.Task[None] | None = None

    def check_loop(self) -> None:
        if _get_running_loop() is not self.loop:
            raise RuntimeError(
                "This runtime belongs to the event loop, and the thread, that started it. "
                "From anywhere else, use asyncio.run_coroutine_threadsafe(..., that_loop)."
            )

    def call(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], options: Options
    ) -> Call:
        loop = self.loop
        if _get_running_loop() is not loop:
            self.check_loop()
        try:
            route = self.router.known[function]
        except (KeyError, TypeError):
            route = None
        if route is None:
            route, args = self.router.find(function, args)
        try:
            payload = pack((args, kwargs), self._max_bytes, args)
        except TooLargeError as error:
            raise values.too_large(f"The arguments of {route}", error, self._max_bytes) from None
        except Exception as error:
            raise _unpicklable(route, args, kwargs, error) from error

        policy = route.subsystem.policy
        timeout_ms, retries = options.timeout_ms, options.retries
        future = Call(loop=loop)
        future._session = self
        future._task = task = Task(
            route,
            payload,
            future,
            policy.timeout_ms if timeout_ms is None else timeout_ms,
            policy.retries if retries is None else retries,
        )
        self._accept(task, monotonic())
        return future

    async def open(self) -> None:
        settings, most = self.settings, self.settings.max_tasks_per_worker
        for pool in (
            Pool("cpu", "cpu-pool", settings.cpu_workers, 1, {}, most),
            Pool("io", "io-pool", settings.io_workers, settings.io_concurrency, {}, most),
        ):
            if pool.slots:
                spec = MountSpec(pool.role, preload=settings.preload)
                self.router.loose[pool.role] = core.Subsystem(
                    pool.role, settings.policy(), pool, spec
                )
        declared = [self._prepare(each) for each in settings.subsystems]
        await asyncio.gather(*map(self._add, (*self.router.loose.values(), *declared)))
        for subsystem in declared:
            self._names.add(subsystem.name)
            self.router.add(subsystem)

    async def register(self, definition: Subsystem) -> None:
        self.settings.check_subsystem(definition, self._names)
        subsystem = self._prepare(definition)
        self._names.add(subsystem.name)
        try:
            await self._add(subsystem)
        except BaseException:
            await self._remove(subsystem)
            raise
        self.router.add(subsystem)

    async def unregister(self, graph_id: str) -> None:
        subsystem = self.router.subsystem(graph_id)
        self.router.remove(subsystem)
        try:
            calls = [task.future for task in subsystem.tasks() if isinstance(task.future, Call)]
            if calls:
                await asyncio.wait(calls, timeout=self.settings.drain_timeout_ms / 1000)
        finally:
            removed = self._remove(subsystem)
        await removed

    async def drain(self, timeout_s: float) -> bool:
        if not self.core.scheduler.active or not timeout_s:
            return not self.core.scheduler.active
        idle: asyncio.Future[None] = self.loop.create_future()
        self._driver.idle_waiters.add(idle)
        try:
            await asyncio.wait([idle], timeout=timeout_s)
        finally:
            self._driver.idle_waiters.discard(idle)
        return idle.done()

    def close(self) -> asyncio.Task[None]:
        """Begin to shut down, once. It goes on whether or not anyone waits."""
        if self.closing is None:
            self.closing = self.loop.create_task(self._finish_closing())
            self.closing.add_done_callback(self._abandon_if_cancelled)
            self.core.shutdown(monotonic())
            self._check_vacant()
        return self.closing

    def abandon(self) -> None:
        self._launcher.abandon()

    async def _finish_closing(self) -> None:
        while not self._vacant.done():
            # `asyncio.run` cancels every task as it leaves, and then waits for it. This is bounded.
            try:
                await asyncio.shield(self._vacant)
            except asyncio.CancelledError:
                continue
        self._driver.stop_timer()
        await self._launcher.close()

    def _abandon_if_cancelled(self, closing: asyncio.Task[None]) -> None:
        if closing.cancelled():
            self._driver.stop_timer()
            self.abandon()

    def _check_vacant(self) -> None:
        if self.closing is not None and not self.core.pools and not self._vacant.done():
            self._vacant.set_result(None)

    def _prepare(self, definition: Subsystem) -> core.Subsystem:
        spec = mount_spec(definition, self._origin)
        if definition.workload == "dedicated":
            size, concurrency = definition.workers, definition.concurrency
            most = definition.max_tasks_per_worker or self.settings.max_tasks_per_worker
            pool = Pool(definition.name, "dedicated", size, concurrency, definition.env, most)
        else:
            pool = self.router.loose[f"{definition.workload}-pool"].pool
        return core.Subsystem(definition.name, self.settings.policy(definition), pool, spec)

    def _add(self, subsystem: core.Subsystem) -> asyncio.Future[None]:
        if self.closing is not None:
            raise RuntimeClosedError("The runtime was shut down while it was starting.")
        done: asyncio.Future[None] = self.loop.create_future()
        self.core.add(subsystem, done, monotonic())
        return done

    def _remove(self, subsystem: core.Subsystem) -> asyncio.Future[None]:
        done: asyncio.Future[None] = self.loop.create_future()
        self.core.remove(subsystem, done, monotonic())
        if done.done():  # a callback would run only after the caller had gone on
            self._names.discard(subsystem.name)
        else:
            done.add_done_callback(lambda _: self._names.discard(subsystem.name))
        return done


def _unpicklable(
    route: core.Route, args: tuple[Any, ...], kwargs: dict[str, Any], error: Exception
) -> PayloadError:
    if not carries_function(route):
        what = f"{values.blame_argument(args, kwargs)} of {route}"
    elif values.can_pickle(args[0]):
        what = f"{values.blame_argument(args[1:], kwargs)} of {route}"
    else:
        what = f"The callable {route}"
    return values.cannot_cross(what, "pickled", error)
