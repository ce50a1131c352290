"""Reaches an application's connection through whichever library it belongs to.

No library is imported here until a connection of its own has been given.
"""

from __future__ import annotations

import re
import sqlite3
import sys
from collections.abc import Awaitable, Callable
from typing import Any

PARAMETER = re.compile(r"(?<!:):(\w+)")

Fetch = Callable[[str, dict[str, Any]], Awaitable[Any]]  # the one value that a statement selects
Work = Callable[[sqlite3.Connection], Any]

_OR_SQLALCHEMY = "or a SQLAlchemy Session or Connection"


def check_suspension(is_async: bool, may_suspend: bool) -> None:
    if is_async and not may_suspend:
        raise TypeError("An async connection needs `await jobs.options(...).enqueue(...)`")


def postgres_driver(connection: Any) -> tuple[bool, Fetch]:
    """Whether it is async, and the way to query through it."""
    connection = _unscoped(connection)

    async def through_psycopg(sql: str, parameters: dict[str, Any]) -> Any:
        psycopg, query = sys.modules["psycopg"], PARAMETER.sub(r"%(\1)s", sql)
        if isinstance(connection, psycopg.Connection):
            with psycopg.Cursor(connection, row_factory=psycopg.rows.tuple_row) as cursor:
                return cursor.execute(query, parameters, prepare=False).fetchone()[0]
        async with psycopg.AsyncCursor(connection, row_factory=psycopg.rows.tuple_row) as cursor:
            await cursor.execute(query, parameters, prepare=False)
            return (await cursor.fetchone())[0]

    async def through_psycopg2(sql: str, parameters: dict[str, Any]) -> Any:
        with connection.cursor(cursor_factory=sys.modules["psycopg2.extensions"].cursor) as cursor:
            cursor.execute(PARAMETER.sub(r"%(\1)s", sql), parameters)
            return cursor.fetchone()[0]

    async def through_asyncpg(sql: str, parameters: dict[str, Any]) -> Any:
        names = list(dict.fromkeys(PARAMETER.findall(sql)))
        query = PARAMETER.sub(lambda found: f"${names.index(found[1]) + 1}", sql)
        return await connection.fetchval(query, *(parameters[name] for name in names))

    async def through_sqlalchemy(sql: str, parameters: dict[str, Any]) -> Any:
        result = (await _connection_of(connection, "postgresql")).execute(
            sys.modules["sqlalchemy"].text(sql), parameters
        )
        return (await result if _is_async_sqlalchemy(connection) else result).scalar_one()

    if _is(connection, "psycopg", "Connection", "AsyncConnection"):
        return _is(connection, "psycopg", "AsyncConnection"), through_psycopg
    if _is(connection, "psycopg2.extensions", "connection"):
        return False, through_psycopg2
    if _is(connection, "asyncpg", "Connection"):
        return True, through_asyncpg
    if _is_sqlalchemy(connection):
        return _is_async_sqlalchemy(connection), through_sqlalchemy
    raise TypeError(
        "This queue is in PostgreSQL, so connection must be a psycopg 3, psycopg2 or asyncpg "
        f"connection, {_OR_SQLALCHEMY}, not a {type(connection).__name__}"
    )


def sqlite_driver(connection: Any) -> tuple[bool, Callable[[Work], Awaitable[Any]]]:
    """Whether it is async, and the way to run a function of its `sqlite3.Connection`."""
    connection = _unscoped(connection)

    async def directly(work: Work) -> Any:
        return work(connection)

    async def through_sqlalchemy(work: Work) -> Any:
        # The statement tells SQLAlchemy that it has a transaction to commit.
        own = await _connection_of(connection, "sqlite")
        if not _is_async_sqlalchemy(connection):
            own.exec_driver_sql("SELECT 1").close()
            return work(own.connection.driver_connection)
        (await own.exec_driver_sql("SELECT 1")).close()
        # aiosqlite has no public way to run a function on its connection's thread.
        aiosqlite = (await own.get_raw_connection()).driver_connection
        return await aiosqlite._execute(work, aiosqlite._conn)

    if isinstance(connection, sqlite3.Connection):
        return False, directly
    if _is_sqlalchemy(connection):
        return _is_async_sqlalchemy(connection), through_sqlalchemy
    raise TypeError(
        f"This queue is in SQLite, so connection must be a sqlite3.Connection, {_OR_SQLALCHEMY}, "
        f"not a {type(connection).__name__}"
    )


async def _connection_of(given: Any, dialect: str) -> Any:
    """SQLAlchemy's connection: the one that was given, or a session's."""
    if _is(given, "sqlalchemy.orm", "Session"):
        given = given.connection()
    elif _is(given, "sqlalchemy.ext.asyncio", "AsyncSession"):
        given = await given.connection()
    if given.dialect.name != dialect:
        raise ValueError(f"connection is to {given.dialect.name}, but the queue is in {dialect}")
    return given


def _unscoped(connection: Any) -> Any:
    """A scoped session stands for the caller's own, which another thread would not find."""
    is_scoped = _is(connection, "sqlalchemy.orm", "scoped_session") or _is(
        connection, "sqlalchemy.ext.asyncio", "async_scoped_session"
    )
    return connection() if is_scoped else connection


def _is_sqlalchemy(connection: object) -> bool:
    return (
        _is(connection, "sqlalchemy.orm", "Session")
        or _is(connection, "sqlalchemy", "Connection")
        or _is_async_sqlalchemy(connection)
    )


def _is_async_sqlalchemy(connection: object) -> bool:
    return _is(connection, "sqlalchemy.ext.asyncio", "AsyncSession", "AsyncConnection")


def _is(value: object, module: str, *classes: str) -> bool:
    found = sys.modules.get(module)
    return found is not None and isinstance(value, tuple(getattr(found, each) for each in classes))
