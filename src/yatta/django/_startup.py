"""Sets Django up in the fork server, so that each worker starts with the project loaded."""

from __future__ import annotations

import logging
import os

import django
from django.conf import settings
from django.db import connections

from yatta import _task_context
from yatta._worker import hooks
from yatta.django._connections import ConnectionHooks

_failure: Exception | None = None


def set_up_workers() -> None:
    global _failure
    # The second is None for an inline worker, whose process is the host.
    if not _task_context.is_fork_server and _task_context.process_context is None:
        return
    # A worker repeats an import that failed in the fork server, to report why. Django's answer to
    # a second try would only be "populate() isn't reentrant".
    if _failure is not None:
        raise _failure
    try:
        _load_project()
    except Exception as error:
        _failure = error
        raise
    hooks.installed = ConnectionHooks()
    os.register_at_fork(before=_disconnect_fork_server)


def _load_project() -> None:
    """Leave logging to the host. It has the project's handlers, and gets every worker's records."""
    # Read first, so that missing settings raise Django's own explanation.
    if settings.LOGGING_CONFIG:
        settings.LOGGING_CONFIG = None
    django.setup()
    # A settings module or an app may also add handlers by itself, as it has done in the host.
    for logger in list(logging.root.manager.loggerDict.values()):
        if isinstance(logger, logging.Logger):
            logger.handlers.clear()
            logger.propagate = True


def _disconnect_fork_server() -> None:
    """Close what an app or a preloaded module opened on import, or all workers would share it."""
    if _task_context.is_fork_server:
        for connection in connections.all(initialized_only=True):
            connection.close()
            if hasattr(connection, "close_pool"):
                connection.close_pool()
