"""An app to be watched, and a way to watch it."""

import asyncio
import logging
import os
import sys
from contextlib import asynccontextmanager
from urllib.parse import urlencode

from prometheus_client.parser import text_string_to_metric_families

from support.server import Connection, serving

# Markup, a terminal escape, a reversal of direction, a lone surrogate, and a line like the log's.
HOSTILE = '<img src=x onerror="document.title=1">\x1b[2J\u202e\udc80\n2030-01-01 INFO Stopped.'
MARKUP = "</pre><script>document.title=1</script>"
PAYLOAD = "card-4111-1111"
FAILING = "payments.reconcile_accounts_with_the_ledger"


class Named:
    """A callable that has any name, and that can crash in a file of any name."""

    def __init__(self, name):
        self.__qualname__ = name

    def __call__(self, payload):
        logging.getLogger("shop").warning("%s", HOSTILE)
        exec(compile("import ctypes; ctypes.string_at(0)", MARKUP, "exec"))


def is_answering(status):
    return not any(each["stale"] for each in status["members"])


class Admin:
    def __init__(self, server, port):
        self.server, self.port = server, int(port)
        self.url = f"http://127.0.0.1:{port}/"

    @classmethod
    async def of(cls, server):
        return cls(server, await server.logged(r"status page is at http://127\.0\.0\.1:(\d+)"))

    async def call(self, name, **query):
        """In the shop: call a handler, and say how the calls ended."""
        return (await self.server.request(f"/call/{name}?{urlencode(query)}")).json()

    async def request(self, path, method="GET", host="localhost"):
        connection = Connection(*await asyncio.open_connection("127.0.0.1", self.port))
        try:
            connection.writer.write(f"{method} {path} HTTP/1.1\r\nhost: {host}\r\n\r\n".encode())
            return await connection.response()
        finally:
            await connection.close()

    async def status(self, until=is_answering, query=""):
        """Polls, as no event announces a change. The test's own time limit bounds this."""
        while not until(status := (await self.request(f"/status{query}")).json()):
            await asyncio.sleep(0.05)
        return status

    async def samples(self):
        return samples_in((await self.request("/metrics")).body.decode())

    async def command(self, *arguments):
        return await yatta_status("--admin-port", self.port, *arguments)


def samples_in(text):
    """By name, followed by the values of the labels in the order of their names."""
    return {
        (each.name, *(value for _, value in sorted(each.labels.items()))): each.value
        for family in text_string_to_metric_families(text)
        for each in family.samples
    }


async def yatta_status(*arguments):
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "yatta", "status", *map(str, arguments)),
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        env=os.environ | {"PYTHONUTF8": "1"},
    )
    output, _ = await process.communicate()
    return process.returncode, output.decode()


@asynccontextmanager
async def watched(folder, *arguments, app="observability.app:app"):
    async with serving(folder, app, "--admin-port", 0, *arguments) as server:
        yield await Admin.of(server)


def shop(folder, *arguments):
    return watched(folder, *arguments, app="observability.shop:app")
