"""The reader's end of a generator that runs in a worker."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from yatta._core.model import Task
from yatta._wire.values import Packed, unpack
from yatta.runtime._api.reader import Reader, raise_to_reader
from yatta.runtime._api.stream_state import Credit, cannot_load, send_credit, stopping_time_s
from yatta.runtime._submit.call import Call, discard
from yatta.runtime._submit.loading import load

T = TypeVar("T", covariant=True)


class StreamReader(Reader[T]):
    """Opening it dispatches the call, and closing it stops the generator."""

    _task: Task
    _call: Call | None = None  # while there is more to wait for

    def __init__(self, dispatch: Callable[[StreamReader[Any]], Call]) -> None:
        super().__init__()
        self._dispatch = dispatch
        self._items: deque[Packed] = deque()
        self._credit = Credit()

    def open(self) -> None:
        self._enter()
        try:
            self._call = call = self._dispatch(self)
        except BaseException:
            self._leave()
            raise
        self._task = call.task
        call.add_done_callback(self._on_settled)

    async def close(self) -> None:
        """Wait for the generator's `finally`, but no longer than it is allowed to take."""
        self._leave()
        task = self._task
        if task.worker is not None and self._waiter is None:
            with suppress(TimeoutError):
                async with asyncio.timeout(stopping_time_s(task)):
                    while task.worker is not None:
                        await self._wait()

    async def next(self) -> T:
        while not self._items:
            if self._entered and self._call is None:
                raise StopAsyncIteration
            if self._call is None or not self._call.done():
                await self._wait()
            elif self._call.exception() is None:
                self._call = None
            else:
                raise_to_reader(self._take_error())
        packed = self._items.popleft()
        try:
            item: T = await load(partial(unpack, packed))
        except asyncio.CancelledError:
            if not self._left:
                self._items.appendleft(packed)  # a reader whose wait timed out may ask again
            raise
        except Exception as error:
            self._stop_work()
            raise cannot_load(self._task, error) from error
        if weight := self._credit.earn(packed):
            send_credit(self._task, weight)
        return item

    def _stop_work(self) -> None:
        self._items.clear()
        call, self._call = self._call, None
        if call is not None:
            discard(call)

    def _take_error(self) -> Any:
        """Its traceback will refer to this reader, which must not refer back."""
        call, self._call = self._call, None
        return call and call.exception()

    def _put(self, packed: Packed) -> None:
        self._items.append(packed)
        if self._waiter is not None:
            self._wake()

    def _on_settled(self, _: object) -> None:
        send_credit(self._task, 0)
        self._wake()
