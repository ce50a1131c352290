"""Runs an executor's runtime, on a thread with a loop of its own."""

from __future__ import annotations

import os
from concurrent.futures import Future
from contextlib import suppress
from signal import Signals
from typing import Any

from yatta._checks import MAX_MS
from yatta._errors import YattaError
from yatta._executor.errors import as_broken
from yatta._executor.initializer import Initializer
from yatta.runtime._control import (
    ExecutorCalls,
    Lifecycle,
    LoopThread,
    Settings,
    refuse_during_script_import,
)

_FOR_EVER_S = MAX_MS / 1000
_EXITING = "cannot schedule new futures after interpreter shutdown"


class RuntimeThread:
    def __init__(self, settings: Settings, initializer: Initializer | None) -> None:
        refuse_during_script_import()
        self._lifecycle = Lifecycle(settings)
        # Any new worker needs what the initializer keeps open.
        self._thread = LoopThread(self._lifecycle, "yatta-executor", _FOR_EVER_S, keep=initializer)
        # The runtime must note the script's file before we return, since Python forgets that when
        # the script ends. From then on it also accepts calls.
        self._thread.wait_until_start_is_entered()
        session = self._lifecycle.session  # there is none if the start has failed already
        self._calls = ExecutorCalls(session.inbox, as_broken) if session else None

    @property
    def is_ours(self) -> bool:
        """False in a process that was forked from the one that made it."""
        return self._thread.pid == os.getpid()

    def submit(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Future[Any]:
        if self._thread.is_stopping or self._calls is None:
            raise as_broken(self._thread.started.exception() or RuntimeError(_EXITING))
        if self._thread.is_draining_at_exit:  # or a daemon thread could put off the exit for ever
            raise RuntimeError(_EXITING)
        try:
            return self._calls.submit(function, args, kwargs)
        except YattaError as error:
            failure = error
        raise as_broken(failure)

    def cancel_pending(self) -> None:
        if self._calls is not None:
            self._calls.cancel_waiting()

    def stop(self) -> None:
        """Finish what has been submitted, then end the workers. It does not wait for that."""
        self._thread.stop(_FOR_EVER_S)

    def end_workers(self, number: Signals, reason: str) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._thread.loop.call_soon_threadsafe(self._end_workers, number, reason)

    def join(self) -> None:
        self._thread.join()

    def _end_workers(self, number: Signals, reason: str) -> None:
        """On the loop. The calls that have begun end as in a crash, and the rest are cancelled."""
        if self._calls is not None and (session := self._lifecycle.live_session()):
            will_crash = session.end_workers(number, reason) and self._lifecycle.running
            self._calls.withdraw_waiting()
            if not will_crash:
                self._lifecycle.close(session)
