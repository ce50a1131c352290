"""What is happening in a runtime. Only `live_stacks` waits for a worker."""

from __future__ import annotations

from collections import Counter

from yatta._core.model import Pool
from yatta.runtime._lifecycle import Lifecycle
from yatta.runtime._observe import report, snapshots
from yatta.runtime._observe.report import Data
from yatta.runtime._observe.snapshots import Health, Topology


class RuntimeStatus:
    """Use it on the runtime's loop, except for the methods that say "any thread"."""

    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle

    def active_count(self) -> int:
        """Any thread."""
        session = self._lifecycle.session
        return session.core.scheduler.active if session else 0

    def report(self) -> Data:
        """Any thread."""
        return report.describe(self._lifecycle.history, self._pools(), self.active_count())

    def active_handlers(self) -> dict[str, int]:
        """How many calls of each handler have not ended, the most first."""
        tasks = session.core.tasks() if (session := self._lifecycle.session) else []
        return dict(Counter(str(task.route) for task in tasks).most_common())

    async def live_stacks(self) -> dict[int, str]:
        """Where the running tasks are, by id. It takes half a second at most."""
        session = self._lifecycle.session
        return await session.live_stacks() if session else {}

    def health(self) -> Health:
        if not self._lifecycle.running:
            reason: str | None = "the runtime is not running"
        elif self._lifecycle.is_paused:
            reason = "work is paused"
        else:
            reason = snapshots.outage_in(self._pools())
        return Health(reason is None, reason, snapshots.workers_of(self._pools()))

    def topology(self) -> Topology:
        settings, session = self._lifecycle.settings, self._lifecycle.running
        mounted = session.router.subsystems if session else {}
        subsystems = tuple(map(snapshots.topology_of, mounted.values()))
        return Topology(settings.cpu_workers, settings.io_workers, subsystems)

    def _pools(self) -> list[Pool]:
        session = self._lifecycle.session
        return session.core.pools if session else []
