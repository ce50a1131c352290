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
    """A descriptor that gives `with` the connection's own `__exit__`.

    That method is written in C, so no interrupt can land inside it. One written in Python could be
    interrupted before it had committed or rolled back.
    """

    def __get__(self, instance: _Transaction | None, owner: type) -> Any:
        # `ExitStack` looks `__exit__` up on the class, and passes the instance itself.
        if instance is None:
            return lambda self, *outcome: self.db.__exit__(*outcome)
        return instance.db.__exit__


class _Transaction:
    """The context manager that `transaction` returns."""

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
            # Roll back, because an interrupt can land just after BEGIN has succeeded.
            self.db.rollback()
            raise
        return self.db

    __exit__ = _ConnectionExit()
