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

from yatta._server.plan import BOOTED, SERVE, SIGNALLED, SIGNALS, Plan
from yatta.runtime._cores import MEMBERS_VARIABLE

_log = logging.getLogger("yatta.serve")

# Not `-m`, which would put the app's folder ahead of the modules that the member itself needs.
_BOOT = "from yatta._server.member import main; main()"


class Child:
    def __init__(self, plan: Plan, on_signalled: Callable[[Child], None]) -> None:
        self._loop = loop = asyncio.get_running_loop()
        self._plan = plan
        self._on_signalled = on_signalled
        self._kill_timer: asyncio.TimerHandle | None = None
        self.started_at = loop.time()
        self.serving = False
        self.booted: asyncio.Future[bool] = loop.create_future()
        self.exited: asyncio.Future[int] = loop.create_future()
        self._control, theirs = socket.socketpair()
        command = [
            sys.executable,
            "-P",
            "-c",
            _BOOT,
            str(theirs.fileno()),
            json.dumps(asdict(plan)),
        ]
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)  # until it has its own handlers
        try:
            with theirs:
                self._popen = subprocess.Popen(
                    command,
                    pass_fds=[theirs.fileno()],
                    env=os.environ | {MEMBERS_VARIABLE: str(plan.processes)},
                    start_new_session=True,
                )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self.pid = self._popen.pid
        loop.add_reader(self._control, self._read)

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

    def kill(self) -> None:
        if not self.exited.done():
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def reaped(self, status: int) -> None:
        self.kill()  # whatever it left in its group
        self._popen.returncode = os.waitstatus_to_exitcode(status)
        if self._kill_timer is not None:
            self._kill_timer.cancel()
        self._loop.remove_reader(self._control)
        self._control.close()
        if not self.booted.done():
            self.booted.set_result(False)
        self.exited.set_result(self._popen.returncode)

    def obituary(self) -> str:
        code = self.exited.result()
        how = f"exited with code {code}" if code >= 0 else f"died: {signal.strsignal(-code)}"
        return f"Member {self.pid} {how}"

    def _give_up(self) -> None:
        _log.error("Member %d did not stop in time. Is its loop blocked? Killing it.", self.pid)
        self.kill()

    def _read(self) -> None:
        news = b""
        with suppress(OSError):
            news = self._control.recv(256)
        if not news:
            self._loop.remove_reader(self._control)
        if BOOTED in news and not self.booted.done():
            self.booted.set_result(True)
        if SIGNALLED in news:
            self._on_signalled(self)
