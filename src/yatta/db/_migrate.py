"""Applies each migration exactly once, however many processes try, and whenever one is killed."""

from __future__ import annotations

import sqlite3

from yatta.db import _file_format, _foreign_keys
from yatta.db._errors import MigrationError
from yatta.db._find import Found, Migration
from yatta.db._transaction import transaction

# A stored format: docs/reference/database.md describes it, and every later release must read it.
_CREATE_MIGRATIONS_TABLE = """
CREATE TABLE IF NOT EXISTS yatta_migrations (
    version INTEGER PRIMARY KEY,
    name TEXT NOT NULL,
    applied_at TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%SZ', 'now'))
)"""


def pending(db: sqlite3.Connection, known: Found) -> list[Migration]:
    """The migrations that are still to be applied. Raises if they do not fit the database."""
    applied: dict[int, str] = {}
    if db.execute("SELECT 1 FROM sqlite_master WHERE name = 'yatta_migrations'").fetchall():
        applied = dict(db.execute("SELECT version, name FROM yatta_migrations"))
    # A script that was moved to a subfolder after it had been applied is not lost.
    for stray in known.strays:
        if stray.name not in applied.values():
            raise MigrationError(
                f"{str(stray)!r} is in a subfolder of the migrations, and its place in their order "
                "is not clear. Move it up, as in 001_users.sql, or give it a numbered folder to "
                "itself, as in 001_users/up.sql. If it is not a migration, start the subfolder's "
                "name with an underscore."
            )
    migrations = known.migrations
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


def apply_next(db: sqlite3.Connection, known: Found) -> bool:
    """Apply and record the first pending migration. Returns whether more are pending.

    The script may change the connection's settings, so the connection is of no further use.
    """
    # Foreign keys are checked after the migration instead of being enforced during it. With them
    # on, the usual way to rebuild a table would delete its child rows.
    db.execute("PRAGMA foreign_keys = OFF")
    with transaction(db):
        # Check again under the write lock, because another process may have migrated meanwhile.
        waiting = pending(db, known)
        if waiting:
            migration = waiting[0]
            _run(db, migration)
            db.execute("PRAGMA query_only = OFF")  # in case the script turned it on
            db.execute(_CREATE_MIGRATIONS_TABLE)
            db.execute(
                "INSERT INTO yatta_migrations (version, name) VALUES (?, ?)",
                (migration.version, migration.name),
            )
    return len(waiting) > 1


def _run(db: sqlite3.Connection, migration: Migration) -> None:
    """Execute one migration. Raises if a statement fails, or if it breaks a foreign key."""
    where, before = "", _foreign_keys.survey(db)
    db.set_authorizer(_authorize)
    try:
        for line, statement in migration.statements():
            where = f" at line {line}"
            for _ in db.execute(statement):
                pass
            _file_format.require_effect(db, statement)
        where = " its foreign key check"
        damage = _foreign_keys.describe_damage(before, _foreign_keys.survey(db))
    except MigrationError:
        raise
    except sqlite3.Error as error:
        why = "it cannot ROLLBACK" if str(error) == "not authorized" else error
        raise MigrationError(f"{migration} failed{where}, and was undone: {why}") from error
    finally:
        db.set_authorizer(None)
    if damage:
        raise MigrationError(
            f"{migration} was undone, because it would leave a broken foreign key: {damage}"
        )


def _authorize(action: int, verb: str | None, *_: str | None) -> int:
    """An SQLite authorizer that keeps a script inside the migration's transaction.

    Scripts often come wrapped in BEGIN and COMMIT, so those are skipped. ROLLBACK is refused.
    """
    if action != sqlite3.SQLITE_TRANSACTION:
        return sqlite3.SQLITE_OK
    return sqlite3.SQLITE_DENY if verb == "ROLLBACK" else sqlite3.SQLITE_IGNORE
