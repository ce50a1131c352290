"""Lets a `multiprocessing` lock of the `fork` context reach a process that is not a fork.

Such a lock is a POSIX semaphore with no name: a page of shared memory that only `fork` passes on.
So its contents are copied to an anonymous file, which is then mapped in its place. The lock is none
the wiser, and any process that maps the file shares it.
"""

from __future__ import annotations

import ctypes
import mmap
import multiprocessing
import operator
import os
import sys
import time
import weakref
from contextlib import suppress
from functools import partial
from io import FileIO
from multiprocessing.synchronize import SemLock
from typing import Any

from yatta._platform import anonymous_file, has_proc, last_error, proc

_ADVICE = 'make it with multiprocessing.get_context("spawn") instead'
_MAP_FIXED = 0x10
_MREMAP_MAYMOVE = 1
_FAILED = ctypes.c_void_p(-1).value
_SETTLE_US = 2000
_EXEC_S = 0.05

_libc = ctypes.PyDLL(None, use_errno=True)  # its calls keep the GIL
_files: dict[int, FileIO] = {}  # of the semaphores that are in one, by address


def descriptor_of(lock: Any, relatives: Relatives) -> int:
    """The file that holds a lock's semaphore, which is first moved to one if need be."""
    address = lock._semlock.handle
    if address not in _files:
        if not has_proc():
            raise TypeError(f"only on Linux can a lock of the fork context be passed: {_ADVICE}")
        if not getattr(sys, "_is_gil_enabled", lambda: True)():
            # Only the GIL keeps other threads from using the lock while it is moved.
            raise TypeError(
                f"a free-threaded Python cannot pass a lock of the fork context: {_ADVICE}"
            )
        if pid := relatives.sharer_of(address):
            raise TypeError(
                f"a lock, queue or value of the fork context is already shared with process {pid}. "
                f"Create the Executor before that process is forked, or {_ADVICE}"
            )
        file = anonymous_file("semaphore")
        _move(address, file)
        _remember(lock, file)
    return _files[address].fileno()


def rebuild(kind_of_lock: type[SemLock], kind: int, max_value: int, descriptor: Any) -> SemLock:
    lock: Any = object.__new__(kind_of_lock)
    make: Any = SemLock.__init__
    make(lock, kind, 0, max_value, ctx=multiprocessing.get_context("fork"))
    file = FileIO(descriptor.detach(), "r+")
    _remember(lock, file)
    if _mapper(lock._semlock.handle, file)() == _FAILED:
        raise last_error()
    return lock  # type: ignore[no-any-return]


class Relatives:
    """Finds the forks that share a semaphore with this process. A move would cut them off."""

    def __init__(self) -> None:
        self._own: dict[int, str] = {}
        self._sharers: dict[str, int] = {}

    def sharer_of(self, address: int) -> int | None:
        if address not in self._own:
            self._scan()
        if self._own.get(address) in self._sharers:
            time.sleep(_EXEC_S)  # it may be a subprocess, between its fork and its exec
            self._scan()
        return self._sharers.get(self._own.get(address, ""))

    def _scan(self) -> None:
        self._own, self._sharers = _shared_files("self"), {}
        me, program = os.readlink(proc("self")), os.readlink(proc("self/exe"))
        for pid in filter(str.isdigit, os.listdir(proc())):
            with suppress(OSError):
                if pid != me and os.readlink(proc(f"{pid}/exe")) == program:
                    self._sharers |= dict.fromkeys(_shared_files(pid).values(), int(pid))


def _shared_files(pid: str) -> dict[int, str]:
    """The device and inode of each file that a process has mapped as shared, by address."""
    with proc(f"{pid}/maps").open(errors="replace") as maps:
        rows = [line.split() for line in maps if " rw-s " in line]
    return {int(row[0].partition("-")[0], 16): f"{row[3]} {row[4]}" for row in rows}


def _remember(lock: Any, file: FileIO) -> None:
    address = lock._semlock.handle
    _files[address] = file
    weakref.finalize(lock, lambda: _files.pop(address).close()).atexit = False


def _move(address: int, file: FileIO) -> None:
    page, size = ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE)
    file.write(bytes(mmap.PAGESIZE))  # so that the copy cannot fail for lack of room
    _libc.mremap.restype = ctypes.c_void_p
    # With an old size of 0, this maps the same page a second time.
    old_page = ctypes.c_void_p(_libc.mremap(page, ctypes.c_size_t(0), size, _MREMAP_MAYMOVE))
    if old_page.value == _FAILED:
        raise TypeError(f"this system cannot pass a lock of the fork context: {_ADVICE}")
    try:
        other_threads = len(os.listdir(proc("self/task"))) - 1
        steps = (
            # A thread that has let go of the GIL to wait for the lock gets time to fall asleep.
            partial(_libc.usleep, _SETTLE_US if other_threads else 0),
            partial(_libc.pwrite, file.fileno(), page, size, ctypes.c_int64(0)),
            _mapper(address, file),
        )
        # No bytecode runs between the steps, so no other thread can take the GIL and use the lock.
        *_, mapped_at = map(operator.call, steps)
        if mapped_at == _FAILED:
            raise last_error()
        # Threads that sleep on the old page wake, look at the new one, and go to sleep on that.
        for _ in range(other_threads):
            _libc.sem_post(old_page)
    finally:
        _libc.munmap(old_page, size)


def _mapper(address: int, file: FileIO) -> partial[int]:
    _libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    _libc.mmap.restype = ctypes.c_void_p
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    return partial(_libc.mmap, address, mmap.PAGESIZE, access, flags, file.fileno(), 0)
