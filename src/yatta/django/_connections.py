"""Looks after database connections around each task, as Django does around each request."""

from __future__ import annotations

import logging
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.db import connections

from yatta import _django_tests
from yatta._errors import TaskInterrupted

T = TypeVar("T")

_log = logging.getLogger("yatta")


class ConnectionHooks:
    def around_call(self, function: Callable[..., T], /, *args: Any) -> T:
        if _django_tests.is_host_testing:  # it could also send real mail, or enqueue real jobs
            _django_tests.refuse()
        _close_old()
        try:
            return function(*args)
        except TaskInterrupted:
            # It may have struck in the middle of a query, which Django would not notice.
            _discard_all()
            raise
        finally:
            _close_old()

    async def around_coroutine(self, coroutine: Coroutine[Any, Any, T], /) -> T:
        if _django_tests.is_host_testing:
            coroutine.close()  # or Python would warn that it was never awaited
            _django_tests.refuse()
        # As under ASGI, the task's queries get a thread of their own. Its connections end with it.
        async with ThreadSensitiveContext():
            try:
                return await coroutine
            finally:
                await sync_to_async(_discard_all)()


def _close_old() -> None:
    """Django's `reset_queries` and `close_old_connections`, but a failure costs no result."""
    for connection in connections.all(initialized_only=True):
        connection.queries_log.clear()
        if connection.in_atomic_block:  # a task left its transaction open
            _discard(connection)
            continue
        try:
            connection.close_if_unusable_or_obsolete()
        except Exception:
            _discard(connection)


def _discard_all() -> None:
    for connection in connections.all(initialized_only=True):
        _discard(connection)


def _discard(connection: Any) -> None:
    """Close and forget a connection. One that is only closed inside `atomic` never reconnects."""
    del connections[connection.alias]
    try:
        connection.close()
    except Exception:
        _log.warning("The connection to %r failed to close.", connection.alias, exc_info=True)
