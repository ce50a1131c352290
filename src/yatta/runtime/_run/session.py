"""One run of a runtime, from `start` to `shutdown`, on one loop."""

from __future__ import annotations

import asyncio
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

from yatta._clock import monotonic
from yatta._core.model import Pool, SubsystemState, Task
from yatta._cores import STACKS_VARIABLE, member_count
from yatta._errors import MountError, RuntimeClosedError
from yatta._launch.interface import Origin
from yatta._launch.local import LocalLauncher
from yatta._threads import CallbackThread
from yatta._wire import spare_files
from yatta._wire.frames import SLACK_BYTES
from yatta._wire.specs import MountSpec, WorkerNeeds
from yatta.runtime._config.settings import Settings
from yatta.runtime._config.subsystem import Subsystem
from yatta.runtime._observe.report import History
from yatta.runtime._run.driver import Driver
from yatta.runtime._run.entrypoint import host_script, mount_spec
from yatta.runtime._run.link import WorkerLink
from yatta.runtime._submit.call import Call
from yatta.runtime._submit.futures import ThreadFuture, run_from_thread
from yatta.runtime._submit.inbox import Inbox
from yatta.runtime._submit.intake import Intake
from yatta.runtime._submit.item_call import ItemCall
from yatta.runtime._submit.life import (
    ASKED_TO_CLOSE,
    BROKE,
    CLOSED,
    CLOSING,
    ENDED,
    MOUNTED,
    RUNNING,
    STARTING,
    Life,
)
from yatta.runtime._submit.router import Router

_log = logging.getLogger("yatta")

_SHUTDOWN_S = 5.0
_STACKS_S = 0.5

# Each is called whenever any runtime of this process takes on an exclusive subsystem.
exclusive_listeners: list[Callable[[], None]] = []


class Session:
    def __init__(self, settings: Settings, history: History, callbacks: CallbackThread) -> None:
        self.loop = asyncio.get_running_loop()
        self._settings = settings
        self.is_inline = settings.inline
        self._needs = WorkerNeeds(
            hard_memory_limit_mb=settings.hard_memory_limit_mb,
            has_live_stacks=STACKS_VARIABLE in os.environ and not settings.inline,
        )
        path = tuple(entry for entry in sys.path if isinstance(entry, str))
        max_body_bytes = settings.max_payload_bytes + SLACK_BYTES
        self._origin = Origin(os.getcwd(), path, settings.preload, max_body_bytes)
        script = host_script()
        make_launcher = settings.launcher._open if settings.launcher else LocalLauncher
        self.launcher = make_launcher(self._origin)
        self._driver = Driver(settings, self.launcher, script, history, self._check_all_exited)
        self.core = self._driver.core
        self.router = Router(history.stats_table)
        self.intake = Intake(settings, self.core, self.router)
        self.life = Life()
        self.inbox = Inbox(self.core, self.intake, self.life, callbacks)
        # A name is taken from the start of its mount to the end of its unmount.
        self._definitions: dict[str, Subsystem] = {}
        self.replaces: Session | None = None  # if this is a substitute, which must close that too
        self._all_exited: asyncio.Future[None] = self.loop.create_future()
        self._opening: asyncio.Task[None] | None = None
        self._starters = 0  # how many callers are waiting in `start`
        self._closing: asyncio.Task[None] | None = None

    async def start(self, on_running: Callable[[], None]) -> None:
        """Any number of callers may wait for the one start."""
        if self.life.state is STARTING:
            self._opening = self._opening or asyncio.create_task(self._open(on_running))
            self._starters += 1
            try:
                await asyncio.shield(self._opening)
            finally:
                self._starters -= 1

    def give_up_start(self) -> bool:
        """For a caller whose `start` raised. Says whether the session should now be closed."""
        if self._starters and self.life.state in (STARTING, RUNNING):
            return False
        if self._opening is not None:
            self._opening.cancel()
        return True

    async def _open(self, on_running: Callable[[], None]) -> None:
        try:
            await self.launcher.start()
            await asyncio.gather(*self._begin_mounts(self._settings.subsystems))
            self._refuse_if_closing()
        except Exception as error:
            self.life.move(BROKE, error)
            self.inbox.refuse_arrivals()
            raise
        self._admit_calls()
        on_running()

    def open_blocking(self, definitions: Iterable[Subsystem], poll: Callable[[], None]) -> None:
        """Like `open`, for code on the loop that cannot await. `poll` reads from the workers."""
        try:
            mounts = self._begin_mounts(definitions)
            while not all(each.done() for each in mounts):
                poll()
            for error in filter(None, [each.exception() for each in mounts]):
                raise error
        except BaseException:
            self.close_blocking(poll)
            raise
        self._admit_calls()

    def registered(self) -> list[Subsystem]:
        return [self._definitions[name] for name in self.router.subsystems]

    async def register(self, definition: Subsystem) -> None:
        self._settings.check_subsystem(definition, self._definitions)
        subsystem = self._prepare(definition)
        self._definitions[subsystem.name] = definition
        try:
            await self._add(subsystem)
        except BaseException:
            await self._remove(subsystem)
            raise
        self._open_to_calls(subsystem)

    async def unregister(self, graph_id: str) -> None:
        self.inbox.deliver()
        subsystem = self.router.subsystem(graph_id)
        self.router.remove(subsystem)
        try:
            if calls := [self._end_of(task) for task in subsystem.tasks()]:
                await asyncio.wait(calls, timeout=self._settings.drain_timeout_ms / 1000)
        finally:
            removed = self._remove(subsystem)
        await removed

    async def drain(self, timeout_s: float) -> bool:
        give_up_at = monotonic() + timeout_s
        while True:
            self.inbox.deliver()
            has_admitted_all = not self.inbox.arrivals  # an executor's come a few at a time
            if not self.core.scheduler.active or (left_s := give_up_at - monotonic()) <= 0:
                return not self.core.scheduler.active
            self._driver.idle_waiters.add(idle := self.loop.create_future())
            try:
                await asyncio.wait([idle], timeout=left_s)
            finally:
                self._driver.idle_waiters.discard(idle)
            if idle.done() and has_admitted_all:
                return True

    async def live_stacks(self) -> dict[int, str]:
        busy = (each for pool in self.core.pools for each in pool.workers if each.tasks)
        links = [each.link for each in busy if self._needs.has_live_stacks]
        if answers := [each.stacks.ask() for each in links if isinstance(each, WorkerLink)]:
            await asyncio.wait(answers, timeout=_STACKS_S)
        return {id_: text for each in answers if each.done() for id_, text in each.result().items()}

    def close(self) -> asyncio.Task[None]:
        """Begin to shut down, once. It goes on whether or not anyone waits."""
        if self._closing is None:
            self.life.move(ASKED_TO_CLOSE, RuntimeClosedError("The runtime was shut down."))
            self._closing = self.loop.create_task(self._finish_closing())
            self._closing.add_done_callback(self._on_closed)
            self.inbox.refuse_arrivals()
            self.core.shutdown(monotonic())
            self.inbox.stop_watching_loop()
            self._check_all_exited()
            if self.replaces is not None:
                self.replaces.close()
        return self._closing

    def close_blocking(self, poll: Callable[[], None]) -> None:
        self.close()
        give_up_at = monotonic() + _SHUTDOWN_S
        while self.core.pools and monotonic() < give_up_at:
            poll()

    def end_workers(self, number: signal.Signals, reason: str) -> bool:
        """Send each worker SIGTERM or SIGKILL, and start no more. Says whether any could get it."""
        self.core.expect_kills(reason, monotonic())
        if isinstance(self.launcher, LocalLauncher):
            self.launcher.end_workers(number)
        return isinstance(self.launcher, LocalLauncher)

    def abandon(self) -> None:
        """Kill every worker at once, without the help of the loop."""
        self.life.move(ENDED)
        self.launcher.abandon()
        if self.replaces is not None:
            self.replaces.abandon()

    def run_on_loop(self, action: Callable[[], None]) -> None:
        """Do it and wait, whether the loop is running on this thread, on another, or not at all."""

        async def act() -> None:
            action()

        if asyncio._get_running_loop() is self.loop:
            action()
        elif self.loop.is_running():
            run_from_thread(act(), self.loop).result()
        else:
            self.loop.run_until_complete(act())

    def _end_of(self, task: Task) -> asyncio.Future[None]:
        ended: asyncio.Future[None] = self.loop.create_future()
        if isinstance(task.future, ThreadFuture):
            task.future.watch(lambda _: self.inbox.call_soon(partial(ended.set_result, None)))
        else:
            assert isinstance(task.future, Call | ItemCall)
            task.future.add_done_callback(lambda _: ended.set_result(None))
        return ended

    def _begin_mounts(self, definitions: Iterable[Subsystem]) -> list[asyncio.Future[object]]:
        """Start the pools. Each shared one has a default subsystem, for functions of no other."""
        settings, max_tasks = self._settings, self._settings.max_tasks_per_worker
        plain, one_cpu = self._needs, replace(self._needs, resources={"CPU": 1})
        for pool in (
            Pool("cpu", "cpu-pool", [one_cpu] * settings.cpu_workers, 1, max_tasks),
            Pool(
                "io", "io-pool", [plain] * settings.io_workers, settings.io_concurrency, max_tasks
            ),
        ):
            if pool.slots:
                spec = MountSpec(
                    pool.role, preload=settings.preload, initializer=settings.initializer
                )
                default = SubsystemState(pool.role, settings.policy(), pool, spec)
                self.router.defaults[pool.role] = default
        self._definitions = {each.name: each for each in definitions}
        declared = [self._prepare(each) for each in self._definitions.values()]
        subsystems = *self.router.defaults.values(), *declared
        if settings.initializer is not None:  # an executor, whose one pool runs `async def` too
            self.router.defaults.setdefault("io-pool", self.router.defaults["cpu-pool"])
        return [self._add(each) for each in subsystems]

    def _admit_calls(self) -> None:
        for pool in self.core.pools:
            for subsystem in pool.subsystems:
                if subsystem.name in self._definitions:
                    self._open_to_calls(subsystem)
        self.life.move(MOUNTED)
        self.inbox.deliver()

    def _open_to_calls(self, subsystem: SubsystemState) -> None:
        self.router.add(subsystem)
        if not (subsystem.handlers or subsystem.spec.setup):
            _log.warning(
                "The subsystem %r has no handlers. Those are the public functions that its module "
                "defines, so remove any decorator that makes something else of them, such as "
                "Celery's @task, or name them in __all__.",
                subsystem.name,
            )

    async def _finish_closing(self) -> None:
        # `asyncio.run` cancels every task as it leaves, and then waits for them. Ignoring that
        # lets the workers tear down, and is safe because the core kills them within seconds.
        while not self._all_exited.done():
            try:
                await asyncio.shield(self._all_exited)
            except asyncio.CancelledError:
                continue
        self._driver.stop_timer()
        spare_files.close_all()
        await self.launcher.close()
        if self.replaces is not None:
            await self.replaces.close()

    def _on_closed(self, closing: asyncio.Task[None]) -> None:
        self.life.move(ENDED)
        if closing.cancelled():
            self._driver.stop_timer()
            self.abandon()

    def _check_all_exited(self) -> None:
        if self.life.state is CLOSING and not self.core.pools and not self._all_exited.done():
            self._all_exited.set_result(None)

    def _refuse_if_closing(self) -> None:
        if self.life.state in (CLOSING, CLOSED):
            raise RuntimeClosedError("The runtime was shut down while it was starting.")

    def _prepare(self, definition: Subsystem) -> SubsystemState:
        if definition.exclusive and member_count() > 1:
            raise MountError(
                f"{definition.name} is exclusive, so only one process may run it. "
                "Use --processes 1, and give it more `workers` if it has more devices.",
                graph_id=definition.name,
            )
        for listener in exclusive_listeners if definition.exclusive else ():
            listener()
        spec = mount_spec(definition, self._origin)
        if spec.file is not None:
            spec = replace(spec, file=self.launcher.locate(spec.file))
        if definition.workload == "dedicated":
            size, concurrency = definition.workers, definition.concurrency
            max_tasks = definition.max_tasks_per_worker or self._settings.max_tasks_per_worker
            if self._settings.inline:
                size, max_tasks = 1, None
            limit_mb = definition.hard_memory_limit_mb or self._settings.hard_memory_limit_mb
            needs = replace(
                self._needs,
                resources=definition.resources or {},
                hard_memory_limit_mb=limit_mb,
                is_exclusive=definition.exclusive,
            )
            each_needs = [replace(needs, env=definition._env_of(index)) for index in range(size)]
            pool = Pool(definition.name, "dedicated", each_needs, concurrency, max_tasks)
        else:
            pool = self.router.defaults[f"{definition.workload}-pool"].pool
        return SubsystemState(definition.name, self._settings.policy(definition), pool, spec)

    def _add(self, subsystem: SubsystemState) -> asyncio.Future[object]:
        self._refuse_if_closing()
        done: asyncio.Future[object] = self.loop.create_future()
        self.core.add(subsystem, done, monotonic())
        return done

    def _remove(self, subsystem: SubsystemState) -> asyncio.Future[object]:
        done: asyncio.Future[object] = self.loop.create_future()
        self.core.remove(subsystem, done, monotonic())
        # Awaiting a future that is done does not yield, so a callback would free the name too late.
        if done.done():
            del self._definitions[subsystem.name]
        else:
            done.add_done_callback(lambda _: self._definitions.pop(subsystem.name))
        return done
