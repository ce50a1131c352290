"""A transaction that an interrupt cannot leave open."""

from __future__ import annotations

import sqlite3
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from operator import attrgetter, call, methodcaller
from typing import Any

from yatta.db._checkpoints import HAS_WAL_RESET_BUG
from yatta.db._errors import SelfDeadlockError
from yatta.db._locks import begin_immediate
from yatta.db._pragmas import files_of, pragma

_LEGACY_TRANSACTION_CONTROL = -1  # as in `sqlite3`, from Python 3.12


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

    That method is written in C, so no interrupt can land inside it. One written in
    Python could be interrupted before it had committed or rolled back.
    """

    def __get__(self, instance: _Transaction | None, owner: type) -> Any:
        # `ExitStack` looks `__exit__` up on the class, and passes the instance itself.
        if instance is None:
            return lambda self, *outcome: self.__exit__(*outcome)
        return _Exit(instance)


class _Exit:
    """Calls the connection's `__exit__`, with a step before it and a step after it, all in C.

    Before: with `autocommit=True` that method does nothing, so the connection leaves that mode.
    It must not leave it sooner, or an `executescript` in the block would commit.
    After: a finalizer puts the settings back, when `with` drops this object just after calling it.
    """

    def __init__(self, transaction: _Transaction) -> None:
        self.transaction = transaction  # alive for as long as its block runs, for `_ThisThread`
        db = transaction.db
        steps: list[Callable[[], object]] = [partial(getattr, db, "__exit__")]
        if getattr(db, "autocommit", None) is True:
            steps.insert(0, partial(setattr, db, "autocommit", _LEGACY_TRANSACTION_CONTROL))
        # This runs the steps, and returns the only result that is not None.
        self.prepare_exit = partial(next, filter(None, map(call, steps)))

    __call__ = property(methodcaller("prepare_exit"))
    __del__ = property(attrgetter("transaction.restore_settings"))


class _ThisThread(threading.local):
    """The transactions whose blocks are running in the current thread."""

    def __init__(self) -> None:
        self._entered: list[weakref.ref[_Transaction]] = []

    def add(self, entered: _Transaction) -> None:
        self._entered = [*(ref for ref in self._entered if ref()), weakref.ref(entered)]

    def has_locked(self, file: bytes) -> bool:
        return any((each := ref()) and each.has_locked(file) for ref in self._entered)

    def is_using(self, db: sqlite3.Connection) -> bool:
        return any((each := ref()) and each.db is db for ref in self._entered) and db.in_transaction


_this_thread = _ThisThread()


class GuardedConnection(sqlite3.Connection):
    """What `connect` returns."""

    def executescript(self, script: str, /) -> sqlite3.Cursor:
        if _this_thread.is_using(self) and getattr(self, "autocommit", None) is not True:
            raise sqlite3.ProgrammingError(
                "executescript would commit the transaction before its block has ended. "
                "Call execute for each statement instead."
            )
        return super().executescript(script)


class _Transaction:
    """The context manager that `transaction` returns."""

    def __init__(self, db: sqlite3.Connection, arrived_at: float | None = None) -> None:
        self.db = db
        self._arrived_at = arrived_at
        self.file = b""
        self.restore_settings: Callable[[], object] = tuple  # does nothing, and does it in C

    def __enter__(self) -> sqlite3.Connection:
        autocommit = getattr(self.db, "autocommit", None)  # new in Python 3.12
        if autocommit is False:
            raise sqlite3.ProgrammingError(
                "A connection with autocommit=False is always in a transaction, so it cannot begin "
                "another. Open it with yatta.db.connect or autocommit=True, or use `with db:`."
            )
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
        undo: list[Callable[[], object]] = []
        self.restore_settings = partial(list, map(call, undo))  # calls each one once, all in C
        try:
            if autocommit is True:
                undo.append(partial(setattr, self.db, "autocommit", True))
            pages = self._suspend_autocheckpoint(undo) if HAS_WAL_RESET_BUG and self.file else 0
            begin_immediate(self.db, files, self._arrived_at or time.monotonic(), pages)
            _this_thread.add(self)
        except BaseException:
            # Roll back, because an interrupt can land just after BEGIN has succeeded.
            if self.db.in_transaction:
                self.db.execute("ROLLBACK")  # with `autocommit=True`, `rollback()` does nothing
            self.restore_settings()  # `ExitStack` has no `__exit__` yet that would
            raise
        return self.db

    __exit__ = _ConnectionExit()

    def _suspend_autocheckpoint(self, undo: list[Callable[[], object]]) -> int:
        """Keep the commit from running a checkpoint. Returns the setting that it replaced."""
        pages: int = pragma(self.db, "wal_autocheckpoint")[0][0]
        undo.append(partial(self.db.execute, f"PRAGMA wal_autocheckpoint = {pages}"))
        self.db.execute("PRAGMA wal_autocheckpoint = 0")
        return pages

    def has_locked(self, file: bytes) -> bool:
        try:
            return self.file == file and self.db.in_transaction
        except sqlite3.ProgrammingError:  # the connection is closed
            return False
