"""Runs workers on a Ray cluster: one actor for each slot, so a replacement needs no new one."""

from __future__ import annotations

import asyncio
from collections.abc import Hashable
from functools import partial
from pathlib import Path
from typing import Any

from yatta._launch.interface import Origin, Process, Watcher
from yatta._wire.specs import WorkerNeeds
from yatta.ray._cluster import Cluster
from yatta.ray._connection import ActorConnection

_KILL_WAIT_S = 0.3  # how long `close` waits for Ray to kill the actors


class RayLauncher:
    """The `WorkerLauncher` for Ray. It opens a connection when a slot first needs a worker."""

    def __init__(
        self, origin: Origin, address: str, runtime_env: dict[str, Any], node_timeout_s: float
    ) -> None:
        self._cluster = Cluster(origin, address, runtime_env)
        self._node_timeout_s = node_timeout_s
        self._connections: dict[Hashable, ActorConnection] = {}
        folder = runtime_env.get("working_dir")
        self._working_dir = Path(origin.cwd, folder).resolve() if folder else None

    async def start(self) -> None:
        await self._cluster.join()

    def locate(self, file: str) -> str:
        # A file inside `working_dir` gets a relative path, because on a node the current directory
        # is Ray's copy of that folder.
        path = Path(file).resolve()
        root = self._working_dir
        return str(path.relative_to(root)) if root and root in path.parents else file

    def spawn(self, needs: WorkerNeeds, watcher: Watcher, slot: Hashable) -> Process:
        if slot not in self._connections:
            self._connections[slot] = ActorConnection(
                self._cluster, needs, self._node_timeout_s, partial(self._connections.pop, slot)
            )
        return self._connections[slot].spawn(watcher)

    async def close(self) -> None:
        for connection in list(self._connections.values()):
            connection.close()
        if kills := [asyncio.wrap_future(each) for each in self._cluster.kills.copy()]:
            await asyncio.wait(kills, timeout=_KILL_WAIT_S)
            for kill in kills:
                if not kill.cancel():
                    kill.exception()  # ignored: the kill fails if the actor was never created

    def abandon(self) -> None:
        self._cluster.release_all()
