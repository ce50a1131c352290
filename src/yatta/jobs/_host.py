"""One stay inside `async with jobs`. It gives claimed jobs to the runtime, and reports on them."""

from __future__ import annotations

import asyncio
import logging
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import groupby

from yatta._checks import MAX_MS
from yatta._clock import monotonic
from yatta._errors import YattaError
from yatta.jobs import _attempts as attempts
from yatta.jobs import _calls as calls
from yatta.jobs._attempts import CANCELLED, LAPSED, SHUT_DOWN
from yatta.jobs._context import load_context
from yatta.jobs._filter import is_paused
from yatta.jobs._lease import Lease, LeaseKeeper
from yatta.jobs._loop import HostWork
from yatta.jobs._planner import patience_s
from yatta.jobs._policies import Policies
from yatta.jobs._producer import Claim, Producer
from yatta.jobs._rows import AttemptReport, Name, Verdict
from yatta.jobs._schedules import Schedule
from yatta.jobs._stores.store import Store
from yatta.jobs._thread import DatabaseThread
from yatta.jobs._upkeep import Upkeep
from yatta.runtime._control import HandlerCapacity, JobRequest, JobRun, JobRunner, Ref

_log = logging.getLogger("yatta")

# This often it writes progress, gives back what it claimed ahead in vain, and checks its capacity.
_TICK_S = 0.2
_BLOCKED_S = 1.0  # a loop that has not ticked for this long could not begin what it claimed
_YIELD_S = 1.0  # the others' time to claim a job that was requeued here; longer than their polls
_KILL_WAIT_S = 2.0
_FLUSH_S = 5.0  # how long a stop waits for the database to take the last outcomes
_RELEASE_S = 2.0

_jitter = random.Random().random  # the program may have seeded the shared generator


@dataclass(frozen=True, slots=True)
class HostSettings:
    subsystems: frozenset[str] | None
    max_running: int | None
    timeout_ms: float
    lease_ms: float
    keep_ms: float
    max_attempts: int | None = None
    backoff_ms: int | None = None


class JobHost:
    """Use it on the event loop, except for the methods that say otherwise."""

    _keeper: LeaseKeeper

    def __init__(
        self,
        thread: DatabaseThread,
        runtime: JobRunner,
        settings: HostSettings,
        schedules: Sequence[Schedule],
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self._thread, self._runtime, self._settings = thread, runtime, settings
        self._schedules = schedules
        self._producer = Producer(
            lambda: self._keeper.lease,
            runtime.is_taking_work,
            settings.max_running,
            monotonic,
            _jitter,
            on_claimed=partial(self._call_soon, self._begin),
            on_unwanted=partial(self._call_soon, self._cancel),
        )
        on_ended = partial(self._call_soon, attempts.log_ended)
        self._upkeep = Upkeep(settings.keep_ms, monotonic, _jitter, on_ended)
        self._work = HostWork(self._producer, self._upkeep, self._leave_if_abandoned)
        self._policies = Policies(runtime, settings.max_attempts, settings.backoff_ms)
        self._entrypoints = cache(runtime.entrypoints)
        self._is_claiming = True
        self._capacities: Mapping[Name, HandlerCapacity] = {}  # those that the producer is offered
        self._offered_until = 0.0
        self._yields_until: dict[Name, float] = {}
        self._missing: set[Name] = set()  # the handlers that have been logged as such
        self._some_stopped = asyncio.Event()
        self._timer: asyncio.Handle | None = None
        self._stop_listening: Callable[[], None] | None = None  # set while it is attached

    async def start(self) -> None:
        """Nothing is claimed before the first tick, so a start that is cancelled holds no job."""
        self._policies.check(self._runtime.job_capacities(self._settings.subsystems))
        handlers = dict.fromkeys(self._mounted(), False)
        await self._thread.call(calls.prepare())
        try:
            await self._thread.call(calls.run(partial(self._attach, handlers), writes=None))
        except BaseException:
            self._thread.submit(calls.run(self._detach, writes=None))
            raise
        self._tick()

    def set_schedules(self, schedules: Sequence[Schedule]) -> None:
        """Any thread. They take effect at the next tick."""
        self._schedules = schedules

    def stop_claiming(self) -> None:
        self._is_claiming = False
        self._upkeep.schedules = self._upkeep.subsystems = ()
        self._offer({})
        for claim in self._running():
            claim.run.withdraw()

    async def let_jobs_end(self, until: float) -> None:
        """Wait for each running job until its own deadline. One with none stops at `until`."""
        self.stop_claiming()
        await self._drain(until - monotonic())
        for claim in self._running():
            if not claim.run.timeout_ms:
                self._stop(claim, SHUT_DOWN)
        while not all(claim.run.done() for claim in self._running()):
            await self._drain(_TICK_S)

    async def until_idle(self) -> None:
        """For a test, whose store no other process can change: wait until nothing is due."""
        while not await self._thread.call(calls.run(self._is_idle, writes=None)):
            await asyncio.sleep(0.001)

    async def stop(self, drain_s: float) -> None:
        self.stop_claiming()
        try:
            await self._drain(drain_s)
        finally:
            # In a task of its own, so that it ends even if the caller is cancelled.
            self._finishing = asyncio.create_task(self._finish())
            await asyncio.shield(self._finishing)

    async def _finish(self) -> None:
        """Stop what is still running, even under `on_cancel="abandon"`, and write the outcomes."""
        try:
            for claim in self._running():
                self._stop(claim, SHUT_DOWN)
            await self._drain(self._runtime.settings.kill_grace_ms / 1000)
            self._kill_all()
            await self._drain(_KILL_WAIT_S)
            async with asyncio.timeout(_FLUSH_S):
                is_empty = partial(calls.run, lambda _: self._producer.is_empty(), writes=None)
                while not await self._thread.call(is_empty()):
                    await asyncio.sleep(0.005)
        except TimeoutError:
            _log.error(
                "The outcomes of some jobs could not be written. They count as lost attempts."
            )
        finally:
            self._kill_all()  # none may outlive the lease, even if this is cancelled
            if self._timer is not None:
                self._timer.cancel()
            self._keeper.stop(0)
            detached = self._thread.submit(calls.run(self._detach, writes=None))
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.wrap_future(detached), _RELEASE_S)

    async def _drain(self, timeout_s: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while self._running():
                    self._some_stopped.clear()
                    await self._some_stopped.wait()

    # In the database loop.

    def _attach(self, handlers: dict[Name, bool], store: Store) -> None:
        on_change = partial(self._call_soon, self._check_lease)
        lease_ms = self._settings.lease_ms
        self._keeper = LeaseKeeper(store.open_leases(), lease_ms, handlers, on_change, self._kill)
        self._stop_listening = store.listen(self._thread.hasten_poll)
        self._thread.loop().host = self._work

    def _detach(self, store: Store) -> None:
        stop_listening, self._stop_listening = self._stop_listening, None
        if stop_listening is not None:
            if (loop := self._thread.loop()).host is self._work:
                loop.host = None
            self._keeper.stop(_RELEASE_S / 2)
            stop_listening()
            store.close()

    def _is_idle(self, store: Store) -> bool:
        producer, upkeep, now = self._producer, self._upkeep, store.now()
        is_busy = producer.has_work(now) or producer.needs_poll() or not producer.is_empty()
        return not is_busy and upkeep.due_at() > 0 and upkeep.idle_s(now) > 0

    def _leave_if_abandoned(self) -> None:
        if self.loop.is_closed():
            self._kill_all()
            self._detach(self._thread.loop().store)

    # Attempts.

    def _running(self) -> list[Claim]:
        """Any thread."""
        return [each for each in self._producer.held.copy().values() if each.run is not None]

    def _begin(self, claims: list[Claim]) -> None:
        is_open = self._runtime.is_taking_work() and not claims[0].lease.is_at_risk(monotonic())
        for name, group in groupby(claims, lambda claim: claim.name):
            alike, runs = list(group), []
            if is_open and (capacity := self._capacities.get(name)):
                with suppress(YattaError):  # the runtime has just stopped
                    requests = self._requests(alike, capacity)
                    runs = self._runtime.run_jobs(Ref(*name), requests, self._on_stopped)
            for run in runs:
                run.owner.run = run
            if not runs:
                self._refuse(name)
                self._report([AttemptReport(*each.job[:2], Verdict.NOT_BEGUN) for each in alike])

    def _requests(self, claims: list[Claim], capacity: HandlerCapacity) -> Iterator[JobRequest]:
        usual_ms = self._settings.timeout_ms if capacity.timeout_ms is None else capacity.timeout_ms
        for claim in claims:
            job_id, _, attempt, _, _, own_ms, max_company, _, context, arguments = claim.job[:10]
            history = claim.job.history
            more = (tuple(history), self._entrypoints()) if history else ()
            # A corrupt row may hold any number, or nothing.
            timeout_ms = own_ms if own_ms is not None and 0 <= own_ms <= MAX_MS else usual_ms
            max_company = max_company and max(max_company, 1)
            yield JobRequest(
                claim, str(job_id), attempt, (arguments or "", *more), timeout_ms, max_company,
                *(load_context(context) if context else (None, None)),
            )  # fmt: skip

    def _on_stopped(self, runs: list[JobRun]) -> None:
        now, reports = monotonic(), []
        for run in runs:
            claim = run.owner
            claim.run = None
            reports.append(report := attempts.outcome(claim, run, now))
            if run.error is not None and report.verdict is Verdict.NOT_BEGUN:
                self._refuse(claim.name)
        self._report(reports)
        self._some_stopped.set()

    def _report(self, reports: list[AttemptReport]) -> None:
        self._producer.reports += reports
        self._thread.wake()

    def _cancel(self, claims: list[Claim]) -> None:
        for claim in claims:
            if claim.run is not None:
                self._stop(claim, CANCELLED)

    def _stop(self, claim: Claim, why: tuple[str, str]) -> None:
        claim.stopped_for = claim.stopped_for or why
        claim.run.cancel()

    def _check_lease(self) -> None:
        """Calls leave the workers that the end of a lease would kill, as soon as it is at risk."""
        now = monotonic()
        for claim in self._running():
            if claim.lease.is_at_risk(now):
                claim.run.withdraw()
                claim.run.retire_worker()
            if not claim.lease.is_valid(now):
                self._stop(claim, LAPSED)
        self._thread.wake()

    def _kill(self, lease: Lease | None) -> None:
        """Any thread: kill the work under a lease that has lapsed, or else all of it."""
        why, reason = LAPSED, "this host could not renew the lease on its job"
        if lease is None:
            why, reason = SHUT_DOWN, "its job did not stop when the queue did"
        for claim in self._running():
            if (run := claim.run) is not None and lease in (None, claim.lease):
                claim.stopped_for = claim.stopped_for or why
                run.kill_worker(reason)

    def _kill_all(self) -> None:
        self._kill(None)

    def _call_soon(self, function: Callable[..., None], *args: object) -> None:
        """Any thread."""
        with suppress(RuntimeError):  # the loop has closed
            self.loop.call_soon_threadsafe(function, *args)

    # What is checked at each tick.

    def _tick(self) -> None:
        self._timer = self.loop.call_later(_TICK_S, self._tick)
        now, mounted, running = monotonic(), self._mounted(), self._running()
        self._requeue_stuck(running, mounted, now)
        if self._is_claiming:
            self._offer(
                {n: c for n, c in mounted.items() if not (c.is_down or n in self._yields_until)}
            )
            self._upkeep.subsystems = subsystems = {graph_id for graph_id, _ in mounted}
            if self._upkeep.schedules is not self._schedules:
                self._upkeep.schedules = self._schedules
                self._thread.wake()
            self._log_missing_handlers(subsystems, mounted)
        most = self._settings.max_running
        is_full = bool(most) and sum(each.run.is_waiting_for_a_job() for each in running) == most
        offered = mounted if self._is_claiming else {}
        self._keeper.publish({name: is_full or each.is_blocked for name, each in offered.items()})
        if running and self._keeper.lease.is_at_risk(now):
            self._check_lease()
        for claim in running if (pauses := self._producer.pauses) else ():
            if is_paused(claim.name, pauses):
                claim.run.withdraw()
        for claim in [each for each in running if each.claimed_at < now - _TICK_S]:
            if claim.is_ahead:  # if it has still not begun, another host may have a place for it
                claim.is_ahead = False
                claim.run.withdraw()
            if report := attempts.news(claim):
                self._report([report])

    def _mounted(self) -> dict[Name, HandlerCapacity]:
        return self._policies.applied(self._runtime.job_capacities(self._settings.subsystems))

    def _offer(self, capacities: Mapping[Name, HandlerCapacity]) -> None:
        now = monotonic()
        is_news = capacities != self._capacities or now > self._offered_until
        if capacities.keys() != self._capacities.keys():
            self._entrypoints.cache_clear()
        self._capacities, self._offered_until = capacities, now + _BLOCKED_S
        self._producer.offer(capacities, self._offered_until)
        if is_news:
            self._thread.wake()

    def _refuse(self, name: Name) -> None:
        """The runtime has refused a job. Claim no more of them until the next tick."""
        self._offer({key: each for key, each in self._capacities.items() if key != name})

    def _requeue_stuck(
        self, running: list[Claim], mounted: Mapping[Name, HandlerCapacity], now: float
    ) -> None:
        """For a while this host then claims no job of that handler, or it would take them again."""
        self._yields_until = {name: at for name, at in self._yields_until.items() if at > now}
        for claim in running if self._upkeep.has_other_hosts else ():
            if claim.run.worker_id() is None and (capacity := mounted.get(claim.name)):
                waited_s = now - claim.claimed_at - capacity.linger_ms / 1000
                if waited_s > patience_s(claim.job):
                    claim.is_requeued = True
                    claim.run.withdraw()
                    self._yields_until[claim.name] = now + _YIELD_S

    def _log_missing_handlers(self, subsystems: set[str], mounted: Mapping[Name, object]) -> None:
        for head in self._producer.planner.heads.copy().values():
            name = head[:2]
            is_missing = head.graph_id in subsystems and name not in mounted
            if is_missing and name not in self._missing and head.run_at <= self._thread.now():
                self._missing.add(name)
                what = (
                    f"is due, but the subsystem {head.graph_id!r} here has no handler "
                    f"{head.handler!r}. It waits, as do any others, for a host that has one."
                )
                attempts.log_job(logging.WARNING, head.id, name, what)
