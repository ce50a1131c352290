"""Finds a queue's tables in PostgreSQL, and makes or migrates them if that is needed."""

from __future__ import annotations

from math import inf
from typing import Any

from psycopg import errors

from yatta.db import DatabaseError
from yatta.jobs._rows import SECOND
from yatta.jobs._stores.migrations import (
    FORMAT_VERSION,
    FormatChange,
    is_older,
    refuse_beside,
    steps_from,
)
from yatta.jobs._stores.postgres_connection import NOW, WatchedConnection, translated
from yatta.jobs._stores.postgres_hosts import is_known_dead
from yatta.jobs._stores.table import StoreLockedError

_MIGRATION_LOCK = int.from_bytes(b"yattajob")
# Its waits are short, because everyone else who wants a table waits behind them. If its process
# freezes, the server ends it, and so frees the tables.
_BEGIN_MIGRATION = (
    "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = '1s'; "
    "SET LOCAL statement_timeout = 0; SET LOCAL idle_in_transaction_session_timeout = '10s'"
)
# The first queue on the search_path, and whether it is this one. Nobody chose the default path's
# first schema, "$user", so a queue that was made before that schema existed is not left behind.
_FIRST_QUEUE = """
SELECT relnamespace::regnamespace::text,
    nspname = current_schema OR current_setting('search_path') = '"$user", public'
FROM unnest(current_schemas(false)) WITH ORDINALITY AS path (name, place)
JOIN pg_namespace ON nspname = name
JOIN pg_class ON relnamespace = pg_namespace.oid AND relname = 'yatta_job_format'
ORDER BY place LIMIT 1"""
_HAS_FORMAT_2 = """
SELECT 1 FROM pg_class WHERE relnamespace = :schema::regnamespace AND relname = 'yatta_job_hints'"""
_LIVE_HOSTS = f"""
SELECT id, machine, pid, (expires_at - {NOW}) / {SECOND} + 1
FROM yatta_job_hosts WHERE expires_at > {NOW} ORDER BY id"""


class Schema:
    def __init__(self, connection: WatchedConnection, place: str) -> None:
        self._connection = connection
        self._place = place

    def prepare(self) -> FormatChange:
        encoding = self._connection.info.parameter_status("server_encoding")
        if encoding not in ("UTF8", "SQL_ASCII"):  # it could not store every result
            raise DatabaseError(
                f"Jobs need a database whose encoding is UTF8, and that of {self._place} "
                f"is {encoding}."
            )
        try:
            # The first look has a transaction of its own. Otherwise a process that waits for its
            # turn to migrate would keep a lock that the one whose turn it is has to wait for.
            self._connection.execute(_BEGIN_MIGRATION)
            schema, version = self._find_queue()
            self._connection.execute("COMMIT")
            if version is None or is_older(version):
                return self._migrate_or_advise(schema, version)
        except (errors.LockNotAvailable, errors.DeadlockDetected):
            raise StoreLockedError(
                f"Another transaction is migrating the jobs in {self._place}, or has a lock on "
                "their tables."
            ) from None
        return FormatChange(self._place_of(schema))

    def _find_queue(self) -> tuple[str | None, int | None]:
        """Its schema and its format, if it exists."""
        for schema, is_ours in self._select(_FIRST_QUEUE):
            if is_ours:
                sql = f"SELECT max(version) FROM {schema}.yatta_job_format"
                return schema, self._connection.execute(sql.encode()).fetchall()[0][0]
            if not self._select(_HAS_FORMAT_2, schema=schema):
                raise DatabaseError(
                    f"In {self._place}, the schema {schema} has a queue in format 1, and an "
                    "empty one would hide it. Put that schema first on the search_path to use it, "
                    "or leave it out."
                )
        return None, None

    def _migrate_or_advise(self, schema: str | None, version: int | None) -> FormatChange:
        try:
            return self._migrate()
        except errors.InsufficientPrivilege as error:
            place = self._place_of(schema)
            need = (
                f"The jobs in {place} must be migrated from format {version} to {FORMAT_VERSION}"
                if version
                else f"The tables for jobs must be made in {place}"
            )
            raise DatabaseError(
                f"{need}, which this role may not do: {error.diag.message_primary}. "
                "Run `yatta jobs migrate`, with --database set to the URL of a role that may."
            ) from None

    def _migrate(self) -> FormatChange:
        def live_hosts() -> list[str]:
            assert version is not None
            # Asked before the lock too, so that a refusal holds up no job and no renewal.
            refuse_beside(self._describe_hosts(), version, place)
            # This waits for each transaction that has read the format, and keeps new hosts out.
            connection.execute("LOCK yatta_job_format, yatta_job_hosts")
            return self._describe_hosts()

        connection = self._connection
        connection.execute(_BEGIN_MIGRATION)
        self._select(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
        schema, version = self._find_queue()
        # With only its own schema in sight, no statement can touch a queue later on the path.
        path = "set_config('search_path', coalesce(:schema, quote_ident(current_schema), ''), true)"
        place = self._place_of(self._select(f"SELECT {path}", schema=schema)[0][0])
        connection.max_silence_s = inf  # a large index takes long to build
        for statement in steps_from(version, place, live_hosts, is_sqlite=False):
            connection.execute(statement.encode())
        connection.execute("COMMIT")
        connection.max_silence_s = None
        return FormatChange(place, version)

    def _describe_hosts(self) -> list[str]:
        """A host that was killed on another machine looks alive until its lease runs out."""
        return [
            f"{host} (pid {pid} on {machine.split(' ')[0] if machine else 'an unknown machine'}, "
            f"with {left_s} s of its lease left)"
            for host, machine, pid, left_s in self._select(_LIVE_HOSTS)
            if not is_known_dead(machine, pid)
        ]

    def _place_of(self, schema: str | None) -> str:
        """Two roles may have different search paths, so what concerns a migration names this."""
        return f"the schema {schema} of {self._place}" if schema else self._place

    def _select(self, sql: str, **parameters: object) -> list[Any]:
        return self._connection.execute(translated(sql), parameters or None).fetchall()
