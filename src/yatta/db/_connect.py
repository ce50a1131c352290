"""Opens a database, and explains why when it cannot."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from yatta.db._checkpoints import AUTOCHECKPOINT_PAGES, HAS_WAL_RESET_BUG
from yatta.db._errors import DatabaseError, SelfDeadlockError
from yatta.db._file_format import format_if_empty
from yatta.db._find import Found, Migrations, find
from yatta.db._locks import LOCK_TIMEOUT_S, SLICE_S, file_of, primary_code, retry_while_locked
from yatta.db._migrate import apply_next, pending
from yatta.db._transaction import GuardedConnection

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
    return open_database(path, known, busy_timeout_ms, sets_wal=True)


def open_database(
    path: str | os.PathLike[str], known: Found | None, busy_timeout_ms: float, *, sets_wal: bool
) -> sqlite3.Connection:
    file = Path(path).absolute()
    # Refuse a file that is too small to be a database. SQLite would treat a file of one byte as
    # empty, and write over it.
    if os.path.isfile(file) and 0 < os.path.getsize(file) < _SMALLEST_PAGE_BYTES:
        raise _cannot_open(file, _NOT_A_DATABASE)
    try:
        db = _open(path) if known is None else _open_migrated(path, known)
        return _set_up(db, busy_timeout_ms, sets_wal)
    except DatabaseError:
        raise
    except sqlite3.Error as error:
        raise _cannot_open(file, _diagnose(file, error)) from error


def use_wal(db: sqlite3.Connection) -> None:
    db.execute("PRAGMA journal_mode = WAL").fetchall()


def _open(path: str | os.PathLike[str]) -> sqlite3.Connection:
    # The timeout is short because a wait inside SQLite cannot be interrupted. Callers retry.
    return sqlite3.connect(path, timeout=SLICE_S, isolation_level=None, factory=GuardedConnection)


def _set_up(db: sqlite3.Connection, busy_timeout_ms: float, sets_wal: bool) -> sqlite3.Connection:
    """Give a connection its settings, or close it if that fails."""
    with ExitStack() as on_failure:
        on_failure.callback(db.close)
        if sets_wal:
            retry_while_locked(partial(use_wal, db))
        retry_while_locked(lambda: db.execute("PRAGMA synchronous = FULL"))
        db.execute("PRAGMA foreign_keys = ON")
        db.execute(f"PRAGMA busy_timeout = {int(busy_timeout_ms)}").fetchall()
        if HAS_WAL_RESET_BUG:
            db.execute(f"PRAGMA wal_autocheckpoint = {AUTOCHECKPOINT_PAGES}").fetchall()
        on_failure.pop_all()
    return db


def _open_migrated(path: str | os.PathLike[str], known: Found) -> sqlite3.Connection:
    """Apply the pending migrations, and return a connection on which none of them ran.

    Each runs on a connection of its own. So its pragmas and temporary tables reach neither the
    caller nor the next migration, and it makes no difference which boot applies it.
    """
    with ExitStack() as cleanup:
        db = cleanup.enter_context(closing(_open(path)))
        # Check the migrations before any PRAGMA writes to the file, so that a database that they
        # do not fit is left as it was.
        waiting = retry_while_locked(partial(pending, db, known))
        if not waiting:
            cleanup.pop_all()
            return db
        retry_while_locked(partial(format_if_empty, db, waiting))
        if not retry_while_locked(partial(file_of, db)):
            _migrate(partial(_copy_of, db), known)
            cleanup.pop_all()
            return db

    def new_connection() -> closing[sqlite3.Connection]:
        return closing(_set_up(_open(path), LOCK_TIMEOUT_S * 1000, sets_wal=True))

    # Closing a database's last connection writes out and deletes its WAL file, which is slow. So
    # one that has read from it stays open throughout.
    with new_connection() as idle:
        idle.execute("PRAGMA schema_version").fetchall()
        _migrate(new_connection, known)
    return _open(path)


def _migrate(
    new_connection: Callable[[], AbstractContextManager[sqlite3.Connection]], known: Found
) -> None:
    more = True
    while more:
        with new_connection() as db:
            more = apply_next(db, known)


@contextmanager
def _copy_of(db: sqlite3.Connection) -> Iterator[sqlite3.Connection]:
    """Stands in for a second connection, which a database in memory cannot have."""
    with closing(_open(":memory:")) as copy:
        db.backup(copy)
        yield copy
        copy.backup(db)


def _cannot_open(file: Path, why: str) -> DatabaseError:
    return DatabaseError(f"Cannot open {str(file)!r}: {why}.")


def _diagnose(file: Path, error: sqlite3.Error) -> str:
    """Say why the database could not be opened, more exactly than SQLite's message does."""
    code = primary_code(error)
    if code == sqlite3.SQLITE_NOTADB:
        return _NOT_A_DATABASE
    if code == sqlite3.SQLITE_BUSY and not isinstance(error, SelfDeadlockError):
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
