"""The runtime: what a program holds, across any number of starts and shutdowns."""

from __future__ import annotations

from typing import Self

from yatta import _checks as check
from yatta._options import takes
from yatta.runtime._api.caller import Caller
from yatta.runtime._blocking.runtime import BlockingRuntime
from yatta.runtime._config.settings import RuntimeOptions, Settings
from yatta.runtime._config.subsystem import Subsystem
from yatta.runtime._lifecycle import Lifecycle
from yatta.runtime._observe.metrics import Metrics, from_report
from yatta.runtime._observe.snapshots import Health, Topology
from yatta.runtime._status import RuntimeStatus
from yatta.runtime._submit.options import DEFAULTS


@takes(RuntimeOptions)
def create_runtime(options: RuntimeOptions) -> Runtime:
    """Make a runtime. This starts nothing, and needs no running loop."""
    return Runtime(Settings.of(options))


class Runtime(Caller):
    """Supervised workers, and the calls that they run. Made by `create_runtime`."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(Lifecycle(settings), DEFAULTS)
        self._status = RuntimeStatus(self._lifecycle)
        self.blocking = BlockingRuntime(self._lifecycle)  # the same methods, for code with no loop

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            await self.drain(self._lifecycle.settings.drain_timeout_ms)
        finally:
            await self.shutdown()

    async def start(self) -> None:
        """Start the workers and mount `subsystems`. If that fails, nothing is left running."""
        await self._lifecycle.start()

    async def shutdown(self) -> None:
        """Reject what is left, run `teardown` hooks and end every worker, within five seconds."""
        await self._lifecycle.shutdown()

    async def drain(self, timeout_ms: float | None = None) -> bool:
        """Wait until no task is active: True, or False on timeout. It refuses nothing."""
        if timeout_ms is None:
            timeout_ms = self._lifecycle.settings.drain_timeout_ms
        check.duration("timeout_ms", timeout_ms)
        return await self._lifecycle.drain(timeout_ms)

    async def register_subsystem(self, subsystem: Subsystem, /) -> str:
        """Mount a subsystem until the runtime shuts down. Returns its graph id: its name."""
        await self._lifecycle.register(subsystem)
        return subsystem.name

    async def unregister_subsystem(self, graph_id: str, /) -> None:
        """Refuse its new calls, give the rest `drain_timeout_ms` to finish, and tear it down."""
        await self._lifecycle.unregister(graph_id)

    def pause_work(self) -> None:
        """Refuse new calls with `WorkPausedError`. Those already accepted carry on."""
        self._lifecycle.set_paused(True)

    def resume_work(self) -> None:
        self._lifecycle.set_paused(False)

    def get_active_task_count(self) -> int:
        """How many calls are running or queued."""
        return self._status.active_count()

    def get_health(self) -> Health:
        return self._status.health()

    def get_metrics(self) -> Metrics:
        """Counts, times, workers and recent incidents. It answers even if every worker is stuck."""
        return from_report(self._status.report())

    def get_topology(self) -> Topology:
        return self._status.topology()
