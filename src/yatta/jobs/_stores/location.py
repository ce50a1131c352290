"""Where a queue is kept: in a SQLite file, or in PostgreSQL.

No message quotes a URL, since it may hold a password.
"""

from __future__ import annotations

import os
import re
import sqlite3
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import parse_qs, unquote

from yatta.db._locks import file_of
from yatta.jobs._stores.enqueue import run_at_once
from yatta.jobs._stores.sqlite import SqliteStore
from yatta.jobs._stores.store import Store

_EXPECTED = "database must be the path of a SQLite file, or a URL that begins with postgresql://"
_POSTGRES = re.compile(r"postgres(ql)?(\+\w+)?://")
_SQLITE = re.compile(r"sqlite(\+\w+)?://(/|$)")
_OTHER_URL_OR_KEYWORDS = re.compile(
    r".*://|postgres(ql)?:|[^/]*:.*@|(.*\s)?(host|dbname|password)\s*=", re.DOTALL
)
# libpq would take what follows a stray @ or / in a password for the host, and quote it in errors.
# With no path it does the same at an @ in the query, where a password may follow.
_HOST = r"(\[[^]@]*]|[^@/?:,]*)(:\d*)?"
_HOSTS = rf"{_HOST}(,{_HOST})*"
_UNAMBIGUOUS = re.compile(rf"[\w+]+://(?!{_HOSTS}\?\w+=[^/]*@)([^@/]*@)?{_HOSTS}(/[^@?]*)?(\?.*)?")

# Names and addresses prove nothing: one server has many, and a copy of it has the same databases,
# tables and system identifier. The microsecond at which a server started tells it from any other.
# A missing table or privilege makes neither of these fail, which would abort a transaction.
_POSTGRES_PLACE = """concat_ws(' ', extract(epoch FROM pg_postmaster_start_time()),
    current_database(), to_regclass('yatta_job_format')::oid)"""
_MAY_ENQUEUE = """NOT current_setting('transaction_read_only')::bool
    AND has_table_privilege(to_regclass('yatta_job_format'), 'SELECT')
    AND has_table_privilege(to_regclass('yatta_jobs'), 'SELECT')
    AND has_table_privilege(to_regclass('yatta_jobs'), 'INSERT')"""


def store_maker(database: str | os.PathLike[str]) -> Callable[[], Store]:
    """Nothing is opened, and psycopg is not imported, until the store is made."""
    if not isinstance(database, str | os.PathLike):
        raise TypeError(f"{_EXPECTED}, not a {type(database).__name__}")
    text = _without_sqlite_scheme(database)
    if _POSTGRES.match(text):
        if not _UNAMBIGUOUS.fullmatch(text):
            raise ValueError(
                "The database's URL is not of the form postgresql://user:password@host:port/name. "
                "In a user's name, a password or a parameter, write @ as %40 and / as %2F."
            )
        return partial(_postgres_store, text)
    if _OTHER_URL_OR_KEYWORDS.match(text) or "\0" in text:
        raise ValueError(_EXPECTED)
    if text in ("", ":memory:"):
        raise ValueError(f"{_EXPECTED}. A database in memory would lose its jobs.")
    return partial(SqliteStore, os.path.abspath(text))


def sqlite_file(database: str | os.PathLike[str]) -> str | None:
    text = _without_sqlite_scheme(database)
    return None if _POSTGRES.match(text) else os.path.abspath(text)


def _without_sqlite_scheme(database: str | os.PathLike[str]) -> str:
    """As in SQLAlchemy, sqlite:///jobs.db is relative, and sqlite:////srv/jobs.db is not."""
    if not (scheme := _SQLITE.match(text := os.fsdecode(database))):
        return text
    path, _, query = text[scheme.end() :].partition("?")
    # Those two concern the application's own connections.
    if unknown := sorted(parse_qs(query).keys() - {"check_same_thread", "timeout"}):
        raise ValueError(f"The database's URL has the parameter {unknown[0]!r}. Leave it out.")
    return unquote(path)


def is_same_file(one: str, other: str) -> bool:
    """Through any link, and whether or not the file has been made yet."""
    try:
        return os.path.samefile(one, other)
    except OSError:
        return os.path.realpath(one) == os.path.realpath(other)


def is_connected_to_file(connection: sqlite3.Connection, file: str) -> bool:
    own = os.fsdecode(file_of(connection))
    return bool(own) and is_same_file(own, file)


def postgres_place_of_store(store: Store) -> str:
    """What identifies the server, the database and the tables, until that server restarts."""
    return str(store._select((_POSTGRES_PLACE,), "")[0][0])


def postgres_place_of_connection(connection: Any) -> str | None:
    """The same, for an application's connection. None if no job could be written through it."""
    from yatta.jobs._stores.postgres_enqueue import PostgresInserter

    asking = PostgresInserter(connection).select((_POSTGRES_PLACE, _MAY_ENQUEUE), "")
    [(place, may_enqueue)] = run_at_once(asking)
    return place if may_enqueue else None


def _postgres_store(url: str) -> Store:
    try:
        from yatta.jobs._stores.postgres import PostgresStore
    except ImportError:  # psycopg is missing, or has found no libpq
        raise ModuleNotFoundError(
            'Jobs in PostgreSQL need psycopg 3 and libpq: pip install "psycopg[binary]", '
            'as Yatta\'s "postgres" extra does.'
        ) from None
    return PostgresStore(url)
