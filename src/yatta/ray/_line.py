"""The host's line to the actor of one slot. The slot's workers come and go on it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from itertools import count
from time import monotonic
from typing import Any

from yatta._launch.interface import Watcher
from yatta._wire.specs import WorkerNeeds
from yatta.ray._cluster import Cluster, PlacementError, gist
from yatta.ray._process import RemoteProcess
from yatta.ray._relay import Message

_BEATS_PER_TIMEOUT = 8


class Line:
    def __init__(
        self,
        cluster: Cluster,
        needs: WorkerNeeds,
        timeout_s: float,
        on_closed: Callable[[], object],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._cluster = cluster
        self._timeout_s = timeout_s
        self._on_closed = on_closed
        self._seat = cluster.reserve(needs)
        self._processes: dict[int, RemoteProcess] = {}
        self._numbers = count()
        self._requests: list[Message] = []
        self._has_requests = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []
        self._closed = False
        self._run(self._open())

    def spawn(self, watcher: Watcher) -> RemoteProcess:
        number = next(self._numbers)
        self._processes[number] = process = RemoteProcess(self, number, watcher)
        self.post((number, "spawn"))
        return process

    def post(self, request: Message) -> None:
        self._requests.append(request)
        self._has_requests.set()

    def forget(self, number: int) -> None:
        del self._processes[number]
        self._loop.call_soon(self._close_if_empty)  # a replacement comes before that

    def give_up_unless_placed(self) -> None:
        if self._seat.node is None:
            self._loop.call_soon(self.close, "was never placed on a node")

    def close(self, trouble: str = "was dismissed") -> None:
        """Whatever the node says after this is never heard."""
        if not self._closed:
            self._closed = True
            for task in self._tasks:
                task.cancel()
            self._cluster.release(self._seat)
            self._on_closed()
            for process in list(self._processes.values()):
                process.on_lost(trouble)

    def _close_if_empty(self) -> None:
        if not self._processes:
            self.close()

    def _run(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.append(task := self._loop.create_task(work))
        task.add_done_callback(self._on_task_done)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()) is not None:
            if isinstance(error, PlacementError):
                self.close(f"could not be placed: {error}")
            else:
                self._lose(gist(error))

    def _lose(self, why: str) -> None:
        if (node := self._seat.node) is None:
            self.close(f"could not be started by Ray ({why})")
        elif not self._closed:
            self._cluster.suspect(node)
            self.close(f"was lost on node {node[:8]} ({why})")

    async def _open(self) -> None:
        actor = await self._cluster.place(self._seat)
        for work in (self._push, self._pull, self._watch):
            self._run(work(actor))

    async def _push(self, actor: Any) -> None:
        while await self._has_requests.wait():
            self._has_requests.clear()
            requests, self._requests = self._requests, []
            done = actor.push.remote(requests, monotonic())
            del requests  # they may be large, and the next may be long in coming
            await done

    async def _pull(self, actor: Any) -> None:
        while True:
            self._deliver(await actor.pull.remote())

    def _deliver(self, events: list[Message]) -> None:
        for number, name, *arguments in events:
            if process := self._processes.get(number):
                getattr(process, name)(*arguments)

    async def _watch(self, actor: Any) -> None:
        """Asks the actor, and not a worker, which may be busy. Ray itself takes up to a minute."""
        step_s = self._timeout_s / _BEATS_PER_TIMEOUT
        while True:
            await asyncio.sleep(step_s)
            beat = asyncio.ensure_future(actor.beat.remote())
            try:
                # In steps, so that time for which our own loop was blocked counts as only one.
                for _ in range(_BEATS_PER_TIMEOUT - 1):
                    if (await asyncio.wait([beat], timeout=step_s))[0]:
                        break
                else:
                    self._lose(f"silent for {self._timeout_s * 1000:g} ms")
                    return
            finally:
                beat.cancel()
            for number, usage in beat.result().items():
                if process := self._processes.get(number):
                    process.last_usage = usage
