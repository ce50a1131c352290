"""A proxy on loopback, in front of the test's own PostgreSQL server, that breaks when told to."""

import asyncio
from contextlib import suppress


class Link:
    def __init__(self, *writers):
        self.writers = writers
        self.listens = self.is_silent = self.loses_answer = False

    def lose_next_commits_answer(self):
        self.loses_answer = True

    def cut(self):
        for writer in self.writers:
            writer.transport.abort()


class Proxy:
    def __init__(self, server):
        self.server = server
        self._tasks = set()
        self.links = []
        self.is_refusing = False
        self.on_sending = None  # some bytes, and what to do, once, to the link that sends them

    async def __aenter__(self):
        self._listener = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        port = self._listener.sockets[0].getsockname()[1]
        self.url = self.server.url_at(port)
        return self

    async def __aexit__(self, *_):
        self.is_refusing = True
        self._listener.close()
        self.cut()
        await asyncio.gather(*self._tasks)

    def cut(self):
        while self.links:
            self.links.pop().cut()

    def listeners(self):
        return [link for link in self.links if link.listens and not link.is_silent]

    async def _serve(self, from_client, to_client):
        self._tasks.add(asyncio.current_task())
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self.server.port)
        self.links.append(link := Link(to_client, to_server))
        if self.is_refusing:
            link.cut()
        await asyncio.gather(
            self._copy(link, from_client, to_server, self._on_request),
            self._copy(link, from_server, to_client, self._on_answer),
        )

    async def _copy(self, link, reader, writer, look):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                look(link, data)
                if not (link.is_silent or writer.is_closing()):
                    writer.write(data)
        link.cut()

    def _on_request(self, link, data):
        link.listens |= b"LISTEN" in data
        if self.on_sending and self.on_sending[0] in data:
            (_, action), self.on_sending = self.on_sending, None
            action(link)

    def _on_answer(self, link, data):
        if link.loses_answer and b"COMMIT" in data:
            link.cut()
