"""The future of one call of a `map`."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from yatta._clock import monotonic
from yatta._core.core import Core
from yatta._core.model import Task

_Callback = tuple[asyncio.AbstractEventLoop, Callable[[Any], object]]


class ItemCall:
    """Nothing awaits it, so it tells its map at once, and costs the loop no callback.

    `on_end` runs inside the core, and so must not call it.
    """

    core: Core
    task: Task

    def __init__(self, on_end: Callable[[ItemCall], object]) -> None:
        self._on_end: Callable[[ItemCall], object] | None = on_end  # until it is done
        self._result: object = None
        self._error: BaseException | None = None
        self._is_cancelled = False
        self._callbacks: tuple[_Callback, ...] = ()

    def done(self) -> bool:
        return self._on_end is None

    def cancelled(self) -> bool:
        return self._is_cancelled

    def result(self) -> Any:
        return self._result

    def exception(self) -> BaseException | None:
        return self._error

    def may_begin(self) -> bool:
        return True

    def add_done_callback(self, callback: Callable[[Any], object]) -> None:
        """Only before it is done."""
        self._callbacks += ((asyncio.get_running_loop(), callback),)

    def set_result(self, result: object) -> None:
        self._result = result
        self._end()

    def set_exception(self, error: BaseException) -> None:
        self._error = error
        self._end()

    def cancel(self) -> bool:
        if self.done():
            return False
        self._is_cancelled = True
        self._end()
        self.core.cancel(self.task, monotonic())
        return True

    def _end(self) -> None:
        on_end, self._on_end = self._on_end, None
        for loop, callback in self._callbacks:
            loop.call_soon(callback, self)
        if on_end is not None:
            on_end(self)
