"""The exceptions of `yatta.db`."""

import sqlite3

from yatta._errors import YattaError


class DatabaseError(YattaError, sqlite3.DatabaseError):
    """The database could not be opened."""


class MigrationError(DatabaseError):
    """The migrations are wrong, or do not fit this database. None of them was half applied."""
