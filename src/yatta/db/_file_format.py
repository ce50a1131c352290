"""The pragmas that set a database's file format. SQLite ignores them once it has any content."""

from __future__ import annotations

import re
import sqlite3
from contextlib import closing

from yatta.db._find import Migration
from yatta.db._locks import primary_code

_FORMAT_PRAGMA = re.compile(
    r"pragma\W+(?:main\W+)?(page_size|auto_vacuum|encoding)\W*?[=(]", re.IGNORECASE
)


def format_if_empty(db: sqlite3.Connection, migrations: list[Migration]) -> None:
    """Give a database that has no tables yet the format that its migrations ask for."""
    if db.execute("SELECT 1 FROM sqlite_master LIMIT 1").fetchall():
        return
    statements = (statement for each in migrations for _, statement in each.statements())
    wanted = dict(filter(None, map(_setting_in, statements)))
    if all(_read(db, pragma) == value for pragma, value in wanted.items()):
        return
    try:
        db.execute("PRAGMA journal_mode = DELETE").fetchall()  # WAL mode fixes the page size
    except sqlite3.OperationalError as error:
        if primary_code(error) == sqlite3.SQLITE_BUSY and _read(db, "journal_mode") == "wal":
            return  # It is in use, perhaps for good. `require_effect` will say so if it matters.
        raise
    # In reverse order of name, because setting auto_vacuum writes the first page.
    for pragma, value in sorted(wanted.items(), reverse=True):
        db.execute(f"PRAGMA {pragma} = {value!r}")
    # SQLite stores the encoding only along with the first table.
    db.executescript("BEGIN IMMEDIATE; CREATE TABLE yatta_new (x); DROP TABLE yatta_new; COMMIT")
    db.execute("VACUUM")


def require_effect(db: sqlite3.Connection, statement: str) -> None:
    """Raise if a statement that has just run is a file format pragma that SQLite ignored."""
    if setting := _setting_in(statement):
        pragma, value = setting
        if (actual := _read(db, pragma)) != value:
            raise sqlite3.NotSupportedError(
                f"PRAGMA {pragma} works only on a new database, and this one has {actual}. "
                f"Remove the line, or first rebuild the database with {pragma} = {value}."
            )


def _setting_in(statement: str) -> tuple[str, object] | None:
    """The format pragma that a statement sets, and the value as SQLite would report it."""
    if not (found := _FORMAT_PRAGMA.match(statement)):
        return None
    with closing(sqlite3.connect(":memory:")) as empty:
        try:
            empty.execute(statement)
        except sqlite3.Error:
            return None  # The migration will fail at this line.
        return found[1].lower(), _read(empty, found[1])


def _read(db: sqlite3.Connection, pragma: str) -> object:
    return db.execute(f"PRAGMA {pragma}").fetchall()[0][0]
