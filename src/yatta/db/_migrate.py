"""Applies each migration exactly once, however many processes try, and whenever one is killed."""

from __future__ import annotations

import sqlite3
from collections import Counter
from contextlib import suppress
from functools import partial

from yatta.db._errors import MigrationError
from yatta.db._locks import patiently
from yatta.db._scripts import Migration
from yatta.db._transaction import transaction

# A stored format: docs/database.md describes it, and every later release must read it.
_LEDGER = """
CREATE TABLE IF NOT EXISTS yatta_migrations (
    version INTEGER PRIMARY KEY,
    name TEXT NOT NULL,
    applied_at TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%SZ', 'now'))
)"""


def pending(db: sqlite3.Connection, migrations: list[Migration]) -> list[Migration]:
    applied: dict[int, str] = {}
    if db.execute("SELECT 1 FROM sqlite_master WHERE name = 'yatta_migrations'").fetchall():
        applied = dict(db.execute("SELECT version, name FROM yatta_migrations"))
    newest = max(applied, default=-1)
    if newest > (migrations[-1].version if migrations else -1):
        raise MigrationError(
            f"The database is newer than this code: it has had migration {newest} "
            f"({applied[newest]!r}), which is not among these. Run the newer code."
        )
    # Under --reload, a new file is seen before anything is typed in it. It must still run later.
    waiting = [each for each in migrations if each.version not in applied and not each.is_blank]
    if waiting and waiting[0].version < newest:
        raise MigrationError(
            f"{waiting[0]} is new, but is numbered below {applied[newest]!r}, "
            f"which is already applied. Give it a number above {newest}."
        )
    return waiting


def migrate(db: sqlite3.Connection, migrations: list[Migration]) -> None:
    # With foreign keys on, the usual way to rebuild a table would delete its child rows.
    db.execute("PRAGMA foreign_keys = OFF")
    while patiently(partial(_apply_next, db, migrations)):
        pass


def _apply_next(db: sqlite3.Connection, migrations: list[Migration]) -> bool:
    with transaction(db):
        waiting = pending(db, migrations)  # again, now that nobody else can change the answer
        if waiting:
            migration = waiting[0]
            _run(db, migration)
            db.execute(_LEDGER)
            db.execute(
                "INSERT INTO yatta_migrations (version, name) VALUES (?, ?)",
                (migration.version, migration.name),
            )
    return len(waiting) > 1


def _run(db: sqlite3.Connection, migration: Migration) -> None:
    where, before = "", Counter[tuple[str, str]]()
    with suppress(sqlite3.OperationalError):  # a malformed key, which this migration may mend
        before = _orphans(db)
    db.set_authorizer(_stay_in_transaction)
    try:
        for line, statement in migration.statements():
            where = f" at line {line}"
            for _ in db.execute(statement):
                pass
        where = " its foreign key check"
        orphans = _orphans(db) - before
    except MigrationError:
        raise
    except sqlite3.Error as error:
        why = "it cannot ROLLBACK" if str(error) == "not authorized" else error
        raise MigrationError(f"{migration} failed{where}, and was undone: {why}") from error
    finally:
        db.set_authorizer(None)
    for (table, parent), count in orphans.items():
        raise MigrationError(
            f"{migration} was undone, because it would leave a broken foreign key: "
            f"{count} row(s) of {table!r} would refer to nothing in {parent!r}."
        )


def _orphans(db: sqlite3.Connection) -> Counter[tuple[str, str]]:
    return Counter((row[0], row[2]) for row in db.execute("PRAGMA foreign_key_check"))


def _stay_in_transaction(action: int, verb: str | None, *_: str | None) -> int:
    """Scripts often come wrapped in BEGIN and COMMIT. Those are skipped: they are inside ours."""
    if action != sqlite3.SQLITE_TRANSACTION:
        return sqlite3.SQLITE_OK
    return sqlite3.SQLITE_DENY if verb == "ROLLBACK" else sqlite3.SQLITE_IGNORE
