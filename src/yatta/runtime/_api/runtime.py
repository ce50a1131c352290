"""The runtime: what a program holds, across any number of starts and shutdowns."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import fields
from typing import Any, Never, Self

from yatta import _checks as check
from yatta._core.stats import OTHER
from yatta._core.task import OnCrash, OnTimeout
from yatta._cores import our_cores
from yatta._errors import RuntimeClosedError
from yatta._launch.interface import LauncherChoice
from yatta._wire.specs import SCRIPT_MODULE
from yatta.runtime._api.caller import Caller, Gate
from yatta.runtime._config.settings import Settings
from yatta.runtime._config.subsystem import Subsystem
from yatta.runtime._observe import metrics, snapshots
from yatta.runtime._observe.metrics import History, Metrics
from yatta.runtime._observe.snapshots import Health, Topology
from yatta.runtime._run.session import Session
from yatta.runtime._submit.call import DEFAULTS


def create_runtime(
    *,
    subsystems: Iterable[Subsystem] = (),
    cpu_workers: int | None = None,
    io_workers: int | None = None,
    io_concurrency: int = 500,
    task_timeout_ms: float = 30_000,
    on_timeout: OnTimeout = "interrupt",
    kill_grace_ms: float = 500,
    on_crash: OnCrash = "reject",
    mount_timeout_ms: float = 60_000,
    drain_timeout_ms: float = 10_000,
    max_queue: int = 100_000,
    max_payload_bytes: int = 2**30,
    max_tasks_per_worker: int | None = None,
    max_worker_memory_mb: int | None = None,
    preload: Iterable[str] = (),
    context: Iterable[ContextVar[Any]] = (),
    tracing: bool = False,
    launcher: LauncherChoice | None = None,
    **unknown: Never,
) -> Runtime:
    """Make a runtime. This starts nothing, and needs no running loop."""
    names = [each.name for each in fields(Settings) if not each.name.startswith("_")]
    check.no_others("create_runtime", {**unknown}, names)
    cores = our_cores()
    settings = Settings(
        subsystems=check.several("subsystems", subsystems),
        cpu_workers=cores if cpu_workers is None else cpu_workers,
        io_workers=max(1, cores // 4) if io_workers is None else io_workers,
        io_concurrency=io_concurrency,
        task_timeout_ms=task_timeout_ms,
        on_timeout=on_timeout,
        kill_grace_ms=kill_grace_ms,
        on_crash=on_crash,
        mount_timeout_ms=mount_timeout_ms,
        drain_timeout_ms=drain_timeout_ms,
        max_queue=max_queue,
        max_payload_bytes=max_payload_bytes,
        max_tasks_per_worker=max_tasks_per_worker,
        max_worker_memory_mb=max_worker_memory_mb,
        preload=check.several("preload", preload),
        context=check.several("context", context),
        tracing=tracing,
        launcher=launcher,
    )
    return Runtime(settings)


class Runtime(Caller):
    """Supervised workers, and the calls that they run. Made by `create_runtime`."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(Gate(self._refuse_closed), DEFAULTS)
        self._settings = settings
        self._history = History()
        self._session: Session | None = None
        self._opening: asyncio.Task[None] | None = None
        self._starters = 0
        self._running = False
        self._paused = False

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            await self.drain(self._settings.drain_timeout_ms)
        finally:
            await self.shutdown()

    async def start(self) -> None:
        """Start the workers and mount `subsystems`. If that fails, nothing is left running."""
        refuse_during_script_import()
        while (session := self._live_session()) and session.closing:
            await asyncio.wait([session.closing])
        if session is None:
            self._session = session = Session(self._settings, self._history)
            self._opening = asyncio.create_task(self._open(session))
        opening = self._opening
        assert opening is not None
        self._starters += 1
        try:
            await asyncio.shield(opening)
        except BaseException:
            # Whoever else is waiting for this start still wants it.
            if self._starters == 1 or (opening.done() and not self._running):
                opening.cancel()
                await asyncio.wait([self._close(session)])
            raise
        finally:
            self._starters -= 1

    async def shutdown(self) -> None:
        """Reject what is left, run `teardown` hooks and end every worker, within five seconds."""
        if session := self._live_session():
            await asyncio.wait([self._close(session)])

    async def drain(self, timeout_ms: float | None = None) -> bool:
        """Wait until no task is active: True, or False on timeout. It refuses nothing."""
        if timeout_ms is None:
            timeout_ms = self._settings.drain_timeout_ms
        check.duration("timeout_ms", timeout_ms)
        session = self._live_session()
        return session is None or await session.drain(timeout_ms / 1000)

    async def register_subsystem(self, subsystem: Subsystem, /) -> str:
        """Mount a subsystem until the runtime shuts down. Returns its graph id: its name."""
        await self._running_session().register(subsystem)
        return subsystem.name

    async def unregister_subsystem(self, graph_id: str, /) -> None:
        """Refuse its new calls, give the rest `drain_timeout_ms` to finish, and tear it down."""
        await self._running_session().unregister(graph_id)

    def pause_work(self) -> None:
        """Refuse new calls with `WorkPausedError`. Those already accepted carry on."""
        self._paused = True
        self._set_gate()

    def resume_work(self) -> None:
        self._paused = False
        self._set_gate()

    def get_active_task_count(self) -> int:
        """How many calls are running or queued."""
        return self._session.core.scheduler.active if self._session else 0

    def get_health(self) -> Health:
        pools = self._session.core.pools if self._session else []
        if not self._running:
            reason: str | None = "the runtime is not running"
        elif self._paused:
            reason = "work is paused"
        else:
            reason = snapshots.outage_in(pools)
        return Health(reason is None, reason, snapshots.workers_of(pools))

    def get_metrics(self) -> Metrics:
        """Counts, times, workers and recent incidents. It answers even if every worker is stuck."""
        pools = self._session.core.pools if self._session else []
        return metrics.measure(self._history, pools, self.get_active_task_count())

    def get_topology(self) -> Topology:
        mounted = self._session.router.subsystems if self._session and self._running else {}
        subsystems = tuple(map(snapshots.topology_of, mounted.values()))
        return Topology(self._settings.cpu_workers, self._settings.io_workers, subsystems)

    async def _open(self, session: Session) -> None:
        await session.open()
        if session.closing:
            raise RuntimeClosedError("The runtime was shut down while it was starting.")
        self._running = True
        self._set_gate()

    def _close(self, session: Session) -> asyncio.Task[None]:
        if session is self._session:
            self._running = self._paused = False
            self._set_gate()
        return session.close()

    def _live_session(self) -> Session | None:
        session = self._session
        if session and session.loop.is_closed():
            session.abandon()
        elif session and not (session.closing and session.closing.done()):
            session.intake.check_loop()
            return session
        self._session, self._running = None, False
        self._set_gate()
        return None

    def _running_session(self) -> Session:
        session = self._live_session()
        if session is None or not self._running:
            raise _closed()
        return session

    def _set_gate(self) -> None:
        if self._session is None or not self._running:
            self._gate.call = self._refuse_closed
        elif self._paused:
            self._gate.call = self._session.intake.refuse_paused
        else:
            self._gate.call = self._session.intake.call

    def _refuse_closed(self, *_: object) -> Never:
        self._history.stats_table.of(OTHER, OTHER).outcomes["refused"] += 1
        raise _closed()


def _closed() -> RuntimeClosedError:
    return RuntimeClosedError(
        "The runtime is not running. Call it after `await runtime.start()` and before `shutdown`, "
        "or inside `async with runtime`."
    )


def refuse_during_script_import() -> None:
    """A script that starts a runtime as it is imported would start one in each of its workers."""
    frame = sys._getframe()
    while frame := frame.f_back:  # type: ignore[assignment]
        if frame.f_globals.get("__name__") == SCRIPT_MODULE and frame.f_code.co_name == "<module>":
            raise RuntimeError("it starts a runtime while it is being imported.")
