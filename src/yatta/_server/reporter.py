"""A member's side of reporting: one line of JSON for each byte received, and one as it exits."""

from __future__ import annotations

import asyncio
import json
import socket
import sys
import threading
import traceback
from contextlib import suppress
from itertools import islice
from time import monotonic

from yatta._admin.report import describe
from yatta._server.plan import LOOP_PATIENCE_S
from yatta.asgi._service import Service

_MOST_FRAMES = 40


class Reporter:
    """Answers from a thread, so that it can say where a blocked loop is."""

    def __init__(
        self, channel: socket.socket, service: Service, loop: asyncio.AbstractEventLoop
    ) -> None:
        self._socket = channel
        self._service = service
        self._loop = loop
        self._loop_thread = threading.get_ident()
        self._sending = threading.Lock()  # so that reports arrive in the order of their counts
        self._echoed = threading.Event()
        self._echoed.set()
        self._pinged_at = 0.0
        self._unready: str | None = None

    def start(self) -> None:
        threading.Thread(target=self._answer, name="yatta-reports", daemon=True).start()

    def send(self, blocked_s: float | None = None) -> None:
        with self._sending, suppress(OSError):
            report = describe(self._service.runtimes) | {
                "unready": self._unready,
                "blocked_s": blocked_s,
                "stack": None if blocked_s is None else self._loop_stack(),
            }
            self._socket.sendall(json.dumps(report).encode() + b"\n")

    def _answer(self) -> None:
        with suppress(OSError):
            while self._socket.recv(1):
                if self._echoed.is_set():  # else it is still blocked, and is not waited for again
                    self._echoed.clear()
                    self._pinged_at = monotonic()
                    self._loop.call_soon_threadsafe(self._echo)
                    self._echoed.wait(LOOP_PATIENCE_S)
                self.send(None if self._echoed.is_set() else monotonic() - self._pinged_at)

    def _echo(self) -> None:
        reasons = (runtime.get_health().reason for runtime in self._service.runtimes)
        self._unready = next(filter(None, reasons), None)
        self._echoed.set()

    def _loop_stack(self) -> str:
        frames = traceback.walk_stack(sys._current_frames()[self._loop_thread])
        return "Most recent call first:\n" + "".join(
            f'  File "{frame.f_code.co_filename}", line {line} in {frame.f_code.co_name}\n'
            for frame, line in islice(frames, _MOST_FRAMES)
        )
