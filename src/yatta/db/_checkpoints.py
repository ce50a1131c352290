"""Checkpoints that no write can run beside, for the versions of SQLite with the WAL-reset bug.

In those versions, a checkpoint can miss that another connection has just started the WAL afresh.
A later checkpoint then skips committed pages, which corrupts the database. Only a writer starts the
WAL afresh, so a checkpoint is safe if the write lock is held throughout.

SQLite's automatic checkpoint runs after a commit has released that lock. The FULL, RESTART and
TRUNCATE modes ask for it, but carry on without it if it is busy, and they wait for readers. So here
a second connection holds the lock during a PASSIVE checkpoint, which waits for nobody. The
checkpoint at close needs no help, because it runs only under an exclusive lock on the database.
"""

from __future__ import annotations

import os
import sqlite3
import struct
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path

from yatta.db._pragmas import pragma

# How long the WAL may get before a transaction checkpoints it. This is SQLite's own default.
CHECKPOINT_PAGES = 1_000
# Writes outside `transaction` have only the automatic checkpoint to bound the WAL. `connect` puts
# it off until this length, so that where there are transactions too, theirs comes first.
AUTOCHECKPOINT_PAGES = 5_000
# While a reader keeps the WAL from starting afresh, how much it grows between two checkpoints.
_RETRY_PAGES = 100

# From SQLite's file format: the page size and the salts in the WAL's header, and the salts in the
# header that each page has in the WAL.
_WAL_HEADER = struct.Struct(">8xI4x8s8x")
_FRAME_HEADER = struct.Struct(">8x8s8x")


def has_wal_reset_bug(version: tuple[int, int, int]) -> bool:
    backports = {(3, 44): (3, 44, 6), (3, 50): (3, 50, 7)}
    return version < backports.get(version[:2], (3, 51, 3))


HAS_WAL_RESET_BUG = has_wal_reset_bug(sqlite3.sqlite_version_info)


class Wal:
    """The write-ahead log of one database."""

    def __init__(self, file: bytes) -> None:
        self._file = file
        self._salts = b""  # SQLite changes them each time that it starts the WAL afresh
        self._retry_at = b"", 0  # the salts at the last checkpoint, and the length for the next

    def is_due(self, pages: int) -> bool:
        """Whether the WAL holds so many pages, and has not just been checkpointed.

        The file's size does not tell, because SQLite writes over a WAL without shortening it. But
        the pages that are in use are those that have the same salts as the header.
        """
        try:
            descriptor = os.open(self._file + b"-wal", os.O_RDONLY)
            try:
                header = os.pread(descriptor, _WAL_HEADER.size, 0)
                page_bytes, self._salts = _WAL_HEADER.unpack(header)
                if self._salts == self._retry_at[0]:
                    pages = max(pages, self._retry_at[1])
                offset = _WAL_HEADER.size + (pages - 1) * (_FRAME_HEADER.size + page_bytes)
                [salts] = _FRAME_HEADER.unpack(os.pread(descriptor, _FRAME_HEADER.size, offset))
            finally:
                os.close(descriptor)
        except (OSError, struct.error):  # there is no WAL, or it is shorter
            return False
        return bool(salts == self._salts)

    def checkpoint(self, db: sqlite3.Connection, schema: str) -> None:
        """Checkpoint, unless the write lock is busy. `db` must not be in a transaction.

        A failure is ignored, as SQLite ignores that of an automatic checkpoint: the data is still
        in the WAL, and the next transaction tries again.
        """
        name = '"' + schema.replace('"', '""') + '"'
        with suppress(sqlite3.Error):
            if pragma(db, f"{name}.locking_mode")[0][0] == b"exclusive":
                self._copy_pages(db, name)  # no other connection can write, or take the lock
                return
            uri = Path(os.fsdecode(self._file)).as_uri() + "?mode=rw"
            # The inner `with` ends the transaction in C, where no interrupt can land.
            with closing(sqlite3.connect(uri, timeout=0, uri=True)) as holder, holder:
                holder.execute("BEGIN IMMEDIATE")
                self._copy_pages(db, name)

    def _copy_pages(self, db: sqlite3.Connection, name: str) -> None:
        [(_, pages, _)] = pragma(db, f"{name}.wal_checkpoint(PASSIVE)")
        self._retry_at = self._salts, pages + _RETRY_PAGES


_wal_of = lru_cache(maxsize=1024)(Wal)


def due_checkpoints(files: dict[str, bytes], pages: int) -> dict[str, Wal]:
    """The WALs that need a checkpoint, by the name of their schema."""
    return {
        schema: wal
        for schema, file in files.items()
        if file and (wal := _wal_of(file)).is_due(min(pages, CHECKPOINT_PAGES))
    }
