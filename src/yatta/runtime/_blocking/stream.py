"""The reader's end of a generator that runs in a worker, for a thread that blocks."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import wait
from functools import partial
from typing import Any, Generic, TypeVar

from yatta._threads import LightFuture
from yatta._wire import values
from yatta._wire.frames import MIN_ITEM_BYTES, STREAM_WINDOW_BYTES
from yatta._wire.values import Packed
from yatta.runtime._api.stream import KILL_S
from yatta.runtime._blocking.reader import Mailbox
from yatta.runtime._submit.blocking_call import BlockingCall

T = TypeVar("T", covariant=True)


class BlockingStream(Generic[T]):
    _call: BlockingCall

    def __init__(self, dispatch: Callable[[BlockingStream[Any]], BlockingCall]) -> None:
        self._dispatch = dispatch
        self._mailbox = Mailbox[Packed | BlockingCall]()  # the items, and last the call
        self._taken = 0  # the weight of items that the worker does not yet know were read
        self._is_over = True
        self._released = LightFuture[None]()  # the call has ended, and no worker holds it

    def open(self) -> None:
        self._call = self._dispatch(self)
        self._is_over = False
        self._call.watch(self._on_end)

    def next(self) -> T:
        if self._is_over:
            raise StopIteration
        packed = self._mailbox.get()
        if isinstance(packed, BlockingCall):
            was_left, self._is_over = self._is_over, True
            if not was_left:
                packed.result()
            raise StopIteration
        try:
            item: T = values.unpack(packed)
        except Exception as error:
            self.stop()
            what = f"An item of {self._call.task and self._call.task.route}"
            raise values.cannot_cross(what, "unpickled in the host", error) from error
        self._taken += max(len(packed or b""), MIN_ITEM_BYTES)
        if self._taken * 2 >= STREAM_WINDOW_BYTES:
            self._call.inbox.call_soon(partial(self._credit, self._taken))
            self._taken = 0
        return item

    def stop(self) -> None:
        if not self._is_over:
            self._is_over = True
            self._mailbox.items.clear()
            self._call.cancel()

    def wait_until_stopped(self) -> None:
        """Wait for the generator's `finally`, but no longer than it is allowed to take."""
        if (task := self._call.task) is not None and task.worker is not None:
            wait([self._released], task.route.subsystem.policy.kill_grace_ms / 1000 + KILL_S)

    # On the loop.

    def _put(self, packed: Packed) -> None:
        self._mailbox.put(packed)

    def _wake(self) -> None:
        asyncio.get_running_loop().call_soon(self._note_release)

    def _on_end(self, call: BlockingCall) -> None:
        self._mailbox.put(call)
        call.inbox.call_soon(self._on_settled)

    def _on_settled(self) -> None:
        # Say that the reader has left. An interrupt cannot reach a generator that is suspended at
        # a `yield`, waiting for credit.
        self._credit(0)
        self._wake()

    def _note_release(self) -> None:
        if self._is_over and not self._released.done() and hasattr(self, "_call"):
            task = self._call.task
            if task is None or task.worker is None:
                self._released.set_result(None)

    def _credit(self, weight: int) -> None:
        if (task := self._call.task) is not None and task.worker is not None:
            task.worker.link.credit(task, weight)
