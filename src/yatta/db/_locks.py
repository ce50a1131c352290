"""Waits out the locks that SQLite's own busy timeout does not."""

from __future__ import annotations

import random
import sqlite3
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

PATIENCE_S = 60.0  # another process may be in the middle of a long migration
_BUSY = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)
_jitter = random.SystemRandom()  # not the shared generator, which the program may have seeded


def primary_code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def patiently(attempt: Callable[[], T]) -> T:
    give_up_at = time.monotonic() + PATIENCE_S
    while True:
        try:
            return attempt()
        except sqlite3.OperationalError as error:
            if primary_code(error) not in _BUSY or time.monotonic() > give_up_at:
                raise
        time.sleep(_jitter.uniform(0.001, 0.05))
