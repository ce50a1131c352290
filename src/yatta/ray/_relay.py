"""The Ray actor: a thin host for ordinary workers, on some node.

No handler runs in the actor, because its threads cannot be interrupted by a signal and it would not
survive a segfault. It passes requests on to a local launcher, and queues the workers' events for
the real host to fetch.
"""

from __future__ import annotations

import asyncio
import os
import sys
from collections import deque
from dataclasses import replace
from typing import Any

import ray

from yatta._clock import monotonic
from yatta._launch.interface import Ending, Origin
from yatta._launch.local import LocalLauncher
from yatta._launch.process import FailedSpawn, LocalProcess
from yatta._wire import shared_buffers
from yatta._wire.frames import ITEM, MEMBER, RAISED, RESULT, RUN, SHARE
from yatta._wire.framing import Decoder, Frame, encode
from yatta._wire.specs import WorkerNeeds
from yatta.ray._pieces import Message, join, split

Usage = tuple[int, float] | None  # resident bytes and seconds of CPU

# Once this much is waiting for the host to fetch it, the relay stops reading from its workers. They
# then block on a full ring, as they do when a local host falls behind.
_MAX_UNFETCHED_BYTES = 1 << 22
_FRAME_OVERHEAD_BYTES = 128  # the memory that a queued frame takes, besides its body


class Relay:
    """The actor's class. `Cluster` and `ActorConnection` call its methods through Ray."""

    def __init__(self, origin: Origin, needs: WorkerNeeds) -> None:
        # Workers get the actor's directory and import path, not the host's, because that is where
        # Ray has put the `runtime_env`.
        self._origin = replace(origin, cwd=os.getcwd(), path=tuple(sys.path))
        self._needs = needs
        self._workers: dict[int, _RelayedWorker] = {}
        self._events: list[Message] = []
        self._pieces: list[bytes] = []
        self._unfetched_bytes = 0
        self._has_events = asyncio.Event()

    async def open(self) -> str:
        """Make the local launcher, and return this node's id."""
        self._launcher = LocalLauncher(self._origin)
        return str(ray.get_runtime_context().get_node_id())

    async def push(self, host_time: float, *pieces: bytes) -> None:
        """Carry out a batch of requests. `host_time` is the host's clock when it sent them.

        Ray does not keep calls to an async actor in order, so the host makes one at a time.
        """
        skew_s = monotonic() - host_time
        for number, name, *arguments in join(pieces):
            if name == "spawn":
                self._workers[number] = spawned = _RelayedWorker(self, number)
                spawned.process = self._launcher.spawn(self._needs, spawned, slot=self)
            elif worker := self._workers.get(number):
                worker.handle_request(name, arguments, skew_s)

    async def pull(self) -> bytes | int:
        """Wait for events and return them all. Workers that were paused are read again.

        If they take several pieces, return how many: Ray must be told the number of a call's
        results in advance. The host then calls `pull_pieces`.
        """
        await self._has_events.wait()
        self._has_events.clear()
        events, self._events, self._unfetched_bytes = self._events, [], 0
        for worker in self._workers.values():
            worker.set_reading(True)
        pieces = split(events)
        if len(pieces) == 1:
            return pieces[0]
        self._pieces = pieces
        return len(pieces)

    async def pull_pieces(self) -> list[bytes]:
        """Return the pieces that the last `pull` counted."""
        pieces, self._pieces = self._pieces, []
        return pieces

    async def heartbeat(self) -> dict[int, Usage]:
        """Show that this node is alive, and return the usage of each worker."""
        return {number: worker.process.usage() for number, worker in self._workers.items()}


class _RelayedWorker:
    """One worker on this node. It applies the host's requests, and is the worker's `Watcher`."""

    process: LocalProcess | FailedSpawn

    def __init__(self, relay: Relay, number: int) -> None:
        self._relay = relay
        self._number = number
        self._tasks_received = 0  # how many tasks the host has sent for it
        # For each shared buffer whose frame is to come: its contents, unless it was passed on.
        self._unsent: deque[bytes] = deque()
        self._skew_s = 0.0  # how far this node's clock is ahead of the host's

    def handle_request(self, name: str, arguments: list[Any], skew_s: float) -> None:
        """Call the method of the process that a request names."""
        if name == "send_buffer":
            (contents,) = arguments
            copy = shared_buffers.write_file([contents])
            self._unsent.append(b"" if copy and self.process.send_buffer(copy) else contents)
        elif name == "send":
            data, tasks = arguments
            self._tasks_received += tasks
            self._skew_s = skew_s
            frames = Decoder(len(data)).feed(data)
            self.process.send(b"".join(map(self._for_worker, frames)), tasks)
        elif name == "revoke":
            self._queue_event("on_revoked", self.process.revoke())
        else:
            getattr(self.process, name)(*arguments)

    def set_reading(self, enabled: bool) -> None:
        if isinstance(self.process, LocalProcess):
            self.process.channel.set_reading(enabled)

    def on_frames(self, frames: list[Frame]) -> None:
        frames = list(map(self._for_host, frames))
        self._queue_event("on_frames", frames, self.process.pid)
        self._relay._unfetched_bytes += sum(
            len(each.body) + _FRAME_OVERHEAD_BYTES for each in frames
        )
        if self._relay._unfetched_bytes > _MAX_UNFETCHED_BYTES:
            self.set_reading(False)

    def on_revoked(self, count: int) -> None:
        raise AssertionError("a local process answers a revocation at once")

    def on_garbage(self, what: str) -> None:
        self._queue_event("on_garbage", what)

    def on_channel_closed(self) -> None:
        self._queue_event("on_channel_closed")

    def on_exit(self, ending: Ending) -> None:
        del self._relay._workers[self._number]
        # These are the tasks that the worker started, or that were already reported as revoked.
        accounted = self._tasks_received - self.process.revoke()
        self._queue_event("on_exit", accounted, ending)

    def _queue_event(self, name: str, *arguments: Any) -> None:
        """Queue an event, which calls this method of the worker's `RemoteProcess` in the host."""
        self._relay._events.append((self._number, name, *arguments))
        self._relay._has_events.set()

    def _for_worker(self, frame: Frame) -> bytes:
        """With the skew added, a deadline in effect becomes a duration, counted from now."""
        has_buffer = not frame.body and frame.kind in (RUN, MEMBER, SHARE)
        body = self._unsent.popleft() if has_buffer else frame.body
        return encode(frame.kind, body, frame.task_id, frame.at and frame.at + self._skew_s)

    def _for_host(self, frame: Frame) -> Frame:
        """A shared buffer cannot leave this node, so its contents are copied into its frame."""
        if frame.kind not in (RESULT, RAISED, ITEM):
            return frame
        body = frame.body or bytes(self.process.receive_buffer() or b"")
        return Frame(frame.kind, body, frame.task_id, frame.at - self._skew_s, frame.seconds)
