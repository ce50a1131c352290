"""What an async map and a blocking one both keep track of. Nothing here waits."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from yatta._core.admission import Window
from yatta._core.model import Route
from yatta._errors import MountError, PayloadError, WorkPausedError
from yatta._wire import values
from yatta._wire.pickling import Loader
from yatta.runtime._api.chunks import ChunkPacker, PackedChunk, load_entry, open_chunk
from yatta.runtime._submit.call import AnyFuture, discard

# These refuse one item. Any other refusal would be the same for every item, and ends the map.
ITEM_REFUSALS = (PayloadError, MountError, WorkPausedError)


class MapState:
    """Follows each call from when it is made until its outcomes are read.

    With a `packer`, each call is a chunk of items.
    """

    def __init__(self, packer: ChunkPacker | None, ordered: bool, return_exceptions: bool) -> None:
        self.packer = packer
        self.window = Window()
        self.running: dict[AnyFuture, None] = {}  # an ordered set
        # The outcomes of the call that is being read: as results, or else yet to be loaded.
        self.ready: deque[Any] = deque()
        self.entries: deque[Any] = deque()
        self.failure: Exception | None = None  # of the iterable; raised after the last result
        self._ordered = ordered
        self._return_exceptions = return_exceptions
        # In the order in which they will be read. If unordered, a call joins when it is done.
        self._unread: deque[AnyFuture] = deque()
        self._chunks: dict[AnyFuture, PackedChunk] = {}
        self._reading: PackedChunk | None = None  # it keeps alive the classes of its items

    def add(self, future: AnyFuture, route: Route | None) -> None:
        """A call has been made: of one item, or of the chunk that the packer was filling."""
        self.running[future] = None
        if self._ordered:
            self._unread.append(future)
        if self.packer is not None:
            self._chunks[future] = self.packer.take()
        if self.window.route is None and route is not None:
            self.window.route = route
            self.window.resize()

    def note_end(self, future: AnyFuture) -> None:
        if future in self.running:
            del self.running[future]
            self.window.finished += 1
            if not self._ordered:
                self._unread.append(future)
            if self.packer is not None:
                self.packer.resize(self._chunks[future], future)

    def is_full(self) -> bool:
        return self.window.is_full(len(self.running), len(self._unread))

    def has_ended_call(self) -> bool:
        return bool(self._unread) and self._unread[0] not in self.running

    def open_ended_calls(self) -> None:
        """Move the next outcomes to `ready` or `entries`, which must both be empty."""
        future = self._unread.popleft()
        if self.packer is not None:
            self._reading = self._chunks.pop(future)
            entries, is_plain = open_chunk(self._reading, future)
            (self.ready if is_plain else self.entries).extend(entries)
        elif (error := future.exception()) is not None:
            self.entries.append(error)
        else:
            self.ready.append(future.result())
            for _ in range(self.window.size // 4):
                if not self.has_ended_call() or self._unread[0].exception() is not None:
                    break
                self.ready.append(self._unread.popleft().result())

    def entry_loader(self) -> Callable[[Loader], tuple[Any, bool]]:
        """What gives the first entry's outcome, and whether that is a failure."""
        return partial(load_entry, self.entries[0])

    def cannot_load(self, error: Exception) -> tuple[Any, bool]:
        what = f"The result of {self.window.route}"
        return values.cannot_cross(what, "unpickled in the host", error), True

    def take_entry(self, outcome: Any, has_failed: bool) -> Any:
        if self.entries:  # unless the map was left while it was being loaded
            self.entries.popleft()
        if has_failed and not self._return_exceptions:
            raise outcome
        return outcome

    def take_failure_or(self, end: Exception) -> Exception:
        failure, self.failure = self.failure, None
        return end if failure is None else failure

    def stop(self) -> None:
        futures = *self._unread, *self.running.copy()
        for each in (self.running, self._unread, self._chunks, self.ready, self.entries):
            each.clear()
        self._reading = self.failure = None
        # Newest first, so that stopping one does not let a later one begin.
        for future in reversed(futures):
            discard(future)
