"""Tells the references that a migration broke from those that were broken before it ran."""

from __future__ import annotations

import sqlite3
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field


@dataclass
class Survey:
    """What is wrong with a database's foreign keys at one moment."""

    root_pages: dict[str, int]  # by table
    # The rows that refer to a missing row, counted by their table and its parent table.
    orphans: Counter[tuple[str, ...]] = field(default_factory=Counter)
    # SQLite's error for each table that refers to columns which are missing or not unique.
    mismatches: dict[str, str] = field(default_factory=dict)


def survey(db: sqlite3.Connection) -> Survey:
    """Check each table by itself, because one mismatch would stop a check of them all."""
    query = "SELECT name, rootpage FROM main.sqlite_master WHERE type = 'table' AND rootpage > 0"
    found = Survey(dict(db.execute(query)))
    for table in found.root_pages:
        try:
            rows = db.execute(f"PRAGMA main.foreign_key_check({_quote(table)})")
            found.orphans += Counter((table, parent) for _, _, parent, _ in rows)
        except sqlite3.OperationalError as error:
            found.mismatches[table] = str(error)
            found.orphans += _orphans_by_join(db, table)
    return found


def describe_damage(before: Survey, after: Survey) -> str | None:
    """Say what is broken now that was not broken before, if anything is."""
    # The tables that were made, dropped, renamed or rebuilt.
    changed = {table for table, _ in before.root_pages.items() ^ after.root_pages.items()}

    def first_new(old: Counter[tuple[str, ...]], new: Counter[tuple[str, ...]]) -> tuple[str, ...]:
        """The tables of the first new fault. An old one may have moved between changed tables."""
        movable = sum(n for tables, n in (old - new).items() if changed.intersection(tables))
        for tables, count in (new - old).items():
            movable -= count
            if movable < 0 or changed.isdisjoint(tables):
                return tables
        return ()

    if tables := first_new(Counter(zip(before.mismatches)), Counter(zip(after.mismatches))):
        return f"{after.mismatches[tables[0]]}. Refer to a primary key or to unique columns."
    if tables := first_new(before.orphans, after.orphans):
        return (
            f"{after.orphans[tables] - before.orphans[tables]} row(s) of {tables[0]!r} would refer "
            f"to nothing in {tables[1]!r}. Foreign keys are off while a migration runs, so ON "
            "DELETE and ON UPDATE actions such as CASCADE do not fire: change those rows in it too."
        )
    return None


def _orphans_by_join(db: sqlite3.Connection, table: str) -> Counter[tuple[str, ...]]:
    """Count the orphans of a table that SQLite will not check, because it has a mismatch."""
    keys: defaultdict[tuple[int, str], list[tuple[str, str]]] = defaultdict(list)
    references = db.execute(f"PRAGMA main.foreign_key_list({_quote(table)})").fetchall()
    for key_id, position, parent, column, parent_column, *_ in references:
        primary = "SELECT name FROM pragma_table_info(?) WHERE pk = ?"
        implied = db.execute(primary, (parent, position + 1)).fetchone() or ("",)
        keys[key_id, parent].append((_quote(column), _quote(parent_column or implied[0])))
    orphans = Counter[tuple[str, ...]]()
    for (_, parent), columns in keys.items():
        joined = " AND ".join(f"parent.{theirs} = child.{ours}" for ours, theirs in columns)
        is_set = " AND ".join(f"child.{ours} NOT NULL" for ours, _ in columns)
        with suppress(sqlite3.OperationalError):  # the parent has no such columns
            orphans[table, parent] += db.execute(
                f"SELECT count(*) FROM {_quote(table)} child LEFT JOIN {_quote(parent)} parent "
                f"ON {joined} WHERE {is_set} AND parent.{columns[0][1]} IS NULL"
            ).fetchone()[0]
    return orphans


def _quote(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
