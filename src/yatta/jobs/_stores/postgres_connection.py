"""Connects to PostgreSQL, and reports its failures without the password."""

from __future__ import annotations

import re
import select
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from functools import lru_cache
from time import monotonic
from typing import Any, TypeVar

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict

from yatta._threads import Flag, green, start_thread
from yatta.db import DatabaseError
from yatta.jobs._stores.drivers import PARAMETER
from yatta.jobs._stores.postgres_url import for_libpq
from yatta.jobs._stores.table import StoreLockedError, as_json

T = TypeVar("T")

CHANNEL = "yatta_jobs"
NOW = "(extract(epoch FROM clock_timestamp()) * 1000000)::bigint"
# A machine that has gone silent is given up within ten seconds. The URL can override each of these.
_DEFAULTS = {
    "application_name": "yatta",
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 1,
    "keepalives_count": 5,
    "tcp_user_timeout": 10_000,
}
_CONFLICTS = errors.LockNotAvailable, errors.DeadlockDetected, errors.UniqueViolation
_TEXT_COLUMNS = {
    "state", "host", "hold", "worker_id", "error", "earlier_attempts", "progress", "result",
    "graph_id", "handler", "unique_key", "arguments", "on_duplicate", "result_types",
    "group_key", "ordered_in", "context", "waits_for", "step_key", "error_type",
}  # fmt: skip
_LISTEN_SLICE_S = 0.25
_RELISTEN_S = 1.0
_LISTEN_CHECK_S = 10.0
MAX_SILENCE_S = 30.0  # longer than a statement is allowed to take


class WatchedConnection(psycopg.Connection[tuple[Any, ...]]):
    """It gives up on a server that does not answer.

    TCP's own timeouts never fire if a proxy, or a frozen server's kernel, acknowledges the packets.
    """

    max_silence_s: float | None = None

    def wait(self, gen: Generator[Any, Any, T], *args: Any, **kwargs: Any) -> T:
        return super().wait(
            _unless_silent(gen, self.max_silence_s or MAX_SILENCE_S), *args, **kwargs
        )


def _unless_silent(steps: Generator[Any, Any, T], limit_s: float) -> Generator[Any, Any, T]:
    """psycopg sends in what the socket is ready for, or nothing after each short wait."""
    heard_at = monotonic()
    try:
        wanted = next(steps)
        while True:
            if ready := (yield wanted):
                heard_at = monotonic()
            elif monotonic() > heard_at + limit_s:
                raise psycopg.OperationalError(f"the server did not answer for {limit_s:g} s")
            wanted = steps.send(ready)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


class PostgresServer:
    def __init__(self, url: str) -> None:
        url = for_libpq(url, {each.keyword.decode() for each in psycopg.pq.Conninfo.get_defaults()})
        self._settings: dict[str, Any] = {}
        with suppress(psycopg.Error, UnicodeError):  # its message would quote the URL
            self._settings = _DEFAULTS | conninfo_to_dict(url) | {"client_encoding": "utf8"}
        host, name, user = (str(self._settings.get(key, "")) for key in ("host", "dbname", "user"))
        # A mistyped separator leaves the password inside a setting that messages do quote.
        if not self._settings or "password=" in f"{host} {name} {user}":
            raise ValueError(
                "The database's URL is not valid. Check the names of its parameters, that they "
                "follow a ?, and that each space, %, @ and / in its password is percent-encoded."
            )
        if "," in host:  # after a failover, the first that answers may be a standby
            self._settings.setdefault("target_session_attrs", "read-write")
        self.place = f"PostgreSQL ({host}/{name})"

    def connect(self) -> WatchedConnection:
        # Prepared statements belong to a session, which a transaction pooler does not preserve.
        with suppress(UnicodeError):
            return WatchedConnection.connect(
                autocommit=True, prepare_threshold=None, **self._settings
            )
        raise psycopg.OperationalError("the host's name is not valid")

    def explain(self, error: psycopg.Error) -> DatabaseError:
        if isinstance(error, _CONFLICTS):
            return StoreLockedError(f"Another transaction has locked the job in {self.place}.")
        why = " ".join((error.diag.message_primary or str(error)).split())
        # Once the URL has been parsed, no message quotes the password. To mask it would only give
        # away one that happens to be a user's name, or another word of the message.
        return DatabaseError(f"Cannot use the jobs in {self.place}: {why}")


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
            with suppress(psycopg.Error), closing(self._server.connect()) as connection:
                # A pooler makes up the pid that it reports. It would hand the listening session,
                # and all the notifications, to its other clients.
                [(pid,)] = connection.execute("SELECT pg_backend_pid()").fetchall()
                if pid != connection.info.backend_pid:
                    break
                while not self._stopping.is_set():
                    self._listen_for_a_while(connection)
            self._stopping.wait(_RELISTEN_S)
        self._ended.set()

    def _listen_for_a_while(self, connection: WatchedConnection) -> None:
        connection.execute(f"LISTEN {CHANNEL}")  # repeating it shows if the connection has died
        self._on_change()
        until = monotonic() + _LISTEN_CHECK_S
        readable = green.unpatched(select).poll()
        readable.register(connection, select.POLLIN)
        while monotonic() < until and not self._stopping.is_set():
            if not readable.poll(1000 * _LISTEN_SLICE_S):
                continue  # psycopg's own wait wakes ten times a second
            for notification in connection.notifies(timeout=_LISTEN_SLICE_S):
                if notification.payload != self._own_payload:
                    self._on_change()


@lru_cache(maxsize=256)
def in_dialect(sql: str) -> str:
    """A list comes as JSON, which is quick to make."""
    items = "json_array_elements_text(CAST(CAST({} AS text) AS json))"
    sql = sql.replace("IN :ids", f"= ANY(ARRAY(SELECT {items.format(':ids')}::bigint))")
    sql = sql.replace("IN :keys", f"= ANY(ARRAY(SELECT {items.format(':keys')}))")
    sql = sql.replace("EACH :keys", f"{items.format(':keys')} AS each (value)")
    sql = re.sub(r"AMONG (\([^;]*\))", r"= ANY(ARRAY\1)", sql)
    return re.sub(r"INDEXED BY \w+", "", sql)


@lru_cache(maxsize=256)
def translated(sql: str) -> bytes:
    """For psycopg."""
    return PARAMETER.sub(r"%(\1)s", in_dialect(sql)).encode()


@lru_cache
def new_table(columns: tuple[str, ...]) -> str:
    """A table named `new`, whose rows are in the parameter `new`. See `as_parameter`."""
    values = (
        f"(value->>{index}){'' if name in _TEXT_COLUMNS else '::bigint'} AS {name}"
        for index, name in enumerate(columns)
    )
    rows = "jsonb_array_elements(convert_from(:new, 'UTF8')::jsonb)"
    return f"new AS (SELECT {', '.join(values)} FROM {rows})"


def as_parameter(rows: Sequence[object]) -> bytes:
    """As bytes, which mean the same whatever a connection's encoding and adapters."""
    return as_json(rows).encode()
