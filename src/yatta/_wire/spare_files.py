"""Keeps the files of shared buffers for reuse, since new pages cost more than the copy into them.

A file is lent as a second, read-only open of it, with a shared `flock`. The kernel holds that lock
until the last descriptor and mapping of that open have gone, in whatever process. So a file that
can be locked exclusively has no reader, and only then is it written again.
"""

from __future__ import annotations

import _thread
import ctypes
import fcntl
import mmap
import os
import resource
import signal
from contextlib import suppress
from functools import cache
from io import BufferedWriter, FileIO
from typing import Any

from yatta._clock import monotonic
from yatta._platform import anonymous_file, last_error, libc, map_privately, proc
from yatta._threads import green

MAX_FILES = 4
KEEP_S = 2.0  # after its last use, and up to as long again
_STEP_BYTES = 1 << 22  # other threads may run between copies of this size

_spares: list[SpareFile] = []  # oldest first. A thread takes one out while it writes to it
_expiring = green.unpatched(_thread).allocate_lock()  # held by the thread that closes them


class SpareFile:
    def __init__(self) -> None:
        self.file = anonymous_file("shared_buffer")
        self.used_at = 0.0
        self._size = 0
        self._mapping: mmap.mmap | None = None

    def __del__(self) -> None:
        if hasattr(self, "file"):
            self.file.close()

    @property
    def mapped_bytes(self) -> int:
        return 0 if self._mapping is None else self._size

    def is_free(self) -> bool:
        try:
            fcntl.flock(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
        fcntl.flock(self.file, fcntl.LOCK_UN)
        return True

    def fill(self, pieces: list[Any]) -> None:
        """A mapping is twice as quick as `write`, but slow to make: it is for a repeated size."""
        size = sum(map(len, pieces))
        if size == self._size and _has_endless_address_space():
            self._copy(pieces)
            return
        self._mapping, self._size = None, 0
        self.file.seek(0)
        with BufferedWriter(FileIO(self.file.fileno(), "w", closefd=False)) as writer:
            writer.writelines(pieces)
            self._size = writer.truncate()

    def lend(self) -> int:
        descriptor = os.open(proc(f"self/fd/{self.file.fileno()}"), os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor

    def _copy(self, pieces: list[Any]) -> None:
        if self._mapping is None:
            self._mapping = mmap.mmap(self.file.fileno(), self._size)
        mapping = self._mapping
        address = ctypes.addressof(ctypes.c_char.from_buffer(memoryview(mapping)))
        _protect(address, self._size, mmap.PROT_READ | mmap.PROT_WRITE)
        mapping.seek(0)
        for piece in [memoryview(each) for each in pieces]:
            for start in range(0, len(piece), _STEP_BYTES):
                mapping.write(piece[start : start + _STEP_BYTES])
        # Or a stray write in this process could change a value that another one holds.
        _protect(address, self._size, mmap.PROT_READ)


def write(pieces: list[Any]) -> int:
    """Returns a descriptor of a file with just these contents, which stay so while it is in use."""
    spare = _take_free() or SpareFile()
    spare.fill(pieces)
    if _can_lend():
        with suppress(RuntimeError):  # no thread can be started, so nothing was kept
            return _lend_and_keep(spare)
    return os.dup(spare.file.fileno())


def mapped_bytes() -> int:
    return sum([each.mapped_bytes for each in _spares])


def close_all() -> None:
    _spares.clear()


def _take_free() -> SpareFile | None:
    for spare in reversed(_spares.copy()):
        if spare.is_free():
            with suppress(ValueError):  # another thread has taken it
                _spares.remove(spare)
                if spare.is_free():  # else that thread has lent it again, too
                    return spare
    return None


def _lend_and_keep(spare: SpareFile) -> int:
    with FileIO(spare.lend()) as lent:
        spare.used_at = monotonic()
        _spares.append(spare)
        del _spares[:-MAX_FILES]
        if _expiring.acquire(blocking=False):
            try:
                # It is no `threading.Thread`, so a program that joins those never meets it.
                green.unpatched(_thread).start_new_thread(_expire, ())
            except BaseException:
                close_all()
                _expiring.release()
                raise
        return os.dup(lent.fileno())


def _expire() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals())
    while True:
        _expiring.acquire(timeout=KEEP_S)  # which it holds. Programs patch `time.sleep`
        _close_unused()
        _expiring.release()  # first, so that a file that is kept meanwhile is not overlooked
        if not (_spares and _expiring.acquire(blocking=False)):
            return


def _close_unused() -> None:
    for spare in _spares.copy():
        if monotonic() - spare.used_at >= KEEP_S:
            with suppress(ValueError):  # another thread has taken it
                _spares.remove(spare)


@cache
def _can_lend() -> bool:
    """Whether files are in memory, and a mapping keeps a lock alive, as a sandbox's may not."""
    with suppress(OSError):
        (probe := SpareFile()).fill([b"?"])
        if os.readlink(proc(f"self/fd/{probe.file.fileno()}")).startswith("/memfd:"):
            with FileIO(probe.lend()) as lent:
                mapping = map_privately(lent.fileno(), 1)
            with mapping:
                return not probe.is_free()
    return False


def _has_endless_address_space() -> bool:
    return resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY


def _protect(address: int, size: int, access: int) -> None:
    if libc.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), access):
        raise last_error()


def _after_fork() -> None:
    """The files are the parent's to write, and its thread has not come along."""
    global _expiring
    _expiring = green.unpatched(_thread).allocate_lock()
    close_all()


os.register_at_fork(after_in_child=_after_fork)
