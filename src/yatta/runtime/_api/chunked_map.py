"""A map that sends its items in chunks, each of which is one task."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncIterable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from time import monotonic
from typing import Any, Literal, TypeVar

from yatta._errors import PayloadError
from yatta._wire import exceptions, values
from yatta._wire.chunks import ChunkResult, Failed
from yatta._wire.pickling import ImportNeeded, loads_without_importing
from yatta._wire.shared_buffers import TooLargeError
from yatta._wire.values import SCALARS
from yatta.runtime._api.map import MapReader
from yatta.runtime._submit.loading import load_after_importing

T = TypeVar("T", covariant=True)
ChunkSize = int | Literal["auto"]

_AUTO_CHUNK_S = 0.003
_MAX_AUTO_ITEMS = 4096
_MAX_AUTO_BYTES = 1 << 20
_MAX_GROWTH = 4  # from one chunk to the next, since a few quick items prove little


@dataclass(slots=True)
class PackedChunk:
    entries: list[object] = field(default_factory=list)
    refusals: deque[PayloadError] = field(
        default_factory=deque
    )  # for the entries that are `Failed`
    size_bytes: int = 0  # of its strings and pickles
    packing_s: float = 0.0


class ChunkedMapReader(MapReader[T]):
    def __init__(self, chunksize: ChunkSize, max_payload_bytes: int, *args: Any) -> None:
        super().__init__(*args)
        self._is_auto = chunksize == "auto"
        self._size = 1 if isinstance(chunksize, str) else chunksize
        self._max_payload_bytes = max_payload_bytes
        self._max_bytes = min(_MAX_AUTO_BYTES, max_payload_bytes // 4) if self._is_auto else 2**62
        self._filling = PackedChunk()
        self._sent: dict[asyncio.Future[Any], PackedChunk] = {}
        self._entries: deque[object] = deque()  # of the chunk that is being read
        self._refusals: deque[PayloadError] = deque()

    async def next(self) -> T:
        while not (self.ready or self._entries):
            self._open_chunk(await self._next_done())
        if self.ready:
            return self.ready.popleft()
        entry = self._entries[0]
        outcome, has_failed = await self._unpack(entry)
        if self._entries:  # unless it was left meanwhile
            self._entries.popleft()
        if has_failed and not self._return_exceptions:
            raise outcome
        return outcome  # type: ignore[no-any-return]

    def _stop_work(self) -> None:
        super()._stop_work()
        self._sent.clear()
        self._entries.clear()

    # Sending.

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
            began = monotonic()
            self._add(islice(rest, self._size))
            self._filling.packing_s = monotonic() - began
            if not self._filling.entries:
                return
            await self._send_rest()
            await asyncio.sleep(0)  # a window of chunks would stall the loop

    async def _fill_async(self, items: AsyncIterable[Any]) -> None:
        async for item in items:
            chunk = self._filling
            if self._is_auto and not chunk.entries:
                # If the iterable makes us wait, what it has given so far does not.
                asyncio.get_running_loop().call_soon(self._send_if_filling, chunk)
            self._add([item])
            if len(chunk.entries) >= self._size or chunk.size_bytes > self._max_bytes:
                await self._send_rest()
            elif self._full():
                await self._wait_for_room()

    def _add(self, items: Iterable[Any]) -> None:
        chunk, entries = self._filling, self._filling.entries
        for item in items:
            if (kind := type(item)) in SCALARS and kind is not str:
                entries.append(item)
                continue
            entries.append(entry := item if kind is str else self._pack(item))
            chunk.size_bytes += len(entry)
            if chunk.size_bytes > self._max_bytes:
                break

    def _pack(self, item: object) -> bytes | Failed:
        what = f"An item of the map ({type(item).__name__})"
        try:
            return bytes(values.pack(item, self._max_payload_bytes))
        except TooLargeError as error:
            self._filling.refusals.append(values.too_large(what, error, self._max_payload_bytes))
        except Exception as error:
            self._filling.refusals.append(values.cannot_cross(what, "pickled", error))
        return Failed()

    async def _send_rest(self) -> None:
        while self._filling.entries and not self._send():
            await self._room_in_queue()
        if self._full():
            await self._wait_for_room()

    def _send_if_filling(self, chunk: PackedChunk) -> None:
        if chunk is self._filling and not self._left:
            with suppress(Exception):  # the feeder will meet the same refusal, and report it
                if not self._send():
                    asyncio.get_running_loop().call_later(
                        _AUTO_CHUNK_S, self._send_if_filling, chunk
                    )

    def _send(self) -> bool:
        if (future := self._start(self._filling.entries)) is not None:
            self._sent[future], self._filling = self._filling, PackedChunk()
        return future is not None

    def _on_done(self, future: asyncio.Future[Any]) -> None:
        super()._on_done(future)
        chunk = self._sent.get(future)
        if self._is_auto and chunk and not future.cancelled():
            count = len(chunk.entries)
            if future.exception() is not None:
                self._size = 1
            else:
                seconds = max(future.result().seconds, chunk.packing_s, 1e-6)
                wanted = int(count * _AUTO_CHUNK_S / seconds)
                most = min(max(self._size, _MAX_GROWTH * count), _MAX_AUTO_ITEMS)
                self._size = max(1, min(wanted, most))

    # Reading.

    def _open_chunk(self, future: asyncio.Future[Any]) -> None:
        chunk = self._sent.pop(future)
        self._refusals = chunk.refusals
        if (error := future.exception()) is not None:
            self._entries += [each if type(each) is Failed else error for each in chunk.entries]
        else:
            result: ChunkResult = future.result()
            (self.ready if result.is_plain else self._entries).extend(result.entries)  # type: ignore[arg-type]

    async def _unpack(self, entry: object) -> tuple[Any, bool]:
        """An item's outcome, and whether it is a failure."""
        if isinstance(entry, Failed) and entry.error is None:
            return self._refusals.popleft(), True
        if isinstance(entry, Failed):
            unpack = partial(exceptions.unpack, entry.error or b"")
        elif isinstance(entry, bytes):
            unpack = partial(values.unpack, entry)
        else:
            return entry, isinstance(entry, BaseException)
        try:
            try:
                return unpack(loads_without_importing), isinstance(entry, Failed)
            except ImportNeeded as needed:
                return await load_after_importing(needed.args[0], unpack), isinstance(entry, Failed)
        except Exception as error:
            what = f"The result of {self._window.route}"
            return values.cannot_cross(what, "unpickled in the host", error), True
