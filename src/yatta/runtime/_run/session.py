"""One run of a runtime, from `start` to `shutdown`, on one loop."""

from __future__ import annotations

import asyncio
import os
import sys
from collections.abc import Iterable
from dataclasses import replace
from time import monotonic

from yatta._core import task as core
from yatta._core.pool import Pool
from yatta._errors import RuntimeClosedError
from yatta._launch.interface import Origin
from yatta._launch.local import LocalLauncher
from yatta._wire.frames import SLACK_BYTES
from yatta._wire.specs import MountSpec, WorkerNeeds
from yatta.runtime._config.settings import Settings
from yatta.runtime._config.subsystem import Subsystem
from yatta.runtime._observe.metrics import History
from yatta.runtime._run.driver import Driver
from yatta.runtime._run.entrypoint import host_script, mount_spec
from yatta.runtime._submit.call import Call
from yatta.runtime._submit.intake import Intake
from yatta.runtime._submit.router import Router


class Session:
    def __init__(self, settings: Settings, history: History) -> None:
        self.loop = asyncio.get_running_loop()
        self.settings = settings
        path = tuple(entry for entry in sys.path if isinstance(entry, str))
        max_body_bytes = settings.max_payload_bytes + SLACK_BYTES
        self._origin = Origin(os.getcwd(), path, settings.preload, max_body_bytes)
        script = host_script()
        make_launcher = settings.launcher._open if settings.launcher else LocalLauncher
        self.launcher = make_launcher(self._origin)
        self._driver = Driver(settings, self.launcher, script, history, self._check_vacant)
        self.core = self._driver.core
        self.router = Router(history.stats_table, has_script=script is not None)
        self.intake = Intake(settings, self.core, self.router)
        # A name is taken from the start of its mount to the end of its unmount.
        self.definitions: dict[str, Subsystem] = {}
        self.set_aside: Session | None = None  # one that this stands in for, and must close too
        self._vacant: asyncio.Future[None] = self.loop.create_future()
        self.closing: asyncio.Task[None] | None = None

    async def open(self) -> None:
        await self.launcher.start()
        await asyncio.gather(*self.begin_mounts(self.settings.subsystems))
        self.admit_calls()

    def begin_mounts(self, definitions: Iterable[Subsystem]) -> list[asyncio.Future[None]]:
        settings, most = self.settings, self.settings.max_tasks_per_worker
        for pool in (
            Pool(
                "cpu", "cpu-pool", settings.cpu_workers, 1, WorkerNeeds(resources={"CPU": 1}), most
            ),
            Pool(
                "io", "io-pool", settings.io_workers, settings.io_concurrency, WorkerNeeds(), most
            ),
        ):
            if pool.slots:
                spec = MountSpec(
                    pool.role, preload=settings.preload, initializer=settings._initializer
                )
                defaults = core.SubsystemState(pool.role, settings.policy(), pool, spec)
                self.router.defaults[pool.role] = defaults
        self.definitions = {each.name: each for each in definitions}
        declared = [self._prepare(each) for each in self.definitions.values()]
        return [self._add(each) for each in (*self.router.defaults.values(), *declared)]

    def admit_calls(self) -> None:
        for pool in self.core.pools:
            for subsystem in pool.subsystems:
                if subsystem.name in self.definitions:
                    self.router.add(subsystem)

    async def register(self, definition: Subsystem) -> None:
        self.settings.check_subsystem(definition, self.definitions)
        subsystem = self._prepare(definition)
        self.definitions[subsystem.name] = definition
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
            if self.set_aside is not None:
                self.set_aside.close()
        return self.closing

    def abandon(self) -> None:
        self.launcher.abandon()
        if self.set_aside is not None:
            self.set_aside.abandon()

    async def _finish_closing(self) -> None:
        while not self._vacant.done():
            # `asyncio.run` cancels every task as it leaves, and then waits for it. This is bounded.
            try:
                await asyncio.shield(self._vacant)
            except asyncio.CancelledError:
                continue
        self._driver.stop_timer()
        await self.launcher.close()
        if self.set_aside is not None:
            await self.set_aside.close()

    def _abandon_if_cancelled(self, closing: asyncio.Task[None]) -> None:
        if closing.cancelled():
            self._driver.stop_timer()
            self.abandon()

    def _check_vacant(self) -> None:
        if self.closing is not None and not self.core.pools and not self._vacant.done():
            self._vacant.set_result(None)

    def _prepare(self, definition: Subsystem) -> core.SubsystemState:
        spec = mount_spec(definition, self._origin)
        if spec.file is not None:
            spec = replace(spec, file=self.launcher.locate(spec.file))
        if definition.workload == "dedicated":
            size, concurrency = definition.workers, definition.concurrency
            most = definition.max_tasks_per_worker or self.settings.max_tasks_per_worker
            if self.settings._inline:
                size, most = 1, None
            needs = WorkerNeeds(definition.env, definition.resources)
            pool = Pool(definition.name, "dedicated", size, concurrency, needs, most)
        else:
            pool = self.router.defaults[f"{definition.workload}-pool"].pool
        return core.SubsystemState(definition.name, self.settings.policy(definition), pool, spec)

    def _add(self, subsystem: core.SubsystemState) -> asyncio.Future[None]:
        if self.closing is not None:
            raise RuntimeClosedError("The runtime was shut down while it was starting.")
        done: asyncio.Future[None] = self.loop.create_future()
        self.core.add(subsystem, done, monotonic())
        return done

    def _remove(self, subsystem: core.SubsystemState) -> asyncio.Future[None]:
        done: asyncio.Future[None] = self.loop.create_future()
        self.core.remove(subsystem, done, monotonic())
        if done.done():  # a callback would run only after the caller had gone on
            del self.definitions[subsystem.name]
        else:
            done.add_done_callback(lambda _: self.definitions.pop(subsystem.name))
        return done
