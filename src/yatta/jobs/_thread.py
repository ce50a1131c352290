"""The database thread. It starts with a queue's first use, and ends when it has long been idle."""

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
from yatta.jobs._passes import Passes
from yatta.jobs._requests import Answers, StoreRequest
from yatta.jobs._stores.base import Store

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
        self._inbox: deque[StoreRequest[Any]] = deque()
        self._passes: Passes | None = None
        self._is_running = self._is_forking = False
        self._idle_s = _IDLE_S
        self._thread_id = 0

    def passes(self) -> Passes:
        with self._lock:
            self._passes = self._passes or Passes(self._make_store(), self.wake)
            return self._passes

    def ask(self, request: StoreRequest[T]) -> asyncio.Future[T]:
        request.future = future = asyncio.get_running_loop().create_future()
        self._put(request)
        return future

    def tell(self, request: StoreRequest[T]) -> LightFuture[T]:
        """The same as `ask`, for a caller that has no loop or will not wait."""
        request.future = future = LightFuture[T]()
        self._put(request)
        return future

    def _put(self, request: StoreRequest[Any]) -> None:
        with self._lock:
            self._inbox.append(request)
            if not self._is_running:
                self._start()
        self.wake()

    def wake(self) -> None:
        if not self._wakeup.is_set():
            self._wakeup.set()

    def close(self) -> None:
        """Close the connection now, unless it is in use. A later request opens another."""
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
                self._serve(self.passes())
            except Exception as error:  # there is no store, as for a bad URL
                answers = Answers()
                while self._inbox:
                    answers.add(self._inbox.popleft(), copy(error))
                answers.send()
            with self._lock:
                if self._is_forking or not self._has_work():
                    self._is_running = False
                    self._ended.set()
                    return

    def _serve(self, passes: Passes) -> None:
        busy_at = monotonic()
        while not self._is_forking:
            self._wakeup.clear()
            requests = [self._inbox.popleft() for _ in range(len(self._inbox))]
            sleep_s = passes.run(requests)
            if requests or passes.is_busy():
                busy_at = monotonic()
            if not passes.is_busy() and (sleep_s := busy_at + self._idle_s - monotonic()) <= 0:
                break
            if sleep_s > 0:
                self._wakeup.wait(sleep_s)
        passes.store.close()

    def _before_fork(self) -> None:
        with self._lock:
            self._is_forking = self._passes is not None and not self._passes.store.SURVIVES_FORK
        if self._is_forking:
            self._join()

    def _after_fork_in_parent(self) -> None:
        with self._lock:
            self._is_forking = False
            if not self._is_running and self._has_work():
                self._start()

    def _has_work(self) -> bool:
        return bool(self._inbox or (self._passes and self._passes.is_busy()))

    def _after_fork_in_child(self) -> None:
        _inherited.append(self._passes)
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
