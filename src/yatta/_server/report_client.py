"""The supervisor's side of reporting. A member's side is in `reporter.py`."""

from __future__ import annotations

import asyncio
import json
import socket
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from yatta._admin.report import Data, describe
from yatta._server.config import REPORT_TIMEOUT_S
from yatta._server.reporter import ASK_FOR_REPORT, ASK_FOR_STACKS

STACKS_TIMEOUT_S = 1.5


class ReportClient:
    """Asks one member for reports, and keeps the latest.

    It never waits long, so that a stuck member cannot hold up the status of the others.
    """

    def __init__(self, channel: socket.socket, on_report: Callable[[Data], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._channel = channel
        self._on_report = on_report
        self._buffer = bytearray()
        self._answered = asyncio.Event()
        self._answered.set()
        self._asked_at = 0.0
        self._stacks: asyncio.Future[dict[str, str]] | None = None
        self.latest: Data = describe([]) | dict.fromkeys(["unready", "blocked_s", "stack"])
        self.latest["jobs"] = []
        channel.setblocking(False)
        self._loop.add_reader(channel, self._read)

    @property
    def silent_s(self) -> float | None:
        """How long the member or its event loop has been unresponsive, or None if it is not."""
        waited_s = monotonic() - self._asked_at
        blocked_s: float | None = self.latest["blocked_s"]
        if not self._answered.is_set() and waited_s >= REPORT_TIMEOUT_S:
            return waited_s + (blocked_s or 0)
        return blocked_s

    async def refresh(self) -> None:
        """Ask for a new report, and wait for it for at most `REPORT_TIMEOUT_S`.

        Concurrent callers share one request and its deadline. So requests do not pile up on a stuck
        member, and it is waited for only once.
        """
        await self._await_report()  # one that is on its way may have been made before this call
        if self._answered.is_set() and self._send(ASK_FOR_REPORT):
            self._answered.clear()
            self._asked_at = monotonic()
        await self._await_report()

    async def live_stacks(self) -> dict[str, str]:
        """The stacks of its running tasks, by id. Concurrent callers share one request."""
        if self.silent_s is not None:
            return {}
        if self._stacks is None:
            self._stacks = self._loop.create_future()
            self._send(ASK_FOR_STACKS)
        answer = self._stacks
        await asyncio.wait([answer], timeout=STACKS_TIMEOUT_S)
        if self._stacks is answer:
            self._answer_stacks({})
        return answer.result()

    def close(self) -> None:
        # Read what is left, because the exit can be noticed before the member's last report.
        while self._read():
            pass
        self._loop.remove_reader(self._channel)
        self._channel.close()
        self._answered.set()
        self._answer_stacks({})

    def _send(self, request: bytes) -> bool:
        with suppress(OSError):
            return self._channel.send(request) > 0
        return False

    async def _await_report(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._asked_at + REPORT_TIMEOUT_S - monotonic()):
                await self._answered.wait()

    def _answer_stacks(self, stacks: dict[str, str]) -> None:
        if self._stacks is not None:
            self._stacks.set_result(stacks)
            self._stacks = None

    def _read(self) -> bool:
        """Receive once, and keep the newest complete report. Returns whether data came."""
        try:
            data = self._channel.recv(2**18)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if not data:
            self._loop.remove_reader(self._channel)
        self._buffer += data
        if b"\n" in data:
            *lines, self._buffer = self._buffer.split(b"\n")
            for line in lines:
                self._take(line)
        return bool(data)

    def _take(self, line: bytearray) -> None:
        """Keep a line if it is a report, or the answer to a request for stacks.

        Any other is ignored: the app shares the member's process, and can write to any descriptor.
        """
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            match report := json.loads(line):
                case dict() if report.keys() >= self.latest.keys():
                    self._on_report(report)
                    self.latest = report
                    self._answered.set()
                case {"stacks": dict() as stacks}:
                    self._answer_stacks(stacks)
