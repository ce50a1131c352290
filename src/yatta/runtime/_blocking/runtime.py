"""`runtime.blocking`: the runtime's life cycle, for a thread that blocks."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import wait
from typing import Any, Self, TypeVar

from yatta import _checks as check
from yatta._errors import RuntimeClosedError
from yatta.runtime._blocking.caller import BlockingCaller
from yatta.runtime._config.subsystem import Subsystem
from yatta.runtime._lifecycle import Lifecycle
from yatta.runtime._observe.metrics import Metrics, from_report
from yatta.runtime._observe.snapshots import Health, Topology
from yatta.runtime._run.session import Session
from yatta.runtime._status import RuntimeStatus
from yatta.runtime._submit.futures import run_from_thread
from yatta.runtime._submit.options import DEFAULTS

T = TypeVar("T")

_CHECK_LOOP_S = 0.5


class BlockingRuntime(BlockingCaller):
    """Each method of `Runtime`, without `await`. The first call starts a runtime that never ran."""

    def __init__(self, lifecycle: Lifecycle) -> None:
        super().__init__(lifecycle, DEFAULTS)
        self._status = RuntimeStatus(lifecycle)

    def __enter__(self) -> Self:
        bridge = self._lifecycle.bridge
        with (blocks := bridge.blocks).lock:
            blocks.started = bridge.start() or blocks.started
            blocks.open += 1
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        bridge = self._lifecycle.bridge
        with (blocks := bridge.blocks).lock:
            blocks.open = max(blocks.open - 1, 0)  # a forked child may leave its parent's block
            if blocks.open:
                return
            thread, blocks.started = blocks.started, None
            if thread is not None and thread is bridge.own_thread:
                try:
                    if kind is None:
                        self.drain()
                finally:
                    thread.stop(0)
        if thread is not None:
            thread.join()

    def start(self) -> None:
        """Start the workers, on a thread of the runtime's own, unless it is running already."""
        self._lifecycle.bridge.start()

    def shutdown(self) -> None:
        """Reject what is left, run `teardown` hooks and end every worker, within five seconds."""
        bridge = self._lifecycle.bridge
        if (session := self._running_session()) is not None:
            bridge.check_thread(session)
        bridge.starts_on_first_call = False
        if (thread := bridge.own_thread) is not None:
            thread.stop(0)
            thread.join()
        elif session is not None:
            self._await(session, self._lifecycle.shutdown)

    def drain(self, timeout_ms: float | None = None) -> bool:
        """Wait until no task is active: True, or False on timeout. It refuses nothing."""
        if timeout_ms is None:
            timeout_ms = self._lifecycle.settings.drain_timeout_ms
        check.duration("timeout_ms", timeout_ms)
        if (session := self._running_session()) is None:
            return not self._status.active_count()
        return self._await(session, session.drain, timeout_ms / 1000)

    def register_subsystem(self, subsystem: Subsystem, /) -> str:
        """Mount a subsystem until the runtime shuts down. Returns its graph id: its name."""
        self._await(self._lifecycle.bridge.session_for_call(), self._lifecycle.register, subsystem)
        return subsystem.name

    def unregister_subsystem(self, graph_id: str, /) -> None:
        """Refuse its new calls, give the rest `drain_timeout_ms` to finish, and tear it down."""
        self._await(self._lifecycle.bridge.session_for_call(), self._lifecycle.unregister, graph_id)

    def pause_work(self) -> None:
        """Refuse new calls with `WorkPausedError`. Those already accepted carry on."""
        self._on_loop(lambda: self._lifecycle.set_paused(True))

    def resume_work(self) -> None:
        self._on_loop(lambda: self._lifecycle.set_paused(False))

    def get_active_task_count(self) -> int:
        """How many calls are running or queued."""
        return self._on_loop(self._status.active_count)

    def get_health(self) -> Health:
        return self._on_loop(self._status.health)

    def get_metrics(self) -> Metrics:
        """Counts, times, workers and recent incidents. It answers even if every worker is stuck."""
        return from_report(self._status.report())

    def get_topology(self) -> Topology:
        return self._on_loop(self._status.topology)

    def _running_session(self) -> Session | None:
        session = self._lifecycle.bridge.session
        return None if session is None or session.loop.is_closed() else session

    def _on_loop(self, action: Callable[[], T]) -> T:
        """Act after the calls that this thread has made have been admitted."""
        session = self._running_session()
        if (
            not (session and session.loop.is_running())
            or asyncio._get_running_loop() is session.loop
        ):
            return action()

        async def act() -> T:
            session.inbox.deliver()
            return action()

        try:
            return self._await(session, act)
        except RuntimeClosedError:
            return action()

    def _await(
        self, session: Session, function: Callable[..., Coroutine[Any, Any, T]], *args: object
    ) -> T:
        self._lifecycle.bridge.check_thread(session)
        coroutine = function(*args)
        try:
            future = run_from_thread(coroutine, session.loop)
        except RuntimeError:
            coroutine.close()
        else:
            try:
                # A loop that closes drops whatever it has yet to run, and tells nobody.
                while not (wait([future], _CHECK_LOOP_S).done or session.loop.is_closed()):
                    pass
            finally:
                future.cancel()
            if not future.cancelled():
                return future.result()
        raise RuntimeClosedError("The runtime was shut down before this could finish.")
