"""Enforces `hard_memory_limit_mb`, by sampling the workers that have work.

It runs on a thread, so that it works while the loop is blocked, and does not block the loop. The
kernel's own limits will not do: RLIMIT_AS counts address space that is never used, and a cgroup
needs privileges.
"""

from __future__ import annotations

import os
import signal
from asyncio import AbstractEventLoop
from contextlib import suppress
from math import ceil
from time import monotonic

import psutil

from yatta._launch.interface import Watcher
from yatta._launch.process import LocalProcess
from yatta._platform import has_memory_maps, proc, send_signal
from yatta._threads import Flag, start_thread
from yatta._wire import frames
from yatta._wire.framing import Frame, kind_of

_MB = 2**20
_SAMPLE_EVERY_S = 0.02  # a process can take about 50 MB of new pages in this time
# An exact measurement walks the page tables. Unless the resident size calls for one sooner, the
# pause after it is this many times as long as it took.
_PAUSE_FACTOR = 20
_REQUESTS = frozenset({frames.MOUNT, frames.UNMOUNT})
_ANSWERS = frozenset({frames.MOUNTED, frames.MOUNT_FAILED, frames.RESULT, frames.RAISED})


class MemorySampler:
    """The thread. It sleeps, with no timer, while no worker has work."""

    def __init__(self) -> None:
        self._busy: set[LimitedProcess] = set()
        self._has_work = Flag()
        self._closed = Flag()
        start_thread("yatta-memory", self._run)

    def watch(self, process: LimitedProcess) -> None:
        """Sample this worker until it is found idle."""
        if process not in self._busy:
            self._busy.add(process)
            self._has_work.set()

    def close(self) -> None:
        self._closed.set()
        self._has_work.set()

    def _run(self) -> None:
        while self._has_work.wait() and not self._closed.wait(_SAMPLE_EVERY_S):
            self._has_work.clear()
            groups = _process_groups()
            for process in self._busy.copy():
                self._busy.discard(process)  # first, so that a task sent meanwhile puts it back
                if process.has_work and not process.ended:
                    self._busy.add(process)
                process.enforce_limit(groups)
            if self._busy or self._closed.is_set():
                self._has_work.set()


class LimitedProcess(LocalProcess):
    """A worker that is killed, with the processes that it started, when they hold too much."""

    def __init__(
        self,
        loop: AbstractEventLoop,
        watcher: Watcher,
        max_body_bytes: int,
        limit_mb: int,
        sampler: MemorySampler,
    ) -> None:
        super().__init__(loop, watcher, max_body_bytes)
        self._unanswered = 0  # tasks and mounts
        self._limit_bytes = limit_mb * _MB
        self._sampler = sampler
        # How much of each process's resident size did not count, when it was last measured.
        self._shared_bytes: dict[int, int] = {}
        self._measure_at = 0.0
        self.send, self.revoke, self.channel.deliver = self._send, self._revoke, self._deliver

    @property
    def has_work(self) -> bool:
        return self._unanswered > 0

    def _send(self, data: bytes, tasks: int = 0) -> None:
        self._unanswered += tasks + (kind_of(data) in _REQUESTS)
        self.channel.send(data, tasks)
        self._sampler.watch(self)

    def _revoke(self) -> int:
        self._unanswered -= (count := self.channel.revoke())
        return count

    def enforce_limit(self, groups: dict[int, list[int]]) -> None:
        if self.pid is None or self.ended or self.used_mb is not None:
            return
        members = {*groups.get(self.pid, ()), *_descendants(self.pid)}
        resident = {pid: _resident_bytes(pid) for pid in members}
        if sum(resident.values()) <= self._limit_bytes:
            return
        began, shared = monotonic(), self._shared_bytes
        estimate = sum(max(size - shared.get(pid, 0), 0) for pid, size in resident.items())
        if estimate <= self._limit_bytes and began < self._measure_at:
            return
        own = {pid: _own_bytes(pid, is_worker=pid == self.pid) for pid in members}
        used = sum(own.values())
        self._shared_bytes = {pid: max(resident[pid] - own[pid], 0) for pid in members}
        self._measure_at = began + _PAUSE_FACTOR * (monotonic() - began)
        if used > self._limit_bytes and not self.ended:
            self.used_mb = ceil(used / _MB)
            for pid in (-self.pid, *members.difference(groups.get(self.pid, ()))):
                send_signal(pid, signal.SIGKILL)

    def _deliver(self, received: list[Frame]) -> None:
        kinds = [each.kind for each in received]
        self._unanswered -= sum(kind in _ANSWERS for kind in kinds)
        if frames.MOUNTED in kinds:
            # A `setup` can pass the limit between two samples, and must not count as mounted.
            self.enforce_limit(_process_groups())
            if self.used_mb is not None:
                received = received[: kinds.index(frames.MOUNTED)]
        self._watcher.on_frames(received)


def _process_groups() -> dict[int, list[int]]:
    groups: dict[int, list[int]] = {}
    with suppress(OSError):
        for pid in psutil.pids():
            with suppress(OSError):
                groups.setdefault(os.getpgid(pid), []).append(pid)
    return groups


def _descendants(pid: int) -> list[int]:
    """Linux lists each thread's children. They are wanted in case some have left the group."""
    children: list[int] = []
    with suppress(OSError):
        for thread in proc(f"{pid}/task").iterdir():
            with suppress(OSError):
                children += map(int, (thread / "children").read_bytes().split())
    return [each for child in children for each in (child, *_descendants(child))]


def _resident_bytes(pid: int) -> int:
    with suppress(psutil.Error, OSError):
        return psutil.Process(pid).memory_info().rss
    return 0


def _own_bytes(pid: int, *, is_worker: bool) -> int:
    """What the process holds, less what is backed by files or shared with the fork server."""
    with suppress(psutil.Error, OSError):
        process = psutil.Process(pid)
        if not has_memory_maps():
            return process.memory_full_info().uss
        private = anonymous = 0
        for area in process.memory_maps(grouped=True):
            is_in_memory = area.path.startswith(("/dev/zero", "/dev/shm/", "/memfd:", "/SYSV"))
            if is_in_memory and not area.path.startswith("/memfd:yatta-"):
                private += area.pss
            else:
                private += min(area.private_dirty, area.anonymous) + area.swap
                anonymous += area.anonymous
        if is_worker and (fork_server := process.parent()):
            # Pages that it shares with its own forks are private to none of them.
            inherited = fork_server.memory_info()
            return int(max(private, anonymous - (inherited.rss - inherited.shared)))
        return private
    return 0
