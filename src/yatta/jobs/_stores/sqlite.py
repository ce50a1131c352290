"""Jobs in a SQLite file, for the processes of one machine."""

from __future__ import annotations

import codecs
import json
import os
import sqlite3
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import lru_cache
from typing import Any

from yatta.db import DatabaseError, connect, transaction
from yatta.db._locks import file_of, primary_code
from yatta.db._transaction import retried_transaction
from yatta.jobs import _rules as rules
from yatta.jobs._rows import CHANGING_FIELDS, Head, NewJob, Row
from yatta.jobs._stores.base import (
    CLAIMABLE,
    CREATE_INDEXES,
    FORMAT_VERSION,
    HOLDS_UNIQUE_KEY,
    INSERTED_COLUMNS,
    Inserted,
    Store,
    StoreLockedError,
    as_parameter,
    check_format,
)
from yatta.jobs._stores.lock_files import LockFiles

# Short, so that reads are served between the tries while another connection is writing.
_LOCK_TIMEOUT_MS = 100
# A byte that is not UTF-8 is read as a control character. That leaves the other rows readable, and
# makes its own column bad JSON.
codecs.register_error("yatta.corrupt", lambda error: ("\\u0001", error.end))


def _typed(name: str, kind: str, *, null: bool = False) -> str:
    """SQLite lets any column hold anything, unless it is told not to."""
    allowed = f"typeof({name}) = '{kind}'" + (f" OR {name} IS NULL" if null else "")
    return f"{name} {kind.upper()} CHECK ({allowed})"


# Each statement can be repeated, and the version comes last. So a creation that was cut short
# outside a transaction is finished by the next.
_SCHEMA = (
    f"""CREATE TABLE IF NOT EXISTS yatta_jobs (
    id INTEGER PRIMARY KEY,
    {_typed("state", "text")},
    {_typed("host", "text", null=True)},
    {_typed("claims", "integer")},
    {_typed("attempt", "integer")},
    {_typed("attempts_left", "integer")},
    {_typed("run_at", "integer")},
    {_typed("ended_at", "integer", null=True)},
    {_typed("began_at", "integer", null=True)},
    {_typed("stopped_at", "integer", null=True)},
    {_typed("graph_id", "text")},
    {_typed("handler", "text")},
    {_typed("priority", "integer")},
    {_typed("max_attempts", "integer")},
    {_typed("backoff_ms", "integer")},
    {_typed("timeout_ms", "integer", null=True)},
    {_typed("enqueued_at", "integer")},
    {_typed("unique_key", "text", null=True)},
    worker_id TEXT,
    progress TEXT,
    error TEXT,
    earlier_attempts TEXT,
    arguments TEXT NOT NULL,
    result TEXT
)""",
    *CREATE_INDEXES,
    f"""CREATE TABLE IF NOT EXISTS yatta_job_schedules (
    name TEXT NOT NULL PRIMARY KEY,
    {_typed("definition", "text")},
    {_typed("settled_until", "integer")},
    {_typed("job_id", "integer", null=True)}
)""",
    "CREATE TABLE IF NOT EXISTS yatta_job_format (version INTEGER PRIMARY KEY)",
    (
        f"INSERT INTO yatta_job_format SELECT {FORMAT_VERSION} "
        "WHERE NOT EXISTS (SELECT 1 FROM yatta_job_format)"
    ),
)
_VERSION = "SELECT max(version) FROM yatta_job_format"
_UNCHECKED = {"worker_id", "progress", "error", "earlier_attempts", "arguments", "result"}


def _from_json(fields: Sequence[str]) -> dict[str, str]:
    return {name: f"json_extract(value, '$[{index}]')" for index, name in enumerate(fields)}


# Ids rise with the clock. With AUTOINCREMENT, the id of a job that was rolled back, which its
# caller has seen, would be given to the next.
_INSERT = """
INSERT INTO yatta_jobs (id, {columns})
SELECT (SELECT max(:now, coalesce(max(id) + 1, 0)) FROM yatta_jobs) + key,
    'waiting', 0, 0, {max_attempts}, coalesce({run_at}, :now + {delay}), {graph_id}, {handler},
    {priority}, {max_attempts}, {backoff_ms}, {timeout_ms}, {unique_key}, :now, {arguments}
FROM json_each(:jobs) WHERE true ON CONFLICT DO NOTHING
""".format(columns=INSERTED_COLUMNS, **_from_json(NewJob._fields))

_CLAIMABLE_JOBS = "yatta_jobs INDEXED BY yatta_jobs_claimable"


def _first(where: str) -> str:
    order = "graph_id, handler, priority, run_at, id"
    return (
        f"(SELECT id FROM {_CLAIMABLE_JOBS} WHERE {CLAIMABLE} AND {where} ORDER BY {order} LIMIT 1)"
    )


# From each head, skip to the next priority, or else the next handler, or else the next subsystem.
_HEADS = f"""
FROM yatta_jobs WHERE id IN (
    WITH RECURSIVE heads (id) AS (
        SELECT {_first("true")}
        UNION ALL
        SELECT coalesce(
            {_first("graph_id = j.graph_id AND handler = j.handler AND priority > j.priority")},
            {_first("graph_id = j.graph_id AND handler > j.handler")},
            {_first("graph_id > j.graph_id")}
        ) FROM heads JOIN yatta_jobs AS j USING (id)
    ) SELECT id FROM heads
)"""


class SqliteStore(Store):
    POLL_S = WAIT_POLL_S = 0.075
    # A child would share the parent's record of its file locks, without the locks themselves.
    SURVIVES_FORK = False
    _AMONG_IDS = "id IN (SELECT value FROM json_each(:ids))"
    _FOR_UPDATE = _SKIP_LOCKED = ""  # a transaction that writes has the whole database
    _CLAIMABLE_JOBS = _CLAIMABLE_JOBS
    # SQLite cannot seek to a pair of values that ends with the row's id.
    _DUE_SPANS = "run_at = :run_at AND id >= :id", "run_at > :run_at AND run_at <= :now"
    _NEWEST_IN_STATE = "state = :state AND id < :id", "id DESC"
    _UPDATE_JOBS = (
        "UPDATE yatta_jobs SET "
        + ", ".join(f"{k} = {v}" for k, v in _from_json(CHANGING_FIELDS).items() if k != "id")
        + " FROM json_each(:rows) WHERE yatta_jobs.id = json_extract(value, '$[0]')"
    )

    def __init__(self, path: str) -> None:
        super().__init__()
        self._path = path
        self._place = repr(path)
        self._lock_files = self.new_registry()
        self._db: sqlite3.Connection | None = None
        self._data_version: int | None = None
        self._waiting_since: float | None = None  # for the write lock, over several tries

    @contextmanager
    def transaction(self, *, writes: bool) -> Iterator[int]:
        self.written = []
        try:
            db = self._connection()
            if writes:
                self._waiting_since = self._waiting_since or time.monotonic()
                with retried_transaction(db, self._waiting_since):
                    self._waiting_since = None
                    # A later release may have changed the format since this connected.
                    check_format(db.execute(_VERSION).fetchall()[0][0], self._place)
                    yield self.now()
            else:
                yield self.now()
        except (sqlite3.Error, OSError) as error:
            if isinstance(error, DatabaseError):
                raise
            if isinstance(error, sqlite3.Error) and primary_code(error) == sqlite3.SQLITE_BUSY:
                raise StoreLockedError(f"Another connection is writing to {self._place}.") from None
            self.close()
            raise DatabaseError(f"Cannot use the jobs in {self._place}: {error}.") from error

    def now(self) -> int:
        return time.time_ns() // 1000

    def close(self) -> None:
        if self._db is not None:
            self._db.close()
        self._db = self._data_version = None

    def has_changed(self) -> bool:
        with self.transaction(writes=False):
            [(version,)] = self._connection().execute("PRAGMA data_version").fetchall()
        previous, self._data_version = self._data_version, version
        return bool(version != previous)

    def new_registry(self) -> LockFiles:
        return LockFiles(os.path.realpath(self._path) + "-yatta-hosts")

    def live_hosts(self) -> tuple[set[str], set[str]]:
        return self._lock_files.live_hosts()

    def forget_hosts(self, hosts: Collection[str]) -> None:
        for host in hosts:
            self._lock_files.remove(host)

    def insert(self, jobs: Sequence[NewJob], now: int) -> Inserted:
        rows, is_duplicate = _insert(self._connection(), jobs, now)
        self.written += () if is_duplicate else rows
        return rows, is_duplicate

    def heads(self) -> list[Head]:
        return list(map(Head._make, self._select(Head._fields, _HEADS)))

    def check_connection_type(self, connection: object) -> None:
        if not isinstance(connection, sqlite3.Connection):
            raise TypeError(
                "This queue is in SQLite, so connection must be a sqlite3.Connection, "
                f"not a {type(connection).__name__}"
            )

    def is_ready_for_connections(self) -> bool:
        return True  # the application may hold the write lock, so its connection makes the tables

    def insert_through(self, connection: sqlite3.Connection, jobs: Sequence[NewJob]) -> Inserted:
        file = os.fsdecode(file_of(connection))
        if not (file and os.path.exists(self._path) and os.path.samefile(file, self._path)):
            raise ValueError(
                f"connection is to {file or ':memory:'!r}, but the queue is in {self._place}"
            )
        # A write comes first, because a transaction that has read cannot wait for the write lock.
        try:
            connection.execute("UPDATE yatta_job_format SET version = version WHERE false")
        except sqlite3.OperationalError as error:
            if "no such table" not in str(error):
                raise
            _create(connection)
        if _version(connection) is None:
            _create(connection)
        check_format(_version(connection), self._place)
        return _insert(connection, jobs, self.now())

    async def insert_through_async(self, connection: Any, jobs: Sequence[NewJob]) -> Inserted:
        return self.insert_through(connection, jobs)  # such a connection belongs to its thread

    def _execute(self, sql: str, **parameters: object) -> None:
        self._connection().execute(sql, parameters)

    def _select(self, columns: Sequence[str], rest: str, **parameters: object) -> list[Any]:
        return _select(self._connection(), columns, rest, parameters)

    def _connection(self) -> sqlite3.Connection:
        if self._db is None:
            with ExitStack() as on_failure:
                db = connect(self._path, busy_timeout_ms=_LOCK_TIMEOUT_MS)
                on_failure.callback(db.close)
                if _version(db) is None:
                    with transaction(db):
                        if _version(db) is None:
                            _create(db)
                check_format(_version(db), self._place)
                on_failure.pop_all()
            self._db = db
        return self._db


def _create(db: sqlite3.Connection) -> None:
    for statement in _SCHEMA:
        db.execute(statement)


def _version(db: sqlite3.Connection) -> object:
    if not _select(db, ("name",), "FROM sqlite_master WHERE name = 'yatta_job_format'", {}):
        return None
    return _select(db, ("max(version)",), "FROM yatta_job_format", {})[0][0]


def _insert(db: sqlite3.Connection, jobs: Sequence[NewJob], now: int) -> Inserted:
    """In one statement, so that it is atomic even outside a transaction."""
    while not (cursor := db.execute(_INSERT, {"jobs": as_parameter(jobs), "now": now})).rowcount:
        rest = f"FROM yatta_jobs WHERE unique_key = :key AND {HOLDS_UNIQUE_KEY}"
        if holder := _select(db, Row._fields, rest, {"key": jobs[0].unique_key}):
            return [Row._make(holder[0])], True
    first_id = (cursor.lastrowid or 0) - len(jobs) + 1
    return [rules.enqueue(job, first_id + index, now) for index, job in enumerate(jobs)], False


def _select(
    db: sqlite3.Connection, columns: Sequence[str], rest: str, parameters: dict[str, object]
) -> list[Any]:
    with closing(db.cursor()) as cursor:
        cursor.row_factory = None  # the connection may be the application's
        [(found,)] = cursor.execute(_as_one_value(columns, rest), parameters).fetchall()
    rows: list[Any] = json.loads(found.decode(errors="yatta.corrupt"))
    return rows


@lru_cache
def _as_one_value(columns: tuple[str, ...], rest: str) -> str:
    named = ", ".join(f"{column} AS c{index}" for index, column in enumerate(columns))
    values = ", ".join(
        f"CAST(c{index} AS TEXT)" if column in _UNCHECKED else f"c{index}"
        for index, column in enumerate(columns)
    )
    rows = f"json_group_array(json_array({values}))"
    return f"SELECT CAST({rows} AS BLOB) FROM (SELECT {named} {rest})"
