"""Runs a plain handler on a thread, so that an interrupt reaches the handler and no other code."""

from __future__ import annotations

import threading
import time
from typing import Any

from yatta._errors import TaskInterrupted
from yatta._platform import frames_by_thread, raise_in_thread
from yatta._wire.handlers import Function
from yatta._worker import hooks
from yatta._worker.calls import called_from_handler, in_handler, invoke


class ThreadCall:
    """One call on a thread, which another thread can interrupt.

    An exception that is set on a thread is raised a moment later. So `run` does not return until
    it has been, or it could hit whatever the thread runs next.
    """

    def __init__(self, function: Function, args: Any, kwargs: dict[str, Any]) -> None:
        self._call: tuple[Function, Any, Any] | None = function, args, kwargs
        self._lock = threading.Lock()
        self.thread_id = 0
        self._finished = False
        self._requested = False
        self._interrupted = False

    def run(self) -> tuple[Any, BaseException | None]:
        """Make the call, and return (result, None) or (None, exception).

        The exception is returned, not raised, because a future cannot hold some kinds.
        """
        self.thread_id = threading.get_ident()
        # Taken from `self`, which the task's context refers to, and a context can outlive its task.
        call, self._call = self._call, None
        assert call is not None
        try:
            try:
                if hooks.installed is not None:
                    return hooks.installed.around_call(invoke, *call), None
                return invoke(*call), None
            finally:
                with self._lock:
                    self._finished = True
                if self._interrupted:
                    time.sleep(0)  # releasing the GIL delivers an interrupt that is still pending
        except BaseException as error:
            self._finished = True
            return None, error

    def interrupt(self) -> bool:
        """Raise `TaskInterrupted` in the handler, unless that is done or the call has finished.

        Return False if the thread was in Yatta's own code, or moved. The caller should try again.
        """
        with self._lock:
            self._requested = True
            if not (self._finished or self._interrupted):
                frame = frames_by_thread().get(self.thread_id)
                if not (
                    in_handler(frame) and raise_in_thread(self.thread_id, frame, TaskInterrupted)
                ):
                    return False
                self._interrupted = True
        return True

    def deliver_interrupt(self) -> None:
        """On the handler's own thread: raise the interrupt that `interrupt` could not."""
        if self._requested and self.thread_id == threading.get_ident() and called_from_handler():
            with self._lock:
                is_due, self._interrupted = not (self._finished or self._interrupted), True
            if is_due:
                raise TaskInterrupted
