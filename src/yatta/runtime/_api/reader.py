"""What `stream` and `map` have in common."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from contextlib import suppress
from contextvars import ContextVar
from typing import Generic, Never, Self, TypeVar

T = TypeVar("T", covariant=True)

_current_scope: ContextVar[set[Reader[object]] | None] = ContextVar("yatta.readers", default=None)


class ReaderScope:
    """A `with` block, such as one HTTP request, at whose end abandoned streams and maps are closed.

    When a client leaves, a framework drops the response's generator without closing it. An
    `async with` inside would keep its worker until the garbage collector happened to find it.
    """

    __slots__ = ("_readers", "_token")

    def __enter__(self) -> None:
        self._readers: set[Reader[object]] = set()
        self._token = _current_scope.set(self._readers)

    def __exit__(self, *_: object) -> None:
        _current_scope.reset(self._token)
        while self._readers:
            self._readers.pop()._leave_if_abandoned()


class Reading(Generic[T]):
    """What `stream` and `map` return: an async iterator that lives inside `async with`.

    The runtime refers to the `Reader` and never to this. So a program that drops it without leaving
    it frees it, and that stops the work.
    """

    __slots__ = ("__weakref__", "_loop", "_reader", "_ready")

    def __init__(self, reader: Reader[T]) -> None:
        self._reader = reader
        self._ready = reader.ready
        self._loop: asyncio.AbstractEventLoop | None = None  # set only while it is entered

    async def __aenter__(self) -> Self:
        self._reader.open()
        self._loop = asyncio.get_running_loop()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._loop = None
        await self._reader.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        return self._ready.popleft() if self._ready else await self._reader.next()

    def __del__(self) -> None:
        # The collector can run on any thread, and in the middle of the runtime's own code.
        if self._loop is not None:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._reader._leave)


class Reader(ABC, Generic[T]):
    """The state of one stream or map, which one task at a time may read."""

    _entered = False
    _left = False
    _owner: asyncio.Task[object] | None = None  # the task that entered it
    _scope: set[Reader[object]] | None = None
    _waiter: asyncio.Future[None] | None = None

    def __init__(self) -> None:
        self.ready: deque[T] = deque()  # what comes next, and can be read with no further ado

    @abstractmethod
    def open(self) -> None: ...

    @abstractmethod
    async def next(self) -> T: ...

    @abstractmethod
    async def close(self) -> None: ...

    def _enter(self) -> None:
        if self._entered:
            raise RuntimeError("This has been entered before. Call stream() or map() again.")
        self._entered, self._owner = True, asyncio.current_task()
        self._scope = _current_scope.get()
        if self._scope is not None:
            self._scope.add(self)

    def _leave(self) -> None:
        self._left, self._owner = True, None
        if self._scope is not None:
            self._scope.discard(self)
        self.ready.clear()
        self._stop_work()
        self._wake()

    def _leave_if_abandoned(self) -> None:
        """Leave, unless another task entered this and is still alive, or is waiting for an item."""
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


def raise_to_reader(error: BaseException) -> Never:
    """Raise a handler's exception, in a form that `async for` will not take for the end."""
    if isinstance(error, StopAsyncIteration):
        raise RuntimeError("The handler raised StopAsyncIteration.") from error
    try:
        raise error
    finally:
        del error  # or its traceback would refer to it, and make a cycle
