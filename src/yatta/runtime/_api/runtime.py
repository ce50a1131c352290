"""The runtime: what a program holds, across any number of starts and shutdowns."""

from __future__ import annotations

from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any, Never, Self

from yatta import _checks as check
from yatta._core.task import OnCrash, OnTimeout, Order
from yatta._cores import our_cores, our_memory_bytes
from yatta._launch.interface import LauncherChoice
from yatta.runtime._api.caller import Caller
from yatta.runtime._blocking.runtime import BlockingRuntime
from yatta.runtime._config.settings import Settings
from yatta.runtime._config.subsystem import Subsystem
from yatta.runtime._control import RuntimeControl
from yatta.runtime._observe.metrics import Metrics
from yatta.runtime._observe.snapshots import Health, Topology
from yatta.runtime._submit.call import DEFAULTS


def create_runtime(
    *,
    subsystems: Iterable[Subsystem] = (),
    cpu_workers: int | None = None,
    io_workers: int | None = None,
    io_concurrency: int = 500,
    task_timeout_ms: float = 30_000,
    on_timeout: OnTimeout = "interrupt",
    on_cancel: OnTimeout | None = None,
    kill_grace_ms: float = 500,
    on_crash: OnCrash = "reject",
    mount_timeout_ms: float = 60_000,
    drain_timeout_ms: float = 10_000,
    order: Order = "adaptive",
    queue_timeout_ms: float | None = None,
    max_queue: int = 100_000,
    max_queue_mb: float | None = None,
    max_payload_bytes: int = 2**30,
    max_tasks_per_worker: int | None = None,
    max_worker_memory_mb: int | None = None,
    hard_memory_limit_mb: int | None = None,
    preload: Iterable[str] = (),
    context: Iterable[ContextVar[Any]] = (),
    tracing: bool = False,
    launcher: LauncherChoice | None = None,
    **unknown: Never,
) -> Runtime:
    """Make a runtime. This starts nothing, and needs no running loop."""
    check.no_others("create_runtime", {**unknown}, list(create_runtime.__kwdefaults__ or ()))
    cores = our_cores()
    settings = Settings(
        subsystems=check.several("subsystems", subsystems),
        cpu_workers=cores if cpu_workers is None else cpu_workers,
        io_workers=max(1, cores // 4) if io_workers is None else io_workers,
        io_concurrency=io_concurrency,
        task_timeout_ms=task_timeout_ms,
        on_timeout=on_timeout,
        on_cancel=on_cancel,
        kill_grace_ms=kill_grace_ms,
        on_crash=on_crash,
        mount_timeout_ms=mount_timeout_ms,
        drain_timeout_ms=drain_timeout_ms,
        order=order,
        queue_timeout_ms=queue_timeout_ms,
        max_queue=max_queue,
        max_queue_mb=our_memory_bytes() / 2 / 2**20 if max_queue_mb is None else max_queue_mb,
        hard_memory_limit_mb=hard_memory_limit_mb,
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
        super().__init__(RuntimeControl(settings), DEFAULTS)
        self.blocking = BlockingRuntime(self._control)  # the same methods, for code with no loop

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            await self.drain(self._control.settings.drain_timeout_ms)
        finally:
            await self.shutdown()

    async def start(self) -> None:
        """Start the workers and mount `subsystems`. If that fails, nothing is left running."""
        await self._control.start()

    async def shutdown(self) -> None:
        """Reject what is left, run `teardown` hooks and end every worker, within five seconds."""
        await self._control.shutdown()

    async def drain(self, timeout_ms: float | None = None) -> bool:
        """Wait until no task is active: True, or False on timeout. It refuses nothing."""
        if timeout_ms is None:
            timeout_ms = self._control.settings.drain_timeout_ms
        check.duration("timeout_ms", timeout_ms)
        return await self._control.drain(timeout_ms)

    async def register_subsystem(self, subsystem: Subsystem, /) -> str:
        """Mount a subsystem until the runtime shuts down. Returns its graph id: its name."""
        await self._control.register(subsystem)
        return subsystem.name

    async def unregister_subsystem(self, graph_id: str, /) -> None:
        """Refuse its new calls, give the rest `drain_timeout_ms` to finish, and tear it down."""
        await self._control.unregister(graph_id)

    def pause_work(self) -> None:
        """Refuse new calls with `WorkPausedError`. Those already accepted carry on."""
        self._control.set_paused(True)

    def resume_work(self) -> None:
        self._control.set_paused(False)

    def get_active_task_count(self) -> int:
        """How many calls are running or queued."""
        return self._control.active_count()

    def get_health(self) -> Health:
        return self._control.health()

    def get_metrics(self) -> Metrics:
        """Counts, times, workers and recent incidents. It answers even if every worker is stuck."""
        return self._control.metrics()

    def get_topology(self) -> Topology:
        return self._control.topology()
