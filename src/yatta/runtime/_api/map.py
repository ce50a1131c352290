"""Applies a function to the items of an iterable, of any length."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable
from typing import Any, TypeVar

from yatta._core.admission import Window
from yatta._errors import MountError, PayloadError, QueueFullError, WorkPausedError
from yatta.runtime._api.reader import Reader, raise_to_reader
from yatta.runtime._submit.call import Call, discard

T = TypeVar("T", covariant=True)

# These refuse one item. Any other refusal would be the same for every item, and ends the map.
ITEM_REFUSALS = (PayloadError, MountError, WorkPausedError)


class MapReader(Reader[T]):
    """Opening it begins the work, and closing it cancels what is left."""

    _feeder: asyncio.Task[None]

    def __init__(
        self,
        dispatch: Callable[[Any], Call],
        room_in_queue: Callable[[], Awaitable[None]],
        items: Iterable[Any] | AsyncIterable[Any],
        ordered: bool,
        return_exceptions: bool,
    ) -> None:
        if not isinstance(items, Iterable | AsyncIterable):
            raise TypeError(f"map() needs an iterable of items, not {type(items).__name__}")
        super().__init__()
        self._dispatch = dispatch
        self._room_in_queue = room_in_queue
        self._items = items
        self._ordered = ordered
        self._return_exceptions = return_exceptions
        self._running: set[asyncio.Future[Any]] = set()
        # In the order in which they will be read. If unordered, a call joins when it is done.
        self._unread: deque[asyncio.Future[Any]] = deque()
        self._window = Window()
        self._room = asyncio.Event()
        self._failure: Exception | None = None  # of the iterable; raised after the last result

    def open(self) -> None:
        self._enter()
        self._feeder = asyncio.create_task(self._feed())
        self._feeder.add_done_callback(lambda _: self._wake())

    async def close(self) -> None:
        self._leave()
        await asyncio.wait([self._feeder])

    def _stop_work(self) -> None:
        self._feeder.cancel()
        for future in (*self._running, *self._unread):
            future.remove_done_callback(self._on_done)
            discard(future)
        self._running.clear()
        self._unread.clear()
        self._failure = None

    async def next(self) -> T:
        future = await self._next_done()
        if (error := future.exception()) is not None and not self._return_exceptions:
            raise_to_reader(error)
        result: Any = future.result() if error is None else error
        return result  # type: ignore[no-any-return]

    async def _next_done(self) -> asyncio.Future[Any]:
        unread = self._unread
        while not (unread and unread[0].done()):
            if self._entered and self._feeder.done() and not self._running:
                failure, self._failure = self._failure, None
                raise StopAsyncIteration if failure is None else failure
            await self._wait()
        self._room.set()
        return unread.popleft()

    async def _feed(self) -> None:
        try:
            await self._start_all()
        except Exception as error:
            self._failure = None if self._left else error
        except asyncio.CancelledError:
            if not self._left:
                self._failure = RuntimeError("The iterable of map() was cancelled before its end.")
            raise

    async def _start_all(self) -> None:
        if isinstance(self._items, AsyncIterable):
            async for item in self._items:
                await self._start_in_turn(item)
        else:
            for item in self._items:
                await self._start_in_turn(item)

    async def _start_in_turn(self, item: object) -> None:
        while self._start(item) is None:
            await self._room_in_queue()
        if self._full():
            await self._wait_for_room()

    def _start(self, item: object) -> asyncio.Future[Any] | None:
        """Make the item's call. None means that a queue is full."""
        if self._left:  # the iterable swallowed the cancellation, as `wait_for` can
            raise asyncio.CancelledError
        future: asyncio.Future[Any]
        try:
            future = call = self._dispatch(item)
            if self._window.route is None:
                self._window.route = call.task.route
                self._window.resize()
        except QueueFullError:
            return None
        except ITEM_REFUSALS as error:
            future = asyncio.Future()
            future.set_exception(error)
        future.add_done_callback(self._on_done)
        self._running.add(future)
        if self._ordered:
            self._unread.append(future)
        return future

    def _full(self) -> bool:
        return self._window.is_full(len(self._running), len(self._unread))

    async def _wait_for_room(self) -> None:
        while self._full():
            self._room.clear()
            await self._room.wait()
            self._window.resize()

    def _on_done(self, future: asyncio.Future[Any]) -> None:
        if future in self._running:
            self._running.remove(future)
            self._window.finished += 1
            if not self._ordered:
                self._unread.append(future)
            self._room.set()
            self._wake()
