"""Runs an executor's runtime, on a thread with a loop of its own."""

from __future__ import annotations

import asyncio
import os
import threading
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.util import Finalize
from typing import Any

import uvloop

from yatta._checks import MAX_MS
from yatta._errors import YattaError
from yatta._executor.future import ExecutorFuture, as_broken
from yatta._platform import fill_standard_streams
from yatta.runtime._control import RuntimeControl, Settings, refuse_during_script_import


class RuntimeThread:
    def __init__(self, settings: Settings) -> None:
        refuse_during_script_import()
        self.pid = os.getpid()
        self._control = RuntimeControl(settings)
        fill_standard_streams()
        self._loop = uvloop.new_event_loop()
        self._stopping = False
        self._stop_requested = asyncio.Event()
        self._start_failure: BaseException | None = None
        self._thread = threading.Thread(target=self._run, name="yatta-executor", daemon=True)
        # The runtime must note the script's file before we return, since Python forgets that when
        # the script ends. From then on it also accepts calls.
        self._start_entered = threading.Event()
        # Not `atexit`, whose hooks do not run in a child of `multiprocessing`.
        self._at_exit = Finalize(None, self._finish, exitpriority=100)
        self._thread.start()
        self._start_entered.wait()

    def submit(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Future[Any]:
        if self._stopping and self._start_failure is None:
            raise RuntimeError("cannot schedule new futures after interpreter shutdown")
        future = ExecutorFuture()
        try:
            self._control.call_from_thread(function, args, kwargs, future)
        except YattaError as error:
            failure = self._start_failure or error
        else:
            return future
        raise as_broken(failure)

    def cancel_pending(self) -> None:
        self._control.cancel_waiting_thread_calls()

    def stop(self) -> None:
        """Finish what has been submitted, then end the workers. It does not wait for that."""
        if not self._stopping and self.pid == os.getpid():
            self._stopping = True
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._stop_requested.set)

    def join(self) -> None:
        # A done callback runs on the thread itself, and may call `shutdown`.
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _finish(self) -> None:
        self.stop()
        self.join()

    def _run(self) -> None:
        try:
            self._loop.run_until_complete(self._serve())
        finally:
            self._loop.close()
            self._at_exit.cancel()

    async def _serve(self) -> None:
        self._loop.call_soon(self._start_entered.set)
        try:
            await self._control.start()
        except Exception as error:
            self._start_failure = error
        await self._stop_requested.wait()
        await self._control.drain(MAX_MS)
        await self._control.shutdown()
