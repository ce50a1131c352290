"""The actor: a thin host for ordinary workers, on some node.

An actor's own threads can take no signal and no segfault, so no handler runs here. It passes orders
to the local launcher, and gathers the news for the real host to fetch.
"""

from __future__ import annotations

import asyncio
import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from time import monotonic
from typing import Any

import ray

from yatta._launch.interface import Origin
from yatta._launch.local import LocalLauncher
from yatta._launch.process import LocalProcess
from yatta._wire.frames import HEADER, ITEM, RESULT, RUN, Frame
from yatta._wire.specs import WorkerNeeds

Message = tuple[Any, ...]  # a worker's number, the name of a method, and its arguments
Usage = tuple[int, float] | None

_MOST_UNFETCHED_BYTES = 1 << 22  # past this, workers wait, as they do for a local host
_FRAME_BYTES = 128  # what even an empty one costs here


class Relay:
    def __init__(self, origin: Origin, env: Mapping[str, str]) -> None:
        # The node's own folders: that is where Ray has put the `runtime_env`.
        self._origin = replace(origin, cwd=os.getcwd(), path=tuple(sys.path))
        self._needs = WorkerNeeds(env)
        self._workers: dict[int, _Hosted] = {}
        self._events: list[Message] = []
        self._unfetched_bytes = 0
        self._has_events = asyncio.Event()

    async def open(self) -> str:
        self._launcher = LocalLauncher(self._origin)
        return str(ray.get_runtime_context().get_node_id())

    async def push(self, requests: list[Message], host_time: float) -> None:
        """Calls to an async actor keep no order, so the host makes one of these at a time."""
        skew_s = monotonic() - host_time
        for number, name, *arguments in requests:
            if name == "spawn":
                self._workers[number] = hosted = _Hosted(self, number)
                hosted.process = self._launcher.spawn(self._needs, hosted, number)
            elif worker := self._workers.get(number):
                worker.obey(name, arguments, skew_s)

    async def pull(self) -> list[Message]:
        await self._has_events.wait()
        self._has_events.clear()
        events, self._events, self._unfetched_bytes = self._events, [], 0
        for worker in self._workers.values():
            worker.listen(True)
        return events

    async def beat(self) -> dict[int, Usage]:
        return {number: worker.process.usage() for number, worker in self._workers.items()}


class _Hosted:
    """One worker, and the watcher of it."""

    process: Any

    def __init__(self, relay: Relay, number: int) -> None:
        self._relay = relay
        self._number = number
        self._received = 0

    def obey(self, name: str, arguments: list[Any], skew_s: float) -> None:
        if name == "send":
            frame, tasks = arguments
            if frame[0] == RUN:  # so that its deadlines are in effect durations, counted from now
                kind, shared_buffers, length, _, _ = HEADER.unpack_from(frame)
                frame = (
                    HEADER.pack(kind, shared_buffers, length, skew_s, 0)
                    + memoryview(frame)[HEADER.size :]
                )
            self._received += tasks
            self.process.send(frame, tasks)
        elif name == "revoke":
            self._tell("on_revoked", self.process.revoke())
        else:
            getattr(self.process, name)(*arguments)

    def listen(self, wanted: bool) -> None:
        if isinstance(self.process, LocalProcess):
            self.process.listen(wanted)

    def on_frames(self, frames: list[Frame]) -> None:
        for index, (kind, task_id, at, seconds, body) in enumerate(frames):
            if (
                not body
                and kind in (RESULT, ITEM)
                and (shared_buffer := self.process.receive_buffer())
            ):
                frames[index] = kind, task_id, at, seconds, bytes(shared_buffer)
        self._tell("on_frames", frames, self.process.pid)
        self._relay._unfetched_bytes += sum(len(each[-1]) + _FRAME_BYTES for each in frames)
        if self._relay._unfetched_bytes > _MOST_UNFETCHED_BYTES:
            self.listen(False)

    def on_revoked(self, count: int) -> None:
        raise AssertionError("a local process answers a recall at once")

    def on_garbage(self, what: str) -> None:
        self._tell("on_garbage", what)

    def on_channel_closed(self) -> None:
        self._tell("on_channel_closed")

    def on_exit(
        self, code: int | None, signal: int | None, stack: str | None, trouble: str | None
    ) -> None:
        del self._relay._workers[self._number]
        accounted = self._received - self.process.revoke()  # begun, or already reported recalled
        self._tell("on_exit", accounted, code, signal, stack, trouble)

    def _tell(self, *events: Any) -> None:
        self._relay._events.append((self._number, *events))
        self._relay._has_events.set()
