"""Wrappers for features of the operating system, with fallbacks for systems other than Linux."""

import atexit
import ctypes
import os
import sys
import tempfile
from contextlib import suppress
from io import FileIO
from typing import NoReturn

_PR_SET_CHILD_SUBREAPER = 36
_MFD_CLOEXEC = 1


if os.name != "posix":
    raise OSError(
        "Yatta needs fork, process groups and signals, which Windows does not have. "
        "Run it under WSL or in a Linux container."
    )

libc = ctypes.CDLL(None, use_errno=True)


def has_linux_extras() -> bool:
    """Whether to use Linux-only features. Tests set `_YATTA_PORTABLE` to run the fallbacks."""
    return sys.platform == "linux" and "_YATTA_PORTABLE" not in os.environ


def anonymous_file(name: str) -> FileIO:
    """A file with no path. It is freed with its last descriptor, so a crash cannot leak it."""
    if not has_linux_extras():
        return tempfile.TemporaryFile(buffering=0)
    # This calls libc because a Python that was built for old systems, as conda's is, has no
    # `os.memfd_create`.
    descriptor = libc.memfd_create(f"yatta-{name}".encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise last_error()
    return FileIO(descriptor, "r+")


def last_error() -> OSError:
    """The exception for the `errno` that the last call through `libc` left."""
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def adopt_orphans() -> None:
    """Make this process a subreaper: orphaned descendants become its children, for it to reap.

    Otherwise they would go to init, and a container may have no init that reaps them.
    """
    if has_linux_extras():
        libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def exit_without_waiting(code: int) -> NoReturn:
    """Exit in the ordinary way, except that threads, which may never end, are not waited for."""
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(code)
