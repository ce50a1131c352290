"""Runs an executor's runtime, on a thread with a loop of its own."""

from __future__ import annotations

import asyncio
import atexit
import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from typing import Any

import uvloop

from yatta._errors import MountError, WorkerCrashError, rebuild
from yatta.runtime import Runtime
from yatta.runtime._call import DEFAULTS, Call
from yatta.runtime._runtime import refuse_during_script_import
from yatta.runtime._settings import Settings
from yatta.runtime._window import window

Job = tuple[Future[Any], Callable[..., Any], tuple[Any, ...], dict[str, Any]]


class BrokenWorkerError(WorkerCrashError, BrokenProcessPool):
    """For code that was written against the standard pool. This one is not broken."""


class BrokenStartError(MountError, BrokenProcessPool):
    """Workers cannot be started, as when the initializer fails."""


_BROKEN = {WorkerCrashError: BrokenWorkerError, MountError: BrokenStartError}


class Engine:
    """Only a window of jobs is handed over, since the rest must stay open to `Future.cancel`."""

    def __init__(self, settings: Settings) -> None:
        refuse_during_script_import()
        self.pid = os.getpid()
        self.pending: deque[Job] = deque()
        self._runtime = Runtime(settings)
        self._loop = uvloop.new_event_loop()
        self._running: dict[asyncio.Future[Any], Future[Any]] = {}
        self._window = 1
        self._finished = 0
        self._last: Call | None = None
        self._woken = True  # until the runtime has started
        self._stopping = False
        self._failure: BaseException | None = None
        self._wakeup = asyncio.Event()
        self._thread = threading.Thread(target=self._live, name="yatta-executor", daemon=True)
        # Python forgets a script's file when the script ends, and the runtime must see it first.
        self._seen_host = threading.Event()
        self._thread.start()
        self._seen_host.wait()
        atexit.register(self._finish)

    def submit(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Future[Any]:
        if self._failure is not None:
            raise _as_broken(self._failure)
        if self._stopping:
            raise RuntimeError("cannot schedule new futures after interpreter shutdown")
        future: Future[Any] = Future()
        self.pending.append((future, function, args, kwargs))
        if not self._woken:
            self._wake()
        return future

    def cancel_pending(self) -> None:
        for future, *_ in self.pending.copy():
            future.cancel()

    def stop(self) -> None:
        """Finish what has been submitted, then end the workers."""
        if not self._stopping and self.pid == os.getpid():
            self._stopping = True
            self._wake()

    def join(self) -> None:
        if threading.current_thread() is not self._thread:  # as it is in a done callback
            self._thread.join()

    def _finish(self) -> None:
        if self.pid == os.getpid():
            self.stop()
            self.join()

    def _wake(self) -> None:
        self._woken = True
        with suppress(RuntimeError):  # the loop saw `_stopping` by itself, and has closed
            self._loop.call_soon_threadsafe(self._wakeup.set)

    def _live(self) -> None:
        try:
            self._loop.run_until_complete(self._serve())
        finally:
            self._loop.close()
            atexit.unregister(self._finish)

    async def _serve(self) -> None:
        self._loop.call_soon(self._seen_host.set)
        try:
            await self._runtime.start()
        except Exception as error:
            self._failure = error
        while True:
            self._wakeup.clear()
            self._woken = False
            stopping = self._stopping
            self._hand_over()
            if stopping and not (self.pending or self._running):
                break
            await self._wakeup.wait()
        await self._runtime.shutdown()

    def _hand_over(self) -> None:
        pending, running, dispatch = self.pending, self._running, self._runtime._gate.call
        while pending:
            if len(running) >= self._window:
                if self._last is not None:
                    self._window = window(self._last.task.route, self._finished)
                if len(running) >= self._window:
                    self._woken = True  # the next call to finish comes back here
                    return
            future, function, args, kwargs = pending.popleft()
            if not future.set_running_or_notify_cancel():
                continue
            try:
                if self._failure is not None:
                    raise self._failure
                call = dispatch(function, args, kwargs, DEFAULTS)
            except Exception as error:
                future.set_exception(_as_broken(error))
                continue
            if self._last is None or call.task.route is not self._last.task.route:
                self._window = window(call.task.route, self._finished)
            self._last = call
            running[call] = future
            call.add_done_callback(self._on_done)

    def _on_done(self, call: asyncio.Future[Any]) -> None:
        future = self._running.pop(call)
        self._finished += 1
        self._wakeup.set()
        if (error := call.exception()) is None:
            future.set_result(call.result())
        else:
            future.set_exception(_as_broken(error))


def _as_broken(error: BaseException) -> BaseException:
    if type(error) not in _BROKEN:
        return error
    broken = rebuild(_BROKEN[type(error)], error.args, vars(error))
    broken.__cause__ = error.__cause__
    return broken
