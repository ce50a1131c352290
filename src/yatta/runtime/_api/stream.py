"""The reader's end of a generator that runs in a worker."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from yatta._wire import values
from yatta._wire.frames import MIN_ITEM_BYTES, STREAM_WINDOW_BYTES
from yatta._wire.pickling import ImportNeeded, loads_without_importing
from yatta._wire.values import Packed, unpack
from yatta.runtime._api.reader import Reader, raise_to_reader
from yatta.runtime._submit.call import Call, discard
from yatta.runtime._submit.loading import load_after_importing

T = TypeVar("T", covariant=True)

KILL_S = 1.0  # how long after the grace it may take to kill a worker and see it exit


class StreamReader(Reader[T]):
    """Opening it dispatches the call, and closing it stops the generator."""

    _call: Call
    _over = True  # whether there is nothing more to wait for

    def __init__(self, dispatch: Callable[[StreamReader[Any]], Call]) -> None:
        super().__init__()
        self._dispatch = dispatch
        self._items: deque[Packed] = deque()
        self._taken = 0  # the weight of items that the worker does not yet know were read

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
                grace_s = task.route.subsystem.policy.kill_grace_ms / 1000
                async with asyncio.timeout(grace_s + KILL_S):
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
            try:
                item: T = unpack(packed, loads_without_importing)
            except ImportNeeded as needed:
                item = await self._load_after_importing(packed, *needed.args)
        except Exception as error:
            self._stop_work()
            what = f"An item of {self._call.task.route}"
            raise values.cannot_cross(what, "unpickled in the host", error) from error
        self._taken += max(len(packed or b""), MIN_ITEM_BYTES)
        if self._taken * 2 >= STREAM_WINDOW_BYTES:
            self._credit(self._taken)
            self._taken = 0
        return item

    async def _load_after_importing(self, packed: Packed, module: str) -> Any:
        try:
            return await load_after_importing(module, partial(unpack, packed))
        except asyncio.CancelledError:
            if not self._left:
                self._items.appendleft(packed)  # a reader whose wait timed out may ask again
            raise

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
        # Say that the reader has left. An interrupt cannot reach a generator that is suspended at
        # a `yield`, waiting for credit.
        self._credit(0)
        self._wake()

    def _credit(self, weight: int) -> None:
        task = self._call.task
        if task.worker is not None:
            task.worker.link.credit(task, weight)
