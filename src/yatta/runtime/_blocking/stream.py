"""The reader's end of a generator that runs in a worker, for a thread that blocks."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import wait
from functools import partial
from typing import Any, Generic, TypeVar

from yatta._core.model import Task
from yatta._threads import LightFuture
from yatta._wire import values
from yatta._wire.values import Packed
from yatta.runtime._api.stream_state import Credit, cannot_load, send_credit, stopping_time_s
from yatta.runtime._blocking.reader import Mailbox
from yatta.runtime._submit.thread_call import BlockingCall

T = TypeVar("T", covariant=True)


class BlockingStream(Generic[T]):
    _call: BlockingCall | None = None  # until its outcome has been read
    _ended_task: Task | None = None

    def __init__(self, dispatch: Callable[[BlockingStream[Any]], BlockingCall]) -> None:
        self._dispatch = dispatch
        self._mailbox = Mailbox[Packed | BlockingCall]()  # the items, and last the call
        self._credit = Credit()
        self._is_over = False
        self._released = LightFuture[None]()  # the call has ended, and no worker holds it

    def open(self) -> None:
        self._call = self._dispatch(self)
        self._call.watch(self._on_end)

    def next(self) -> T:
        if self._is_over or (call := self._call) is None:
            raise StopIteration
        packed = self._mailbox.get()
        if isinstance(packed, BlockingCall):
            was_left, self._is_over = self._is_over, True
            try:
                if not was_left:
                    call.result()
            finally:  # an error's traceback refers to this frame, which must not lead back to it
                self._ended_task = call.task
                self._call = None
                del call, packed
            raise StopIteration
        try:
            item: T = values.unpack(packed)
        except Exception as error:
            self.stop()
            raise cannot_load(call.task, error) from error
        if weight := self._credit.earn(packed):
            call.inbox.call_soon(partial(send_credit, call.task, weight))
        return item

    def stop(self) -> None:
        if not self._is_over and (call := self._call) is not None:
            self._is_over = True
            self._mailbox.close()
            call.cancel()

    def wait_until_stopped(self) -> None:
        """Wait for the generator's `finally`, but no longer than it is allowed to take."""
        if (task := self._task()) is not None and task.worker is not None:
            wait([self._released], stopping_time_s(task))

    def _task(self) -> Task | None:
        return self._ended_task if (call := self._call) is None else call.task

    # On the loop.

    def _put(self, packed: Packed) -> None:
        self._mailbox.put(packed)

    def _wake(self) -> None:
        asyncio.get_running_loop().call_soon(self._note_release)

    def _on_end(self, call: BlockingCall) -> None:
        self._mailbox.put(call)
        call.inbox.call_soon(self._on_settled)

    def _on_settled(self) -> None:
        send_credit(self._task(), 0)
        self._wake()

    def _note_release(self) -> None:
        if self._is_over and not self._released.done():
            task = self._task()
            if task is None or task.worker is None:
                self._released.set_result(None)
