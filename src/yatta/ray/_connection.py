"""The host's connection to the actor of one slot. The slot's successive workers all use it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from itertools import count
from typing import Any

from yatta._clock import monotonic
from yatta._launch.interface import Watcher
from yatta._wire.specs import WorkerNeeds
from yatta.ray._cluster import Cluster, PlacementError, summarize_error
from yatta.ray._pieces import Message, join, split
from yatta.ray._process import RemoteProcess

_HEARTBEATS_PER_TIMEOUT = 8


class ActorConnection:
    """Places an actor, then sends it requests, fetches its events and checks that it is alive.

    Both requests and events are `Message`s, which name a worker by its number. The connection
    closes when its last worker has exited without a replacement, or when the actor is lost.
    """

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
        self._reservation = cluster.reserve(needs)
        self._processes: dict[int, RemoteProcess] = {}
        self._numbers = count()
        self._requests: list[Message] = []
        self._has_requests = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []
        self._closed = False
        self._start_task(self._open())

    def spawn(self, watcher: Watcher) -> RemoteProcess:
        number = next(self._numbers)
        self._processes[number] = process = RemoteProcess(self, number, watcher)
        self.send((number, "spawn"))
        return process

    def send(self, request: Message) -> None:
        """Queue a request, to go to the actor with the next batch."""
        self._requests.append(request)
        self._has_requests.set()

    def forget(self, number: int) -> None:
        """Drop a worker that has exited."""
        del self._processes[number]
        # The check is deferred so that a replacement can be spawned first, and reuse the actor.
        self._loop.call_soon(self._close_if_empty)

    def close_unless_placed(self) -> None:
        """Close if the actor is not running yet, since nothing could then carry out a kill."""
        if self._reservation.node is None:
            self._loop.call_soon(self.close, "was never placed on a node")

    def close(self, trouble: str = "was dismissed") -> None:
        """Release the actor, and report its workers as lost. Later events are never delivered."""
        if not self._closed:
            self._closed = True
            for task in self._tasks:
                task.cancel()
            self._cluster.release(self._reservation)
            self._on_closed()
            for process in list(self._processes.values()):
                process.on_lost(trouble)

    def _close_if_empty(self) -> None:
        if not self._processes:
            self.close()

    def _start_task(self, work: Coroutine[Any, Any, None]) -> None:
        """Start a background task. If it fails, the connection closes."""
        self._tasks.append(task := self._loop.create_task(work))
        task.add_done_callback(self._on_task_done)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()) is not None:
            if isinstance(error, PlacementError):
                self.close(f"could not be placed: {error}")
            else:
                self._on_actor_lost(summarize_error(error))

    def _on_actor_lost(self, why: str) -> None:
        """Close because the actor has failed or gone silent, and avoid its node for a while."""
        if (node := self._reservation.node) is None:
            self.close(f"could not be started by Ray ({why})")
        elif not self._closed:
            self._cluster.avoid_node(node)
            self.close(f"was lost on node {node[:8]} ({why})")

    async def _open(self) -> None:
        actor = await self._cluster.place(self._reservation)
        for work in (self._push, self._pull, self._send_heartbeats):
            self._start_task(work(actor))

    async def _push(self, actor: Any) -> None:
        """Send the queued requests, one batch at a time, so that they arrive in order."""
        while await self._has_requests.wait():
            self._has_requests.clear()
            requests, self._requests = self._requests, []
            pieces = split(requests)
            done = actor.push.remote(monotonic(), *pieces)
            del requests, pieces  # they may be large, and the next batch may be far off
            await done

    async def _pull(self, actor: Any) -> None:
        while True:
            self._deliver(await self._fetch_events(actor))

    async def _fetch_events(self, actor: Any) -> list[Message]:
        answer = await actor.pull.remote()
        if isinstance(answer, bytes):
            return join([answer])
        return join(await asyncio.gather(*actor.pull_pieces.options(num_returns=answer).remote()))

    def _deliver(self, events: list[Message]) -> None:
        """For each event, call the method of `RemoteProcess` that it names."""
        for number, name, *arguments in events:
            if process := self._processes.get(number):
                getattr(process, name)(*arguments)

    async def _send_heartbeats(self, actor: Any) -> None:
        """Send heartbeats, and give the actor up if one goes unanswered for too long.

        Ray itself takes up to a minute to notice a dead node. The actor answers, and not a worker,
        which may be busy. Each answer also brings the workers' memory and CPU usage.
        """
        step_s = self._timeout_s / _HEARTBEATS_PER_TIMEOUT
        while True:
            await asyncio.sleep(step_s)
            heartbeat = asyncio.ensure_future(actor.heartbeat.remote())
            try:
                # The wait is made in steps. If the host's own loop is blocked for a long time,
                # that counts as only one step, and the node is not blamed for it.
                for _ in range(_HEARTBEATS_PER_TIMEOUT - 1):
                    answered, _ = await asyncio.wait([heartbeat], timeout=step_s)
                    if answered:
                        break
                else:
                    self._on_actor_lost(f"silent for {self._timeout_s * 1000:g} ms")
                    return
            finally:
                heartbeat.cancel()
            for number, usage in heartbeat.result().items():
                if process := self._processes.get(number):
                    process.last_usage = usage
