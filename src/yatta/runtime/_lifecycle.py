"""A runtime across any number of starts and shutdowns. Each of its runs is a `Session`."""

from __future__ import annotations

import asyncio
import os
from asyncio import get_running_loop
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Never, Protocol
from weakref import WeakSet

from yatta._core.stats import OTHER
from yatta._errors import RuntimeClosedError
from yatta._task_context import NO_CALLS_FROM_HANDLERS, in_a_handler
from yatta._threads import CallbackThread
from yatta.runtime._bridge import Bridge
from yatta.runtime._config.settings import Settings
from yatta.runtime._config.subsystem import Subsystem
from yatta.runtime._observe.report import History
from yatta.runtime._run.entrypoint import refuse_during_script_import
from yatta.runtime._run.session import Session
from yatta.runtime._submit.call import Args, Call, Kwargs
from yatta.runtime._submit.life import CLOSED, CLOSING, FAILED, RUNNING
from yatta.runtime._submit.options import Options


class CallFunction(Protocol):
    def __call__(
        self, function: object, args: Args, kwargs: Kwargs, options: Options, call: Any = None, /
    ) -> Call:
        """Make a call, on the runtime's loop. It raises at once if the call is refused."""


class Lifecycle:
    """Use it on the loop that started it, except for what says "any thread"."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.is_paused = False  # it can be set before a start
        self._reset()
        _lifecycles.add(self)

    def _reset(self) -> None:
        self.session: Session | None = None  # its `life` is the runtime's state
        self.history = History()
        self.bridge = Bridge(self)
        self.callback_thread = CallbackThread()
        # This is swapped as the runtime starts and stops, so that no call has to ask if it runs.
        self.call: CallFunction = self._refuse_closed

    @property
    def running(self) -> Session | None:
        """Any thread: the session, while it takes calls."""
        session = self.session
        return session if session and session.life.state is RUNNING else None

    def live_session(self) -> Session | None:
        """The session, unless it has finished closing or its loop has closed under it."""
        session = self.session
        if session and session.loop.is_closed():
            session.abandon()
        if session and session.life.state is not CLOSED:
            session.intake.check_loop()
            return session
        self.session = None
        self._direct_calls()
        return None

    def running_session(self) -> Session:
        if (session := self.live_session() and self.running) is None:
            raise _closed()
        return session

    def has_arrivals(self) -> bool:
        """Whether calls from other threads are waiting to be admitted."""
        return bool(self.session and self.session.inbox.arrivals)

    async def room(self) -> None:
        """Wait until a producer that got `QueueFullError` should try again."""
        session = self.running_session()
        session.core.admission.wait_for_room(waiter := session.loop.create_future())
        await waiter

    async def start(self) -> None:
        refuse_during_script_import()
        if not (self.running and self.running.loop is get_running_loop()):
            async with self.bridge.starting():
                await self._start()

    async def _start(self) -> None:
        while (session := self.live_session()) and session.life.state in (FAILED, CLOSING):
            await asyncio.wait([self.close(session)])
        if session is None:
            self.session = session = self._new_session()
        try:
            await session.start(on_running=self._direct_calls)
        except BaseException:
            # Undo the start if it failed, or if it was cancelled and nobody else still wants it.
            if session.give_up_start():
                await asyncio.wait([self.close(session)])
            raise

    async def shutdown(self) -> None:
        self.bridge.starts_on_first_call = False
        await self.bridge.stop_own_thread(0)
        if session := self.live_session():
            await asyncio.wait([self.close(session)])

    async def drain(self, timeout_ms: float) -> bool:
        session = self.live_session()
        return session is None or await session.drain(timeout_ms / 1000)

    async def register(self, subsystem: Subsystem) -> None:
        await self.running_session().register(subsystem)

    async def unregister(self, graph_id: str) -> None:
        await self.running_session().unregister(graph_id)

    def set_paused(self, paused: bool) -> None:
        self.is_paused = paused
        self._direct_calls()

    @contextmanager
    def substitute(self, settings: Settings, poll: Callable[[], None]) -> Iterator[None]:
        """Any thread: run with other settings, and so perhaps other workers, inside this block.

        If the runtime is running, its own workers wait, and take calls again afterwards. A `with`
        cannot await, so `poll` is called instead, to deliver what the substitutes have sent.
        """
        own_settings, own = self.settings, self.running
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

    def close(self, session: Session) -> asyncio.Task[None]:
        """Begin to shut a session down."""
        try:
            return session.close()
        finally:
            if session is self.session:
                self.is_paused = False
                self._direct_calls()

    def _forget_parent(self) -> None:
        """In a child that the host has forked: the workers and their channels are the parent's."""
        _inherited.append((self.session, self.bridge))
        if self.session is not None:
            self.session.core.is_inherited = True
        self._reset()

    def _new_session(self) -> Session:
        return Session(self.settings, self.history, self.callback_thread)

    def _begin_substitute(self, own: Session, poll: Callable[[], None]) -> None:
        session = self._new_session()
        session.open_blocking(own.registered(), poll)
        session.replaces, self.session = own, session
        self._direct_calls()

    def _end_substitute(self, own: Session, poll: Callable[[], None]) -> None:
        session = self.session
        if session is not None and session.replaces is own and self.running:
            session.replaces, self.session = None, own
            self._direct_calls()
            session.close_blocking(poll)

    def _direct_calls(self) -> None:
        """Point `call` at the session if there is one running, and otherwise at a refusal."""
        self.call = self._refuse_closed
        if session := self.running:
            session.core.admission.set_paused(self.is_paused)
            self.call = session.intake.call
        self.bridge.publish(session)

    def _refuse_closed(self, *_: object) -> Never:
        self.history.stats_table.of(OTHER, OTHER).note_refusal(error := _closed())
        raise error


_lifecycles: WeakSet[Lifecycle] = WeakSet()
_inherited: list[object] = []  # never freed, since that would close or cancel what is the parent's


def _after_fork() -> None:
    for lifecycle in _lifecycles:
        lifecycle._forget_parent()


os.register_at_fork(after_in_child=_after_fork)


def _closed() -> RuntimeClosedError:
    if in_a_handler():
        return RuntimeClosedError(f"The runtime is not running here. {NO_CALLS_FROM_HANDLERS}")
    return RuntimeClosedError(
        "The runtime is not running. Call it after `await runtime.start()` and before `shutdown`, "
        "or inside `async with runtime`."
    )
