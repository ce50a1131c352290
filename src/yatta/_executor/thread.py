"""Runs an executor's runtime, on a thread with a loop of its own."""

from __future__ import annotations

from concurrent.futures import Future
from typing import Any

from yatta._checks import MAX_MS
from yatta._errors import YattaError
from yatta._executor.future import ExecutorFuture, as_broken
from yatta.runtime._control import (
    LoopThread,
    RuntimeControl,
    Settings,
    refuse_during_script_import,
)

_FOR_EVER_S = MAX_MS / 1000


class RuntimeThread:
    def __init__(self, settings: Settings) -> None:
        refuse_during_script_import()
        self._control = RuntimeControl(settings)
        self._thread = LoopThread(self._control, "yatta-executor", _FOR_EVER_S)
        self.pid = self._thread.pid
        # The runtime must note the script's file before we return, since Python forgets that when
        # the script ends. From then on it also accepts calls.
        self._thread.start_entered.result()

    def submit(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Future[Any]:
        if self._thread.is_stopping:
            raise as_broken(
                self._thread.started.exception()
                or RuntimeError("cannot schedule new futures after interpreter shutdown")
            )
        try:
            return self._control.call_from_thread(function, args, kwargs, ExecutorFuture)
        except YattaError as error:
            failure = error
        raise as_broken(failure)

    def cancel_pending(self) -> None:
        self._control.cancel_waiting_thread_calls()

    def stop(self) -> None:
        """Finish what has been submitted, then end the workers. It does not wait for that."""
        self._thread.stop(_FOR_EVER_S)

    def join(self) -> None:
        self._thread.join()
