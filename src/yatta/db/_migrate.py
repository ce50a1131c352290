"""Applies each migration exactly once, however many processes try, and whenever one is killed."""

from __future__ import annotations

import sqlite3
from collections import Counter
from contextlib import suppress
from functools import partial

from yatta.db._errors import MigrationError
from yatta.db._locks import retry_while_locked
from yatta.db._scripts import Migration
from yatta.db._transaction import transaction

# A stored format: docs/database.md describes it, and every later release must read it.
_CREATE_MIGRATIONS_TABLE = """
CREATE TABLE IF NOT EXISTS yatta_migrations (
    version INTEGER PRIMARY KEY,
    name TEXT NOT NULL,
    applied_at TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%SZ', 'now'))
)"""


def pending(db: sqlite3.Connection, migrations: list[Migration]) -> list[Migration]:
    """The migrations that are still to be applied. Raises if they do not fit the database."""
    applied: dict[int, str] = {}
    if db.execute("SELECT 1 FROM sqlite_master WHERE name = 'yatta_migrations'").fetchall():
        applied = dict(db.execute("SELECT version, name FROM yatta_migrations"))
    newest = max(applied, default=-1)
    if newest > (migrations[-1].version if migrations else -1):
        raise MigrationError(
            f"The database is newer than this code: it has had migration {newest} "
            f"({applied[newest]!r}), which is not among these. Run the newer code."
        )
    # Blank migrations are skipped, and not recorded as applied. Under --reload, a new file is seen
    # before anything is typed in it, and it must still run once it is written.
    waiting = [each for each in migrations if each.version not in applied and not each.is_blank]
    if waiting and waiting[0].version < newest:
        raise MigrationError(
            f"{waiting[0]} is new, but is numbered below {applied[newest]!r}, "
            f"which is already applied. Give it a number above {newest}."
        )
    return waiting


def migrate(db: sqlite3.Connection, migrations: list[Migration]) -> None:
    """Apply the pending migrations, each in its own transaction. Leaves foreign keys off."""
    # Foreign keys are checked after each migration instead of being enforced during it. With them
    # on, the usual way to rebuild a table would delete its child rows.
    db.execute("PRAGMA foreign_keys = OFF")
    while retry_while_locked(partial(_apply_next, db, migrations)):
        pass


def _apply_next(db: sqlite3.Connection, migrations: list[Migration]) -> bool:
    """Apply and record the first pending migration. Returns whether more are pending."""
    with transaction(db):
        # Check again under the write lock, because another process may have migrated meanwhile.
        waiting = pending(db, migrations)
        if waiting:
            migration = waiting[0]
            _run(db, migration)
            db.execute(_CREATE_MIGRATIONS_TABLE)
            db.execute(
                "INSERT INTO yatta_migrations (version, name) VALUES (?, ?)",
                (migration.version, migration.name),
            )
    return len(waiting) > 1


def _run(db: sqlite3.Connection, migration: Migration) -> None:
    """Execute one migration. Raises if a statement fails, or if it breaks a foreign key."""
    where, before = "", Counter[tuple[str, str]]()
    # References that were already broken do not count against this migration. The check itself
    # fails on a malformed foreign key, which this migration may be about to fix.
    with suppress(sqlite3.OperationalError):
        before = _broken_references(db)
    db.set_authorizer(_authorize)
    try:
        for line, statement in migration.statements():
            where = f" at line {line}"
            for _ in db.execute(statement):
                pass
        where = " its foreign key check"
        newly_broken = _broken_references(db) - before
    except MigrationError:
        raise
    except sqlite3.Error as error:
        why = "it cannot ROLLBACK" if str(error) == "not authorized" else error
        raise MigrationError(f"{migration} failed{where}, and was undone: {why}") from error
    finally:
        db.set_authorizer(None)
    for (table, parent), count in newly_broken.items():
        raise MigrationError(
            f"{migration} was undone, because it would leave a broken foreign key: "
            f"{count} row(s) of {table!r} would refer to nothing in {parent!r}."
        )


def _broken_references(db: sqlite3.Connection) -> Counter[tuple[str, str]]:
    """Count the rows that refer to a missing row, by their table and its parent table."""
    violations = db.execute("PRAGMA foreign_key_check")
    return Counter((table, parent) for table, _rowid, parent, _key_id in violations)


def _authorize(action: int, verb: str | None, *_: str | None) -> int:
    """An SQLite authorizer that keeps a script inside the migration's transaction.

    Scripts often come wrapped in BEGIN and COMMIT, so those are skipped. ROLLBACK is refused.
    """
    if action != sqlite3.SQLITE_TRANSACTION:
        return sqlite3.SQLITE_OK
    return sqlite3.SQLITE_DENY if verb == "ROLLBACK" else sqlite3.SQLITE_IGNORE
