"""Real servers on loopback, and a client that hides nothing: it never retries or reconnects."""

import asyncio
import json
import os
import re
import resource
import signal
import sys
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import httptools
import psutil

TESTS = Path(__file__).parent.parent
SOAK = os.environ.get("YATTA_SOAK") == "1"


class Response:
    def __init__(self):
        self.status, self.headers, self.body, self.complete = None, {}, b"", False

    def json(self):
        return json.loads(self.body)

    def on_header(self, name, value):
        self.headers[name.decode().lower()] = value.decode()

    def on_body(self, body):
        self.body += body

    def on_message_complete(self):
        self.complete = True


class Connection:
    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer
        self.local_port = writer.get_extra_info("sockname")[1]

    def send(self, path, body=None, headers=""):
        method, body = ("GET", b"") if body is None else ("POST", body)
        head = f"{method} {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n"
        self.writer.write(f"{head}{headers}\r\n".encode() + body)

    async def response(self):
        response = Response()
        parser = httptools.HttpResponseParser(response)
        while not response.complete:
            if not (data := await self.reader.read(65536)):
                raise ConnectionResetError("The server hung up before it had answered.")
            parser.feed_data(data)
        response.status = parser.get_status_code()
        return response

    async def request(self, path, body=None, headers=""):
        self.send(path, body, headers)
        return await self.response()

    async def close(self):
        self.writer.close()
        with suppress(ConnectionError):
            await self.writer.wait_closed()


class Server:
    def __init__(self, process):
        self.process, self.pid = process, process.pid
        self.log = ""
        self.host = self.port = None
        self._connections = set()
        self._log_changed = asyncio.Event()
        self._reading = asyncio.create_task(self._read())

    async def logged(self, pattern, times=1):
        """Wait until the log matches so many times, and return the last of those matches."""
        while len(found := re.findall(pattern, self.log)) < times:
            assert not self._reading.done(), f"It ended without logging {pattern!r}:\n{self.log}"
            self._log_changed.clear()
            await self._log_changed.wait()
        return found[times - 1]

    async def ready(self):
        self.host, port = await self.logged(r" on https?://([\d.]+):(\d+)")
        self.port = int(port)
        return self

    @property
    def members(self):
        """Every member that has served, oldest first."""
        return [int(pid) for pid in re.findall(r"Member (\d+) is serving", self.log)]

    def descendants(self):
        return [each.pid for each in psutil.Process(self.pid).children(recursive=True)]

    async def connect(self, **options):
        connection = Connection(*await asyncio.open_connection(self.host, self.port, **options))
        self._connections.add(connection)
        return connection

    async def hang_up(self, connection):
        self._connections.discard(connection)
        await connection.close()

    async def request(self, path, body=None):
        connection = await self.connect()
        try:
            return await connection.request(path, body)
        finally:
            await self.hang_up(connection)

    async def stops_accepting(self):
        """Polls, because no event announces it. The test's own time limit bounds this."""
        with suppress(ConnectionError):
            while True:
                await self.hang_up(await self.connect())
                await asyncio.sleep(0.01)

    def signal(self, number=signal.SIGTERM):
        os.kill(self.pid, number)

    async def restart(self):
        """Send SIGHUP, and say how it went: "complete" or "abandoned"."""
        outcome = r"Rolling restart (complete|abandoned)"
        before = len(re.findall(outcome, self.log))
        self.signal(signal.SIGHUP)
        return await self.logged(outcome, before + 1)

    async def exit_code(self):
        """Members and workers share the log's pipe, so this also waits for the last of them."""
        await asyncio.shield(self._reading)
        return await self.process.wait()

    async def stop(self):
        for connection in list(self._connections):
            await self.hang_up(connection)
        with suppress(ProcessLookupError):
            if self.process.returncode is None:
                self.signal()
        return await self.exit_code()

    async def _read(self):
        while data := await self.process.stdout.read(65536):
            self.log += data.decode(errors="replace")
            self._log_changed.set()
        self._log_changed.set()


def environment(**more):
    inherited = {name: value for name, value in os.environ.items() if name not in ("HOST", "PORT")}
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    return inherited | {"PYTHONPATH": path, "PORT": "0"} | more


@asynccontextmanager
async def launched(folder, *arguments, command=("yatta", "serve"), descriptors=None, **env):
    """`yatta serve` on a free port, not yet ready. It is stopped on the way out.

    `descriptors` is its soft and hard limit on them.
    """
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", *command, *map(str, arguments)),
        cwd=folder,
        env=environment(**env),
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        process_group=0,
        preexec_fn=descriptors and partial(resource.setrlimit, resource.RLIMIT_NOFILE, descriptors),
    )
    server = Server(process)
    try:
        yield server
    finally:
        try:
            await asyncio.wait_for(server.stop(), 30)
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            if not SOAK:
                print(server.log)  # pytest shows it if the test fails


@asynccontextmanager
async def serving(folder, *arguments, **options):
    async with launched(folder, *arguments, **options) as server:
        yield await server.ready()
