"""Wrappers for features of the operating system, with fallbacks for systems other than Linux."""

import atexit
import ctypes
import gc
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from io import FileIO
from operator import call
from types import FrameType
from typing import NoReturn, cast

# Set for a fork server until it has booted. A program that sees it was started in Python's place.
BOOTING_VARIABLE = "_YATTA_BOOTING"

_PR_SET_DUMPABLE = 4
_PR_SET_CHILD_SUBREAPER = 36
_MFD_CLOEXEC = 1
_MFD_ALLOW_SEALING = 2


if os.name != "posix":
    raise OSError(
        "Yatta needs fork, process groups and signals, which Windows does not have. "
        "Run it under WSL or in a Linux container."
    )

libc = ctypes.CDLL(None, use_errno=True)

_memfd_is_safe: bool | None = None  # None until it is first needed


def has_linux_extras() -> bool:
    """Whether to use Linux-only features. Tests set `_YATTA_PORTABLE` to run the fallbacks."""
    return sys.platform == "linux" and "_YATTA_PORTABLE" not in os.environ


def seccomp_filters() -> list[bytes]:
    """A description of this process's seccomp filters, which is empty if it has none."""
    with suppress(OSError), FileIO("/proc/self/status") as file:
        lines = [line for line in file.readall().splitlines() if line.startswith(b"Seccomp")]
        return [line for line in lines if not line.endswith(b"\t0")]
    return []


def is_safe(system_call: Callable[[], object]) -> bool:
    """Whether no seccomp filter kills a process for this call. The caller must have one thread.

    A filter cannot be read, and its SIGSYS cannot be caught, so a child makes the call.
    """
    if not seccomp_filters():
        return True
    try:
        if (pid := os.fork()) == 0:
            try:
                libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)  # so that it leaves no core dump
                system_call()
            finally:
                libc._exit(0)  # not `os._exit`, which coverage.py may have wrapped
        return os.waitpid(pid, 0)[1] == 0
    except OSError:
        return False


def set_memfd_safe(safe: bool) -> None:
    """Record the result of `is_safe(memfd)`. A host learns it from its fork server."""
    global _memfd_is_safe
    _memfd_is_safe = safe


def memfd(name: str = "probe", *, can_be_sealed: bool = False) -> FileIO:
    # This calls libc because a Python that was built for old systems, as conda's is, has no
    # `os.memfd_create`.
    flags = _MFD_CLOEXEC | (_MFD_ALLOW_SEALING if can_be_sealed else 0)
    descriptor = libc.memfd_create(f"yatta-{name}".encode(), flags)
    if descriptor < 0:
        raise last_error()
    return FileIO(descriptor, "r+")


def anonymous_file(name: str) -> FileIO:
    """A file with no path. It is freed with its last descriptor, so a crash cannot leak it."""
    if not has_linux_extras():
        return tempfile.TemporaryFile(buffering=0)
    if _memfd_is_safe is None:
        set_memfd_safe(not seccomp_filters())
    if _memfd_is_safe:
        with suppress(OSError):
            return memfd(name)
    for folder in ("/dev/shm", None):
        with suppress(OSError):
            return tempfile.TemporaryFile(buffering=0, dir=folder)
    return memfd(name)  # nothing is writable, as in a read-only container


def fill_standard_streams() -> None:
    """Open /dev/null in place of each standard stream that is closed.

    Otherwise a new descriptor would take its number. A `print` would then write into that, and
    libuv aborts the process when it has to close such a descriptor.
    """
    for number in range(3):
        try:
            os.get_inheritable(number)
        except OSError:
            descriptor = os.open(os.devnull, os.O_RDWR)  # it gets the lowest free number
            os.set_inheritable(descriptor, True)


def last_error() -> OSError:
    """The exception for the `errno` that the last call through `libc` left."""
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def adopt_orphans() -> None:
    """Make this process a subreaper: orphaned descendants become its children, for it to reap.

    Otherwise they would go to init, and a container may have no init that reaps them.
    """
    if has_linux_extras():
        libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def frames_by_thread() -> dict[int, FrameType]:
    """`sys._current_frames`, in which Python 3.11 can deadlock if it collects garbage."""
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return sys._current_frames()
    # No bytecode runs between these, so no other thread or signal handler finds collection off.
    _, frames, _ = map(call, (gc.disable, sys._current_frames, gc.enable))
    return cast(dict[int, FrameType], frames)


def exit_without_waiting(code: int) -> NoReturn:
    """Exit in the ordinary way, except that threads, which may never end, are not waited for."""
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(code)
