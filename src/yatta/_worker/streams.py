"""Sends a generator's items to the host, no faster than its reader takes them."""

from __future__ import annotations

import asyncio
import inspect
import threading
from collections.abc import AsyncIterable, Callable, Iterable
from typing import Any

from yatta._wire import frames
from yatta._wire.specs import Request
from yatta._worker.calls import Codec, invoke
from yatta._worker.channel import Channel

_END = object()


class StreamWriter:
    """Only the generator's steps can be interrupted: nothing is raised in it as it is closed."""

    def __init__(self, request: Request, channel: Channel, codec: Codec) -> None:
        self._task_id, self._target, *_ = request
        self._channel = channel
        self._codec = codec
        # Two counts, and not their difference, because different threads may write them.
        self._sent = 0
        self._taken = 0
        self._left = False
        self._credit: threading.Event | asyncio.Event = threading.Event()
        self.closing = False

    @property
    def blocked(self) -> bool:
        return self._sent - self._taken >= frames.STREAM_WINDOW_BYTES and not self._left

    def on_credit(self, body: bytes) -> None:
        self._taken += int.from_bytes(body)
        self._left |= not body
        self._credit.set()

    def wait_for_credit(self) -> None:
        """For a thread, while another one reads the orders."""
        while self.blocked:
            self._credit.wait()
            self._credit.clear()

    def write_items(
        self, items: Any, listen: Callable[[], None], on_closing: Callable[[], None] = lambda: None
    ) -> None:
        if not isinstance(items, Iterable):
            if inspect.iscoroutine(items):
                items.close()
            raise TypeError(
                f"{self._target[1]} cannot be streamed: it gave {type(items).__name__}, "
                "which is not a generator. Use run() for a function that returns one result."
            )
        iterator = iter(items)
        try:
            while not self._left and (item := invoke(next, (iterator, _END), {})) is not _END:
                self._send(item)
                listen()
        finally:
            on_closing()
            if inspect.isgenerator(iterator):
                iterator.close()

    async def write_items_async(self, items: AsyncIterable[Any]) -> None:
        self._credit = credit = asyncio.Event()
        iterator = aiter(items)
        try:
            while not self._left and (item := await anext(iterator, _END)) is not _END:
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
        self._sent += max(len(packed), frames.LIGHTEST_ITEM_BYTES)
        self._channel.send(frames.ITEM, packed, self._task_id)
