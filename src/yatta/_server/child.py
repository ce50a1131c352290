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
from yatta._cores import MEMBERS_VARIABLE
from yatta._server.feed import Feed
from yatta._server.logs import log_event
from yatta._server.plan import BOOTED, DRAINED, RETIRE, SERVE, SIGNALLED, SIGNALS, Plan

# Not `-m`, which would put the app's folder ahead of the modules that the member itself needs.
_BOOT = "from yatta._server.member import main; main()"


class Child:
    def __init__(
        self, plan: Plan, slot: int, ledger: Ledger, on_signalled: Callable[[Child], None]
    ) -> None:
        self._loop = loop = asyncio.get_running_loop()
        self._plan = plan
        self._ledger = ledger
        self._on_signalled = on_signalled
        self._kill_timer: asyncio.TimerHandle | None = None
        self._dismissed_at: float | None = None
        self.slot = slot
        self.started_at = loop.time()
        self.serving = False
        self.booted: asyncio.Future[bool] = loop.create_future()
        self.exited: asyncio.Future[int] = loop.create_future()
        self._control, theirs = socket.socketpair()
        reports, their_reports = socket.socketpair()
        descriptors = [theirs.fileno(), their_reports.fileno()]
        command = [sys.executable, "-P", "-c", _BOOT, *map(str, descriptors)]
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)  # until it has its own handlers
        try:
            with theirs, their_reports:
                self._popen = subprocess.Popen(
                    [*command, json.dumps(asdict(plan))],
                    pass_fds=descriptors,
                    env=os.environ | {MEMBERS_VARIABLE: str(plan.processes)},
                    start_new_session=True,
                )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self.pid = self._popen.pid
        loop.add_reader(self._control, self._read)
        self.feed = Feed(reports, lambda report: ledger.record(self.pid, report))

    @property
    def state(self) -> str:
        if not self.serving:
            return "starting"
        return "serving" if self._dismissed_at is None else "draining"

    def serve(self, listener: socket.socket) -> None:
        self.serving = True
        with suppress(OSError):  # it has died, and its exit will say so
            socket.send_fds(self._control, [SERVE], [listener.fileno()])

    def dismiss(self, order: bytes) -> None:
        if not self.serving:
            self.kill()  # it has no request to lose, and may be stuck in an import
        elif not self.exited.done():
            with suppress(OSError):
                self._control.send(order)
            if self._kill_timer is None:
                self._kill_timer = self._loop.call_later(self._plan.longest_stop_s, self._give_up)
                self._dismissed_at = self._loop.time()
                why = "it has a successor" if order == RETIRE else "the service is stopping"
                log_event("drain_begun", f"Member {self.pid} is draining: {why}.", member=self.pid)

    def kill(self) -> None:
        if not self.exited.done():
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def reaped(self, status: int) -> None:
        self.kill()  # whatever it left in its group
        self._popen.returncode = os.waitstatus_to_exitcode(status)
        if self._kill_timer is not None:
            self._kill_timer.cancel()
        self._hear()  # its exit may be noticed before its last words
        self._loop.remove_reader(self._control)
        self._control.close()
        self.feed.close()
        self._ledger.close(self.pid)
        if not self.booted.done():
            self.booted.set_result(False)
        self.exited.set_result(self._popen.returncode)

    def describe_exit(self) -> str:
        code = self.exited.result()
        how = f"exited with code {code}" if code >= 0 else f"died: {signal.strsignal(-code)}"
        return f"Member {self.pid} {how}"

    def _give_up(self) -> None:
        message = f"Member {self.pid} did not stop in time. Is its loop blocked? Killing it."
        log_event("member_kill", message, level=logging.ERROR, member=self.pid)
        self.kill()

    def _read(self) -> None:
        news = self._hear()
        if not news:
            self._loop.remove_reader(self._control)
        if BOOTED in news and not self.booted.done():
            self.booted.set_result(True)
        if SIGNALLED in news:
            self._on_signalled(self)

    def _hear(self) -> bytes:
        news = b""
        with suppress(OSError):
            news = self._control.recv(256, socket.MSG_DONTWAIT)
        if DRAINED in news and self._dismissed_at is not None:
            seconds = self._loop.time() - self._dismissed_at
            message = f"Member {self.pid} ended its drain after {seconds:.1f} s."
            log_event("drain_ended", message, member=self.pid)
        return news
