"""What the supervisor and its members agree on."""

from __future__ import annotations

import signal
from dataclasses import dataclass

# One byte each, on a socket pair. From the supervisor:
SERVE = b"S"  # with the listening socket attached
RETIRE = b"R"  # a successor has the socket
STOP = b"T"  # the whole service is stopping
# From a member:
BOOTED = b"b"
SIGNALLED = b"s"  # someone asked it to end; the supervisor decides what that means
DRAINED = b"d"

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
BOOT_FAILED = 3  # the exit code of a member that has already said why
APP_SHUTDOWN_S = 1.0  # the least that the app's own shutdown gets, however late it begins
RUNTIME_SHUTDOWN_S = 5.0
LOOP_PATIENCE_S = 0.5  # a loop that takes longer to answer is reported as blocked
REPORT_PATIENCE_S = 1.0  # and a member that takes longer is shown as it last was


@dataclass(frozen=True)
class Plan:
    app: str
    host: str
    port: int
    processes: int
    reload: bool
    drain_timeout_ms: int
    pre_stop_ms: int
    admin_host: str
    admin_port: int | None
    log_format: str

    @property
    def longest_stop_s(self) -> float:
        """After this, a member that is still alive has a blocked loop, and is killed."""
        waiting_s = (self.pre_stop_ms + self.drain_timeout_ms) / 1000
        return waiting_s + APP_SHUTDOWN_S + RUNTIME_SHUTDOWN_S


class ServeError(Exception):
    """A mistake that one line can explain."""
