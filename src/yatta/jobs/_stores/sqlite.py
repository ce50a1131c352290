"""Jobs in a SQLite file, for the processes of one machine.

Rows cross in bulk, as one JSON value for each statement. That saves taking the GIL back for each
row, which behind a busy loop takes milliseconds.
"""

from __future__ import annotations

import codecs
import json
import os
import re
import sqlite3
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import lru_cache
from math import inf
from typing import Any

from yatta.db import DatabaseError, transaction
from yatta.db._connect import open_database, use_wal
from yatta.db._locks import describe_writer, file_of, primary_code
from yatta.db._transaction import retried_transaction
from yatta.jobs._rows import Head, NewJob
from yatta.jobs._stores.claims import HEAD_COLUMNS, LINE_INDEXES, UNEXPIRED, LineIndex
from yatta.jobs._stores.drivers import check_suspension, sqlite_driver
from yatta.jobs._stores.enqueue import (
    INSERTED_COLUMNS,
    INSERTED_VALUES,
    Inserted,
    enqueue,
    run_at_once,
)
from yatta.jobs._stores.leases import Handlers
from yatta.jobs._stores.lock_files import LockFiles
from yatta.jobs._stores.migrations import (
    FORMAT_VERSION,
    FormatChange,
    check_format,
    steps_from,
)
from yatta.jobs._stores.store import Store
from yatta.jobs._stores.table import Changes, StoreLockedError, as_json

_POLL_S = 0.075
# Short, so that reads are served between the tries while another connection is writing.
_LOCK_TIMEOUT_MS = 100
_CACHE_KB = 16_000  # a commit for many groups touches pages all over their indexes
# A byte that is not UTF-8 is read as a control character. That leaves the other rows readable, and
# makes its own column bad JSON.
codecs.register_error("yatta.corrupt", lambda error: ("\\u0001", error.end))
# These columns have no check of their type, so a corrupt row may hold anything in them.
_CASTS = {
    **dict.fromkeys(("worker_id", "progress", "error", "earlier_attempts", "result"), "TEXT"),
    **dict.fromkeys(("arguments", "hold", "job_definition", "cron", "timezone"), "TEXT"),
    **dict.fromkeys(("result_types", "group_key", "ordered_in", "context", "starts"), "TEXT"),
    **dict.fromkeys(("max_company", "requeues", "undeclared_until"), "INTEGER"),
    **dict.fromkeys(("turn_at", "expires_at", "failed_id", "parent_id", "generation"), "INTEGER"),
    **dict.fromkeys(("waits_for", "step_key", "value", "error_type"), "TEXT"),
}

# Ids rise with the clock. With AUTOINCREMENT, the id of a job that was rolled back, which its
# caller has seen, would be given to the next.
_NEXT_ID = """max(
    :now, (SELECT coalesce(max(id) + 1, 0) FROM yatta_jobs),
    (SELECT coalesce(max(reserved_id) + 1, 0) FROM yatta_job_format))"""
_INSERT = f"""
INSERT INTO yatta_jobs (id, {INSERTED_COLUMNS}) {{}}
SELECT coalesce(reserved_id, (SELECT {_NEXT_ID}) + key), {INSERTED_VALUES} FROM new"""


def _heads(index: LineIndex) -> str:
    """From each head, skip to the next priority, or else handler, or else subsystem."""

    def first(where: str) -> str:
        order = f"graph_id, handler, priority, {index.time}, id"
        return f"(SELECT id FROM {index.jobs} AND {where} ORDER BY {order} LIMIT 1)"

    return f"""
    SELECT id FROM (
        WITH RECURSIVE heads (id) AS (
            SELECT {first("true")}
            UNION ALL
            SELECT coalesce(
                {first("graph_id = j.graph_id AND handler = j.handler AND priority > j.priority")},
                {first("graph_id = j.graph_id AND handler > j.handler")},
                {first("graph_id > j.graph_id")}
            ) FROM heads JOIN yatta_jobs AS j USING (id)
        ) SELECT id FROM heads
    )"""


_HEADS = f"FROM yatta_jobs WHERE id IN ({' UNION ALL '.join(map(_heads, LINE_INDEXES))})"


class SqliteStore(Store):
    # A child would share the parent's record of its file locks, without the locks themselves.
    SURVIVES_FORK = False

    def __init__(self, path: str, clock: Callable[[], int] | None = None) -> None:
        self._path, self._place = path, repr(path)
        super().__init__(self._place)
        self._clock = clock
        self._lock_files = self.open_leases()
        self._db: sqlite3.Connection | None = None
        self._is_in_wal_mode = False
        self._data_version: int | None = None
        self._waiting_since: float | None = None  # for the write lock, over several tries

    @contextmanager
    def transaction(self, *, writes: bool) -> Iterator[None]:
        self.changes = Changes()
        try:
            db = self._connection()
            if writes:
                self._try_wal(db)
                self._waiting_since = self._waiting_since or time.monotonic()
                with retried_transaction(db, self._waiting_since):
                    self._waiting_since, self.time = None, self.now()
                    # A later release may have changed the format since this connected.
                    check_format(_stored_version(db), self._place)
                    yield
            else:
                with db:
                    db.execute("BEGIN")
                    self.time = self.now()
                    yield
        except (sqlite3.Error, OSError) as error:
            if isinstance(error, DatabaseError):
                raise
            if isinstance(error, sqlite3.Error) and primary_code(error) == sqlite3.SQLITE_BUSY:
                writer = describe_writer(self._path)
                raise StoreLockedError(f"{writer} is writing to {self._place}.") from None
            self.close()
            raise DatabaseError(f"Cannot use the jobs in {self._place}: {error}.") from error

    def now(self) -> int:
        return self._clock() if self._clock else time.time_ns() // 1000

    def close(self) -> None:
        if self._db is not None:
            self._db.close()
        self._db = self._data_version = None

    def poll_interval_s(self, *, is_hosting: bool, is_waiting: bool) -> float:
        return _POLL_S if is_hosting or is_waiting else inf

    def has_changed(self) -> bool:
        with self.transaction(writes=False):
            [(version,)] = self._connection().execute("PRAGMA data_version").fetchall()
        previous, self._data_version = self._data_version, version
        return bool(version != previous)

    def open_leases(self) -> LockFiles:
        return LockFiles(os.path.realpath(self._path) + "-yatta-hosts")

    def check_connection(self, connection: object) -> bool:
        sqlite_driver(connection)
        return True  # the application may hold the write lock, so its connection makes the tables

    async def insert_in_callers_transaction(
        self, connection: object, jobs: Sequence[NewJob], *, may_suspend: bool
    ) -> Inserted:
        is_async, run = sqlite_driver(connection)
        check_suspension(is_async, may_suspend)
        inserted: Inserted = await run(lambda db: self._insert_through(db, jobs))
        return inserted

    def _insert_through(self, connection: sqlite3.Connection, jobs: Sequence[NewJob]) -> Inserted:
        file = os.fsdecode(file_of(connection))
        if not (file and os.path.exists(self._path) and os.path.samefile(file, self._path)):
            raise ValueError(
                f"connection is to {file or ':memory:'!r}, but the queue is in {self._place}"
            )
        with _all_or_nothing(connection):
            self._migrate(connection)
            return run_at_once(enqueue(SqliteInserter(connection), jobs, self.now()))

    def reserve_id(self) -> int:
        self._execute(f"UPDATE yatta_job_format SET reserved_id = {_NEXT_ID}", now=self.time)
        return int(self._select(("reserved_id",), "FROM yatta_job_format")[0][0])

    def heads(self) -> list[Head]:
        return [Head(*each) for each in self._select(HEAD_COLUMNS, _HEADS)]

    def hosts(self) -> tuple[dict[str, Handlers | None], set[str]]:
        return self._lock_files.hosts()

    def _select(self, columns: tuple[str, ...], rest: str, /, **parameters: object) -> list[Any]:
        return _select(self._connection(), columns, rest, parameters)

    def _execute(
        self, sql: str, new: tuple[tuple[str, ...], Sequence[Any]] | None = None, /, **named: object
    ) -> int:
        db = self._connection()
        if new is None:
            return db.execute(_translated(sql), _bound(named)).rowcount
        table, parameters = _new_table(*new)
        db.execute(_translated(f"{table} {sql}"), _bound(named) | parameters)
        # A cursor counts nothing for a statement that begins WITH, and `total_changes` would also
        # count what the application's triggers write.
        return int(db.execute("SELECT changes()").fetchall()[0][0])

    def _update(
        self, changes: str, ids: list[int], columns: tuple[str, ...], /, **parameters: object
    ) -> list[Any]:
        self._execute(f"UPDATE yatta_jobs SET {changes} WHERE id IN :ids", ids=ids, **parameters)
        return self._select(columns, "FROM yatta_jobs WHERE id IN :ids", ids=ids)

    def _lock_due(
        self, head: Head, count: int, columns: tuple[str, ...], **parameters: object
    ) -> list[Any]:
        found: list[Any] = []
        jobs, time = LINE_INDEXES[head.is_grouped]
        parameters |= {**head._asdict(), "now": self.time}
        # In two spans, because SQLite cannot seek to a pair of values that ends with the row's id.
        # The first has no other test of the time, or SQLite would search by that one, and sort.
        for span in (
            f"{time} = :run_at AND id >= :id AND :run_at <= :now",
            f"{time} > :run_at AND {time} <= :now",
        ):
            if wanted := count - len(found):
                rest = (
                    f"FROM {jobs} AND graph_id = :graph_id AND handler = :handler AND "
                    f"priority = :priority AND {span} AND {UNEXPIRED} ORDER BY {time}, id LIMIT :n"
                )
                found += self._select(columns, rest, **parameters, n=wanted)
        return found

    def _inserter(self) -> SqliteInserter:
        return SqliteInserter(self._connection())

    def _forget_hosts(self, hosts: Collection[str]) -> None:
        for host in hosts:
            self._lock_files.remove(host)

    def _connection(self) -> sqlite3.Connection:
        if self._db is None:
            with ExitStack() as on_failure:
                db = open_database(self._path, None, _LOCK_TIMEOUT_MS, sets_wal=False)
                on_failure.callback(db.close)
                db.execute(f"PRAGMA cache_size = -{_CACHE_KB}")
                self._is_in_wal_mode = False
                self._try_wal(db)
                if _version(db) != FORMAT_VERSION:
                    with transaction(db):
                        version = self._migrate(db)
                    self.migration = FormatChange(self._place, version)
                on_failure.pop_all()
            self._db = db
        return self._db

    def _try_wal(self, db: sqlite3.Connection) -> None:
        """The change needs the whole file, and a caller may be waiting with a transaction open."""
        if not self._is_in_wal_mode:
            with suppress(sqlite3.OperationalError):
                use_wal(db)
                self._is_in_wal_mode = True

    def _migrate(self, db: sqlite3.Connection) -> int | None:
        """Under the write lock, without which no host can claim. Returns the format it found."""
        version: int | None = _version(db)
        live_hosts = self._lock_files.describe_hosts
        try:
            for statement in steps_from(version, self._place, live_hosts, is_sqlite=True):
                db.execute(statement)
        except sqlite3.OperationalError as error:
            if primary_code(error) != sqlite3.SQLITE_LOCKED:
                raise
            raise DatabaseError(
                f"The jobs in {self._place} cannot be migrated through a connection that is in the "
                "middle of a query. Fetch all its rows first, or run `yatta jobs migrate`."
            ) from None
        return version


class SqliteInserter:
    """It holds the write lock, so no other transaction can take a key or leave one free."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    async def select(self, columns: tuple[str, ...], rest: str, **parameters: object) -> list[Any]:
        return _select(self._db, columns, rest, parameters)

    async def change(self, sql: str, **parameters: object) -> int:
        return self._db.execute(_translated(sql), _bound(parameters)).rowcount

    async def insert(self, jobs: Sequence[NewJob], now: int, hold: str | None) -> Sequence[int]:
        table, parameters = _new_table(NewJob._fields, jobs)
        parameters |= {"now": now, "hold": hold}
        last_id = self._db.execute(_INSERT.format(table), parameters).lastrowid or 0
        return range(last_id - len(jobs) + 1, last_id + 1)


@contextmanager
def _all_or_nothing(db: sqlite3.Connection) -> Iterator[None]:
    """Hold the write lock, in the application's transaction or, if it has none, in a short one."""
    # This write makes `sqlite3` begin a transaction, if the connection is one that does so. And it
    # comes first, because a transaction that has read cannot wait for the write lock.
    write = "UPDATE yatta_job_format SET version = version WHERE false"
    try:
        db.execute(write)
    except sqlite3.OperationalError as error:
        if "no such table" not in str(error):
            raise
        db.execute("CREATE TABLE IF NOT EXISTS yatta_job_format (version INTEGER PRIMARY KEY)")
        db.execute(write)
    if not db.in_transaction:
        # A savepoint whose commit failed would stay open, and take in the application's next rows.
        with transaction(db):
            yield
        return
    db.execute("SAVEPOINT yatta_enqueue")
    try:
        db.execute(write)
        yield
    except BaseException:
        if db.in_transaction:
            db.execute("ROLLBACK TO yatta_enqueue")
        raise
    finally:
        if db.in_transaction:
            db.execute("RELEASE yatta_enqueue")


def _version(db: sqlite3.Connection) -> Any:
    has_table = _select(db, ("1",), "FROM sqlite_master WHERE name = 'yatta_job_format'", {})
    return _stored_version(db) if has_table else None


def _stored_version(db: sqlite3.Connection) -> Any:
    return _select(db, ("max(version)",), "FROM yatta_job_format", {})[0][0]


def _select(
    db: sqlite3.Connection, columns: tuple[str, ...], rest: str, parameters: dict[str, object]
) -> list[Any]:
    # The connection may be the application's, with factories of its own.
    text_factory, db.text_factory = db.text_factory, bytes
    try:
        with closing(db.cursor()) as cursor:
            cursor.row_factory = None
            [(found,)] = cursor.execute(_as_one_value(columns, rest), _bound(parameters)).fetchall()
    finally:
        db.text_factory = text_factory
    rows: list[Any] = json.loads(found.decode(errors="yatta.corrupt"))
    return rows


def _bound(parameters: dict[str, object]) -> dict[str, object]:
    return {k: as_json(v) if isinstance(v, list) else v for k, v in parameters.items()}


@lru_cache(maxsize=256)
def _translated(sql: str) -> str:
    sql = re.sub(r"FOR ((KEY )?SHARE|(NO KEY )?UPDATE)( SKIP LOCKED)?", "", sql)
    sql = re.sub(r"octet_length\((\w+)\)", r"length(CAST(\1 AS BLOB))", sql)
    sql = re.sub(r"EACH (:\w+)", r"(SELECT value FROM json_each(\1)) AS each", sql)
    sql = sql.replace("AMONG", "IN").replace("greatest(", "max(").replace("least(", "min(")
    return re.sub(r"IN (:\w+)", r"IN (SELECT value FROM json_each(\1))", sql)


@lru_cache(maxsize=256)
def _as_one_value(columns: tuple[str, ...], rest: str) -> str:
    names = [f"c{index}" for index in range(len(columns))]
    values = (
        f"CAST({name} AS {_CASTS[column]})" if column in _CASTS else name
        for name, column in zip(names, columns, strict=True)
    )
    return _translated(
        f"WITH found ({', '.join(names)}) AS (SELECT {', '.join(columns)} {rest}) "
        f"SELECT json_group_array(json_array({', '.join(values)})) FROM found"
    )


def _new_table(names: tuple[str, ...], rows: Sequence[Any]) -> tuple[str, dict[str, object]]:
    """A table named `new`, and its parameters. Only the columns that vary cross as JSON."""
    selected, varying, parameters = ["key"], list[Any](), dict[str, object]()
    for name, values in zip(names, zip(*rows, strict=True), strict=True):
        if values.count(values[0]) == len(values):
            parameters[f"new_{name}"] = values[0]
            selected.append(f":new_{name} AS {name}")
        else:
            selected.append(f"json_extract(value, '$[{len(varying)}]') AS {name}")
            varying.append(values)
    parameters["new"] = as_json(list(zip(*varying, strict=True)) or [0] * len(rows))
    return f"WITH new AS (SELECT {', '.join(selected)} FROM json_each(:new))", parameters
