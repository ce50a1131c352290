"""Runs the items of one chunk of a map, in order, and keeps each one's outcome apart."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from functools import partial
from types import CoroutineType
from typing import Any

from yatta._clock import monotonic
from yatta._wire.chunks import ChunkResult, Failed
from yatta._wire.handlers import Function
from yatta._wire.specs import Target
from yatta._wire.values import SCALARS
from yatta._worker.calls import Codec, handler_boundary

_NUMBER_BYTES = 9  # in a pickle, at most, unless it is huge


def run_chunk(
    codec: Codec, target: Target, function: Function, args: Any, is_stopping: Callable[[], bool]
) -> ChunkResult | Coroutine[Any, Any, ChunkResult]:
    """Returns a coroutine, which finishes the chunk, if the function turns out to be async."""
    *leading, items = args
    function = partial(function, *leading) if leading else function
    chunk = Chunk(codec, target, function, items, is_stopping)
    return chunk.result() if (pending := chunk.advance()) is None else chunk.finish(pending)


class Chunk:
    def __init__(
        self,
        codec: Codec,
        target: Target,
        function: Function,
        items: list[Any],
        is_stopping: Callable[[], bool],
    ) -> None:
        self._codec = codec
        self._target = target
        self._function = function
        self._items = iter(items)
        self._is_stopping = is_stopping
        self._entries: list[object] = []
        self._is_plain = True
        self._began = monotonic()

    def advance(self) -> Coroutine[Any, Any, Any] | None:
        """Run items until the end, or until one returns a coroutine, which this then returns."""
        while True:
            try:
                return self._run_items()
            except BaseException as error:
                self._fail(error)

    async def finish(self, pending: Coroutine[Any, Any, Any] | None) -> ChunkResult:
        while pending is not None:
            try:
                self._add(await pending)
            except BaseException as error:
                self._fail(error)
            pending = self.advance()
        return self.result()

    def result(self) -> ChunkResult:
        entries = self._entries
        size_bytes = _NUMBER_BYTES * len(entries)
        if not self._is_plain or str in map(type, entries):
            size_bytes += sum(map(_length, entries))
        return ChunkResult(entries, self._is_plain, monotonic() - self._began, size_bytes)

    @handler_boundary
    def _run_items(self) -> Coroutine[Any, Any, Any] | None:
        function, entries = self._function, self._entries
        for item in self._items:
            if type(item) not in SCALARS:
                if type(item) is Failed:
                    self._is_plain = False
                    entries.append(item)
                    continue
                item = self._codec.load_item(self._target, item)  # noqa: PLW2901
            if type(result := function(item)) in SCALARS:
                entries.append(result)
            elif type(result) is CoroutineType:
                return result
            else:
                self._add(result)
        return None

    def _add(self, result: object) -> None:
        if type(result) not in SCALARS:
            self._is_plain = False
            result = bytes(self._codec.pack(result, "The result", self._target))
        self._entries.append(result)

    def _fail(self, error: BaseException) -> None:
        if self._is_stopping():  # the error is the interrupt, or what the handler made of it
            raise error
        self._is_plain = False
        self._entries.append(self._codec.failed(error))


def _length(entry: object) -> int:
    content = entry.error if isinstance(entry, Failed) else entry
    return len(content) if isinstance(content, str | bytes) else 0
