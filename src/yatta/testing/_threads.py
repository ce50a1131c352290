"""Runs the ordinary workers, with their ordinary channels, on threads of the host."""

from __future__ import annotations

import asyncio
import os
import pickle
import selectors
from collections.abc import Hashable
from contextlib import suppress
from functools import partial

from yatta._launch.interface import LauncherChoice, Origin, Watcher
from yatta._launch.process import LocalProcess
from yatta._platform import fill_standard_streams
from yatta._threads import start_thread
from yatta._wire.specs import WorkerNeeds
from yatta._worker.channel import Channel
from yatta._worker.main import make_worker


class Threads(LauncherChoice):
    _launcher: ThreadLauncher  # the latest

    def _open(self, origin: Origin) -> ThreadLauncher:
        self._launcher = ThreadLauncher(origin)
        return self._launcher

    def poll(self) -> None:
        self._launcher.poll()


class ThreadProcess(LocalProcess):
    """A worker on a thread. It has no pid to signal, so `kill` only stops waiting for it."""

    def start(self) -> None:
        descriptors = [os.dup(each) for each in self.channel.descriptors[:5]]
        self.channel.handed_over()
        self.forked(None)
        start_thread("yatta-inline", partial(_run_worker, descriptors))

    def fileno(self) -> int:
        return self.channel.reply_socket.fileno()

    def _await_status(self) -> None:
        self.end(0)


class ThreadLauncher:
    def __init__(self, origin: Origin) -> None:
        self._max_body_bytes = origin.max_body_bytes
        self._processes: list[ThreadProcess] = []

    async def start(self) -> None:
        pass

    def locate(self, file: str) -> str:
        return file

    def spawn(self, needs: WorkerNeeds, watcher: Watcher, slot: Hashable) -> ThreadProcess:
        fill_standard_streams()
        process = ThreadProcess(asyncio.get_running_loop(), watcher, self._max_body_bytes)
        self._processes.append(process)
        process.start()
        return process

    def poll(self) -> None:
        """Wait briefly for any worker to send something, and deliver it without the loop."""
        live = [process for process in self._processes if not process.ended]
        with selectors.PollSelector() as selector:
            for process in live:
                selector.register(process, selectors.EVENT_READ)
            selector.select(0.1)
        for process in live:
            process.poll()

    async def close(self) -> None:
        pass

    def abandon(self) -> None:
        for process in self._processes:
            process.abandon()


def _run_worker(descriptors: list[int]) -> None:
    channel = Channel(*descriptors)
    try:
        with suppress(BrokenPipeError):
            make_worker(pickle.loads(channel.next_frame().body), channel).serve()
    finally:
        channel.close()
