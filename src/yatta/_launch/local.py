"""Runs workers on this machine."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Hashable
from contextlib import suppress
from weakref import WeakSet

from yatta._launch.fork_server import ForkServerClient
from yatta._launch.interface import Origin, Process, Watcher
from yatta._launch.process import FailedSpawn, LocalProcess
from yatta._wire.specs import WorkerNeeds

# Each of these libraries would otherwise start a thread for every core, in every worker.
_THREAD_LIMITS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)

Env = frozenset[tuple[str, str]]


class LocalLauncher:
    """Keeps a template for each `env`, since an environment must precede every import."""

    def __init__(self, origin: Origin) -> None:
        self._loop = asyncio.get_running_loop()
        self._origin = origin
        self._environ = dict(os.environ)
        self._current: dict[Env, ForkServerClient] = {}
        self._unreaped: set[ForkServerClient] = set()
        self._processes: WeakSet[LocalProcess] = WeakSet()

    async def start(self) -> None:
        pass

    def locate(self, file: str) -> str:
        return file

    def spawn(self, needs: WorkerNeeds, watcher: Watcher, slot: Hashable) -> Process:
        try:
            fork_server = self._fork_server(frozenset(needs.env.items()))
            process = LocalProcess(self._loop, watcher, self._origin.max_body_bytes)
        except Exception as error:  # whatever it is, the core must hear of it as an exit
            return FailedSpawn(self._loop, watcher, error)
        self._processes.add(process)
        fork_server.fork(process)
        return process

    async def close(self) -> None:
        fork_servers, self._current = list(self._current.values()), {}
        for fork_server in fork_servers:
            fork_server.close()
        if self._unreaped:
            await asyncio.wait([fork_server.reaped for fork_server in self._unreaped])

    def abandon(self) -> None:
        for process in self._processes:
            process.abandon()
        for fork_server in self._unreaped:
            fork_server.abandon()

    def _fork_server(self, key: Env) -> ForkServerClient:
        if key not in self._current:
            env = self._environ | dict(key)
            threads = env.get("OMP_NUM_THREADS", "1").partition(",")[0]
            env = dict.fromkeys(_THREAD_LIMITS, threads) | env
            fork_server = ForkServerClient(self._loop, self._origin, env, self._review)
            self._current[key] = fork_server
            self._unreaped.add(fork_server)
            fork_server.reaped.add_done_callback(lambda _: self._unreaped.discard(fork_server))
        return self._current[key]

    def _review(self, fork_server: ForkServerClient) -> None:
        key = next((key for key, each in self._current.items() if each is fork_server), None)
        if key is None:
            return
        if fork_server.closed:
            del self._current[key]
            if fork_server.was_ever_ready and not key:
                with suppress(OSError):  # the next `spawn` tries again
                    self._fork_server(key)
        elif key and fork_server.unused:
            fork_server.close()
