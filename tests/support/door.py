"""A socket at which a handler knocks and waits, so that tests shake hands instead of sleeping."""

import asyncio
import os
import signal
import tempfile
from contextlib import suppress

import psutil


class Visitor:
    def __init__(self, pid, reader, writer):
        self.pid = pid
        self._reader = reader
        self._writer = writer

    def release(self):
        self._writer.write(b"go\n")

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)

    async def leaves(self):
        """What it said before its socket closed, as it does when the handler ends or dies."""
        with suppress(ConnectionResetError):
            return await self._reader.read()
        return b""


class Door:
    async def __aenter__(self):
        self._folder = tempfile.TemporaryDirectory()  # a socket's path must be short
        self.path = f"{self._folder.name}/door"
        self._arrivals = asyncio.Queue()
        self._writers = []
        self._server = await asyncio.start_unix_server(self._greet, self.path)
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for writer in self._writers:
            writer.close()
            with suppress(ConnectionError):
                await writer.wait_closed()
        self._folder.cleanup()

    async def arrival(self):
        reader, writer = await self._arrivals.get()
        return Visitor(int(await reader.readline()), reader, writer)

    @property
    def visits(self):
        return len(self._writers)

    def _greet(self, reader, writer):
        self._writers.append(writer)
        self._arrivals.put_nowait((reader, writer))


async def until(condition):
    """Poll for a change that no event announces. The test's own time limit bounds it."""
    while not condition():
        await asyncio.sleep(0.005)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def ready_pids(runtime):
    return {each.pid for each in runtime.get_health().workers if each.state == "ready"}
