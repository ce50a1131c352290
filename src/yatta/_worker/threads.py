"""Runs a plain function on a thread, in such a way that it can be interrupted and nothing else."""

from __future__ import annotations

import ctypes
import sys
import threading
import time
from typing import Any

from yatta._errors import TaskInterrupted
from yatta._worker.calls import in_handler, invoke
from yatta._worker.mounts import Function


class ThreadCall:
    """An exception set on a thread lands a moment later, so `run` does not return until it has."""

    def __init__(self, function: Function, args: Any, kwargs: dict[str, Any]) -> None:
        self._call = function, args, kwargs
        self._lock = threading.Lock()
        self._thread_id = 0
        self._over = False
        self._thrown = False

    def run(self) -> tuple[Any, BaseException | None]:
        """The outcome is returned, because a future would choke on some exceptions."""
        self._thread_id = threading.get_ident()
        try:
            try:
                return invoke(*self._call), None
            finally:
                with self._lock:
                    self._over = True
                if self._thrown:
                    time.sleep(0)  # giving up the GIL delivers it, if it is still on its way
        except BaseException as error:
            self._over = True
            return None, error

    def interrupt(self) -> bool:
        """Says whether the matter is closed. If not, the thread was in Yatta's code: try again."""
        with self._lock:
            if not (self._over or self._thrown):
                if not in_handler(sys._current_frames().get(self._thread_id)):
                    return False
                self._thrown = True
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(self._thread_id), ctypes.py_object(TaskInterrupted)
                )
        return True
