"""Sends a worker's log records to its host, and follows the host's levels."""

from __future__ import annotations

import logging
import os
import pickle
from typing import Any

from yatta._task_context import find_context, raise_if_interrupted
from yatta._wire import frames, records
from yatta._wire.specs import Levels

_NO_REQUEST: Any = 0, (None, None, None), None


class LogForwarder(logging.Handler):
    """Sends each log record to the host, with the worker and the task that it came from.

    It writes at once, so a host that falls behind slows down the handler that logs.
    """

    def __init__(self) -> None:
        super().__init__()
        self.logger_names: set[str] = set()  # the loggers whose level the host has set

    def handle(self, record: logging.LogRecord) -> bool:
        # This overrides `handle`, not `emit`, to skip the usual lock. An interrupt could leave
        # that lock held.
        if (task_context := find_context()) is not None and self.filter(record):
            task_id, (graph_id, handler, _), *_, extras = task_context.request or _NO_REQUEST
            task_fields = {
                "worker_id": task_context.worker.id,
                "graph_id": graph_id,
                "handler": handler,
            }
            if extras and extras.job:
                task_fields["job_id"] = extras.job[0]
            try:
                task_context.send(frames.LOG, records.pack(record, task_fields), task_id)
            except Exception:
                self.handleError(record)
            raise_if_interrupted()
        return True


_forwarder = LogForwarder()


def forward_to_host() -> None:
    """Send this process's log records to the host, and to nowhere else from the root logger."""
    logging.root.handlers[:] = [_forwarder]  # a preloaded module may have added its own
    os.register_at_fork(after_in_child=lambda: logging.root.removeHandler(_forwarder))


def apply_levels(body: bytes) -> None:
    """Apply a LEVELS frame, unless this process is not forwarding its records."""
    if _forwarder in logging.root.handlers:
        levels: Levels = pickle.loads(body)
        disabled, by_name = levels
        logging.disable(disabled)
        for name in _forwarder.logger_names | by_name.keys():
            logging.getLogger(name).setLevel(by_name.get(name, logging.NOTSET))
        _forwarder.logger_names = set(by_name)
