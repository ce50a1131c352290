"""One call, as its caller sees it: the options that go in, and the future that comes back."""

from __future__ import annotations

import asyncio
import concurrent.futures
import sys
from collections.abc import Callable
from time import monotonic
from types import FrameType
from typing import Any, NamedTuple, Protocol

from yatta._core.core import Core
from yatta._core.model import Task
from yatta._core.policy import FROM_CALL, Timing
from yatta._wire.values import Packed

Args = tuple[object, ...]
Kwargs = dict[str, object]
AnyFuture = asyncio.Future[Any] | concurrent.futures.Future[Any]
OnProgress = Callable[[Any, Any], object]


class ItemSink(Protocol):
    """The reader's end of a stream. The underscores keep these from the user who holds it."""

    def _put(self, packed: Packed) -> None: ...
    def _wake(self) -> None: ...


class JobAttempt(NamedTuple):
    job_id: str
    number: int
    max_company: int | None  # if it is suspected of a crash: the most calls in its worker
    on_release: Callable[[], None]  # a worker has let go of it


class Options(NamedTuple):
    """None means that the subsystem's policy applies."""

    timeout_ms: float | None = None
    retries: int | None = None
    slot: int | None = None  # any number: it is taken modulo the pool's size
    on_progress: OnProgress | None = None
    priority: int | None = None
    queue_timeout_ms: float | None = None
    stream: ItemSink | None = None
    timing: Timing = FROM_CALL
    is_chunk: bool = False
    is_counted: bool = False  # it has been found room already, as for the rest of a broadcast
    job: JobAttempt | None = None


DEFAULTS = Options()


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
