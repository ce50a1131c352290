"""A host's side of the loop: gives claimed jobs to the runtime, and reports how they end."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from time import monotonic

from yatta._checks import MAX_MS
from yatta.jobs._attempts import CANCELLED, LAPSED, SHUT_DOWN, LiveAttempt
from yatta.jobs._claims import Name
from yatta.jobs._lease import Lease
from yatta.jobs._rounds import Claim, ClaimKey
from yatta.jobs._rows import AttemptReport, Verdict
from yatta.runtime._control import HandlerCapacity, Ref, RuntimeControl

# This often it writes progress, gives back what it claimed ahead in vain, and checks its capacity.
_TICK_S = 0.2
_KILL_WAIT_S = 2.0
_BLOCKED_S = 1.0  # a loop that has not ticked for this long could not begin what it claimed
_YIELD_S = 1.0  # the others' time to claim a job that was stuck here; longer than their polls


class Runner:
    """Use it on the loop, except for the methods that say "any thread"."""

    def __init__(
        self,
        runtime: RuntimeControl,
        subsystems: Container[str] | None,
        timeout_ms: float,
        report: Callable[[AttemptReport], None],
        wake: Callable[[], None],
        has_other_hosts: Callable[[], bool],
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self.is_claiming = True
        self._runtime = runtime
        self._subsystems = subsystems
        self._timeout_ms = timeout_ms
        self._report = report
        self._wake = wake
        self._has_other_hosts = has_other_hosts
        self._attempts: dict[ClaimKey, LiveAttempt] = {}
        self._idle = asyncio.Event()
        self._capacities: Mapping[Name, HandlerCapacity] = {}  # replaced whole, never changed
        self._yields_until: dict[Name, float] = {}
        self._ticked_at = monotonic()
        self._tick()

    def capacities(self) -> Mapping[Name, HandlerCapacity]:
        """Any thread: the handlers for which to claim."""
        return {} if self._is_blocked() else self._open_capacities()

    def call_soon(self, function: Callable[..., None], *args: object) -> None:
        """Any thread."""
        with suppress(RuntimeError):  # the loop has closed
            self.loop.call_soon_threadsafe(function, *args)

    def start(self, claims: list[Claim]) -> None:
        capacities = self._open_capacities()
        for claim in claims:
            row = claim.row
            capacity = capacities.get((row.graph_id, row.handler))
            if capacity is None or not claim.lease.is_valid():
                self._report(AttemptReport(row.id, row.claims, Verdict.NOT_BEGUN))
                continue
            timeout_ms = capacity.timeout_ms
            if row.timeout_ms is not None and 0 <= row.timeout_ms <= MAX_MS:
                timeout_ms = row.timeout_ms
            attempt = LiveAttempt(claim, self._on_stopped)
            try:
                attempt.run = self._runtime.run_job(
                    Ref(row.graph_id, row.handler),
                    tuple(claim.args),
                    claim.kwargs,
                    (str(row.id), row.attempt),
                    self._timeout_ms if timeout_ms is None else timeout_ms,
                    attempt.on_stopped,
                )
            except Exception as error:  # a corrupt row can be nested too deep to pickle
                self._report(attempt.refusal(error))
            else:
                self._attempts[row.id, row.claims] = attempt

    def cancel(self, keys: list[ClaimKey]) -> None:
        for key in keys:
            if attempt := self._attempts.get(key):
                attempt.stop(CANCELLED)

    def cancel_under(self, lease: Lease) -> None:
        for attempt in self._under(lease):
            attempt.stop(LAPSED)

    def kill_under(self, lease: Lease) -> None:
        """Any thread."""
        for attempt in self._under(lease):
            attempt.kill(LAPSED, "this host could not renew the lease on its job")

    def stop_claiming(self) -> None:
        self.is_claiming = False
        for attempt in list(self._attempts.values()):
            attempt.run.withdraw()

    async def drain(self, timeout_s: float) -> None:
        if self._attempts:
            self._idle.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._idle.wait(), timeout_s)

    async def cut_short(self) -> None:
        """Stop what is still running, even under `on_cancel="abandon"`."""
        for attempt in list(self._attempts.values()):
            attempt.stop(SHUT_DOWN)
        await self.drain(self._runtime.settings.kill_grace_ms / 1000)
        self.kill_all()
        await self.drain(_KILL_WAIT_S)

    def kill_all(self) -> None:
        for attempt in list(self._attempts.values()):
            attempt.kill(SHUT_DOWN, "its job did not stop when the queue did")

    def close(self) -> None:
        self._timer.cancel()

    def _open_capacities(self) -> Mapping[Name, HandlerCapacity]:
        return self._capacities if self.is_claiming and self._runtime.is_taking_work() else {}

    def _is_blocked(self) -> bool:
        return monotonic() > self._ticked_at + _BLOCKED_S

    def _under(self, lease: Lease) -> list[LiveAttempt]:
        return [each for each in self._attempts.copy().values() if each.claim.lease is lease]

    def _on_stopped(self, attempt: LiveAttempt) -> None:
        row = attempt.claim.row
        del self._attempts[row.id, row.claims]
        report = attempt.outcome()
        if report.verdict is Verdict.NOT_BEGUN and attempt.run.error is not None:
            # The runtime refused it. Claim no more of them until the next tick.
            name = row.graph_id, row.handler
            self._capacities = {k: v for k, v in self._capacities.items() if k != name}
        self._report(report)
        if not self._attempts:
            self._idle.set()

    def _tick(self) -> None:
        self._timer = self.loop.call_later(_TICK_S, self._tick)
        capacities = self._runtime.job_capacities(self._subsystems)
        self._give_back_stuck(capacities)
        capacities = {
            ref: each for ref, each in capacities.items() if ref not in self._yields_until
        }
        was_blocked, self._ticked_at = self._is_blocked(), monotonic()
        if was_blocked or capacities != self._capacities:
            self._capacities = dict(capacities.items())
            self._wake()
        old = monotonic() - _TICK_S
        for attempt in [each for each in self._attempts.values() if each.claim.claimed_at < old]:
            attempt.give_back_if_ahead()
            if report := attempt.news():
                self._report(report)

    def _give_back_stuck(self, capacities: Mapping[Ref, HandlerCapacity]) -> None:
        """For a while this host then claims no job of that handler, or it would take them again."""
        now = monotonic()
        self._yields_until = {name: at for name, at in self._yields_until.items() if at > now}
        if not self._has_other_hosts():
            return
        for attempt in list(self._attempts.values()):
            ref = Ref(attempt.claim.row.graph_id, attempt.claim.row.handler)
            if ref in capacities and attempt.is_stuck(now, capacities[ref].linger_ms):
                attempt.run.withdraw()
                self._yields_until[ref] = now + _YIELD_S
