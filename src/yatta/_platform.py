"""What the operating system offers."""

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
    """Whether to use what only Linux has. The variable lets the tests take the portable path."""
    return sys.platform == "linux" and "_YATTA_PORTABLE" not in os.environ


def anonymous_file(name: str) -> FileIO:
    """A file that has no path, and so goes with its last descriptor, whoever dies."""
    if not has_linux_extras():
        return tempfile.TemporaryFile(buffering=0)
    # Not `os.memfd_create`, which a Python that was built for old systems lacks, as conda's is.
    descriptor = libc.memfd_create(f"yatta-{name}".encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise last_error()
    return FileIO(descriptor, "r+")


def last_error() -> OSError:
    return OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def adopt_orphans() -> None:
    """Have orphaned descendants come to this process to be reaped: a container may have no init."""
    if has_linux_extras():
        libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def exit_without_waiting(code: int) -> NoReturn:
    """Exit in the ordinary way, except that threads, which may never end, are not waited for."""
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(code)
