"""Retries on the locks that SQLite's own busy timeout does not wait out."""

from __future__ import annotations

import random
import sqlite3
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# This is long because another process may be in the middle of a long migration.
LOCK_TIMEOUT_S = 60.0
_BUSY = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)
# The jitter has its own generator. The program may have seeded the shared one, and processes would
# then retry in step.
_jitter = random.SystemRandom()


def primary_code(error: sqlite3.Error) -> int:
    """The error's SQLite result code, without the extended bits. It is 0 if there is none."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def retry_while_locked(attempt: Callable[[], T]) -> T:
    """Call `attempt` until the database is not locked, for at most `LOCK_TIMEOUT_S`."""
    give_up_at = time.monotonic() + LOCK_TIMEOUT_S
    while True:
        try:
            return attempt()
        except sqlite3.OperationalError as error:
            if primary_code(error) not in _BUSY or time.monotonic() > give_up_at:
                raise
        time.sleep(_jitter.uniform(0.001, 0.05))
