"""Runs an executor's runtime, on a thread with a loop of its own."""

from __future__ import annotations

import asyncio
import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from multiprocessing.util import Finalize
from typing import Any

import uvloop

from yatta._core.task import Route
from yatta._errors import MountError, WorkerCrashError, rebuild
from yatta._executor.future import LightFuture
from yatta.runtime import Runtime
from yatta.runtime._api.runtime import refuse_during_script_import
from yatta.runtime._config.settings import Settings
from yatta.runtime._submit.call import Call, Options
from yatta.runtime._submit.window import window

Job = tuple[Future[Any], Callable[..., Any], tuple[Any, ...], dict[str, Any]]

_OPTIONS = Options(deadline_from_send=True)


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
        self._running: dict[Call, Future[Any]] = {}
        self._window = 1
        self._finished = 0
        self._route: Route | None = None  # of the last job handed over
        self._woken = True  # until the runtime has started
        self._stopping = False
        self._failure: BaseException | None = None
        self._wakeup = asyncio.Event()
        self._thread = threading.Thread(target=self._live, name="yatta-executor", daemon=True)
        # Python forgets a script's file when the script ends, and the runtime must see it first.
        self._seen_host = threading.Event()
        # Not `atexit`, which a child of `multiprocessing` skips.
        self._at_exit = Finalize(None, self._finish, exitpriority=100)
        self._thread.start()
        self._seen_host.wait()

    def submit(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Future[Any]:
        if self._failure is not None:
            raise _as_broken(self._failure)
        if self._stopping:
            raise RuntimeError("cannot schedule new futures after interpreter shutdown")
        future = LightFuture()
        self.pending.append((future, function, args, kwargs))
        if not self._woken:
            self._wake()
        return future

    def cancel_pending(self) -> None:
        for future, *_ in self.pending.copy():
            future.cancel()
        with suppress(RuntimeError):  # it has finished
            self._loop.call_soon_threadsafe(self._take_back)

    def stop(self) -> None:
        """Finish what has been submitted, then end the workers."""
        if not self._stopping and self.pid == os.getpid():
            self._stopping = True
            self._wake()

    def join(self) -> None:
        if threading.current_thread() is not self._thread:  # as it is in a done callback
            self._thread.join()

    def _finish(self) -> None:
        self.stop()
        self.join()

    def _take_back(self) -> None:
        """Quick jobs widen the window, so many slow ones that follow them may be in it."""
        for call in list(self._running):
            if not call.task.started:
                call.cancel()

    def _wake(self) -> None:
        self._woken = True
        with suppress(RuntimeError):  # the loop saw `_stopping` by itself, and has closed
            self._loop.call_soon_threadsafe(self._wakeup.set)

    def _live(self) -> None:
        try:
            self._loop.run_until_complete(self._serve())
        finally:
            self._loop.close()
            self._at_exit.cancel()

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
                if self._route is not None:
                    self._window = window(self._route, self._finished)
                if len(running) >= self._window:
                    self._woken = True  # the next call to finish comes back here
                    return
            future, function, args, kwargs = pending.popleft()
            if not future.set_running_or_notify_cancel():
                continue
            try:
                if self._failure is not None:
                    raise self._failure
                call = dispatch(function, args, kwargs, _OPTIONS)
            except Exception as error:
                future.set_exception(_as_broken(error))
                continue
            if call.task.route is not self._route:
                self._route = call.task.route
                self._window = window(self._route, self._finished)
            running[call] = future
            call.add_done_callback(self._on_done)

    def _on_done(self, call: Call) -> None:
        future = self._running.pop(call)
        self._finished += 1
        self._wakeup.set()
        if call.cancelled():
            future.set_exception(CancelledError())
        elif (error := call.exception()) is None:
            future.set_result(call.result())
        else:
            future.set_exception(_as_broken(error))


def _as_broken(error: BaseException) -> BaseException:
    if type(error) not in _BROKEN:
        return error
    broken = rebuild(_BROKEN[type(error)], error.args, vars(error))
    broken.__cause__ = error.__cause__
    return broken
