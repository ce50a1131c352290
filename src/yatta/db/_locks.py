"""Waits for a locked database, in slices between which the task can be interrupted.

SQLite's own wait is not fair: it sleeps longer the longer it has waited, so under load a writer
can lose to newcomers until it times out. Here writers queue, and only the first one asks SQLite
for the lock. It leaves the queue once it has the lock, so a commit has nothing to release. The
queue decides only the order: SQLite's lock is still what keeps writers apart.
"""

from __future__ import annotations

import fcntl
import os
import random
import re
import sqlite3
import threading
import time
from bisect import insort
from collections.abc import Callable
from contextlib import closing, suppress
from functools import lru_cache, partial
from operator import itemgetter
from typing import TypeVar

from yatta._platform import proc
from yatta._task_context import raise_if_interrupted
from yatta.db._checkpoints import due_checkpoints
from yatta.db._pragmas import files_of, pragma

T = TypeVar("T")

# This is long because another process may be in the middle of a long migration.
LOCK_TIMEOUT_S = 60.0
SLICE_S = 0.1
_POLL_WHEN_FIRST_S = 0.0002
_POLL_WHEN_BEHIND_S = 0.001
# Dozens of waiters that all looked so often would leave no CPU for the writer.
_FAR_BEHIND_S = 0.01
_BUSY = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)
# The jitter has its own generator. The program may have seeded the shared one, and processes would
# then retry in step.
_jitter = random.SystemRandom()
# SQLite's write lock is byte 120 of the -shm file. In /proc/locks, its range may take in the locks
# on the next bytes. The groups are the pid, the device and the inode.
_WRITE_LOCK = re.compile(r"(?m)^\d+: POSIX +ADVISORY +WRITE +(\d+) (\w+:\w+):(\d+) 120 12\d$")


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
        raise_if_interrupted()
        time.sleep(_jitter.uniform(0.001, 0.05))


def file_of(db: sqlite3.Connection) -> bytes:
    """The database's full path, with links resolved. It is empty for a database in memory."""
    return files_of(db)["main"]


def begin_immediate(
    db: sqlite3.Connection, files: dict[str, bytes], arrived_at: float, checkpoint_pages: int
) -> None:
    """Begin a write transaction, after the writers that were already waiting at `arrived_at`.

    Unless `checkpoint_pages` is 0, it first checkpoints each WAL that has grown too long.
    """
    if not (file := files["main"]):
        db.execute("BEGIN IMMEDIATE")
        return
    try_lock = partial(_try_to_begin, db, files, checkpoint_pages)
    [(timeout_ms,)] = pragma(db, "busy_timeout")
    try:
        pragma(db, "busy_timeout = 0")
        if not _queue_for(file).wait(try_lock, arrived_at, timeout_ms / 1000):
            db.execute("BEGIN IMMEDIATE")  # the last try, which raises SQLite's own error
    finally:
        db.execute(f"PRAGMA busy_timeout = {timeout_ms}").close()


def _try_to_begin(
    db: sqlite3.Connection, files: dict[str, bytes], checkpoint_pages: int, ticket: _Ticket
) -> bool:
    try:
        db.execute("BEGIN IMMEDIATE")
        if checkpoint_pages and (due := due_checkpoints(files, checkpoint_pages)):
            # Reading the WAL closed a descriptor of it, which released the ticket.
            ticket.renew()
            # Only a transaction that begins after the checkpoint can start the WAL afresh.
            db.execute("ROLLBACK")
            for schema, wal in due.items():
                wal.checkpoint(db, schema)
            db.execute("BEGIN IMMEDIATE")
    except sqlite3.OperationalError as error:
        if primary_code(error) not in _BUSY:
            raise
        return False
    return True


class _WriterQueue:
    """The threads of this process that wait to write to one database, in order of arrival."""

    def __init__(self, file: bytes) -> None:
        self._file = file
        self._waiters: list[tuple[float, threading.Event]] = []
        self._advanced_at = 0.0

    def wait(
        self, try_lock: Callable[[_Ticket], bool], arrived_at: float, timeout_s: float
    ) -> bool:
        """Call `try_lock` in turn until it succeeds, or the queue stands still for `timeout_s`."""
        began_at, wakeup = time.monotonic(), threading.Event()
        waiter = arrived_at, wakeup

        def time_left_s() -> float:
            return max(began_at, self._advanced_at) + timeout_s - time.monotonic()

        def is_head() -> bool:
            return self._waiters[0] is waiter

        try:
            insort(self._waiters, waiter, key=itemgetter(0))
            while not is_head():
                if time_left_s() <= 0:
                    return False
                wakeup.wait(min(SLICE_S, time_left_s()))
                wakeup.clear()
                raise_if_interrupted()
            with closing(_Ticket(self._file, arrived_at)) as ticket:
                # A writer that tries again may take back the head of the queue.
                while not ((is_first := is_head() and ticket.is_first()) and try_lock(ticket)):
                    if time_left_s() <= 0:
                        return False
                    time.sleep(_POLL_WHEN_FIRST_S if is_first else ticket.pause_s())
                    raise_if_interrupted()
            self._advanced_at = time.monotonic()
            return True
        finally:
            self._waiters.remove(waiter)
            with suppress(IndexError):
                self._waiters[0][1].set()


_queue_for = lru_cache(maxsize=1024)(_WriterQueue)
# A forked child has none of the threads that were waiting.
os.register_at_fork(after_in_child=_queue_for.cache_clear)


class _Ticket:
    """The place of this process's first waiter among those of other processes.

    A waiter locks one byte of the WAL file, at an offset that is its time of arrival. It is first
    if no lower byte is locked. Such a lock is advisory, may lie past the end of the file, and ends
    with its process. The WAL file is used because SQLite takes no locks on it: closing any other
    file of the database would release those that SQLite holds for this process.

    The offsets are divided into a range for each period of time, and only the latest two ranges
    count. So a process that is suspended while it waits soon stops holding up the others.
    """

    _PERIOD_S = 0.25
    _RANGES = 1 << 12
    _RANGE_BYTES = 1 << 50  # 35 years of microseconds

    def __init__(self, file: bytes, arrived_at: float) -> None:
        self._number = 1 + int(arrived_at * 1e6) % self._RANGE_BYTES
        self._descriptor: int | None = None
        # Without a WAL file, as in another journal mode, processes compete as they do in SQLite.
        with suppress(OSError):
            self._descriptor = os.open(file + b"-wal", os.O_RDWR)

    def renew(self) -> None:
        if self._descriptor is not None:
            offset = self._ranges()[0] + self._number
            with suppress(OSError):  # another process arrived in the same microsecond
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)

    def is_first(self) -> bool:
        """Renew the ticket, and say whether no other process has an earlier one."""
        self.renew()
        return self._descriptor is None or self._is_none_before(self._number)

    def pause_s(self) -> float:
        """How long to sleep when it is not first."""
        is_near = self._is_none_before(max(self._number - int(_FAR_BEHIND_S * 1e6), 1))
        return _POLL_WHEN_BEHIND_S if is_near else _FAR_BEHIND_S

    def _ranges(self) -> list[int]:
        period = int(time.monotonic() / self._PERIOD_S)
        return [each % self._RANGES * self._RANGE_BYTES for each in (period, period - 1)]

    def _is_none_before(self, number: int) -> bool:
        assert self._descriptor is not None
        try:
            for start in self._ranges():
                fcntl.lockf(self._descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, number, start)
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN, number, start)
        except OSError as error:
            # Any other error means that the file system has no such locks.
            return not isinstance(error, BlockingIOError | PermissionError)
        return True

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)


def describe_writer(path: str) -> str:
    """Who holds the database's write lock, as the subject of a sentence."""
    pid = _writer_pid(path)
    if not pid:
        return "Another connection"
    if pid == os.getpid():
        return "Another connection of this process"
    try:
        # This has the program's name without its arguments, which may hold secrets.
        stat = proc(f"{pid}/stat").read_bytes().decode(errors="replace")
    except OSError:
        return f"Process {pid}"
    name, _, rest = stat.partition("(")[2].rpartition(") ")
    name = "".join(each if each.isprintable() else "?" for each in name)
    return f"Process {pid} ({name}{', stopped' if rest.startswith(('T', 't')) else ''})"


def _writer_pid(path: str) -> int | None:
    # Asking with F_GETLK would need a descriptor of the -shm file, and closing that would release
    # the locks that SQLite holds for this process.
    try:
        shm = os.stat(os.path.realpath(path) + "-shm")
        locks = _WRITE_LOCK.findall(proc("locks").read_text())
    except OSError:
        return None
    pids = {device: int(pid) for pid, device, inode in locks if int(inode) == shm.st_ino}
    # On btrfs and overlayfs, `stat` may give another device than /proc/locks does.
    if len(pids) == 1:
        return pids.popitem()[1]
    return pids.get(f"{os.major(shm.st_dev):02x}:{os.minor(shm.st_dev):02x}")
