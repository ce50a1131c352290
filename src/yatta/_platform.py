"""Wrappers for features of the operating system, with fallbacks for systems other than Linux.

No other file asks which system this is. It calls a wrapper here, or asks about one feature by name.
"""

import os

if os.name != "posix":  # this comes before the imports that would fail there
    raise OSError(
        "Yatta needs fork, process groups and signals, which Windows does not have. "
        "Run it under WSL or in a Linux container."
    )

import atexit
import ctypes
import errno
import fcntl
import gc
import mmap
import resource
import signal
import socket
import struct
import sys
import tempfile
import termios
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from io import FileIO
from itertools import compress
from operator import call, is_, methodcaller
from pathlib import Path
from types import FrameType
from typing import NoReturn, TypeVar, cast

T = TypeVar("T")

if getattr(sys.flags, "gil", None) == 0:
    raise ImportError("Yatta needs the GIL. Run Python without PYTHON_GIL=0 or -X gil=0.")

# Set for a fork server until it has booted. A program that sees it was started in Python's place.
BOOTING_VARIABLE = "_YATTA_BOOTING"

NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # a flag for `sendmsg`

_PR_SET_DUMPABLE = 4
_PR_SET_CHILD_SUBREAPER = 36
_MFD_CLOEXEC = 1
_MFD_ALLOW_SEALING = 2
_F_ADD_SEALS = 1033
_ALL_SEALS = 0b1111  # against writing, growing, shrinking and further seals
_SIZE_SEALS = 0b0110
_MAP_FIXED = 0x10  # the same on Linux and macOS
_SO_NWRITE = 0x1024  # on macOS
# `tcpi_bytes_acked` and `tcpi_bytes_received`, in Linux's `struct tcp_info`.
_TCP_INFO = 11
_TCP_TOTALS = struct.Struct("120xQQ")

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
libc.mmap.restype = ctypes.c_void_p

_memfd_is_safe: bool | None = None  # None until it is first needed


def has_linux_extras() -> bool:
    """Whether to use Linux-only features. Tests set `_YATTA_PORTABLE` to run the fallbacks."""
    return sys.platform == "linux" and "_YATTA_PORTABLE" not in os.environ


# Features that only Linux has, and whose fallbacks are their callers' business.
has_memfd = has_linux_extras
balances_reused_ports = has_linux_extras  # spreads connections over SO_REUSEPORT sockets


def has_memory_maps() -> bool:
    """Whether psutil can tell a process's private pages from the others, area by area."""
    return sys.platform == "linux"


def proc(name: str = "") -> Path:
    """A path under /proc. Off Linux this raises, as reading it does where a sandbox hides it."""
    if not has_linux_extras():
        raise FileNotFoundError(errno.ENOENT, "Only Linux has /proc", name)
    return Path("/proc", name)


def has_proc() -> bool:
    return has_linux_extras() and os.path.exists("/proc/self/stat")


def allowed_cores() -> int:
    """How many cores this process's affinity allows."""
    try:
        return len(os.sched_getaffinity(0))
    except (AttributeError, OSError):  # macOS has no such call, and a sandbox may refuse it
        return os.cpu_count() or 1


def peak_resident_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def send_signal(pid: int, number: int) -> None:
    """Signal a process, or the group of a negative `pid`, unless it has gone."""
    with suppress(ProcessLookupError, PermissionError):  # macOS gives the second for a zombie
        os.kill(pid, number)


def open_pidfd(pid: int) -> FileIO:
    """A file that becomes readable when the process exits. Raises where there is no such thing."""
    if not (has_linux_extras() and hasattr(os, "pidfd_open")):
        raise OSError(errno.ENOSYS, "This system has no pidfd")
    return FileIO(os.pidfd_open(pid))


def kill_group_on_close(pipe: int) -> bool:
    """Have the kernel kill this process group when the pipe's other end closes, if it can."""
    if not has_linux_extras():
        return False
    fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
    return True


def queued_bytes(connection: socket.socket) -> int:
    """How much the kernel holds that the peer has not taken yet, or 0 if it does not say."""
    with suppress(OSError, ValueError):  # the socket may have just closed
        if sys.platform == "darwin":
            return connection.getsockopt(socket.SOL_SOCKET, _SO_NWRITE)
        return int.from_bytes(fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    return 0


def tcp_totals(connection: socket.socket) -> tuple[int, int] | None:
    """The bytes that the peer has taken and sent so far, or None if the system does not say."""
    if has_linux_extras():
        with suppress(OSError, ValueError, struct.error):
            info = connection.getsockopt(socket.IPPROTO_TCP, _TCP_INFO, _TCP_TOTALS.size)
            taken, sent = _TCP_TOTALS.unpack(info)
            if sent:  # a sandbox that imitates Linux may leave both at zero
                return taken, sent
    return None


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


def seal(descriptor: int, *, only_size: bool = False) -> None:
    """Forbid later changes to this file, if it is a memfd that can be sealed."""
    if has_memfd():
        with suppress(OSError):
            fcntl.fcntl(descriptor, _F_ADD_SEALS, _SIZE_SEALS if only_size else _ALL_SEALS)


def anonymous_file(name: str, *, can_be_sealed: bool = False) -> FileIO:
    """A file with no path. It is freed with its last descriptor, so a crash cannot leak it."""
    if not has_memfd():
        return tempfile.TemporaryFile(buffering=0)
    if _memfd_is_safe is None:
        set_memfd_safe(not seccomp_filters())
    if _memfd_is_safe:
        with suppress(OSError):
            return memfd(name, can_be_sealed=can_be_sealed)
    for folder in ("/dev/shm", None):
        with suppress(OSError):
            return tempfile.TemporaryFile(buffering=0, dir=folder)
    return memfd(name, can_be_sealed=can_be_sealed)  # as in a read-only container


def map_privately(descriptor: int, size: int) -> mmap.mmap:
    """Map a file copy-on-write. Unlike Python's own mapping, this keeps no descriptor open."""
    area = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(area))
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
    if libc.mmap(address, size, access, flags, descriptor, 0) != address:
        raise last_error()
    return area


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
    return _without_collection(sys._current_frames)


def raise_in_thread(thread_id: int, frame: FrameType | None, kind: type[BaseException]) -> bool:
    """Raise an exception in a thread, but only if `frame` is still its innermost."""
    set_exception = partial(
        ctypes.pythonapi.PyThreadState_SetAsyncExc,
        ctypes.c_ulong(thread_id),
        ctypes.py_object(kind),
    )
    # These are lazy and run no bytecode, so the thread cannot move between the look and the raise.
    innermost = map(methodcaller("get", thread_id), map(call, [sys._current_frames]))
    attempt = map(call, compress([set_exception], map(is_, innermost, [frame])))
    return _without_collection(partial(any, attempt))


def _without_collection(function: Callable[[], T]) -> T:
    """Python 3.11 can deadlock if it collects garbage inside `sys._current_frames`."""
    if sys.version_info >= (3, 12) or not gc.isenabled():
        return function()
    # No bytecode runs between these, so no other thread or signal handler finds collection off.
    _, result, _ = map(call, (gc.disable, function, gc.enable))
    return cast(T, result)


def exit_without_waiting(code: int) -> NoReturn:
    """Exit in the ordinary way, except that threads, which may never end, are not waited for."""
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os._exit(code)
