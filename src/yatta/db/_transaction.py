"""A transaction that an interrupt cannot leave open."""

from __future__ import annotations

import sqlite3
from contextlib import AbstractContextManager
from typing import Any


def transaction(db: sqlite3.Connection) -> AbstractContextManager[sqlite3.Connection, None]:
    """`BEGIN IMMEDIATE`; then commit, or roll back if the block raises.

    It takes the write lock first, because a transaction that asks for it later fails at once,
    whatever the busy timeout.
    """
    return _Transaction(db)


class _ConnectionExit:
    """Hands `with` the connection's own `__exit__`, which is C: no interrupt can land inside it."""

    def __get__(self, instance: _Transaction | None, owner: type) -> Any:
        if instance is None:  # as `ExitStack` asks for it
            return lambda self, *outcome: self.db.__exit__(*outcome)
        return instance.db.__exit__


class _Transaction:
    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db

    def __enter__(self) -> sqlite3.Connection:
        if self.db.in_transaction:
            raise sqlite3.ProgrammingError(
                "This connection is already in a transaction. Use a SAVEPOINT to nest one, "
                "and a connection of its own for each task that runs at the same time."
            )
        try:
            self.db.execute("BEGIN IMMEDIATE")
        except BaseException:
            self.db.rollback()  # an interrupt can land just after BEGIN has worked
            raise
        return self.db

    __exit__ = _ConnectionExit()
