"""Applies a function to the items of an iterable, which runs on the thread that reads."""

from __future__ import annotations

import pickle
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from time import monotonic
from typing import Any

from yatta._core.admission import Window
from yatta._wire import values
from yatta.runtime._api.chunks import ChunkPacker, PackedChunk, load_entry, open_chunk
from yatta.runtime._api.map import ITEM_REFUSALS
from yatta.runtime._blocking.reader import Mailbox
from yatta.runtime._submit.blocking_call import BlockingCall

_FEED_S = 0.002  # how long a slow iterable may keep a finished result from its reader


class BlockingMap:
    """With a `packer`, each call is a chunk. `dispatch` is told whether to wait for the task."""

    def __init__(
        self,
        dispatch: Callable[[Any, bool], BlockingCall],
        items: Iterable[Any],
        packer: ChunkPacker | None,
        ordered: bool,
        return_exceptions: bool,
    ) -> None:
        if not isinstance(items, Iterable):
            raise TypeError(f"map() needs an iterable of items, not {type(items).__name__}")
        self._dispatch = dispatch
        self._iterable = items
        self._packer = packer
        self._ordered = ordered
        self._return_exceptions = return_exceptions
        self._window = Window()
        self._is_feeding = False
        self._failure: Exception | None = None  # of the iterable; raised after the last result
        self._running: dict[Future[Any], None] = {}  # an ordered set
        self._ended = Mailbox[Future[Any]]()
        # In the order in which they will be read. If unordered, a call joins when it is done.
        self._unread: deque[Future[Any]] = deque()
        self._chunks: dict[Future[Any], PackedChunk] = {}
        self._reading: PackedChunk | None = None
        self._results: deque[Any] = deque()  # of the chunk that is being read, if all are plain
        self._entries: deque[Any] = deque()  # if they are not

    def open(self) -> None:
        self._items, self._is_feeding = iter(self._iterable), True
        self._feed()

    def next(self) -> Any:
        while not self._results:
            if self._entries:
                return self._load(self._entries.popleft())
            future = self._next_done()
            if self._packer is None:
                error = future.exception() if self._return_exceptions else None
                return future.result() if error is None else error
            self._reading = self._chunks.pop(future)  # it keeps alive the classes of its items
            entries, is_plain = open_chunk(self._reading, future)
            (self._results if is_plain else self._entries).extend(entries)
        return self._results.popleft()

    def stop(self) -> None:
        self._is_feeding, self._failure = False, None
        # Newest first, so that stopping one does not let a later one begin.
        for future in reversed(self._running.copy()):
            future.cancel()
        for each in (self._running, self._unread, self._chunks, self._results, self._entries):
            each.clear()
        self._reading = None

    def wait_until_stopped(self) -> None:
        pass

    def _next_done(self) -> Future[Any]:
        while True:
            while self._ended.items:
                self._note_end(self._ended.items.popleft())
            self._feed()
            if self._has_result():
                return self._unread.popleft()
            if self._running:
                self._note_end(self._ended.get())
            elif not self._is_feeding:
                failure, self._failure = self._failure, None
                raise failure or StopIteration

    def _has_result(self) -> bool:
        return bool(self._unread) and self._unread[0] not in self._running

    def _note_end(self, future: Future[Any]) -> None:
        if future not in self._running:
            return
        del self._running[future]
        self._window.finished += 1
        if self._packer is not None:
            self._packer.resize(self._chunks[future], future)
        if not self._ordered:
            self._unread.append(future)

    def _feed(self) -> None:
        if not self._is_feeding:
            return
        self._window.resize()
        pause_at = monotonic() + _FEED_S
        while self._is_feeding and not self._window.is_full(len(self._running), len(self._unread)):
            try:
                self._start_next()
            except Exception as error:
                self._is_feeding, self._failure = False, error
            if (self._ended.items or self._has_result()) and monotonic() > pause_at:
                return

    def _start_next(self) -> None:
        if (packer := self._packer) is None:
            for item in self._items:
                self._start(item)
                return
            self._is_feeding = False
            return
        try:
            packer.fill(self._items)
        finally:  # the results before an error of the iterable come first
            if (chunk := packer.take()).entries:
                self._chunks[self._start(chunk.entries)] = chunk
        self._is_feeding = bool(chunk.entries)

    def _start(self, item: object) -> Future[Any]:
        future: Future[Any]
        try:
            future = call = self._dispatch(item, self._window.route is None)
        except ITEM_REFUSALS as error:
            future = Future()
            future.set_exception(error)
            self._ended.put(future)
        else:
            call.watch(self._ended.put)
            if self._window.route is None and call.task is not None:
                self._window.route = call.task.route
                self._window.resize()
        self._running[future] = None
        if self._ordered:
            self._unread.append(future)
        return future

    def _load(self, entry: object) -> Any:
        try:
            outcome, has_failed = load_entry(entry, pickle.loads)
        except Exception as error:
            what = f"The result of {self._window.route}"
            outcome, has_failed = values.cannot_cross(what, "unpickled in the host", error), True
        if has_failed and not self._return_exceptions:
            raise outcome
        return outcome
