"""Delivers what a task produces besides its outcome: stream items, progress and log records."""

from __future__ import annotations

import asyncio
import logging
import pickle
from collections.abc import Callable
from contextvars import Context
from dataclasses import dataclass

from yatta._wire import records
from yatta._wire.specs import Extras
from yatta._wire.values import Packed
from yatta.runtime._submit.options import ItemSink, OnProgress

_log = logging.getLogger("yatta")


@dataclass(slots=True)
class Observer:
    """The core's `TaskObserver`. It runs the caller's callbacks in the caller's context."""

    extras: Extras
    context: Context
    progress_callback: OnProgress | None
    stream: ItemSink | None
    wake: Callable[[], None] | None  # called when a worker lets go of the task
    worker_id: str | None = None
    began_at: float | None = None  # on the monotonic clock
    suspects: int | None = None  # if its worker died with it

    def on_item(self, item: Packed) -> None:
        assert self.stream is not None
        self.stream._put(item)

    def on_progress(self, body: bytes) -> None:
        if self.progress_callback is not None:
            self.context.run(_guarded, _report_progress, self.progress_callback, body)

    def on_log(self, body: bytes) -> None:
        self.context.run(log_record, body)

    def on_reply(self, worker_id: str, began_at: float) -> None:
        self.worker_id, self.began_at = worker_id, began_at
        self.on_release()

    def on_crash(self, worker_id: str, began_at: float, suspects: int) -> None:
        self.worker_id, self.began_at, self.suspects = worker_id, began_at, suspects

    def on_release(self) -> None:
        if self.wake is not None:
            self.wake()


def log_record(body: bytes) -> None:
    """Hand a worker's record to the host's logger of the same name."""
    _guarded(_handle_record, body)


def _handle_record(body: bytes) -> None:
    record, being_handled = records.unpack(body)
    logger = logging.getLogger(record.name)
    if not logger.isEnabledFor(record.levelno):
        return
    if being_handled is None:
        logger.handle(record)
        return
    # structlog's formatter reads `sys.exc_info()`, and only an `except` block can set that.
    trace = being_handled.__traceback__
    try:
        raise being_handled
    except Exception:
        being_handled.with_traceback(trace)  # without this function's frame
        logger.handle(record)


def _report_progress(callback: OnProgress, body: bytes) -> None:
    callback(*pickle.loads(body))


def _guarded(function: Callable[..., object], *args: object) -> None:
    """Run a user's code. If its error escaped, other calls' replies in this read would be lost."""
    try:
        function(*args)
    except (Exception, asyncio.CancelledError):
        _log.exception("%r failed on news from a worker.", function)
