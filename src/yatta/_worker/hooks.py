"""Lets a framework's adapter run code before and after each task of this process."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


class TaskHooks(Protocol):
    """The hooks are Yatta's own code, so no interrupt is raised in them."""

    def around_call(self, function: Callable[..., T], /, *args: Any) -> T:
        """Call the part of a task that runs on this thread: a function, a chunk or a stream."""

    async def around_coroutine(self, coroutine: Coroutine[Any, Any, T], /) -> T:
        """Await the part of a task that runs on an event loop."""


installed: TaskHooks | None = None


def wrap_coroutine(coroutine: Coroutine[Any, Any, T]) -> Coroutine[Any, Any, T]:
    return coroutine if installed is None else installed.around_coroutine(coroutine)
