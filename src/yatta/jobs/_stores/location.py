"""Checks where a queue is kept. No message quotes a URL, since it may hold a password."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from functools import partial

from yatta.jobs._stores.sqlite import SqliteStore
from yatta.jobs._stores.store import Store

_EXPECTED = "database must be the path of a SQLite file, or a URL that begins with postgresql://"
_POSTGRES = re.compile(r"postgres(ql)?://")
_OTHER_URL_OR_KEYWORDS = re.compile(
    r".*://|postgres(ql)?:|(.*\s)?(host|dbname|password)\s*=", re.DOTALL
)
# libpq would take what follows a stray @ or / in a password for the host, and quote it in errors.
# With no path it does the same at an @ in the query, where a password may follow.
_HOST = r"(\[[^]@]*]|[^@/?:,]*)(:\d*)?"
_USER = r"(?![^@/]*\?\w+=)[^@/]*@"
_UNAMBIGUOUS = re.compile(rf"\w+://({_USER})?{_HOST}(,{_HOST})*(/[^@?]*(\?.*)?|\?[^@]*)?")


def store_maker(database: str | os.PathLike[str]) -> Callable[[], Store]:
    """Nothing is opened, and psycopg is not imported, until the store is made."""
    if not isinstance(database, str | os.PathLike):
        raise TypeError(f"{_EXPECTED}, not a {type(database).__name__}")
    text = os.fsdecode(database)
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


def _postgres_store(url: str) -> Store:
    try:
        from yatta.jobs._stores.postgres import PostgresStore
    except ImportError:  # psycopg is missing, or has found no libpq
        raise ModuleNotFoundError(
            'Jobs in PostgreSQL need psycopg 3 and libpq: pip install "psycopg[binary]", '
            'as Yatta\'s "postgres" extra does.'
        ) from None
    return PostgresStore(url)
