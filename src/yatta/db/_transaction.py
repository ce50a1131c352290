"""A transaction that an interrupt cannot leave open."""

from __future__ import annotations

import sqlite3
import threading
import time
import weakref
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from yatta.db._errors import SelfDeadlockError
from yatta.db._locks import begin_immediate, file_of


def transaction(db: sqlite3.Connection) -> AbstractContextManager[sqlite3.Connection, None]:
    """`BEGIN IMMEDIATE`; then commit, or roll back if the block raises.

    It takes the write lock first, because a transaction that asks for it later fails at once,
    whatever the busy timeout. Transactions get the lock in the order in which they asked for it.
    """
    return _Transaction(db)


def retried_transaction(
    db: sqlite3.Connection, first_tried_at: float
) -> AbstractContextManager[sqlite3.Connection, None]:
    """A `transaction` that has the place in the queue of an earlier one, which timed out."""
    return _Transaction(db, first_tried_at)


class _ConnectionExit:
    """A descriptor that gives `with` the connection's own `__exit__`.

    That method is written in C, as is `partial`, so no interrupt can land inside it. One written in
    Python could be interrupted before it had committed or rolled back.
    """

    def __get__(self, instance: _Transaction | None, owner: type) -> Any:
        # `ExitStack` looks `__exit__` up on the class, and passes the instance itself.
        if instance is None:
            return lambda self, *outcome: self.db.__exit__(*outcome)
        leave = partial(instance.db.__exit__)
        # This keeps the transaction alive for as long as its block runs, for `_ThisThread`.
        vars(leave)["transaction"] = instance
        return leave


class _ThisThread(threading.local):
    """The transactions whose blocks are running in the current thread."""

    def __init__(self) -> None:
        self._entered: list[weakref.ref[_Transaction]] = []

    def add(self, entered: _Transaction) -> None:
        self._entered = [*(ref for ref in self._entered if ref()), weakref.ref(entered)]

    def has_locked(self, file: bytes) -> bool:
        return any((each := ref()) and each.has_locked(file) for ref in self._entered)


_this_thread = _ThisThread()


class _Transaction:
    """The context manager that `transaction` returns."""

    def __init__(self, db: sqlite3.Connection, arrived_at: float | None = None) -> None:
        self.db = db
        self._arrived_at = arrived_at
        self.file = b""

    def __enter__(self) -> sqlite3.Connection:
        if self.db.in_transaction:
            raise sqlite3.ProgrammingError(
                "This connection is already in a transaction. Use a SAVEPOINT to nest one, "
                "and a connection of its own for each task that runs at the same time."
            )
        self.file = file_of(self.db)
        if self.file and _this_thread.has_locked(self.file):
            raise SelfDeadlockError(
                "database is locked by another transaction in this same thread, which cannot end "
                "while this one waits. Do not await or use a second connection inside a transaction"
            )
        try:
            begin_immediate(self.db, self.file, self._arrived_at or time.monotonic())
            _this_thread.add(self)
        except BaseException:
            # Roll back, because an interrupt can land just after BEGIN has succeeded.
            self.db.rollback()
            raise
        return self.db

    __exit__ = _ConnectionExit()

    def has_locked(self, file: bytes) -> bool:
        try:
            return self.file == file and self.db.in_transaction
        except sqlite3.ProgrammingError:  # the connection is closed
            return False
