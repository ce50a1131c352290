"""Sends a generator's items to the host, no faster than its reader takes them."""

from __future__ import annotations

import asyncio
import inspect
import threading
from collections.abc import AsyncIterable, Callable, Iterable
from typing import Any

from yatta._wire import frames
from yatta._wire.specs import Request
from yatta._worker.calls import Codec, handler_name, invoke
from yatta._worker.channel import Channel

_END = object()


class StreamWriter:
    """Sends one stream's items, and pauses while the reader is a full window behind.

    The host sends CREDIT frames as the reader takes items. Only the generator's steps can be
    interrupted: no interrupt is raised in it while it is being closed.
    """

    def __init__(self, request: Request, channel: Channel, codec: Codec) -> None:
        self._task_id, self._target, *_ = request
        self._channel = channel
        self._codec = codec
        # These are kept as two counts, not as their difference, because different threads may
        # write them.
        self._sent_bytes = 0
        self._taken_bytes = 0
        self._reader_left = False
        self._credit: threading.Event | asyncio.Event = threading.Event()
        self.closing = False  # an async generator is being closed, and must not be cancelled

    @property
    def blocked(self) -> bool:
        """Whether the window is full, so that the next item must wait for credit."""
        return (
            self._sent_bytes - self._taken_bytes >= frames.STREAM_WINDOW_BYTES
            and not self._reader_left
        )

    def on_credit(self, body: bytes) -> None:
        """Apply the body of a CREDIT frame. An empty one means that the reader has left."""
        self._taken_bytes += int.from_bytes(body)
        self._reader_left |= not body
        self._credit.set()

    def wait_for_credit(self) -> None:
        """Block this thread while the window is full. Another must call `on_credit`."""
        while self.blocked:
            self._credit.wait()
            self._credit.clear()

    def write_items(
        self,
        items: Any,
        after_item: Callable[[], None],
        on_closing: Callable[[], None] = lambda: None,
    ) -> None:
        """Send the items of a plain iterable, until it ends or the reader leaves.

        `after_item` is called after each item, and must not return while the window is full.
        `on_closing` is called just before the generator is closed.
        """
        if not isinstance(items, Iterable):
            if inspect.iscoroutine(items):
                items.close()
            raise TypeError(
                f"{handler_name(self._target)} cannot be streamed: it gave {type(items).__name__}, "
                "which is not a generator. Use run() for a function that returns one result."
            )
        iterator = iter(items)
        try:
            while (
                not self._reader_left and (item := invoke(next, (iterator, _END), {})) is not _END
            ):
                self._send(item)
                after_item()
        finally:
            on_closing()
            if inspect.isgenerator(iterator):
                iterator.close()

    async def write_items_async(self, items: AsyncIterable[Any]) -> None:
        """Send the items of an async iterable, until it ends or the reader leaves."""
        self._credit = credit = asyncio.Event()
        iterator = aiter(items)
        try:
            while not self._reader_left and (item := await anext(iterator, _END)) is not _END:
                self._send(item)
                while self.blocked:
                    credit.clear()
                    await credit.wait()
        finally:
            self.closing = True
            if inspect.isasyncgen(iterator):
                await iterator.aclose()

    def _send(self, item: Any) -> None:
        packed = self._codec.pack(item, "An item", self._target)
        self._sent_bytes += max(len(packed), frames.MIN_ITEM_BYTES)
        self._channel.send(frames.ITEM, packed, self._task_id)
