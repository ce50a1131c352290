"""Runs a runtime on a thread with a loop of its own, for `blocking` and for `Executor`."""

from __future__ import annotations

import _thread
import asyncio
import atexit
import concurrent.futures.thread  # noqa: F401  # uvloop needs it, and it cannot load at exit
import os
import threading
from concurrent.futures import wait
from contextlib import suppress
from functools import cache
from typing import Protocol

from yatta._clock import monotonic
from yatta._platform import fill_standard_streams
from yatta._threads import CallbackThread, LightFuture, green, held_lock, start_thread
from yatta.runtime._config.settings import Settings
from yatta.runtime._run.entrypoint import adopt_profiled_script

_SHUTDOWN_S = 5.0
_running: dict[LoopThread, None] = {}
_get_ident = green.unpatched(_thread).get_ident


class Startable(Protocol):
    """What a thread needs of a runtime's `Lifecycle`."""

    settings: Settings
    callback_thread: CallbackThread

    async def start(self) -> None: ...
    async def drain(self, timeout_ms: float) -> bool: ...
    async def shutdown(self) -> None: ...
    def has_arrivals(self) -> bool: ...


class LoopThread:
    """One run of a runtime. At exit, its calls are given `exit_drain_s` to finish.

    It holds `keep` while it runs, and has let go of it by the time that `join` returns.
    """

    def __init__(
        self, runtime: Startable, name: str, exit_drain_s: float, keep: object = None
    ) -> None:
        # Imported late, because a program that only awaits needs neither.
        from multiprocessing.util import Finalize

        import uvloop

        fill_standard_streams()
        adopt_profiled_script()
        self.pid = os.getpid()
        self.loop = uvloop.new_event_loop()
        self.is_stopping = False
        self.is_draining_at_exit = False
        self._start_entered = held_lock()
        self.started = LightFuture[None]()  # also done if it is stopped first
        self.ended = LightFuture[None]()
        self.ended.set_running_or_notify_cancel()  # so that no waiter can cancel it
        self._runtime = runtime
        self._kept = keep
        self._ident = 0
        self._exit_drain_s = exit_drain_s
        self._exit_by: float | None = None
        self._stop_requested = asyncio.Event()
        self._drain_s = 0.0
        # Not `atexit`, whose hooks do not run in a child of `multiprocessing`.
        self._at_exit = Finalize(None, self._finish_at_exit, exitpriority=100)
        _drain_before_atexit_hooks()
        _running[self] = None
        try:
            start_thread(name, self._run)
        except RuntimeError:
            self._clean_up()
            raise

    @staticmethod
    def is_current(runtime: Startable) -> bool:
        """Whether the caller is on such a thread, and it is the one that runs this runtime."""
        loop = asyncio._get_running_loop()
        return any(each.loop is loop and each._runtime is runtime for each in list(_running))

    def wait_until_start_is_entered(self) -> None:
        """Call it once. It takes a moment, in which no other greenlet runs."""
        self._start_entered.acquire()

    def stop(self, drain_s: float) -> None:
        """Give the calls this long to finish, then end the workers. It does not wait for that."""
        if not self.is_stopping and self.pid == os.getpid():
            self.is_stopping, self._drain_s = True, drain_s
            with suppress(RuntimeError):  # the loop has closed
                self.loop.call_soon_threadsafe(self._stop_requested.set)

    def join(self, timeout_s: float | None = None) -> None:
        """Wait for the end, and then for the done callbacks."""
        # A log handler or a finalizer can run on the thread itself.
        if self._ident != _get_ident():
            began = monotonic()
            wait([self.ended], timeout_s)
            self._runtime.callback_thread.join(timeout_s and timeout_s - (monotonic() - began))

    def _exit_drain_left_s(self) -> float:
        self._exit_by = self._exit_by or monotonic() + self._exit_drain_s
        return max(self._exit_by - monotonic(), 0.0)

    def _drain_at_exit(self) -> None:
        if self.pid != os.getpid():
            return
        if not self.is_stopping:
            self.is_draining_at_exit = True
            self._wait_until_drained()
            self._runtime.callback_thread.join(self._exit_drain_left_s())
            self.is_draining_at_exit = False  # an exit hook may make calls of its own
        if self.is_stopping:
            self.join(self._exit_drain_left_s())

    def _wait_until_drained(self) -> None:
        drained = LightFuture[None]()

        def begin() -> None:
            self._draining = self.loop.create_task(self._drain(self._exit_drain_left_s()))
            self._draining.add_done_callback(lambda _: drained.set_result(None))

        with suppress(RuntimeError):  # the loop has closed
            self.loop.call_soon_threadsafe(begin)
        wait([drained, self.ended], self._exit_drain_left_s(), "FIRST_COMPLETED")

    def _stop_now(self) -> None:
        """Unlike `stop`, this cuts short a drain that has begun."""
        self._exit_by = monotonic()
        self.stop(0)
        if self.pid == os.getpid():
            with suppress(RuntimeError):  # the loop has closed
                self.loop.call_soon_threadsafe(
                    lambda: asyncio.create_task(self._runtime.shutdown())
                )

    def _finish_at_exit(self) -> None:
        self.stop(self._exit_drain_left_s())
        self.join(self._exit_drain_left_s() + _SHUTDOWN_S)

    def _run(self) -> None:
        failure, self._ident = None, _get_ident()
        try:
            self.loop.run_until_complete(self._serve())
        except BaseException as error:
            failure = error
        self.is_stopping = True
        self._clean_up()
        self.ended.set_result(None)
        self._ident = 0  # a later thread may be given the same
        if self.started.done():
            pass
        elif failure is None:
            self.started.set_result(None)
        else:
            self.started.set_exception(failure)

    def _clean_up(self) -> None:
        self.loop.close()
        self._kept = None
        self._at_exit.cancel()
        del _running[self]

    async def _serve(self) -> None:
        self._starting = asyncio.create_task(self._runtime.start())
        self.loop.call_soon(self._start_entered.release)
        stopping = asyncio.create_task(self._stop_requested.wait())
        try:
            await asyncio.wait([self._starting, stopping], return_when="FIRST_COMPLETED")
            if self._starting.done():
                self._starting.result()
                self.started.set_result(None)
                await stopping
            await self._drain(self._drain_s)
        finally:
            for task in (self._starting, stopping):
                task.cancel()
            await asyncio.wait([self._starting, stopping])
            if self._starting.cancelled() or not self._starting.exception():
                await self._runtime.shutdown()
            # Whatever other threads have asked of the runtime must get its answer.
            if others := asyncio.all_tasks() - {asyncio.current_task()}:
                await asyncio.wait(others, timeout=1)

    async def _drain(self, seconds: float) -> None:
        until = monotonic() + seconds
        if self._runtime.has_arrivals():  # an executor's calls, which wait for the start
            await asyncio.wait([self._starting], timeout=seconds)
        await self._runtime.drain(max(until - monotonic(), 0.0) * 1000)


@cache
def _drain_before_atexit_hooks() -> None:
    """Hooks run newest first, so ours is registered at the last moment, as threads are joined."""

    def drain_all() -> None:
        try:
            for thread in list(_running):
                thread._drain_at_exit()
        except KeyboardInterrupt:
            for thread in list(_running):
                thread._stop_now()  # or the last hook would wait all over again
            raise

    try:
        threading._register_atexit(atexit.register, drain_all)  # type: ignore[attr-defined]
    except RuntimeError:  # the main thread has ended, and this is one that Python is waiting for
        atexit.register(drain_all)
