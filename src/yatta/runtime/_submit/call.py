"""One call, as the host sees it."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from contextvars import Context
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING, Any

from yatta._core.core import Core
from yatta._core.task import Task
from yatta._wire.specs import Extras

if TYPE_CHECKING:
    from yatta.runtime._api.stream import Stream

OnProgress = Callable[[Any, Any], object]

_log = logging.getLogger("yatta")


@dataclass(frozen=True, slots=True)
class Options:
    timeout_ms: float | None = None
    retries: int | None = None
    slot: int | None = None  # any number: it is taken modulo the pool's size
    on_progress: OnProgress | None = None
    stream: Stream[Any] | None = None
    deadline_from_send: bool = False


DEFAULTS = Options()


class Call(asyncio.Future[Any]):
    """Hears of its cancellation at once, and without the cost of a done callback for each task."""

    __slots__ = ("core", "task")
    core: Core
    task: Task

    def cancel(self, msg: Any | None = None) -> bool:
        if not super().cancel(msg):
            return False
        self.core.cancel(self.task, monotonic())
        return True


@dataclass(slots=True)
class Observers:
    """Whoever wants more of a task than its result. Most tasks have none."""

    extras: Extras
    context: Context  # the caller's
    on_progress: OnProgress | None
    stream: Stream[Any] | None
    began_at: float | None = None

    def hear(self, listener: Callable[..., object], *events: object) -> None:
        self.context.run(tell, listener, *events)

    def on_release(self, began_at: float) -> None:
        """The worker is done with the task, or dead."""
        self.began_at = began_at
        if self.stream is not None:
            self.stream._wake()


def tell(listener: Callable[..., object], *events: object) -> None:
    """A user's callback must not cost other calls the replies that came with this news."""
    try:
        listener(*events)
    except (Exception, asyncio.CancelledError):
        _log.exception("%r failed on news from a worker.", listener)


def discard(future: asyncio.Future[Any]) -> None:
    """Stop a call whose outcome nobody will read, so that asyncio does not complain of that."""
    if not future.cancel() and not future.cancelled():
        future.exception()
