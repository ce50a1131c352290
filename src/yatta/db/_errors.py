"""The exceptions of `yatta.db`."""

import sqlite3

from yatta._errors import YattaError


class DatabaseError(YattaError, sqlite3.DatabaseError):
    """The database could not be opened."""


class MigrationError(DatabaseError):
    """The migrations are wrong, or do not fit this database. None of them was half applied."""


class SelfDeadlockError(sqlite3.OperationalError):
    """SQLite's "database is locked", raised at once because the waiting thread holds the lock."""

    sqlite_errorcode = sqlite3.SQLITE_BUSY
    sqlite_errorname = "SQLITE_BUSY"
