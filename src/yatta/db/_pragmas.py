"""Reads the settings of a connection that may be the application's, with factories of its own."""

from __future__ import annotations

import sqlite3
from typing import Any


def pragma(db: sqlite3.Connection, text: str) -> list[Any]:
    """A pragma's rows as tuples, with text as bytes, because a path need not be UTF-8."""
    text_factory, cursor = db.text_factory, db.cursor()
    try:
        db.text_factory = bytes
        cursor.row_factory = None
        return cursor.execute(f"PRAGMA {text}").fetchall()
    finally:
        db.text_factory = text_factory
        cursor.close()  # an interrupt could leave a checkpoint unfinished, which blocks commits


def files_of(db: sqlite3.Connection) -> dict[str, bytes]:
    """The path of the main database and of each attached one, by the name of its schema."""
    return {schema.decode(): file for _, schema, file in pragma(db, "database_list")}
