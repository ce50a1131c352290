"""Jobs in PostgreSQL, for many machines.

Nothing here outlives a transaction, so a transaction pooler such as PgBouncer can stand between.
"""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import copy_context
from time import monotonic_ns, time_ns
from typing import Any

import psycopg
from psycopg.rows import tuple_row

from yatta.db import DatabaseError
from yatta.jobs import _rules as rules
from yatta.jobs._rows import CANCELLED, CHANGING_FIELDS, Head, NewJob, Row
from yatta.jobs._stores.base import (
    CLAIMABLE,
    HOLDS_UNIQUE_KEY,
    INSERTED_COLUMNS,
    Inserted,
    Store,
    as_parameter,
    check_format,
)
from yatta.jobs._stores.postgres_connection import (
    CHANNEL,
    Connection,
    Listener,
    PostgresServer,
    with_placeholders,
)
from yatta.jobs._stores.postgres_hosts import NOW, HostRows, is_known_dead
from yatta.jobs._stores.postgres_schema import SCHEMA

_CREATION_LOCK = int.from_bytes(b"yattajob")

_LOCAL_SETTINGS = {
    "lock_timeout": "100ms",  # then other work is done before the next try
    "statement_timeout": "25s",
    "idle_in_transaction_session_timeout": "5s",  # frees the rows that a frozen host has locked
    # A queue's statistics are always stale, and each statement here is written for one index.
    **dict.fromkeys(("enable_seqscan", "enable_bitmapscan", "enable_sort", "jit"), "off"),
    **dict.fromkeys(("enable_hashjoin", "enable_mergejoin"), "off"),
}
_BEGIN = f"BEGIN ISOLATION LEVEL READ COMMITTED; SELECT {NOW}, " + ", ".join(
    f"set_config('{name}', '{value}', true)" for name, value in _LOCAL_SETTINGS.items()
)
_VERSION = "SELECT max(version) FROM yatta_job_format"
_IDENTITY = "current_database(), to_regclass('yatta_job_format')::oid"
_TEXT_FIELDS = {
    "state", "host", "worker_id", "error", "earlier_attempts", "progress", "result", "graph_id",
    "handler", "unique_key", "arguments",
}  # fmt: skip


def _from_json(fields: Sequence[str]) -> dict[str, str]:
    return {
        name: f"(value->>{index})" + ("" if name in _TEXT_FIELDS else "::bigint")
        for index, name in enumerate(fields)
    }


_INSERT = """
INSERT INTO yatta_jobs ({columns})
SELECT 'waiting', 0, 0, {max_attempts}, coalesce({run_at}, :now + {delay}), {graph_id}, {handler},
    {priority}, {max_attempts}, {backoff_ms}, {timeout_ms}, {unique_key}, :now, {arguments}
FROM jsonb_array_elements(:jobs)
""".format(columns=INSERTED_COLUMNS, **_from_json(NewJob._fields))

_FIRST = (
    f"SELECT {', '.join(Head._fields)} FROM yatta_jobs WHERE {CLAIMABLE} AND {{}} "
    "ORDER BY graph_id, handler, priority, run_at, id LIMIT 1"
)
_PAST_HEAD = "(graph_id, handler, priority) > (heads.graph_id, heads.handler, heads.priority)"
_HEADS = f"""
FROM (
    WITH RECURSIVE heads AS (
        ({_FIRST.format("true")})
        UNION ALL
        SELECT next.* FROM heads, LATERAL ({_FIRST.format(_PAST_HEAD)}) AS next
    ) SELECT * FROM heads
) AS found"""

# Yields a statement and its parameters, and is sent the rows. So one text serves the store's own
# connection and the application's, whether that is async or not.
Statements = Generator[tuple[str, dict[str, object]], list[Any], Inserted]


class PostgresStore(Store):
    POLL_S = 0.5
    WAIT_POLL_S = 0.05  # the end of a job is not notified, since notifying commits take turns
    SURVIVES_FORK = True
    _AMONG_IDS = "id = ANY(ARRAY(SELECT json_array_elements_text(:ids)::bigint))"
    # Plain FOR UPDATE would wait for any transaction that has made a foreign key to the job.
    _FOR_UPDATE = "FOR NO KEY UPDATE"
    _SKIP_LOCKED = f"{_FOR_UPDATE} SKIP LOCKED"
    _CLAIMABLE_JOBS = "yatta_jobs"
    _DUE_SPANS = ("(run_at, id) >= (:run_at, :id) AND run_at <= :now",)
    # Written as a range of states, so that the planner cannot walk the ids and filter them.
    _NEWEST_IN_STATE = "state >= :state AND (state, id) < (:state, :id)", "state DESC, id DESC"
    _UPDATE_JOBS = (
        "UPDATE yatta_jobs SET "
        + ", ".join(f"{k} = {v}" for k, v in _from_json(CHANGING_FIELDS).items() if k != "id")
        + " FROM jsonb_array_elements(:rows) WHERE id = (value->>0)::bigint"
    )

    def __init__(self, url: str) -> None:
        super().__init__()
        self._server = PostgresServer(url)
        self._connection: Connection | None = None
        self._identity: tuple[Any, ...] | None = None
        self._payload = secrets.token_hex(8)  # tells this store's notifications from others'
        self._clock_offset = (time_ns() - monotonic_ns()) // 1000

    @contextmanager
    def transaction(self, *, writes: bool) -> Iterator[int]:
        self.written = []
        try:
            connection, now, version = self._begin()
            try:
                check_format(version, self._server.place)
                yield now
            except BaseException:
                self._roll_back(connection)
                raise
            is_news = any(rules.is_claimable(r) or r.state == CANCELLED for r in self.written)
            notify = f"NOTIFY {CHANNEL}, '{self._payload}'; " if is_news else ""
            connection.execute(f"{notify}COMMIT".encode())
            return
        except psycopg.Error as error:
            if self._connection is not None and self._connection.info.transaction_status:
                self.close()
            failure = self._server.explain(error)
        raise failure from None

    def now(self) -> int:
        return monotonic_ns() // 1000 + self._clock_offset

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
        self._connection = None

    def has_changed(self) -> bool:
        return True

    def listen(self, on_change: Callable[[], None]) -> Callable[[], None]:
        return Listener(self._server, self._payload, on_change).stop

    def new_registry(self) -> HostRows:
        return HostRows(self._server)

    def live_hosts(self) -> tuple[set[str], set[str]]:
        hosts = self._select(
            ("id", f"expires_at > {NOW}", "machine", "pid"), "FROM yatta_job_hosts"
        )
        live = {
            host for host, is_leased, *where in hosts if is_leased and not is_known_dead(*where)
        }
        return live, {host for host, *_ in hosts} - live

    def forget_hosts(self, hosts: Collection[str]) -> None:
        self._execute("DELETE FROM yatta_job_hosts WHERE id = ANY(:hosts)", hosts=list(hosts))

    def insert(self, jobs: Sequence[NewJob], now: int) -> Inserted:
        assert self._connection is not None
        rows, is_duplicate = _run(self._connection, _insert(jobs, now))
        self.written += () if is_duplicate else rows
        return rows, is_duplicate

    def heads(self) -> list[Head]:
        return list(map(Head._make, self._select(Head._fields, _HEADS)))

    def check_connection_type(self, connection: object) -> None:
        if not isinstance(connection, psycopg.Connection | psycopg.AsyncConnection):
            raise TypeError(
                "This queue is in PostgreSQL, so connection must be a psycopg 3 connection, "
                f"not a {type(connection).__name__}"
            )

    def is_ready_for_connections(self) -> bool:
        return self._identity is not None

    def insert_through(self, connection: Any, jobs: Sequence[NewJob]) -> Inserted:
        if isinstance(connection, psycopg.AsyncConnection):
            raise TypeError("An async connection needs `await jobs.options(...).enqueue(...)`")
        return _run(connection, self._insert_as_guest(jobs))

    async def insert_through_async(self, connection: Any, jobs: Sequence[NewJob]) -> Inserted:
        if isinstance(connection, psycopg.Connection):
            return await _on_a_thread(lambda: self.insert_through(connection, jobs))
        statements, rows = self._insert_as_guest(jobs), None
        async with psycopg.AsyncCursor(connection, row_factory=tuple_row) as cursor:
            while True:
                try:
                    sql, parameters = statements.send(rows)  # type: ignore[arg-type]
                except StopIteration as end:
                    return end.value  # type: ignore[no-any-return]
                await cursor.execute(with_placeholders(sql), parameters, prepare=False)
                rows = await cursor.fetchall()

    def _insert_as_guest(self, jobs: Sequence[NewJob]) -> Statements:
        [(now, *identity)] = yield f"SELECT {NOW}, {_IDENTITY}", {}
        if tuple(identity) != self._identity:
            self._identity = None  # in case the tables have been made anew
            raise ValueError(
                f"connection does not see the queue's tables, which are in {self._server.place}. "
                "It must be to the same database, with the same search_path."
            )
        [(version,)] = yield _VERSION, {}
        check_format(version, self._server.place)
        inserted = yield from _insert(jobs, now)
        yield f"SELECT pg_notify('{CHANNEL}', '')", {}
        return inserted

    def _execute(self, sql: str, **parameters: object) -> None:
        assert self._connection is not None
        self._connection.execute(with_placeholders(sql), parameters)

    def _select(self, columns: Sequence[str], rest: str, **parameters: object) -> list[Any]:
        assert self._connection is not None
        sql = with_placeholders(f"SELECT {', '.join(columns)} {rest}")
        return self._connection.execute(sql, parameters).fetchall()

    def _begin(self) -> tuple[Connection, int, int]:
        """Also returns the time, and the format, which a later release may change at any time."""
        if self._connection is not None and self._identity is not None:
            with suppress(psycopg.Error):  # the server may have closed it since it was last used
                return self._begin_on(self._connection)
        self.close()
        self._connection = self._server.connect()
        try:
            self._prepare(self._connection)
        except BaseException:
            self.close()
            raise
        return self._begin_on(self._connection)

    def _begin_on(self, connection: Connection) -> tuple[Connection, int, int]:
        cursor = connection.execute(f"{_BEGIN}; {_VERSION}".encode())
        cursor.nextset()
        now: int = cursor.fetchall()[0][0]
        self._clock_offset = now - monotonic_ns() // 1000
        cursor.nextset()
        return connection, now, cursor.fetchall()[0][0]

    def _prepare(self, connection: Connection) -> None:
        """Make the tables if there are none."""
        encoding = connection.info.parameter_status("server_encoding")
        if encoding not in ("UTF8", "SQL_ASCII"):  # it could not store every result
            raise DatabaseError(
                f"Jobs need a database whose encoding is UTF8, and that of {self._server.place} "
                f"is {encoding}."
            )
        if self._select((_IDENTITY,), "")[0][1] is None:
            connection.execute(_BEGIN.encode())
            self._execute(f"SELECT pg_advisory_xact_lock({_CREATION_LOCK})")
            # Unlike `to_regclass`, which has cached its answer, this sees what a rival just made.
            made = "FROM pg_tables WHERE schemaname = current_schema AND tablename = :name"
            if not self._select(("1",), made, name="yatta_job_format"):
                connection.execute("; ".join(SCHEMA).encode())
            connection.execute("COMMIT")
        [self._identity] = self._select((_IDENTITY,), "")

    def _roll_back(self, connection: Connection) -> None:
        try:
            connection.execute("ROLLBACK")
        except psycopg.Error:
            self.close()


def _insert(jobs: Sequence[NewJob], now: int) -> Statements:
    key = jobs[0].unique_key
    on_conflict = f"ON CONFLICT (unique_key) WHERE {HOLDS_UNIQUE_KEY} DO NOTHING" if key else ""
    sql = f"{_INSERT} {on_conflict} RETURNING id"
    while not (ids := (yield sql, {"jobs": as_parameter(jobs), "now": now})):
        rest = f"FROM yatta_jobs WHERE unique_key = :key AND {HOLDS_UNIQUE_KEY}"
        if holder := (yield f"SELECT {', '.join(Row._fields)} {rest}", {"key": key}):
            return [Row._make(holder[0])], True
    made = zip(jobs, sorted(ids), strict=True)
    return [rules.enqueue(job, job_id, now) for job, (job_id,) in made], False


async def _on_a_thread(insert: Callable[[], Inserted]) -> Inserted:
    """A caller who is cancelled waits for the thread all the same.

    Otherwise the caller would roll back, and the insert would then go into another transaction.
    """
    future = asyncio.get_running_loop().run_in_executor(None, copy_context().run, insert)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        while not future.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([future])
        future.exception()  # so that asyncio does not log it
        raise


def _run(connection: psycopg.Connection[Any], statements: Statements) -> Inserted:
    with psycopg.Cursor(connection, row_factory=tuple_row) as cursor:
        try:
            sql, parameters = next(statements)
            while True:
                cursor.execute(with_placeholders(sql), parameters, prepare=False)
                sql, parameters = statements.send(cursor.fetchall())
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
