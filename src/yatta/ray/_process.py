"""The host's side of one worker on another node."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Any

from yatta._launch.interface import Watcher
from yatta._wire.frames import STOP, Frame
from yatta._wire.shared_buffers import SharedBuffer

if TYPE_CHECKING:
    from yatta.ray._line import Line

_KILL_WAIT_S = 0.3


class RemoteProcess:
    lag_s = 0.01

    def __init__(self, line: Line, number: int, watcher: Watcher) -> None:
        self.pid: int | None = None
        self.last_usage: tuple[int, float] | None = None
        self._line = line
        self._number = number
        self._watcher = watcher
        self._sent = 0
        self._asked_to_stop = False
        self._unbegun: int | None = None  # known only once it has ended

    # For the runtime.

    def send(self, frame: bytes, tasks: int = 0) -> None:
        self._sent += tasks
        self._asked_to_stop |= frame[0] == STOP
        self._request("send", frame, tasks)

    def send_buffer(self, shared_buffer: SharedBuffer) -> bool:
        return False  # in the frame, which Ray moves through its object store if it is large

    def receive_buffer(self) -> None:
        return None

    def revoke(self) -> int | None:
        if self._unbegun is None:
            self._request("revoke")
            return None
        count, self._unbegun = self._unbegun, 0
        return count

    def usage(self) -> tuple[int, float] | None:
        return self.last_usage

    def poll(self) -> None:
        pass

    def interrupt(self, task_id: int) -> None:
        self._request("interrupt", task_id)

    def request_stack(self) -> None:
        self._request("request_stack")

    def kill(self) -> None:
        self._request("kill")
        self._line.give_up_unless_placed()
        if self._asked_to_stop:  # it has no task to account for, and a shutdown cannot wait
            asyncio.get_running_loop().call_later(_KILL_WAIT_S, self.on_lost, "did not answer")

    # For the line.

    def on_frames(self, frames: list[Frame], pid: int | None) -> None:
        self.pid = pid
        self._watcher.on_frames(frames)

    def on_revoked(self, count: int) -> None:
        self._watcher.on_revoked(count)

    def on_garbage(self, what: str) -> None:
        self._watcher.on_garbage(what)

    def on_channel_closed(self) -> None:
        self._watcher.on_channel_closed()

    def on_exit(self, accounted: int, *how: Any) -> None:
        self._unbegun = self._sent - accounted
        self._line.forget(self._number)
        self._watcher.on_exit(*how)

    def on_lost(self, trouble: str) -> None:
        """Nobody can say what had begun, so all that was sent counts as having done so."""
        if self._unbegun is None:
            self.on_exit(self._sent, None, None, None, trouble)

    def _request(self, *request: Any) -> None:
        if self._unbegun is None:
            self._line.post((self._number, *request))
