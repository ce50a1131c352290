"""Applies a function to the items of an iterable, which runs on the thread that reads."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

from yatta._clock import monotonic
from yatta.runtime._api.map_state import ITEM_REFUSALS, MapState
from yatta.runtime._blocking.reader import Mailbox
from yatta.runtime._submit.thread_call import BlockingCall

_FEED_S = 0.002  # how long a slow iterable may keep a finished result from its reader


class BlockingMap:
    """`dispatch` is told whether to wait until the call has its task."""

    def __init__(
        self, dispatch: Callable[[Any, bool], BlockingCall], items: Iterable[Any], state: MapState
    ) -> None:
        if not isinstance(items, Iterable):
            raise TypeError(f"map() needs an iterable of items, not {type(items).__name__}")
        self._dispatch = dispatch
        self._iterable = items
        self._state = state
        self._is_feeding = False
        self._ended = Mailbox[Future[Any]]()

    def open(self) -> None:
        self._items, self._is_feeding = iter(self._iterable), True
        self._feed()

    def next(self) -> Any:
        state = self._state
        while not (state.ready or state.entries):
            while self._ended.items:
                state.note_end(self._ended.get())
            self._feed()
            if state.has_ended_call():
                state.open_ended_calls()
            elif state.running:
                state.note_end(self._ended.get())
            elif not self._is_feeding:
                raise state.take_failure_or(StopIteration())
        if state.ready:
            return state.ready.popleft()
        try:
            loaded = state.entry_loader()(pickle.loads)
        except Exception as error:
            loaded = state.cannot_load(error)
        try:
            return state.take_entry(*loaded)
        finally:
            del loaded  # or an error's traceback would refer to it, and make a cycle

    def stop(self) -> None:
        self._is_feeding = False
        self._state.stop()
        self._ended.close()

    def wait_until_stopped(self) -> None:
        pass

    def _feed(self) -> None:
        if not self._is_feeding:
            return
        state, pause_at = self._state, monotonic() + _FEED_S
        state.window.resize()
        while self._is_feeding and not state.is_full():
            try:
                self._is_feeding = self._start_next() and self._is_feeding
            except Exception as error:
                self._is_feeding, state.failure = False, error
            if (self._ended.items or state.has_ended_call()) and monotonic() > pause_at:
                return

    def _start_next(self) -> bool:
        """Says whether there was another item."""
        if (packer := self._state.packer) is None:
            for item in self._items:
                self._start(item)
                return True
            return False
        try:
            return packer.fill(self._items)
        finally:  # the results before an error of the iterable come first
            if packer.filling.entries:
                self._start(packer.filling.entries)

    def _start(self, item: object) -> None:
        try:
            call = self._dispatch(item, self._state.window.route is None)
        except ITEM_REFUSALS as error:
            refused = Future[Any]()
            refused.set_exception(error)
            self._ended.put(refused)
            self._state.add(refused, None)
            del refused  # the error's traceback refers to this frame
        else:
            call.watch(self._ended.put)
            self._state.add(call, call.task.route if call.task else None)
