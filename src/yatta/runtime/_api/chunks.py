"""Packs the items of a map into chunks, and unpacks their outcomes. Both kinds of map use it."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal

from yatta._clock import monotonic
from yatta._errors import PayloadError
from yatta._wire import exceptions, values
from yatta._wire.by_value import WithAttachments
from yatta._wire.chunks import ChunkResult, Failed
from yatta._wire.pickling import Loader
from yatta._wire.shared_buffers import TooLargeError
from yatta._wire.values import SCALARS
from yatta.runtime._submit.call import AnyFuture

ChunkSize = int | Literal["auto"]

AUTO_CHUNK_S = 0.003
_MAX_AUTO_ITEMS = 4096
_MAX_AUTO_BYTES = 1 << 20
_MAX_GROWTH = 4  # from one chunk to the next, since a few quick items prove little


@dataclass(slots=True)
class PackedChunk:
    entries: list[object] = field(default_factory=list)
    # One for each entry that is `Failed`.
    refusals: deque[PayloadError] = field(default_factory=deque)
    size_bytes: int = 0  # of its strings and pickles
    packing_s: float = 0.0


class ChunkPacker:
    def __init__(self, chunksize: ChunkSize, max_payload_bytes: int) -> None:
        self.is_auto = chunksize == "auto"
        self.filling = PackedChunk()
        self._size = 1 if isinstance(chunksize, str) else chunksize
        self._max_payload_bytes = max_payload_bytes
        self._max_bytes = min(_MAX_AUTO_BYTES, max_payload_bytes // 4) if self.is_auto else 2**62

    @property
    def is_full(self) -> bool:
        return len(self.filling.entries) >= self._size or self.filling.size_bytes > self._max_bytes

    def fill(self, items: Iterator[Any]) -> bool:
        """Take a chunk's worth, if any is left. If the iterator raises, what it gave stays."""
        began = monotonic()
        self.add(islice(items, self._size))
        self.filling.packing_s = monotonic() - began
        return bool(self.filling.entries)

    def add(self, items: Iterable[Any]) -> None:
        chunk, entries = self.filling, self.filling.entries
        for item in items:
            if (kind := type(item)) in SCALARS and kind is not str:
                entries.append(item)
                continue
            entries.append(entry := item if kind is str else self._pack(item))
            chunk.size_bytes += len(entry)
            if chunk.size_bytes > self._max_bytes:
                break

    def take(self) -> PackedChunk:
        chunk, self.filling = self.filling, PackedChunk()
        return chunk

    def resize(self, chunk: PackedChunk, future: AnyFuture) -> None:
        """Learn from a chunk that has ended."""
        if not self.is_auto or future.cancelled():
            return
        count = len(chunk.entries)
        if future.exception() is not None:
            self._size = 1
        else:
            result: ChunkResult = future.result()
            seconds = max(result.seconds, chunk.packing_s, 1e-6)
            wanted = int(count * min(AUTO_CHUNK_S / seconds, self._max_bytes / result.size_bytes))
            most = min(max(self._size, _MAX_GROWTH * count), _MAX_AUTO_ITEMS)
            self._size = max(1, min(wanted, most))

    def _pack(self, item: object) -> bytes | WithAttachments | Failed:
        what = f"An item of the map ({type(item).__name__})"
        try:
            return values.pack_item(item, self._max_payload_bytes)
        except TooLargeError as error:
            self.filling.refusals.append(values.too_large(what, error, self._max_payload_bytes))
        except Exception as error:
            self.filling.refusals.append(values.cannot_cross(what, "pickled", error))
        return Failed()


def open_chunk(chunk: PackedChunk, future: AnyFuture) -> tuple[list[Any], bool]:
    """An entry for each item of a chunk that has ended, and whether all are results as they are."""
    if (error := future.exception()) is None:
        result: ChunkResult = future.result()
        if not chunk.refusals:
            return result.entries, result.is_plain
        entries = result.entries
    else:
        entries = [each if type(each) is Failed else error for each in chunk.entries]
    is_refused = (type(each) is Failed and each.error is None for each in entries)
    pairs = zip(entries, is_refused, strict=True)
    return [chunk.refusals.popleft() if refused else each for each, refused in pairs], False


def load_entry(entry: object, load: Loader) -> tuple[Any, bool]:
    """An item's outcome, and whether it is a failure."""
    if isinstance(entry, Failed):
        return exceptions.unpack(entry.error or b"", load), True
    if isinstance(entry, bytes):
        return values.unpack(entry, load), False
    return entry, isinstance(entry, BaseException)
