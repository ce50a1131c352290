"""Sends a worker's log records to its host, and follows the host's levels."""

from __future__ import annotations

import logging
import os
import pickle

from yatta._task_context import find_context
from yatta._wire import frames, records
from yatta._wire.specs import Levels


class Forwarder(logging.Handler):
    """Writes each record at once, and so a host that falls behind slows the handler down."""

    def __init__(self) -> None:
        super().__init__()
        self.followed: set[str] = set()

    def handle(self, record: logging.LogRecord) -> bool:
        # Without the usual lock, which an interrupt could leave held.
        if (task_context := find_context()) is not None:
            task_id, (graph_id, handler, _), *_ = task_context.request or (0, (None, None, None))
            more = {"worker_id": task_context.worker_id, "graph_id": graph_id, "handler": handler}
            try:
                task_context.send(frames.LOG, records.pack(record, more), task_id)
            except Exception:
                self.handleError(record)
        return True


_forwarder = Forwarder()


def forward() -> None:
    logging.root.handlers[:] = [_forwarder]  # a preloaded module may have added its own
    os.register_at_fork(after_in_child=lambda: logging.root.removeHandler(_forwarder))


def follow(body: bytes) -> None:
    if _forwarder in logging.root.handlers:
        levels: Levels = pickle.loads(body)
        disabled, by_name = levels
        logging.disable(disabled)
        for name in _forwarder.followed | by_name.keys():
            logging.getLogger(name).setLevel(by_name.get(name, logging.NOTSET))
        _forwarder.followed = set(by_name)
