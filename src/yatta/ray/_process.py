"""The host's side of one worker on another node."""

from __future__ import annotations

import asyncio
from pickle import PickleBuffer
from typing import Any, Protocol

from yatta._launch.interface import Ending, Watcher
from yatta._wire.frames import STOP
from yatta._wire.framing import Frame, kind_of
from yatta._wire.shared_buffers import SharedBuffer
from yatta.ray._pieces import Message

_KILL_WAIT_S = 0.3  # how long to wait for the exit of a worker that is killed while it is stopping


class ToActor(Protocol):
    """What a worker needs of the `ActorConnection` that made it."""

    def send(self, request: Message) -> None: ...
    def forget(self, number: int) -> None: ...
    def close_unless_placed(self) -> None: ...


class RemoteProcess:
    """The `Process` for a worker on Ray. Its methods become requests to the worker's actor."""

    lag_s = 0.01

    def __init__(self, connection: ToActor, number: int, watcher: Watcher) -> None:
        self.pid: int | None = None
        self.last_usage: tuple[int, float] | None = None
        self._connection = connection
        self._number = number
        self._watcher = watcher
        self._tasks_sent = 0  # how many tasks have been sent to it
        self._asked_to_stop = False
        # How many of those it never started. This is None until the worker has exited.
        self._unstarted: int | None = None

    # Called by the runtime. `_launch.interface.Process` describes these.

    def send(self, data: bytes, tasks: int = 0) -> None:
        self._tasks_sent += tasks
        self._asked_to_stop |= kind_of(data) == STOP
        self._request("send", data, tasks)

    def send_buffer(self, shared_buffer: SharedBuffer) -> bool:
        # A descriptor cannot leave this node, so the actor makes a copy of the buffer on its own.
        self._request("send_buffer", PickleBuffer(memoryview(shared_buffer.map()).toreadonly()))
        return True

    def receive_buffer(self) -> None:
        return None

    def revoke(self) -> int | None:
        if self._unstarted is None:
            self._request("revoke")
            return None
        count, self._unstarted = self._unstarted, 0
        return count

    def usage(self) -> tuple[int, float] | None:
        return self.last_usage

    def poll(self) -> None:
        pass

    def expect_reply(self) -> None:
        pass

    def interrupt(self, task_id: int) -> None:
        self._request("interrupt", task_id)

    def request_stack(self) -> None:
        self._request("request_stack")

    def request_live_stacks(self) -> None:
        self._request("request_live_stacks")

    def kill(self) -> None:
        self._request("kill")
        self._connection.close_unless_placed()
        # After STOP the worker has no task to account for, and a shutdown cannot wait for a silent
        # node. So if no exit is reported soon, the worker counts as lost.
        if self._asked_to_stop:
            asyncio.get_running_loop().call_later(_KILL_WAIT_S, self.on_lost, "did not answer")

    def kill_now(self) -> None:
        pass

    # Called by the connection. The relay names all but `on_lost` as strings, in its events.

    def on_frames(self, frames: list[Frame], pid: int | None) -> None:
        self.pid = pid
        self._watcher.on_frames(frames)

    def on_revoked(self, count: int) -> None:
        self._watcher.on_revoked(count)

    def on_garbage(self, what: str) -> None:
        self._watcher.on_garbage(what)

    def on_channel_closed(self) -> None:
        self._watcher.on_channel_closed()

    def on_exit(self, accounted: int, ending: Ending) -> None:
        """`accounted` is how many tasks the worker started, or were reported as revoked."""
        self._unstarted = self._tasks_sent - accounted
        self._connection.forget(self._number)
        self._watcher.on_exit(ending)

    def on_lost(self, trouble: str) -> None:
        """Report an exit for a worker that can no longer be reached.

        Nobody can say which tasks it had started, so all that were sent count as started.
        """
        if self._unstarted is None:
            self.on_exit(self._tasks_sent, Ending(trouble=trouble))

    def _request(self, name: str, *arguments: Any) -> None:
        """Have the actor call this method of the worker's `LocalProcess`, unless it has exited."""
        if self._unstarted is None:
            self._connection.send((self._number, name, *arguments))
