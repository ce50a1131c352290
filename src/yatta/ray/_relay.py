"""The Ray actor: a thin host for ordinary workers, on some node.

No handler runs in the actor, because its threads cannot be interrupted by a signal and it would not
survive a segfault. It passes requests on to a local launcher, and queues the workers' events for
the real host to fetch.
"""

from __future__ import annotations

import asyncio
import os
import pickle
import sys
from dataclasses import replace
from time import monotonic
from typing import Any

import ray

from yatta._launch.interface import Ending, Origin
from yatta._launch.local import LocalLauncher
from yatta._launch.process import FailedSpawn, LocalProcess
from yatta._wire import shared_buffers
from yatta._wire.frames import (
    HEADER,
    ITEM,
    RESULT,
    RUN,
    SHARE,
    Frame,
    FrameHeader,
    encode,
    kind_of,
    with_clock_skew,
)
from yatta._wire.specs import RequestView, WorkerNeeds
from yatta.ray._pieces import Message, join, split

Usage = tuple[int, float] | None  # resident bytes and seconds of CPU

# Once this much is waiting for the host to fetch it, the relay stops reading from its workers. They
# then block on a full pipe, as they do when a local host falls behind.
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
        # For each shared buffer of the next frame: its contents, if it could not be passed on.
        self._unsent: list[bytes | None] = []

    def handle_request(self, name: str, arguments: list[Any], skew_s: float) -> None:
        """Call the method of the process that a request names."""
        if name == "send_buffer":
            (contents,) = arguments
            copy = shared_buffers.write_file([contents])
            self._unsent.append(None if copy and self.process.send_buffer(copy) else contents)
        elif name == "send":
            frame, tasks = arguments
            if kind_of(frame) == RUN:
                unsent, self._unsent = self._unsent, []
                if any(unsent):
                    frame = _with_contents(frame, unsent)
                # Its deadlines are on the host's clock. With the skew, the worker in effect reads
                # them as durations, counted from now.
                frame = with_clock_skew(frame, skew_s)
            elif kind_of(frame) == SHARE and self._unsent and (contents := self._unsent.pop()):
                frame = encode(SHARE, contents, FrameHeader(*HEADER.unpack_from(frame)).task_id)
            self._tasks_received += tasks
            self.process.send(frame, tasks)
        elif name == "revoke":
            self._queue_event("on_revoked", self.process.revoke())
        else:
            getattr(self.process, name)(*arguments)

    def set_reading(self, enabled: bool) -> None:
        if isinstance(self.process, LocalProcess):
            self.process.channel.set_reading(enabled)

    def on_frames(self, frames: list[Frame]) -> None:
        # A shared buffer cannot leave this node, so its contents are copied into its frame.
        for index, (kind, task_id, at, seconds, body) in enumerate(frames):
            if (
                not body
                and kind in (RESULT, ITEM)
                and (shared_buffer := self.process.receive_buffer())
            ):
                frames[index] = kind, task_id, at, seconds, bytes(shared_buffer)
        self._queue_event("on_frames", frames, self.process.pid)
        self._relay._unfetched_bytes += sum(
            len(body) + _FRAME_OVERHEAD_BYTES for _, _, _, _, body in frames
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


def _with_contents(frame: bytes, unsent: list[bytes | None]) -> bytes:
    """A RUN frame that holds these contents itself, in place of their shared buffers."""
    requests, contents = pickle.loads(frame[HEADER.size :]), iter(unsent)
    for index, request in enumerate(map(RequestView._make, requests)):
        if request.payload is None:
            requests[index] = tuple(request._replace(payload=next(contents)))
        elif request.extras and (members := request.extras.members):
            members[:] = [(next(contents) if each is None else each, job) for each, job in members]
    return encode(RUN, pickle.dumps(requests), unsent.count(None))
