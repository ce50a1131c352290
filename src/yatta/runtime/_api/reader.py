"""What `stream` and `map` have in common."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from contextvars import ContextVar
from typing import Self

# Whoever sets this, as the ASGI middleware does for a request, is told of each reader entered.
entered_readers: ContextVar[set[Reader] | None] = ContextVar("yatta.readers", default=None)


class Reader(ABC):
    """An async iterator that lives inside `async with`, and has one reader at a time."""

    _entered = False
    _left = False
    _owner: asyncio.Task[object] | None = None
    _listed_in: set[Reader] | None = None
    _waiter: asyncio.Future[None] | None = None

    def __aiter__(self) -> Self:
        return self

    def _enter(self) -> None:
        if self._entered:
            raise RuntimeError("This has been entered before. Call stream() or map() again.")
        self._entered, self._owner = True, asyncio.current_task()
        self._listed_in = entered_readers.get()
        if self._listed_in is not None:
            self._listed_in.add(self)

    def _leave(self) -> None:
        self._left, self._owner = True, None
        if self._listed_in is not None:
            self._listed_in.discard(self)
        self._stop_work()
        self._wake()

    def _leave_if_forsaken(self) -> None:
        """A framework drops a response's generator without closing it when the client goes.

        Its `async with` would then stay open until the garbage collector happened to find it.
        """
        owner = self._owner
        if owner and self._waiter is None and (owner.done() or owner is asyncio.current_task()):
            self._leave()

    @abstractmethod
    def _stop_work(self) -> None: ...

    async def _wait(self) -> None:
        if not self._entered:
            raise RuntimeError(
                "Enter it first, so that leaving can stop the work: `async with ... as items:`."
            )
        if self._waiter is not None:
            raise RuntimeError("Another task is already waiting for the next item.")
        self._waiter = asyncio.get_running_loop().create_future()
        try:
            await self._waiter
        finally:
            self._waiter = None

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)
