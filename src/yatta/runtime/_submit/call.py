"""One call, as its caller sees it: the options that go in, and the future that comes back."""

from __future__ import annotations

import asyncio
import concurrent.futures
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import Any, Protocol

from yatta._core.core import Core
from yatta._core.task import FROM_CALL, Task, Timing
from yatta._wire.values import Packed

Args = tuple[object, ...]
Kwargs = dict[str, object]
AnyFuture = asyncio.Future[Any] | concurrent.futures.Future[Any]
OnProgress = Callable[[Any, Any], object]


class ItemSink(Protocol):
    """The reader's end of a stream. The underscores keep these from the user who holds it."""

    def _put(self, packed: Packed) -> None: ...
    def _wake(self) -> None: ...


@dataclass(frozen=True, slots=True)
class Options:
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
    is_counted: bool = False  # it is part of a broadcast that has been found room already


DEFAULTS = Options()


class Call(asyncio.Future[Any]):
    """Tells the core of its cancellation itself, which is cheaper than a done callback on each."""

    __slots__ = ("core", "task")
    core: Core
    task: Task

    def cancel(self, msg: object = None) -> bool:
        if not super().cancel(msg):
            return False
        self.core.cancel(self.task, monotonic())
        return True


def discard(future: AnyFuture) -> None:
    """Stop a call whose outcome nobody will read, so that asyncio does not complain of that."""
    if not future.cancel() and not future.cancelled():
        future.exception()
