"""The supervisor's handle on one member."""

from __future__ import annotations

import asyncio
import json
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict

from yatta._admin.ledger import Ledger
from yatta._cores import MEMBERS_VARIABLE, STACKS_VARIABLE
from yatta._server.config import CONFIG_VARIABLE, ServeConfig
from yatta._server.logs import log_event
from yatta._server.protocol import (
    BOOTED,
    DRAINED,
    EXCLUSIVE,
    HAND_OVER,
    HEARTBEAT,
    SERVE,
    SIGNALLED,
    SIGNALS,
    STOP,
    VERSION_VARIABLE,
    installed_version,
)
from yatta._server.report_client import ReportClient

# A member is started with `-c`, because `-m` would put the app's folder first on `sys.path`, where
# its files could shadow modules that the member itself needs.
_BOOT_CODE = "from yatta._server.member import main; main()"
VERSION = installed_version()


class MemberProcess:
    """Starts a member, sends it commands, and tracks its events and its exit.

    `booted` resolves to whether the app started, and `exited` to the exit code. `serving` is true
    from the moment that the member is told to serve. `may_finish_jobs` is true from HAND_OVER until
    the next command.
    """

    def __init__(
        self,
        config: ServeConfig,
        slot: int,
        ledger: Ledger,
        on_signalled: Callable[[MemberProcess], None],
    ) -> None:
        self._loop = loop = asyncio.get_running_loop()
        self._config = config
        self._ledger = ledger
        self._on_signalled = on_signalled
        self._kill_timer: asyncio.TimerHandle | None = None
        self._stop_sent_at: float | None = None
        self.slot = slot
        self.started_at = loop.time()
        self.serving = False
        self.is_exclusive = False
        self.was_signalled = False
        self.may_finish_jobs = False
        self.booted: asyncio.Future[bool] = loop.create_future()
        self.exited: asyncio.Future[int] = loop.create_future()
        self._control, theirs = socket.socketpair()
        reports, their_reports = socket.socketpair()
        descriptors = [theirs.fileno(), their_reports.fileno()]
        argv = [sys.executable, "-P", "-c", _BOOT_CODE, *map(str, descriptors)]
        variables = {
            MEMBERS_VARIABLE: str(config.processes),
            CONFIG_VARIABLE: json.dumps(asdict(config)),
            VERSION_VARIABLE: VERSION,
        }
        if config.admin_port is not None:
            variables[STACKS_VARIABLE] = "1"
        # The member inherits this mask, and unblocks the signals once it has installed its
        # handlers. An early signal then waits, instead of killing it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        try:
            with theirs, their_reports:
                self._popen = subprocess.Popen(
                    argv,
                    pass_fds=descriptors,
                    env=os.environ | variables,
                    start_new_session=True,
                )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self.pid = self._popen.pid
        loop.add_reader(self._control, self._on_readable)
        self.reports = ReportClient(reports, lambda report: ledger.record(self.pid, report))

    @property
    def state(self) -> str:
        if not self.serving:
            return "starting"
        return "serving" if self._stop_sent_at is None else "draining"

    def serve(self, listener: socket.socket | None) -> None:
        """Have the member claim jobs, and accept on its listening socket if there is one."""
        self.serving = True
        # An error means that the member has died, which is handled when it is reaped.
        with suppress(OSError):
            if listener is None:
                self._control.send(SERVE)
            else:
                socket.send_fds(self._control, [SERVE], [listener.fileno()])

    def stop(self, command: bytes) -> None:
        """Send HAND_OVER, RETIRE or STOP, and kill the member if it has not exited in time."""
        if not self.serving:
            # A member that is still booting is killed at once: it has no request or job to lose,
            # and it may be stuck in an import.
            self.kill()
        elif not self.exited.done():
            with suppress(OSError):
                self._control.send(command)
            if self._stop_sent_at is None or self.may_finish_jobs:
                self._restart_kill_timer()
            self.may_finish_jobs = command == HAND_OVER
            if self._stop_sent_at is None:
                self._stop_sent_at = self._loop.time()
                why = "the service is stopping" if command == STOP else "it is being replaced"
                log_event("drain_begun", f"Member {self.pid} is draining: {why}.", member=self.pid)

    def kill(self) -> None:
        """Send SIGKILL to the member's whole process group."""
        if not self.exited.done():
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def handle_exit(self, status: int) -> None:
        """Clean up after the member has been reaped. `status` is from `waitpid`."""
        # Kill any processes that the member left behind in its group.
        self.kill()
        self._popen.returncode = os.waitstatus_to_exitcode(status)
        if self._kill_timer is not None:
            self._kill_timer.cancel()
        # Read once more, because the exit can be noticed before the member's last events.
        self._receive_events()
        self._loop.remove_reader(self._control)
        self._control.close()
        self.reports.close()
        self._ledger.close(self.pid)
        if not self.booted.done():
            self.booted.set_result(False)
        self.exited.set_result(self._popen.returncode)

    def describe_exit(self) -> str:
        code = self.exited.result()
        how = f"exited with code {code}" if code >= 0 else f"died: {signal.strsignal(-code)}"
        return f"Member {self.pid} {how}"

    def _restart_kill_timer(self) -> None:
        if self._kill_timer is not None:
            self._kill_timer.cancel()
        self._kill_timer = self._loop.call_later(self._config.stop_timeout_s, self._on_stop_timeout)

    def _on_stop_timeout(self) -> None:
        message = f"Member {self.pid} did not stop in time. Is its loop blocked? Killing it."
        log_event("member_kill", message, level=logging.ERROR, member=self.pid)
        self.kill()

    def _on_readable(self) -> None:
        events = self._receive_events()
        if not events:
            self._loop.remove_reader(self._control)
        self.is_exclusive |= EXCLUSIVE in events
        if BOOTED in events and not self.booted.done():
            self.booted.set_result(True)
        if HEARTBEAT in events and self.may_finish_jobs:
            self._restart_kill_timer()
        if SIGNALLED in events:
            self.was_signalled = True
            self._on_signalled(self)

    def _receive_events(self) -> bytes:
        """Return the events that have arrived, without blocking, and log the end of a drain."""
        events = b""
        with suppress(OSError):
            events = self._control.recv(256, socket.MSG_DONTWAIT)
        if DRAINED in events and self._stop_sent_at is not None:
            seconds = self._loop.time() - self._stop_sent_at
            message = f"Member {self.pid} ended its drain after {seconds:.1f} s."
            log_event("drain_ended", message, member=self.pid)
        return events
