"""The messages between the supervisor and a member: one byte each, on a socket pair."""

import signal
import zlib
from pathlib import Path

# Carries the supervisor's `installed_version()` to a member, which boots only with the same.
VERSION_VARIABLE = "_YATTA_SERVE_VERSION"
OTHER_VERSION = (
    "The installed version of Yatta is not the one that this service was started with. "
    "Stop the service and start it again."
)

# Commands, from the supervisor to a member.
SERVE = b"S"  # start claiming jobs, and accepting on the listening socket if one is attached
RETIRE = b"R"  # drain and exit, because a successor now accepts on the socket
HAND_OVER = b"H"  # as RETIRE, but running jobs have until their deadlines, or the next command
STOP = b"T"  # drain and exit, because the whole service is stopping

# Events, from a member to the supervisor.
BOOTED = b"b"  # the app has started, and the member is waiting for SERVE
EXCLUSIVE = b"x"  # it has an exclusive subsystem, so its successor must wait for its exit
SIGNALLED = b"s"  # it got SIGINT or SIGTERM; the supervisor decides what to do about that
HEARTBEAT = b"h"  # after HAND_OVER: it is waiting for its jobs, and its loop is not blocked
DRAINED = b"d"  # it has finished its drain and the app's shutdown, and is about to exit

# The signals that stop or restart the service. A member is started with them blocked.
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# The exit code of a member that failed to boot and has logged why, so the supervisor need not.
BOOT_FAILED = 3


def installed_version() -> str:
    """A checksum of Yatta's source. Two installs from git can share a version number."""
    checksum = 0
    for file in sorted(Path(__file__).parents[1].rglob("*")):
        if file.suffix in (".py", ".pyx", ".pxd", ".h"):
            checksum = zlib.crc32(file.read_bytes(), checksum)
    return str(checksum)
