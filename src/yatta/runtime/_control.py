"""The one interface through which everything above this package drives a runtime.

`Runtime` itself, `Executor`, `testing`, the middleware and the admin port all use `RuntimeControl`
and the other names in `__all__`, and nothing deeper. They keep no queue: calls wait in the core.
"""

from __future__ import annotations

import asyncio
import os
import signal
from asyncio import get_running_loop
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from time import monotonic
from typing import TYPE_CHECKING, Never, Protocol
from weakref import WeakSet

from yatta._core.pool import Pool
from yatta._core.stats import BOUNDS_S, FINE_BOUNDS_S, OTHER
from yatta._errors import RuntimeClosedError
from yatta._launch.local import LocalLauncher, LocalWorkers
from yatta._task_context import NO_CALLS_FROM_HANDLERS, in_a_handler
from yatta._threads import CallbackThread
from yatta.runtime._api.reader import ReaderScope
from yatta.runtime._bridge import Bridge
from yatta.runtime._config.settings import Settings
from yatta.runtime._config.subsystem import Subsystem
from yatta.runtime._jobs import HandlerCapacity, capacities_of, find_ref
from yatta.runtime._loop_thread import LoopThread
from yatta.runtime._observe import details, metrics, snapshots
from yatta.runtime._observe.details import Details
from yatta.runtime._observe.metrics import MAX_INCIDENTS, Histogram, History, Metrics
from yatta.runtime._observe.snapshots import Health, Topology
from yatta.runtime._run.entrypoint import adopt_profiled_script, refuse_during_script_import
from yatta.runtime._run.session import Session, exclusive_listeners
from yatta.runtime._submit.call import Args, Call, Kwargs, Options
from yatta.runtime._submit.futures import ThreadFuture
from yatta.runtime._submit.job_run import JobRequest, JobRun
from yatta.runtime._submit.router import Ref

if TYPE_CHECKING:
    from yatta.runtime._api.runtime import Runtime

__all__ = [
    "BOUNDS_S",
    "FINE_BOUNDS_S",
    "MAX_INCIDENTS",
    "OTHER",
    "Details",
    "HandlerCapacity",
    "Histogram",
    "JobRequest",
    "JobRun",
    "LocalWorkers",
    "LoopThread",
    "ReaderScope",
    "Ref",
    "RuntimeControl",
    "Settings",
    "ThreadFuture",
    "adopt_profiled_script",
    "control_of",
    "exclusive_listeners",
    "refuse_during_script_import",
]


def control_of(runtime: Runtime) -> RuntimeControl:
    return runtime._control


class CallFunction(Protocol):
    def __call__(self, function: object, args: Args, kwargs: Kwargs, options: Options, /) -> Call:
        """Make a call, on the runtime's loop. It raises at once if the call is refused."""


class RuntimeControl:
    """A runtime's state, across any number of starts and shutdowns.

    Use it on the loop that started it, except for the methods that say "any thread".
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        # This is swapped as the runtime starts and stops, so that no call has to ask if it runs.
        self.call: CallFunction = self._refuse_closed
        self.bridge = Bridge(self)
        self._callback_thread = CallbackThread()
        self._history = History()
        self._session: Session | None = None
        self._opening: asyncio.Task[None] | None = None
        self._starters = 0  # how many callers are waiting in `start`
        self._running = False
        self._paused = False
        _controls.add(self)

    # Calls, besides `call` itself.

    def call_from_thread(
        self, function: object, args: Args, kwargs: Kwargs, kind: type[ThreadFuture]
    ) -> ThreadFuture:
        """Any thread: make a call whose future, of this class, has the standard library's rules.

        It can be cancelled until it goes to a worker, which is also when its arguments are pickled
        and its deadline starts. It may be made as soon as `start` has been entered.
        """
        if (session := self._session) is None:
            self._refuse_closed()
        future = kind(session.inbox.callback_thread)
        session.inbox.put(function, args, kwargs, future)
        return future

    def has_arrivals(self) -> bool:
        """Whether calls from other threads are waiting to be admitted."""
        return bool(self._session and self._session.inbox.arrivals)

    def join_callbacks(self, timeout_s: float | None) -> None:
        """Any thread: wait for the done callbacks of the calls from other threads."""
        self._callback_thread.join(timeout_s)

    async def room(self) -> None:
        """Wait until a producer that got `QueueFullError` should try again."""
        session = self._running_session()
        session.core.admission.waiters.append(waiter := session.loop.create_future())
        await waiter

    def cancel_waiting_thread_calls(self) -> None:
        """Any thread: cancel each call from `call_from_thread` that no worker holds."""
        if session := self._session:
            session.inbox.cancel_waiting()

    # Jobs.

    def ref_of(self, function: object) -> Ref:
        """Any thread: name a subsystem's handler. This is slow, so keep the answer."""
        session = self._session if self._running else None
        return find_ref(function, session.registered() if session else self.settings.subsystems)

    def is_running_here(self) -> bool:
        """Whether it is running, and on the caller's loop."""
        return bool(self._running and self._session and self._session.loop is get_running_loop())

    def is_taking_work(self) -> bool:
        """Any thread: whether it is running, and not paused."""
        return self._running and not self._paused

    def job_capacities(self, subsystems: Container[str] | None) -> dict[Ref, HandlerCapacity]:
        """Each handler that is mounted: of these subsystems, or else of all."""
        capacities: dict[Ref, HandlerCapacity] = {}
        if (session := self._session) and self._running:
            chosen = [s for s in session.registered() if subsystems is None or s.name in subsystems]
            for each in chosen:
                state = session.router.subsystems[each.name]
                capacities |= capacities_of(state, each, self.settings, len(chosen))
        return capacities

    def run_jobs(
        self, ref: Ref, requests: Iterable[JobRequest], on_stopped: Callable[[list[JobRun]], None]
    ) -> list[JobRun]:
        """It raises if the runtime or the handler has gone. Other refusals go to `on_stopped`."""
        return self._running_session().intake.admit_jobs(ref, requests, on_stopped)

    def keep_only_jobs(self) -> list[str]:
        """Refuse new calls, and cut the others short. Returns the handler of each that was cut."""
        if (session := self._live_session()) is None:
            return []
        self.set_paused(True)
        subsystems = (each for pool in session.core.pools for each in pool.subsystems)
        calls = [t for each in subsystems for t in each.tasks() if not isinstance(t, JobRun)]
        handlers = [str(call.route) for call in calls]
        session.core.cut_short(calls, monotonic())
        return handlers

    # The life cycle.

    def end_workers(self, number: signal.Signals, reason: str) -> None:
        """Send each worker SIGTERM or SIGKILL, and start no more. A shutdown must follow.

        Of the calls from `call_from_thread`, those that have begun end as in a crash, and the rest
        are cancelled.
        """
        if (session := self._live_session()) is None:
            return
        for pool in session.core.pools:
            pool.closed = True
            for worker in pool.workers:
                worker.life.kill_reason = reason
                session.core.scheduler.revoke(worker, monotonic())
        session.inbox.withdraw_waiting()
        if isinstance(session.launcher, LocalLauncher):
            session.launcher.end_workers(number)
            if self._running:
                return
        self._close(session)  # there is no crash to wait for

    async def start(self) -> None:
        refuse_during_script_import()
        if not (self._running and self._session and self._session.loop is get_running_loop()):
            async with self.bridge.starting():
                await self._start()

    async def _start(self) -> None:
        while (session := self._live_session()) and session.closing:
            await asyncio.wait([session.closing])
        if session is None:
            self._session = session = self._new_session()
            self._opening = asyncio.create_task(self._open(session))
        opening = self._opening
        assert opening is not None
        self._starters += 1
        try:
            await asyncio.shield(opening)
        except BaseException:
            # Undo the start if it failed, or if it was cancelled and nobody else still wants it.
            if self._starters == 1 or (opening.done() and not self._running):
                opening.cancel()
                await asyncio.wait([self._close(session)])
            raise
        finally:
            self._starters -= 1

    async def shutdown(self) -> None:
        self.bridge.starts_on_first_call = False
        await self.bridge.stop_own_thread(0)
        if session := self._live_session():
            await asyncio.wait([self._close(session)])

    async def drain(self, timeout_ms: float) -> bool:
        session = self._live_session()
        return session is None or await session.drain(timeout_ms / 1000)

    async def register(self, subsystem: Subsystem) -> None:
        await self._running_session().register(subsystem)

    async def unregister(self, graph_id: str) -> None:
        await self._running_session().unregister(graph_id)

    def set_paused(self, paused: bool) -> None:
        self._paused = paused
        self._direct_calls()

    @contextmanager
    def substitute(self, settings: Settings, poll: Callable[[], None]) -> Iterator[None]:
        """Any thread: run with other settings, and so perhaps other workers, inside this block.

        If the runtime is running, its own workers wait, and take calls again afterwards. A `with`
        cannot await, so `poll` is called instead, to deliver what the substitutes have sent.
        """
        own_settings, own = self.settings, self._session if self._running else None
        earlier_thread, could_start = self.bridge.own_thread, self.bridge.starts_on_first_call
        self.settings = settings
        try:
            if own is not None:
                own.run_on_loop(lambda: self._begin_substitute(own, poll))
            yield
        finally:
            self.settings = own_settings
            if own is not None and not own.loop.is_closed():
                own.run_on_loop(lambda: self._end_substitute(own, poll))
            if (thread := self.bridge.own_thread) not in (None, earlier_thread) and thread:
                thread.stop(0)  # a blocking call started it inside the block, with the substitutes
                thread.join()
                self.bridge.starts_on_first_call = could_start

    # What is happening. Only `live_stacks` waits for a worker.

    def active_count(self) -> int:
        """Any thread."""
        return self._session.core.scheduler.active if self._session else 0

    def metrics(self) -> Metrics:
        """Any thread."""
        return metrics.measure(self._history, self._pools(), self.active_count())

    def details(self) -> Details:
        """Any thread."""
        return details.gather(self._history.stats_table, self._pools())

    def active_handlers(self) -> dict[str, int]:
        return details.count_active(self._pools())

    async def live_stacks(self) -> dict[int, str]:
        """Where the running tasks are, by id. It takes half a second at most."""
        return await self._session.live_stacks() if self._session else {}

    def incident_counts(self) -> Mapping[str, int]:
        """Any thread: how many incidents of each kind there have ever been."""
        return self._history.incidents.counts.copy()

    def health(self) -> Health:
        if not self._running:
            reason: str | None = "the runtime is not running"
        elif self._paused:
            reason = "work is paused"
        else:
            reason = snapshots.outage_in(self._pools())
        return Health(reason is None, reason, snapshots.workers_of(self._pools()))

    def topology(self) -> Topology:
        mounted = self._session.router.subsystems if self._session and self._running else {}
        subsystems = tuple(map(snapshots.topology_of, mounted.values()))
        return Topology(self.settings.cpu_workers, self.settings.io_workers, subsystems)

    def _forget_parent(self) -> None:
        """In a child that the host has forked: the workers and their pipes are the parent's."""
        _inherited.append((self._session, self._opening, self.bridge))
        self._history, self._session, self._opening = History(), None, None
        self._running, self._starters = False, 0
        self.bridge, self._callback_thread = Bridge(self), CallbackThread()
        self._direct_calls()

    def _pools(self) -> list[Pool]:
        return self._session.core.pools if self._session else []

    def _new_session(self) -> Session:
        return Session(self.settings, self._history, self._callback_thread)

    async def _open(self, session: Session) -> None:
        await session.open()
        self._running = True
        self._direct_calls()

    def _close(self, session: Session) -> asyncio.Task[None]:
        if session is self._session:
            self._running = self._paused = False
            self._direct_calls()
        return session.close()

    def _begin_substitute(self, own: Session, poll: Callable[[], None]) -> None:
        session = self._new_session()
        session.open_blocking(own.registered(), poll)
        session.replaces, self._session = own, session
        self._direct_calls()

    def _end_substitute(self, own: Session, poll: Callable[[], None]) -> None:
        session = self._session
        if session is not None and session.replaces is own and session.closing is None:
            session.replaces, self._session = None, own
            self._direct_calls()
            session.close_blocking(poll)

    def _live_session(self) -> Session | None:
        """The session, unless it has finished closing or its loop has closed under it."""
        session = self._session
        if session and session.loop.is_closed():
            session.abandon()
        elif session and not (session.closing and session.closing.done()):
            session.intake.check_loop()
            return session
        self._session, self._running = None, False
        self._direct_calls()
        return None

    def _running_session(self) -> Session:
        session = self._live_session()
        if session is None or not self._running:
            raise _closed()
        return session

    def _direct_calls(self) -> None:
        """Point `call` at the session if there is one running, and otherwise at a refusal."""
        if self._session is None or not self._running:
            self.call = self._refuse_closed
            self.bridge.publish(None)
        else:
            self._session.core.admission.set_paused(self._paused)
            self.call = self._session.intake.call
            self.bridge.publish(self._session)

    def _refuse_closed(self, *_: object) -> Never:
        self._history.stats_table.of(OTHER, OTHER).outcomes["refused"] += 1
        raise _closed()


_controls: WeakSet[RuntimeControl] = WeakSet()
_inherited: list[object] = []  # never freed, since that would close or cancel what is the parent's


def _after_fork() -> None:
    for control in _controls:
        control._forget_parent()


os.register_at_fork(after_in_child=_after_fork)


def _closed() -> RuntimeClosedError:
    if in_a_handler():
        return RuntimeClosedError(f"The runtime is not running here. {NO_CALLS_FROM_HANDLERS}")
    return RuntimeClosedError(
        "The runtime is not running. Call it after `await runtime.start()` and before `shutdown`, "
        "or inside `async with runtime`."
    )
