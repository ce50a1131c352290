"""Runs workers on this machine."""

from __future__ import annotations

import asyncio
import os
import signal
from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING
from weakref import WeakSet

from yatta._launch import tracker
from yatta._launch.fork_server import ForkServerClient
from yatta._launch.interface import LauncherChoice, Origin, Watcher
from yatta._launch.interpreter import Interpreter, find_interpreter
from yatta._launch.process import FailedSpawn, LocalProcess, not_started
from yatta._platform import fill_standard_streams
from yatta._wire.specs import TERMINATE_ID, Inheritance, WorkerNeeds

if TYPE_CHECKING:
    from yatta._launch.memory import MemorySampler

# The variables that limit the thread pools of numerical libraries. They default to one thread in a
# worker, because each library would otherwise start a thread for every core, in every worker.
_THREAD_LIMITS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)

_EXIT_POLL_S = 0.01
_RELEASE_S = 3.0
_TERMINATE_S = 1.0  # for a SIGTERM handler to run, which it cannot while the worker is stuck in C
_WAKE_AFTER_S = (0.002, 0.02, 0.1, 0.3, 0.6)

Env = frozenset[tuple[str, str]]  # a pool's `env` as a dict key; empty for the default environment


@dataclass(frozen=True)
class LocalWorkers(LauncherChoice):
    """The default launcher, for workers that inherit descriptors. The caller keeps those open."""

    inheritance: Inheritance

    def _open(self, origin: Origin) -> LocalLauncher:
        return LocalLauncher(origin, self.inheritance)


class LocalLauncher:
    """Forks workers from fork servers, one for each distinct `env`.

    They cannot share one, because environment variables must be set before anything is imported.
    """

    def __init__(self, origin: Origin, inheritance: Inheritance | None = None) -> None:
        self._inheritance = inheritance or Inheritance()
        self._loop = asyncio.get_running_loop()
        self._origin = origin
        self._environ = dict(os.environ)
        self._interpreter: Interpreter | None = None
        self._fork_servers: dict[Env, ForkServerClient] = {}
        self._unreaped: set[ForkServerClient] = set()
        self._sampler: MemorySampler | None = None
        # The last worker forked in each exclusive slot.
        self._exclusive: dict[Hashable, LocalProcess] = {}
        self._processes: WeakSet[LocalProcess] = WeakSet()

    async def start(self) -> None:
        self._interpreter = find_interpreter()

    def locate(self, file: str) -> str:
        return file

    def spawn(
        self, needs: WorkerNeeds, watcher: Watcher, slot: Hashable
    ) -> LocalProcess | FailedSpawn:
        try:
            fill_standard_streams()
            fork_server = self._fork_server(env := frozenset(needs.env.items()))
            process = self._make_process(watcher, needs.hard_memory_limit_mb)
        except Exception as error:  # the core expects every failure to be reported as an exit
            return FailedSpawn(self._loop, watcher, error)
        self._processes.add(process)
        if needs.has_live_stacks:
            process.allow_live_stacks()
        if needs.is_exclusive:
            self._fork_exclusively(process, env, slot)
        else:
            fork_server.fork(process)
        return process

    def end_workers(self, number: signal.Signals) -> None:
        """Send every worker SIGKILL, or a SIGTERM that it heeds and SIGKILL a little later."""
        for process in list(self._processes):
            if number == signal.SIGKILL or process.pid is None or process.ended:
                process.kill()
                continue
            process.interrupt(TERMINATE_ID)
            process.signal(signal.SIGTERM)
            # A worker's system calls resume after SIGTERM. An interrupt lets Python see to it.
            for delay_s in _WAKE_AFTER_S:
                self._loop.call_later(delay_s, process.interrupt, TERMINATE_ID)
            self._loop.call_later(_TERMINATE_S, process.kill)

    async def close(self) -> None:
        give_up_at = self._loop.time() + _RELEASE_S
        while _is_any_dying(self._exclusive.values()) and self._loop.time() < give_up_at:
            await asyncio.sleep(_EXIT_POLL_S)
        if self._sampler:
            self._sampler.close()
        fork_servers, self._fork_servers = list(self._fork_servers.values()), {}
        for fork_server in fork_servers:
            fork_server.stop()
        if self._unreaped:
            await asyncio.wait([fork_server.reaped for fork_server in self._unreaped])

    def abandon(self) -> None:
        if self._sampler:
            self._sampler.close()
        for process in self._processes:
            process.abandon()
        for fork_server in self._unreaped:
            fork_server.abandon()

    def _fork_exclusively(self, process: LocalProcess, env: Env, slot: Hashable) -> None:
        """Fork it once nothing is left of the slot's last worker.

        A slot's first worker waits for every slot's: a subsystem that was just removed may have
        had the same device.
        """
        if process.ended:
            return
        earlier = self._exclusive.get(slot)
        if _is_any_dying([earlier] if earlier else self._exclusive.values()):
            self._loop.call_later(_EXIT_POLL_S, self._fork_exclusively, process, env, slot)
            return
        if earlier is None:  # forget the slots of subsystems that have gone
            self._exclusive = {key: each for key, each in self._exclusive.items() if not each.ended}
        self._exclusive[slot] = process
        try:
            self._fork_server(env).fork(process)
        except OSError as error:
            process.end(trouble=not_started(error))

    def _make_process(self, watcher: Watcher, limit_mb: int | None) -> LocalProcess:
        arguments = self._loop, watcher, self._origin.max_body_bytes
        if limit_mb is None:
            return LocalProcess(*arguments)
        from yatta._launch import memory  # imported late, because it imports psutil

        self._sampler = self._sampler or memory.MemorySampler()
        return memory.LimitedProcess(*arguments, limit_mb, self._sampler)

    def _fork_server(self, key: Env) -> ForkServerClient:
        """The fork server for this environment, which is started if there is none."""
        if key not in self._fork_servers:
            env = self._environ | dict(key)
            threads = env.get("OMP_NUM_THREADS", "1").partition(",")[0]
            env = dict.fromkeys(_THREAD_LIMITS, threads) | env
            interpreter = self._interpreter or find_interpreter()
            fill_standard_streams()
            fork_server = ForkServerClient(
                self._loop,
                interpreter,
                self._origin,
                tracker.add_to(self._inheritance),
                env,
                self._on_fork_server_change,
            )
            self._fork_servers[key] = fork_server
            self._unreaped.add(fork_server)
            fork_server.reaped.add_done_callback(lambda _: self._unreaped.discard(fork_server))
        return self._fork_servers[key]

    def _on_fork_server_change(self, fork_server: ForkServerClient) -> None:
        """Forget a fork server that has closed, or close one that is no longer needed.

        The one for the default environment is kept running, and is restarted at once if it had
        ever forked a worker. Any other is closed when it has no workers left.
        """
        key = next((key for key, each in self._fork_servers.items() if each is fork_server), None)
        if key is None:
            return
        if fork_server.closed:
            del self._fork_servers[key]
            if fork_server.was_ever_ready and not key:
                with suppress(OSError):  # the next `spawn` tries again
                    self._fork_server(key)
        elif key and fork_server.unused:
            del self._fork_servers[key]
            fork_server.stop()


def _is_any_dying(processes: Iterable[LocalProcess]) -> bool:
    return any(each.is_dying() for each in processes)
