"""Finds the loop for a blocking call: the one that started the runtime, or else one of its own."""

from __future__ import annotations

import asyncio
import threading
from asyncio import _get_running_loop
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from yatta._errors import RuntimeClosedError
from yatta._task_context import NO_CALLS_FROM_HANDLERS, in_a_handler, in_a_helper_process
from yatta._threads import Condition
from yatta.runtime._loop_thread import LoopThread, Startable
from yatta.runtime._run.entrypoint import refuse_during_script_import
from yatta.runtime._run.session import Session


class Blocks:
    """`with runtime.blocking` may nest, or overlap on several threads. The last to end stops it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.open = 0
        self.started: LoopThread | None = None  # by one of them


class Bridge:
    """What other threads know of a runtime's life cycle. Any thread may use it."""

    def __init__(self, runtime: Startable) -> None:
        self.session: Session | None = None  # while it takes calls
        self.starts_on_first_call = True
        self.blocks = Blocks()
        self._runtime = runtime
        self._thread: LoopThread | None = None
        self._awaited_starts: list[asyncio.AbstractEventLoop] = []
        self._changed = Condition()

    @property
    def own_thread(self) -> LoopThread | None:
        """The runtime's own thread, if it has one that has not ended."""
        thread = self._thread
        return None if thread is None or thread.ended.done() else thread

    # For the threads that block.

    def session_for_call(self) -> Session:
        if (session := self.session) is None:
            session, _ = self._await_session(is_explicit=False)
        self.check_thread(session)
        return session

    def start(self) -> LoopThread | None:
        """Start it, even after a shutdown. Returns its thread, unless it was running already."""
        session, thread = self._await_session(is_explicit=True)
        self.check_thread(session)
        return thread

    def check_thread(self, session: Session) -> None:
        """Raise if this thread would wait for ever."""
        loop = session.loop
        if _get_running_loop() is loop:
            raise _on_the_loop()
        if session.is_inline and in_a_handler():
            raise RuntimeError(NO_CALLS_FROM_HANDLERS)
        if loop.is_running():
            return
        if loop.is_closed():
            raise RuntimeClosedError("The event loop that started the runtime has ended.")
        if threading.get_ident() == session.intake.thread_id:
            raise RuntimeError(
                "The event loop that started the runtime is not running, so a blocking call would "
                "never end. Run that loop, or start the runtime with runtime.blocking.start()."
            )

    def _await_session(self, *, is_explicit: bool) -> tuple[Session, LoopThread | None]:
        ours = None
        while True:
            with self._changed:
                session, thread = self.session, self.own_thread
                if session is not None and not (is_explicit and session.loop.is_closed()):
                    return session, ours
                if self._awaited_starts:
                    if _get_running_loop() in self._awaited_starts:
                        raise _on_the_loop()
                    self._changed.wait()
                    continue
                if thread is None or thread.is_stopping:
                    self._check_may_start(is_explicit)
                if thread is None:
                    ours = thread = self._start_thread()
            self._await_thread(thread, undo=is_explicit and thread is ours)

    def _check_may_start(self, is_explicit: bool) -> None:
        refuse_during_script_import()
        if is_explicit:
            return
        # A worker imports the module that made the runtime, and must not start workers of its own.
        if in_a_helper_process():
            raise RuntimeClosedError(f"The runtime is not running here. {NO_CALLS_FROM_HANDLERS}")
        if not self.starts_on_first_call:
            raise RuntimeClosedError(
                "The runtime has been shut down. runtime.blocking.start() starts it again."
            )

    def _start_thread(self) -> LoopThread:
        drain_s = self._runtime.settings.drain_timeout_ms / 1000
        self._thread = LoopThread(self._runtime, "yatta-runtime", drain_s)
        return self._thread

    def _await_thread(self, thread: LoopThread, *, undo: bool) -> None:
        if _get_running_loop() is thread.loop:
            raise _on_the_loop()
        try:
            (thread.ended if thread.is_stopping else thread.started).result()
        except BaseException:
            if undo:
                thread.stop(0)
            raise

    # For `Lifecycle`, on a loop.

    def publish(self, session: Session | None) -> None:
        with self._changed:
            if session is not None:
                self.starts_on_first_call = False
            is_leaving = self.own_thread is not None and bool(self._awaited_starts)
            self.session = None if is_leaving else session
            self._changed.notify_all()

    @asynccontextmanager
    async def starting(self) -> AsyncIterator[None]:
        """Around `start`. If the runtime is on its own thread, it is drained and stopped first.

        Blocking calls wait meanwhile, and then go to the new loop.
        """
        loop = asyncio.get_running_loop()
        if LoopThread.is_current(self._runtime):
            yield
            return
        with self._changed:
            self._awaited_starts.append(loop)
            if self.own_thread is not None:
                self.session = None
        try:
            await self.stop_own_thread(self._runtime.settings.drain_timeout_ms / 1000)
            yield
        finally:
            with self._changed:
                self._awaited_starts.remove(loop)
                self._changed.notify_all()

    async def stop_own_thread(self, drain_s: float) -> None:
        if (thread := self.own_thread) is not None and not LoopThread.is_current(self._runtime):
            thread.stop(drain_s)
            await asyncio.wrap_future(thread.ended)


def _on_the_loop() -> RuntimeError:
    return RuntimeError(
        "A blocking call on the runtime's own event loop would never end. Leave out `.blocking`, "
        "and `await` the call."
    )
