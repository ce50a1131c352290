"""A member's side of reporting: one line of JSON for each byte received, and one as it exits."""

from __future__ import annotations

import asyncio
import json
import socket
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from time import monotonic

from yatta._admin.jobs import QueueReader
from yatta._admin.report import Data, describe, live_stacks
from yatta._platform import frames_by_thread
from yatta._server.config import LOOP_PING_TIMEOUT_S
from yatta.asgi._service import Service

ASK_FOR_REPORT = b"?"
ASK_FOR_STACKS = b"s"

_MAX_FRAMES = 40


class Reporter:
    """Sends the member's metrics to the supervisor.

    It answers from a thread, so that it still works when the event loop is blocked, and can report
    where the loop is stuck.
    """

    def __init__(
        self, channel: socket.socket, service: Service, loop: asyncio.AbstractEventLoop
    ) -> None:
        self._socket = channel
        self._service = service
        self._loop = loop
        self._loop_thread = threading.get_ident()
        # Held while a report is built and sent. Otherwise an older report could arrive after a
        # newer one, and the counts would go down.
        self._sending = threading.Lock()
        self._ping_answered = threading.Event()
        self._ping_answered.set()
        self._pinged_at = 0.0
        self._unready: str | None = None
        self._stack_tasks: set[asyncio.Task[dict[str, str]]] = set()
        self._queues: dict[object, QueueReader] = {}

    def start(self) -> None:
        threading.Thread(target=self._serve_requests, name="yatta-reports", daemon=True).start()

    def send(self, blocked_s: float | None = None) -> None:
        """Send one report. If the loop is blocked, `blocked_s` says for how long."""
        with self._sending:
            report = describe(self._service.runtimes) | {
                "unready": self._unready,
                "blocked_s": blocked_s,
                "stack": None if blocked_s is None else self._loop_stack(),
                "jobs": [reader.report() for reader in self._queues.copy().values()],
                "cut_short": self._service.cut_short,
            }
            self._write(report)

    def _write(self, message: Data) -> None:
        with suppress(OSError):
            # The first newline ends any stray bytes that the app wrote to this descriptor.
            self._socket.sendall(b"\n%b\n" % json.dumps(message).encode())

    def _serve_requests(self) -> None:
        with suppress(OSError):
            while request := self._socket.recv(1):
                if request == ASK_FOR_STACKS:
                    self._call_on_loop(self._take_stacks)
                elif request == ASK_FOR_REPORT:
                    self.send(self._ping_loop())

    def _call_on_loop(self, callback: Callable[[], None]) -> bool:
        """Returns False if the loop has closed, as it has while the member exits."""
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(callback)
            return True
        return False

    def _take_stacks(self) -> None:
        """On the loop. Stacks can take half a second, and reports must not wait for them."""
        task = asyncio.create_task(live_stacks(self._service.runtimes))
        self._stack_tasks.add(task)
        task.add_done_callback(self._on_stacks)

    def _on_stacks(self, task: asyncio.Task[dict[str, str]]) -> None:
        self._stack_tasks.discard(task)
        if not task.cancelled():
            # A write can block, so the loop makes none.
            threading.Thread(target=self._send_stacks, args=[task.result()], daemon=True).start()

    def _send_stacks(self, stacks: dict[str, str]) -> None:
        with self._sending:
            self._write({"stacks": stacks})

    def _ping_loop(self) -> float | None:
        """How long the event loop has been blocked, or None if it is not."""
        # If the last ping is still unanswered, the loop is still blocked. Report that at once,
        # instead of waiting for it again.
        if self._ping_answered.is_set():
            self._ping_answered.clear()
            self._pinged_at = monotonic()
            if not self._call_on_loop(self._answer_ping):
                self._ping_answered.set()
            self._ping_answered.wait(LOOP_PING_TIMEOUT_S)
        return None if self._ping_answered.is_set() else monotonic() - self._pinged_at

    def _answer_ping(self) -> None:
        """Runs on the event loop. Also records why the member is not ready, if it is not."""
        reasons = (runtime.get_health().reason for runtime in self._service.runtimes)
        self._unready = next(filter(None, reasons), None)
        self._ping_answered.set()
        if self._service.queues and self._service.drain_until is None:
            self._refresh_queues()

    def _refresh_queues(self) -> None:
        from yatta.jobs._control import COUNT_LIMIT, queue_control_of  # only if the app has jobs

        for queue in self._service.queues:
            if queue not in self._queues:
                name = f"jobs-{len(self._queues) + 1}" if self._queues else "jobs"
                summary = queue_control_of(queue).summary
                self._queues[queue] = QueueReader(name, summary, COUNT_LIMIT)
            self._queues[queue].refresh()

    def _loop_stack(self) -> str:
        frames = traceback.walk_stack(frames_by_thread()[self._loop_thread])
        return "Most recent call first:\n" + "".join(
            f'  File "{frame.f_code.co_filename}", line {line} in {frame.f_code.co_name}\n'
            for frame, line in islice(frames, _MAX_FRAMES)
        )
