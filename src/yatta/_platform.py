"""What the operating system offers."""

import atexit
import os
import sys
import tempfile
from contextlib import suppress
from io import FileIO
from typing import NoReturn

_PR_SET_CHILD_SUBREAPER = 36


def require_posix() -> None:
    if os.name != "posix":
        raise OSError(
            "Yatta needs fork, process groups and signals, which Windows does not have. "
            "Run it under WSL or in a Linux container."
        )


def has_linux_extras() -> bool:
    """Whether to use what only Linux has. The variable lets the tests take the portable path."""
    return sys.platform == "linux" and "_YATTA_PORTABLE" not in os.environ


def anonymous_file(name: str) -> FileIO:
    """A file that has no path, and so goes with its last descriptor, whoever dies."""
    if has_linux_extras():
        return FileIO(os.memfd_create(f"yatta-{name}"), "r+")
    return tempfile.TemporaryFile(buffering=0)


def adopt_orphans() -> None:
    """Have orphaned descendants come to this process to be reaped: a container may have no init."""
    if has_linux_extras():
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def exit_without_waiting(code: int) -> NoReturn:
    """Exit in the ordinary way, except that threads, which may never end, are not waited for."""
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(code)
