"""The supervisor's side of reporting: asks one member, and never waits long for it."""

from __future__ import annotations

import asyncio
import json
import socket
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from yatta._admin.report import Data
from yatta._server.plan import REPORT_PATIENCE_S


class Feed:
    def __init__(self, channel: socket.socket, on_report: Callable[[Data], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._channel = channel
        self._on_report = on_report
        self._unread = bytearray()
        self._answered = asyncio.Event()
        self._answered.set()
        self._asked_at = 0.0
        self.latest: Data = {}
        channel.setblocking(False)
        self._loop.add_reader(channel, self._read)

    @property
    def silent_s(self) -> float | None:
        """For how long the member, or its loop, has left a question unanswered, if too long."""
        waited_s = monotonic() - self._asked_at
        blocked_s: float | None = self.latest.get("blocked_s")
        if not self._answered.is_set() and waited_s >= REPORT_PATIENCE_S:
            return waited_s + (blocked_s or 0)
        return blocked_s

    async def refresh(self) -> None:
        """One question is open at a time, however many are asking, and has one deadline."""
        if self._answered.is_set():
            self._answered.clear()
            self._asked_at = monotonic()
            with suppress(OSError):
                self._channel.send(b"?")
        with suppress(TimeoutError):
            async with asyncio.timeout(self._asked_at + REPORT_PATIENCE_S - monotonic()):
                await self._answered.wait()

    def close(self) -> None:
        while self._read():  # its exit may be noticed before its last words
            pass
        self._loop.remove_reader(self._channel)
        self._channel.close()
        self._answered.set()

    def _read(self) -> bool:
        try:
            data = self._channel.recv(2**18)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if not data:
            self._loop.remove_reader(self._channel)
        self._unread += data
        if b"\n" in data:
            *_, line, self._unread = self._unread.split(b"\n")
            with suppress(ValueError):  # the app shares the process, and may write anywhere
                self.latest = json.loads(line)
                self._on_report(self.latest)
            self._answered.set()
        return bool(data)
