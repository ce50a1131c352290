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
from yatta.ray._line import Line

_KILL_WAIT_S = 0.3


class RayLauncher:
    def __init__(
        self, origin: Origin, address: str, runtime_env: dict[str, Any], node_timeout_s: float
    ) -> None:
        self._cluster = Cluster(origin, address, runtime_env)
        self._node_timeout_s = node_timeout_s
        self._lines: dict[Hashable, Line] = {}
        folder = runtime_env.get("working_dir")
        self._shipped = Path(origin.cwd, folder).resolve() if folder else None

    async def start(self) -> None:
        await self._cluster.join()

    def locate(self, file: str) -> str:
        # On a node, the working directory is Ray's copy of the folder that was shipped.
        path = Path(file).resolve()
        shipped = self._shipped
        return str(path.relative_to(shipped)) if shipped and shipped in path.parents else file

    def spawn(self, needs: WorkerNeeds, watcher: Watcher, slot: Hashable) -> Process:
        if slot not in self._lines:
            self._lines[slot] = Line(
                self._cluster, needs, self._node_timeout_s, partial(self._lines.pop, slot)
            )
        return self._lines[slot].spawn(watcher)

    async def close(self) -> None:
        for line in list(self._lines.values()):
            line.close()
        if kills := [asyncio.wrap_future(each) for each in self._cluster.kills.copy()]:
            await asyncio.wait(kills, timeout=_KILL_WAIT_S)
            for kill in kills:
                if not kill.cancel():
                    kill.exception()  # an actor that was never made needs no killing

    def abandon(self) -> None:
        self._cluster.release_all()
