"""A map that sends its items in chunks, each of which is one task."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncIterable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from yatta._wire import values
from yatta._wire.pickling import ImportNeeded, loads_without_importing
from yatta.runtime._api.chunks import AUTO_CHUNK_S, ChunkPacker, PackedChunk, load_entry, open_chunk
from yatta.runtime._api.map import MapReader
from yatta.runtime._api.reader import raise_to_reader
from yatta.runtime._submit.loading import load_after_importing

T = TypeVar("T", covariant=True)


class ChunkedMapReader(MapReader[T]):
    def __init__(self, packer: ChunkPacker, *args: Any) -> None:
        super().__init__(*args)
        self._packer = packer
        self._sent: dict[asyncio.Future[Any], PackedChunk] = {}
        self._reading: PackedChunk | None = None
        self._entries: deque[Any] = deque()  # of the chunk that is being read

    async def next(self) -> T:
        while not (self.ready or self._entries):
            future = await self._next_done()
            self._reading = self._sent.pop(future)  # it keeps alive the classes of its items
            entries, is_plain = open_chunk(self._reading, future)
            (self.ready if is_plain else self._entries).extend(entries)
        if self.ready:
            return self.ready.popleft()
        outcome, has_failed = await self._load(self._entries[0])
        if self._entries:  # unless it was left meanwhile
            self._entries.popleft()
        if has_failed and not self._return_exceptions:
            raise_to_reader(outcome)
        return outcome  # type: ignore[no-any-return]

    def _stop_work(self) -> None:
        super()._stop_work()
        self._sent.clear()
        self._entries.clear()
        self._reading = None

    async def _start_all(self) -> None:
        try:
            if isinstance(self._items, AsyncIterable):
                await self._fill_async(self._items)
            else:
                await self._fill(self._items)
        except Exception:
            await self._send_rest()  # the results before an error of the iterable come first
            raise
        await self._send_rest()

    async def _fill(self, items: Iterable[Any]) -> None:
        rest = iter(items)
        while True:
            self._packer.fill(rest)
            if not self._packer.filling.entries:
                return
            await self._send_rest()
            await asyncio.sleep(0)  # a window of chunks would stall the loop

    async def _fill_async(self, items: AsyncIterable[Any]) -> None:
        packer = self._packer
        async for item in items:
            if packer.is_auto and not packer.filling.entries:
                # If the iterable makes us wait, what it has given so far does not.
                asyncio.get_running_loop().call_soon(self._send_if_filling, packer.filling)
            packer.add([item])
            if packer.is_full:
                await self._send_rest()
            elif self._full():
                await self._wait_for_room()

    async def _send_rest(self) -> None:
        while self._packer.filling.entries and not self._send():
            await self._room_in_queue()
        if self._full():
            await self._wait_for_room()

    def _send_if_filling(self, chunk: PackedChunk) -> None:
        if chunk is self._packer.filling and not self._left:
            with suppress(Exception):  # the feeder will meet the same refusal, and report it
                if not self._send():
                    loop = asyncio.get_running_loop()
                    loop.call_later(AUTO_CHUNK_S, self._send_if_filling, chunk)

    def _send(self) -> bool:
        if (future := self._start(self._packer.filling.entries)) is not None:
            self._sent[future] = self._packer.take()
        return future is not None

    def _on_done(self, future: asyncio.Future[Any]) -> None:
        super()._on_done(future)
        if chunk := self._sent.get(future):
            self._packer.resize(chunk, future)

    async def _load(self, entry: object) -> tuple[Any, bool]:
        try:
            try:
                return load_entry(entry, loads_without_importing)
            except ImportNeeded as needed:
                return await load_after_importing(needed.args[0], partial(load_entry, entry))
        except Exception as error:
            what = f"The result of {self._window.route}"
            return values.cannot_cross(what, "unpickled in the host", error), True
