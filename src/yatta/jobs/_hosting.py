"""One stay inside `async with jobs`: it joins the runner, the rounds and the lease."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

from yatta.jobs._claims import Capacity, Name
from yatta.jobs._lease import Lease, LeaseKeeper
from yatta.jobs._requests import Errand
from yatta.jobs._rounds import Claim, ClaimKey, Rounds
from yatta.jobs._rows import AttemptReport
from yatta.jobs._runner import Runner
from yatta.jobs._schedules import Schedule
from yatta.jobs._stores.base import Store, StoreLockedError
from yatta.jobs._thread import DatabaseThread
from yatta.jobs._writer import LOCK_TIMEOUT_S
from yatta.runtime._control import RuntimeControl

_log = logging.getLogger("yatta")

_FLUSH_S = 5.0  # how long a stop waits for the database to take the last outcomes
_RELEASE_S = 2.0


@dataclass(frozen=True, slots=True)
class HostSettings:
    subsystems: frozenset[str] | None
    max_running: int | None
    timeout_ms: float
    lease_ms: float
    keep_ms: float


class Hosting:
    def __init__(
        self,
        thread: DatabaseThread,
        runtime: RuntimeControl,
        settings: HostSettings,
        schedules: Callable[[], Iterable[Schedule]],
    ) -> None:
        self._thread = thread
        self._lease_ms = settings.lease_ms
        self._schedules = schedules
        self._rounds = Rounds(self, settings.max_running, settings.keep_ms)
        upkeep = self._rounds.upkeep
        self.runner = Runner(
            runtime,
            settings.subsystems,
            settings.timeout_ms,
            self._report,
            thread.wake,
            lambda: upkeep.has_other_hosts,
        )
        # Nothing is claimed until then, because a start that is cancelled writes no outcomes.
        self._has_started = False
        self._keeper: LeaseKeeper | None = None
        self._stop_listening: Callable[[], None] = lambda: None

    async def start(self) -> None:
        give_up_at = monotonic() + LOCK_TIMEOUT_S
        try:
            while True:
                try:
                    await self._thread.ask(Errand(self._attach))
                    break
                except StoreLockedError:  # the tables have yet to be made
                    if monotonic() > give_up_at:
                        raise
        except BaseException:
            self.runner.close()
            self._thread.tell(Errand(self._detach))
            raise
        self._has_started = True
        self._thread.wake()

    async def stop(self, drain_s: float) -> None:
        self.runner.stop_claiming()
        try:
            await self.runner.drain(drain_s)
        finally:
            # In a task of its own, so that it ends even if the caller is cancelled.
            self._finishing = asyncio.create_task(self._finish())
            await asyncio.shield(self._finishing)

    async def _finish(self) -> None:
        try:
            await self.runner.cut_short()
            async with asyncio.timeout(_FLUSH_S):
                while not await self._thread.ask(Errand(lambda _: self._rounds.is_empty())):
                    await asyncio.sleep(0.005)
        except TimeoutError:
            _log.error(
                "The outcomes of some jobs could not be written. They count as lost attempts."
            )
        finally:
            self.runner.kill_all()  # none may outlive the lease, even if this is cancelled
            self.runner.close()
            assert self._keeper is not None
            self._keeper.stop(0)
            detached = self._thread.tell(Errand(self._detach))
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.wrap_future(detached), _RELEASE_S)

    def _report(self, report: AttemptReport) -> None:
        self._rounds.reports.append(report)
        self._thread.wake()

    # On the database thread.

    def _attach(self, store: Store) -> None:
        with store.transaction(writes=False):
            pass  # it makes the tables, or refuses their format
        runner, passes = self.runner, self._thread.passes()
        self._keeper = LeaseKeeper(
            store.new_registry(),
            self._lease_ms,
            on_new=self._thread.wake,
            cancel_work=lambda lease: runner.call_soon(runner.cancel_under, lease),
            kill_work=runner.kill_under,
        )
        self._stop_listening = store.listen(passes.hasten_poll)
        passes.rounds = self._rounds

    def _detach(self, store: Store) -> None:
        passes = self._thread.passes()
        if passes.rounds is self._rounds:
            passes.rounds = None
        if self._keeper is not None:
            self._keeper.stop(_RELEASE_S / 2)
        self._stop_listening()
        store.close()

    def leave_if_abandoned(self, store: Store) -> None:
        if self.runner.loop.is_closed():
            self.runner.kill_all()
            self._detach(store)

    def capacities(self) -> Mapping[Name, Capacity]:
        return self.runner.capacities() if self._has_started else {}

    def schedules(self) -> Iterable[Schedule]:
        return self._schedules() if self._has_started and self.runner.is_claiming else ()

    def lease(self) -> Lease:
        assert self._keeper is not None
        return self._keeper.lease

    def start_soon(self, claims: list[Claim]) -> None:
        self.runner.call_soon(self.runner.start, claims)

    def cancel_soon(self, keys: list[ClaimKey]) -> None:
        self.runner.call_soon(self.runner.cancel, keys)
