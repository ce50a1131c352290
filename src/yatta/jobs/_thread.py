"""The thread of the database loop. It starts with a queue's first use, and ends when long idle."""

from __future__ import annotations

import asyncio
import os
from collections import deque
from collections.abc import Callable
from copy import copy
from threading import get_ident
from time import monotonic
from typing import Any, TypeVar
from weakref import WeakSet

from yatta._threads import Condition, Flag, LightFuture, start_thread
from yatta.jobs._calls import DatabaseCall, answer
from yatta.jobs._loop import DatabaseLoop
from yatta.jobs._stores.store import Store

T = TypeVar("T")

_IDLE_S = 10.0
_JOIN_S = 2.0


class DatabaseThread:
    """Its methods are for any thread."""

    def __init__(self, make_store: Callable[[], Store]) -> None:
        self._make_store = make_store
        self._reset()
        _threads.add(self)

    def _reset(self) -> None:
        self._lock, self._wakeup, self._ended = Condition(), Flag(), Flag()
        self._inbox: deque[DatabaseCall[Any]] = deque()
        self._loop: DatabaseLoop | None = None
        self._is_running = self._is_forking = False
        self._idle_s = _IDLE_S
        self._thread_id = 0

    def loop(self) -> DatabaseLoop:
        with self._lock:
            self._loop = self._loop or DatabaseLoop(self._make_store(), monotonic)
            return self._loop

    def call(self, call: DatabaseCall[T]) -> asyncio.Future[T]:
        call.future = future = asyncio.get_running_loop().create_future()
        self._put(call)
        return future

    def submit(self, call: DatabaseCall[T]) -> LightFuture[T]:
        """The same as `call`, for a caller that has no event loop or will not wait."""
        call.future = future = LightFuture[T]()
        self._put(call)
        return future

    def _put(self, call: DatabaseCall[Any]) -> None:
        self._inbox.append(call)
        self.keep_running()

    def keep_running(self) -> None:
        """Start the thread if it has ended, and have it see what there is to do."""
        with self._lock:
            if not self._is_running:
                self._start()
        self.wake()

    def wake(self) -> None:
        if not self._wakeup.is_set():
            self._wakeup.set()

    def hasten_poll(self) -> None:
        if not (loop := self.loop()).is_poll_wanted:
            loop.is_poll_wanted = True
            self.wake()

    def now(self) -> int:
        return self.loop().store.now()

    def close(self) -> None:
        """Close the connection now, unless it is in use. A later call opens another."""
        self._idle_s = 0
        self._join()

    def _start(self) -> None:
        if not self._is_forking:
            self._ended, self._idle_s = Flag(), _IDLE_S
            start_thread("yatta-jobs", self._run)
            self._is_running = True

    def _join(self) -> None:
        if self._is_running and self._thread_id != get_ident():
            self.wake()
            self._ended.wait(_JOIN_S)

    def _run(self) -> None:
        self._thread_id = get_ident()
        while True:
            try:
                self._serve(self.loop())
            except Exception as error:  # there is no store, as for a bad URL
                answer([(self._inbox.popleft(), copy(error)) for _ in range(len(self._inbox))])
            with self._lock:
                if self._is_forking or not self._has_work():
                    self._is_running = False
                    self._ended.set()
                    return

    def _serve(self, loop: DatabaseLoop) -> None:
        busy_at = monotonic()
        while not self._is_forking:
            self._wakeup.clear()
            calls = [self._inbox.popleft() for _ in range(len(self._inbox))]
            sleep_s = loop.step(calls)
            if calls or loop.is_busy():
                busy_at = monotonic()
            if not loop.is_busy() and (sleep_s := busy_at + self._idle_s - monotonic()) <= 0:
                break
            if sleep_s > 0:
                self._wakeup.wait(sleep_s)
        loop.store.close()

    def _before_fork(self) -> None:
        with self._lock:
            self._is_forking = self._loop is not None and not self._loop.store.SURVIVES_FORK
        if self._is_forking:
            self._join()

    def _after_fork_in_parent(self) -> None:
        with self._lock:
            self._is_forking = False
            if not self._is_running and self._has_work():
                self._start()

    def _has_work(self) -> bool:
        return bool(self._inbox or (self._loop and self._loop.is_busy()))

    def _after_fork_in_child(self) -> None:
        _inherited.append(self._loop)
        self._reset()


_threads: WeakSet[DatabaseThread] = WeakSet()
_inherited: list[object] = []  # never freed, since that would close the parent's connections


def _for_each(method: Callable[[DatabaseThread], None]) -> Callable[[], None]:
    def call() -> None:
        for thread in list(_threads):
            method(thread)

    return call


os.register_at_fork(
    before=_for_each(DatabaseThread._before_fork),
    after_in_parent=_for_each(DatabaseThread._after_fork_in_parent),
    after_in_child=_for_each(DatabaseThread._after_fork_in_child),
)
