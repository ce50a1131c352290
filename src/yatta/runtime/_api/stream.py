"""The reader's end of a generator that runs in a worker."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from yatta._wire.values import Packed, unpack
from yatta.runtime._api.reader import Reader, raise_to_reader
from yatta.runtime._api.stream_state import Credit, cannot_load, send_credit, stopping_time_s
from yatta.runtime._submit.call import Call, discard
from yatta.runtime._submit.loading import load

T = TypeVar("T", covariant=True)


class StreamReader(Reader[T]):
    """Opening it dispatches the call, and closing it stops the generator."""

    _call: Call
    _over = True  # whether there is nothing more to wait for

    def __init__(self, dispatch: Callable[[StreamReader[Any]], Call]) -> None:
        super().__init__()
        self._dispatch = dispatch
        self._items: deque[Packed] = deque()
        self._credit = Credit()

    def open(self) -> None:
        self._enter()
        try:
            self._call = self._dispatch(self)
        except BaseException:
            self._leave()
            raise
        self._over = False
        self._call.add_done_callback(self._on_settled)

    async def close(self) -> None:
        """Wait for the generator's `finally`, but no longer than it is allowed to take."""
        self._leave()
        task = self._call.task
        if task.worker is not None and self._waiter is None:
            with suppress(TimeoutError):
                async with asyncio.timeout(stopping_time_s(task)):
                    while task.worker is not None:
                        await self._wait()

    async def next(self) -> T:
        while not self._items:
            if self._entered and self._over:
                raise StopAsyncIteration
            if self._entered and self._call.done():
                self._over = True
                if (failure := self._call.exception()) is not None:
                    raise_to_reader(failure)
            else:
                await self._wait()
        packed = self._items.popleft()
        try:
            item: T = await load(partial(unpack, packed))
        except asyncio.CancelledError:
            if not self._left:
                self._items.appendleft(packed)  # a reader whose wait timed out may ask again
            raise
        except Exception as error:
            self._stop_work()
            raise cannot_load(self._call.task, error) from error
        if weight := self._credit.earn(packed):
            send_credit(self._call.task, weight)
        return item

    def _stop_work(self) -> None:
        self._items.clear()
        if not self._over:
            self._over = True
            discard(self._call)

    def _put(self, packed: Packed) -> None:
        self._items.append(packed)
        if self._waiter is not None:
            self._wake()

    def _on_settled(self, _: object) -> None:
        send_credit(self._call.task, 0)
        self._wake()
