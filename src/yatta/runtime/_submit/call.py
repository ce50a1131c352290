"""The future of an awaited call."""

from __future__ import annotations

import asyncio
import concurrent.futures
import sys
from types import FrameType
from typing import Any

from yatta._clock import monotonic
from yatta._core.core import Core
from yatta._core.model import Task
from yatta.runtime._submit.item_call import ItemCall

Args = tuple[object, ...]
Kwargs = dict[str, object]
AnyFuture = asyncio.Future[Any] | concurrent.futures.Future[Any] | ItemCall


class Call(asyncio.Future[Any]):
    """Tells the core of its cancellation itself, which is cheaper than a done callback on each."""

    __slots__ = ("core", "task")
    core: Core
    task: Task

    def cancel(self, msg: object = None) -> bool:
        if _is_ctrl_c(sys._getframe()):
            self.get_loop().call_soon(self.cancel, msg)
            return False  # so the asyncio task cancels itself as it wakes
        if not super().cancel(msg):
            return False
        self.core.cancel(self.task, monotonic())
        return True

    def may_begin(self) -> bool:
        return True


def _is_ctrl_c(frame: FrameType) -> bool:
    """`asyncio.run` cancels from its signal handler, which may have interrupted the core."""
    while frame.f_code.co_name == "cancel" and frame.f_back is not None:
        frame = frame.f_back
    return frame.f_code.co_name == "_on_sigint"


def discard(future: AnyFuture) -> None:
    """Stop a call whose outcome nobody will read, so that asyncio does not complain of that."""
    if not future.cancel() and not future.cancelled():
        future.exception()
