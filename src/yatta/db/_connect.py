"""Opens a database, and explains why when it cannot."""

from __future__ import annotations

import os
import sqlite3
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from yatta.db._errors import DatabaseError
from yatta.db._locks import LOCK_TIMEOUT_S, primary_code, retry_while_locked
from yatta.db._migrate import migrate, pending
from yatta.db._scripts import Migrations, find

_SMALLEST_PAGE_BYTES = 512
_NOT_A_DATABASE = "the file is not a SQLite database"


def connect(
    path: str | os.PathLike[str],
    migrations: Migrations | None = None,
    *,
    busy_timeout_ms: float = 5_000,
) -> sqlite3.Connection:
    """Open a database in WAL mode, with foreign keys on, and bring its schema up to date.

    `migrations` is a folder of numbered `.sql` files, or a list of scripts. Outside
    `transaction`, each statement commits by itself. When there is nothing to migrate, this
    takes no write lock, so it is cheap enough to call once in each task.
    """
    if not 0 <= busy_timeout_ms < 2**31:
        raise ValueError(f"busy_timeout_ms must be from 0 to {2**31 - 1}, not {busy_timeout_ms!r}")
    known = None if migrations is None else find(migrations)
    file = Path(path).absolute()
    # Refuse a file that is too small to be a database. SQLite would treat a file of one byte as
    # empty, and write over it.
    if os.path.isfile(file) and 0 < os.path.getsize(file) < _SMALLEST_PAGE_BYTES:
        raise _cannot_open(file, _NOT_A_DATABASE)
    try:
        with ExitStack() as on_failure:
            db = sqlite3.connect(path, timeout=busy_timeout_ms / 1000, isolation_level=None)
            on_failure.enter_context(closing(db))
            # Check the migrations before any PRAGMA writes to the file, so that a database that
            # they do not fit is left as it was.
            behind = known is not None and retry_while_locked(partial(pending, db, known))
            retry_while_locked(lambda: db.execute("PRAGMA journal_mode = WAL").fetchall())
            retry_while_locked(lambda: db.execute("PRAGMA synchronous = FULL"))
            if known and behind:
                migrate(db, known)
            db.execute("PRAGMA foreign_keys = ON")
            on_failure.pop_all()
    except DatabaseError:
        raise
    except sqlite3.Error as error:
        raise _cannot_open(file, _diagnose(file, error)) from error
    return db


def _cannot_open(file: Path, why: str) -> DatabaseError:
    return DatabaseError(f"Cannot open {str(file)!r}: {why}.")


def _diagnose(file: Path, error: sqlite3.Error) -> str:
    """Say why the database could not be opened, more exactly than SQLite's message does."""
    code = primary_code(error)
    if code == sqlite3.SQLITE_NOTADB:
        return _NOT_A_DATABASE
    if code == sqlite3.SQLITE_BUSY:
        return f"another connection has kept it locked for {LOCK_TIMEOUT_S:g} s"
    if os.path.isdir(file):
        return "it is a folder"
    if not os.path.isdir(file.parent):
        return "its folder does not exist"
    if not os.access(file.parent, os.W_OK):
        return "its folder is read-only, and SQLite needs to make files beside the database"
    if code == sqlite3.SQLITE_READONLY:
        return "the file is read-only"
    return str(error)
