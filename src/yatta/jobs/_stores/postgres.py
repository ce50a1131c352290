"""Jobs in PostgreSQL, for many machines.

Nothing here outlives a transaction, so a transaction pooler such as PgBouncer can stand between.
"""

from __future__ import annotations

import secrets
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from math import inf
from time import monotonic, monotonic_ns, time_ns
from typing import Any

import psycopg
from psycopg import errors

from yatta.jobs._rows import SECOND, Head, NewJob, Row
from yatta.jobs._stores.claims import HEAD_COLUMNS, LINE_INDEXES, UNEXPIRED, LineIndex
from yatta.jobs._stores.drivers import check_suspension
from yatta.jobs._stores.enqueue import Inserted, enqueue, run_at_once
from yatta.jobs._stores.leases import Handlers, handlers_from_json
from yatta.jobs._stores.migrations import FORMAT_VERSION, check_format, is_older
from yatta.jobs._stores.postgres_connection import (
    CHANNEL,
    NOW,
    Listener,
    PostgresServer,
    WatchedConnection,
    as_parameter,
    new_table,
    translated,
)
from yatta.jobs._stores.postgres_enqueue import PostgresInserter, on_a_thread
from yatta.jobs._stores.postgres_hosts import HostRows, is_known_dead
from yatta.jobs._stores.postgres_schema import Schema
from yatta.jobs._stores.store import Store
from yatta.jobs._stores.table import SKIP_LOCKED, Changes, as_json

_POLL_S = 0.5
_WAIT_POLL_S = 0.05  # the end of a job is not notified, since notifying commits take turns
_WATCH_S = 5.0  # a caller's transaction that takes longer is left for the hosts' polls to find
_READ_ONLY_S = 5.0  # how long a connection that cannot write is kept for reads

_LOCAL_SETTINGS = {
    "lock_timeout": "100ms",  # then other work is done before the next try
    "statement_timeout": "25s",
    "idle_in_transaction_session_timeout": "5s",  # frees the rows that a frozen host has locked
    # A queue's statistics are always stale, and each statement here is written for one index.
    **dict.fromkeys(("enable_seqscan", "enable_bitmapscan", "enable_sort", "jit"), "off"),
    **dict.fromkeys(("enable_hashjoin", "enable_mergejoin", "enable_incremental_sort"), "off"),
}
_FIRST_STATEMENTS = "SELECT {}, {}, {}; {}".format(
    NOW,
    "current_setting('transaction_read_only')::bool",
    ", ".join(f"set_config('{name}', '{value}', true)" for name, value in _LOCAL_SETTINGS.items()),
    "SELECT max(version) FROM yatta_job_format",
)
_IDENTITY = ("current_database()", "to_regclass('yatta_job_format')::oid::bigint")


def _heads(index: LineIndex) -> str:
    def first(where: str) -> str:
        order = f"graph_id, handler, priority, {index.time}, id"
        columns = ", ".join(HEAD_COLUMNS)
        return f"SELECT {columns} FROM {index.jobs} AND {where} ORDER BY {order} LIMIT 1"

    past = "(graph_id, handler, priority) > (heads.graph_id, heads.handler, heads.priority)"
    return f"""(
        WITH RECURSIVE heads AS (
            ({first("true")}) UNION ALL SELECT next.* FROM heads, LATERAL ({first(past)}) AS next
        ) SELECT * FROM heads
    )"""


_HEADS = f"FROM ({' UNION ALL '.join(map(_heads, LINE_INDEXES))}) AS found"
_ITSELF = "SELECT 1 FROM yatta_jobs AS free WHERE free.id = yatta_jobs.id"
# Only FOR UPDATE yields to the lock of a transaction that was given this job as a duplicate.
_DUE = [
    f"""FROM {jobs} AND graph_id = :graph_id AND handler = :handler AND priority = :priority
        AND ({time}, id) >= (:run_at, :id) AND {time} <= :now AND {UNEXPIRED}
        AND (unique_key IS NULL OR EXISTS ({_ITSELF} FOR UPDATE SKIP LOCKED))
    ORDER BY {time}, id LIMIT :n {SKIP_LOCKED}"""
    for jobs, time in LINE_INDEXES
]
# A duplicate that such locks have kept for a second counts as begun, and so gets no more of them.
_MARK_CLAIMED = f"""
UPDATE yatta_jobs SET claims = 1 WHERE id = :id AND claims = 0 AND unique_key || '' IS NOT NULL
    AND run_at + {SECOND} < :now AND EXISTS ({_ITSELF} {SKIP_LOCKED})
    AND NOT EXISTS ({_ITSELF} FOR UPDATE SKIP LOCKED)"""


class PostgresStore(Store):
    SURVIVES_FORK = True

    def __init__(self, url: str, clock: Callable[[], int] | None = None) -> None:
        self._server = PostgresServer(url)
        super().__init__(self._server.place)
        self._clock = clock  # in place of the server's
        self._connection: WatchedConnection | None = None
        self._connected_at = 0.0
        self._identity: list[Any] | None = None
        self._payload = secrets.token_hex(8)  # tells this store's notifications from others'
        self._clock_offset = (time_ns() - monotonic_ns()) // 1000
        # The callers' transactions that have enqueued, by id, and until when to watch each. They do
        # not notify, since one that has cannot be prepared, and waits for others at its commit.
        self._watched: dict[int, float] = {}

    @contextmanager
    def transaction(self, *, writes: bool) -> Iterator[None]:
        self.changes = Changes()
        try:
            connection, version = self._begin(writes)
            try:
                check_format(version, self._server.place)
                yield
            except BaseException:
                self._roll_back(connection)
                raise
            changes = self.changes
            is_news = changes.claimable or changes.has_hints or changes.needs_poll
            connection.execute(f"{self._notify() if is_news else ''}COMMIT".encode())
            return
        except psycopg.Error as error:
            if self._connection is not None and self._connection.info.transaction_status:
                self.close()
            failure = self._server.explain(error)
        raise failure from None

    def now(self) -> int:
        return self._clock() if self._clock else monotonic_ns() // 1000 + self._clock_offset

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
        self._connection = None

    def poll_interval_s(self, *, is_hosting: bool, is_waiting: bool) -> float:
        if self._watched:
            return 0
        return _WAIT_POLL_S if is_waiting else _POLL_S if is_hosting else inf

    def has_changed(self) -> bool:
        for number, until in self._watched.copy().items():
            if until < monotonic():
                del self._watched[number]
        if watched := list(self._watched):
            with self.transaction(writes=False):
                rest = "FROM json_array_elements_text(:watched) AS number"
                columns = "number::bigint", "txid_status(number::bigint)"
                found = self._select(columns, rest, watched=watched)
                if ended := [number for number, status in found if status != "in progress"]:
                    self._execute(self._notify())
            for number in ended:
                del self._watched[number]
        return True

    def listen(self, on_change: Callable[[], None]) -> Callable[[], None]:
        return Listener(self._server, self._payload, on_change).stop

    def open_leases(self) -> HostRows:
        return HostRows(self._server)

    def check_connection(self, connection: object) -> bool:
        PostgresInserter(connection)
        return self._identity is not None

    async def insert_in_callers_transaction(
        self, connection: Any, jobs: Sequence[NewJob], *, may_suspend: bool
    ) -> Inserted:
        inserter = PostgresInserter(connection)
        check_suspension(inserter.is_async, may_suspend)
        if may_suspend and not inserter.is_async:
            return await on_a_thread(lambda: run_at_once(self._insert_through(inserter, jobs)))
        return await self._insert_through(inserter, jobs)

    def reserve_id(self) -> int:
        """By an insert that is undone, because `nextval` would need a grant of its own."""
        self._execute("SAVEPOINT reserving")
        [job_id] = run_at_once(self._inserter().insert([NewJob("", "")], self.time, None))
        self._execute("ROLLBACK TO reserving")
        return job_id

    def heads(self) -> list[Head]:
        return [Head(*each) for each in self._select(("*",), _HEADS)]

    def hosts(self) -> tuple[dict[str, Handlers | None], set[str]]:
        columns = "id", "handlers", f"expires_at > {NOW}", "machine", "pid"
        hosts = self._select(columns, "FROM yatta_job_hosts")
        live = {
            host: handlers_from_json(handlers)
            for host, handlers, is_leased, *where in hosts
            if is_leased and not is_known_dead(*where)
        }
        return live, {host for host, *_ in hosts} - live.keys()

    def _select(self, columns: tuple[str, ...], rest: str, /, **parameters: object) -> list[Any]:
        return self._run(f"SELECT {', '.join(columns)} {rest}", parameters).fetchall()

    def _execute(
        self, sql: str, new: tuple[tuple[str, ...], Sequence[Any]] | None = None, /, **named: object
    ) -> int:
        if new is not None:
            sql, named["new"] = f"WITH {new_table(new[0])} {sql}", as_parameter(new[1])
        return self._run(sql, named).rowcount

    def _update(
        self, changes: str, ids: list[int], columns: tuple[str, ...], /, **parameters: object
    ) -> list[Any]:
        sql = f"UPDATE yatta_jobs SET {changes} WHERE id IN :ids RETURNING {', '.join(columns)}"
        return self._run(sql, {"ids": ids, **parameters}).fetchall()

    def _lock_due(
        self, head: Head, count: int, columns: tuple[str, ...], **parameters: object
    ) -> list[Any]:
        parameters |= {**head._asdict(), "now": self.time, "n": count}
        due = self._select(columns, _DUE[head.is_grouped], **parameters)
        if not due or due[0][1] != head.id:
            self._execute(_MARK_CLAIMED, id=head.id, now=self.time)
        return due

    def _let_go(self, row: Row) -> bool:
        """The unique index makes this wait for a transaction that has inserted the same key."""
        self._execute("SAVEPOINT releasing")
        try:
            super()._let_go(row)
        except errors.LockNotAvailable:
            self._execute("ROLLBACK TO releasing")
            return False
        self._execute("RELEASE releasing")
        return True

    def _inserter(self) -> PostgresInserter:
        assert self._connection is not None
        return PostgresInserter(self._connection)

    def _forget_hosts(self, hosts: Collection[str]) -> None:
        self._execute("DELETE FROM yatta_job_hosts WHERE id IN :keys", keys=list(hosts))

    def _run(self, sql: str, parameters: dict[str, object]) -> psycopg.Cursor[Any]:
        assert self._connection is not None
        bound = {k: as_json(v) if isinstance(v, list) else v for k, v in parameters.items()}
        return self._connection.execute(translated(sql), bound or None)

    def _notify(self) -> str:
        # Commits that notify take one lock in turn, and to give up on it is to lose one's place.
        return f"SET LOCAL lock_timeout = 0; NOTIFY {CHANNEL}, '{self._payload}'; "

    async def _insert_through(self, db: PostgresInserter, jobs: Sequence[NewJob]) -> Inserted:
        [(now, *identity)] = await db.select((NOW, *_IDENTITY), "")
        if identity != self._identity:
            self._identity = None  # in case the tables have been made anew
            raise ValueError(
                f"connection does not see the queue's tables, which are in {self._server.place}. "
                "It must be to the same database, with the same search_path."
            )
        columns = "max(version)", "txid_current()"
        [(version, number)] = await db.select(columns, "FROM yatta_job_format")
        # The store has seen to the tables. An older format is what an older snapshot shows.
        if version is not None and not is_older(version):
            check_format(version, self._server.place)
        inserted = await enqueue(db, jobs, self._clock() if self._clock else now)
        self._watched[number] = monotonic() + _WATCH_S
        return inserted

    def _begin(self, writes: bool) -> tuple[WatchedConnection, int]:
        """Also returns the format, which a later release may change at any time."""
        if self._connection is not None and self._identity is not None:
            # The server may have closed it, or a failover may have left it on a standby. That one
            # may have stopped replicating, and then a host would never see a reason to write.
            with suppress(psycopg.Error):
                version, is_read_only = self._begin_on(self._connection, writes)
                is_old = monotonic() >= self._connected_at + _READ_ONLY_S
                if not (is_read_only and (writes or is_old)):
                    return self._connection, version
        self.close()
        self._connection, self._connected_at = self._server.connect(), monotonic()
        try:
            self._prepare(self._connection)
        except BaseException:
            self.close()
            raise
        return self._connection, self._begin_on(self._connection, writes)[0]

    def _begin_on(self, connection: WatchedConnection, writes: bool) -> tuple[int, bool]:
        level = "READ COMMITTED" if writes else "REPEATABLE READ"
        cursor = connection.execute(f"BEGIN ISOLATION LEVEL {level}; {_FIRST_STATEMENTS}".encode())
        cursor.nextset()
        [(now, is_read_only, *_)] = cursor.fetchall()
        self._clock_offset = now - monotonic_ns() // 1000
        self.time = self._clock() if self._clock else now
        cursor.nextset()
        return cursor.fetchall()[0][0], is_read_only

    def _prepare(self, connection: WatchedConnection) -> None:
        change = Schema(connection, self._server.place).prepare()
        if change.from_version != FORMAT_VERSION or self.migration.from_version == FORMAT_VERSION:
            self.migration = change  # a later connection must not hide what an earlier one did
        self._identity = list(self._select(_IDENTITY, "")[0])

    def _roll_back(self, connection: WatchedConnection) -> None:
        try:
            connection.execute("ROLLBACK")
        except psycopg.Error:
            self.close()
