"""A transaction that an interrupt cannot leave open."""

from __future__ import annotations

import sqlite3
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from operator import attrgetter
from typing import Any

from yatta.db._checkpoints import HAS_WAL_RESET_BUG
from yatta.db._errors import SelfDeadlockError
from yatta.db._locks import begin_immediate
from yatta.db._pragmas import files_of, pragma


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
            return lambda self, *outcome: self.__exit__(*outcome)
        leave = (_RestoringExit if HAS_WAL_RESET_BUG else partial)(instance.db.__exit__)
        # This keeps the transaction alive for as long as its block runs, for `_ThisThread`.
        vars(leave)["transaction"] = instance
        return leave


class _RestoringExit(partial[Any]):
    """An `__exit__` that turns automatic checkpoints back on once it has committed or rolled back.

    That has to follow the commit, and a Python function that did both could be interrupted. So it
    is a finalizer, also all in C, which runs when `with` drops this object just after calling it.
    """

    __del__ = property(attrgetter("transaction.restore_autocheckpoint"))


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
        self.restore_autocheckpoint: Callable[[], object] = tuple  # does nothing, and does it in C

    def __enter__(self) -> sqlite3.Connection:
        if self.db.in_transaction:
            raise sqlite3.ProgrammingError(
                "This connection is already in a transaction. Use a SAVEPOINT to nest one, "
                "and a connection of its own for each task that runs at the same time."
            )
        files = files_of(self.db)
        self.file = files["main"]
        if self.file and _this_thread.has_locked(self.file):
            raise SelfDeadlockError(
                "database is locked by another transaction in this same thread, which cannot end "
                "while this one waits. Do not await or use a second connection inside a transaction"
            )
        try:
            pages = self._suspend_autocheckpoint() if HAS_WAL_RESET_BUG and self.file else 0
            begin_immediate(self.db, files, self._arrived_at or time.monotonic(), pages)
            _this_thread.add(self)
        except BaseException:
            # Roll back, because an interrupt can land just after BEGIN has succeeded.
            self.db.rollback()
            self.restore_autocheckpoint()  # `ExitStack` has no `__exit__` yet that would
            raise
        return self.db

    __exit__ = _ConnectionExit()

    def _suspend_autocheckpoint(self) -> int:
        """Keep the commit from running a checkpoint. Returns the setting that it replaced."""
        pages: int = pragma(self.db, "wal_autocheckpoint")[0][0]
        restore = f"PRAGMA wal_autocheckpoint = {pages}"
        self.restore_autocheckpoint = partial(self.db.execute, restore)
        self.db.execute("PRAGMA wal_autocheckpoint = 0")
        return pages

    def has_locked(self, file: bytes) -> bool:
        try:
            return self.file == file and self.db.in_transaction
        except sqlite3.ProgrammingError:  # the connection is closed
            return False
