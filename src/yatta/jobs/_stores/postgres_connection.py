"""Connects to PostgreSQL, and reports its failures without the password."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict

from yatta._threads import Flag, start_thread
from yatta.db import DatabaseError
from yatta.jobs._stores.base import StoreLockedError

CHANNEL = "yatta_jobs"
# A server that has gone silent is given up within ten seconds. The URL can override each of these.
_DEFAULTS = {
    "application_name": "yatta",
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 1,
    "keepalives_count": 5,
    "tcp_user_timeout": 10_000,
}
_CONFLICTS = errors.LockNotAvailable, errors.DeadlockDetected, errors.UniqueViolation
_LISTEN_SLICE_S = 0.25
_RELISTEN_S = 1.0

Connection = psycopg.Connection[tuple[Any, ...]]


class PostgresServer:
    def __init__(self, url: str) -> None:
        self._settings: dict[str, Any] = {}
        with suppress(psycopg.Error, UnicodeError):  # its message would quote the URL
            self._settings = _DEFAULTS | conninfo_to_dict(url) | {"client_encoding": "utf8"}
        if not self._settings:
            raise ValueError(
                "The database's URL is not valid. Check the names of its parameters, and that "
                "each space, %, @ and / in its password is percent-encoded."
            )
        host, name = (self._settings.get(key, "") for key in ("host", "dbname"))
        self.place = f"PostgreSQL ({host}/{name})"

    def connect(self) -> Connection:
        # Prepared statements belong to a session, which a transaction pooler does not preserve.
        return psycopg.connect(autocommit=True, prepare_threshold=None, **self._settings)

    def connect_for_queries(self) -> Connection:
        connection = self.connect()
        # Through a pooler, the listener's notifications can arrive here, and would pile up.
        connection.add_notify_handler(lambda _: None)
        return connection

    def explain(self, error: psycopg.Error) -> DatabaseError:
        if isinstance(error, _CONFLICTS):
            return StoreLockedError(f"Another transaction has locked the job in {self.place}.")
        why = " ".join((error.diag.message_primary or str(error)).split())
        message = f"Cannot use the jobs in {self.place}: {why}"
        if password := self._settings.get("password"):
            message = message.replace(password, "***")
        return DatabaseError(message)


class Listener:
    """Listens on a thread and a connection of its own. If that fails, polls are merely slower."""

    def __init__(
        self, server: PostgresServer, own_payload: str, on_change: Callable[[], None]
    ) -> None:
        self._server = server
        self._own_payload = own_payload
        self._on_change = on_change
        self._stopping, self._ended = Flag(), Flag()
        start_thread("yatta-jobs-listener", self._run)

    def stop(self) -> None:
        self._stopping.set()
        self._ended.wait(4 * _LISTEN_SLICE_S)

    def _run(self) -> None:
        while not self._stopping.is_set():
            with suppress(psycopg.Error), self._server.connect() as connection:
                connection.execute(f"LISTEN {CHANNEL}")
                self._on_change()
                while not self._stopping.is_set():
                    for notification in connection.notifies(timeout=_LISTEN_SLICE_S):
                        if notification.payload != self._own_payload:
                            self._on_change()
            self._stopping.wait(_RELISTEN_S)
        self._ended.set()


@lru_cache
def with_placeholders(sql: str) -> bytes:
    """Turn each `:name` into psycopg's `%(name)s`."""
    return re.sub(r"(?<!:):(\w+)", r"%(\1)s", sql).encode()
