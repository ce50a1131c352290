"""Clients that stall or trickle are dropped, and those that are only quiet or slow are not."""

import asyncio
import socket
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import psutil
import pytest
from websockets.asyncio.client import connect

from serving.test_limits import CHUNKED, chunk, post

TLS = ("--ssl-certfile", "cert.pem", "--ssl-keyfile", "key.pem", "--ssl-keyfile-password", "secret")
SHORT = ("--body-timeout-ms", 800, "--send-timeout-ms", 800, "--timeout-keep-alive-ms", 200)
WEBSOCKET = (
    "connection: upgrade\r\nupgrade: websocket\r\nsec-websocket-version: 13\r\n"
    "sec-websocket-key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"
)


@pytest.fixture(params=["plain", "tls"])
def tls(request):
    """The client's context, or None for plain HTTP."""
    return request.getfixturevalue("trust") if request.param == "tls" else None


@asynccontextmanager
async def narrow(server, tls):
    """A blocking socket with a small window, so that the server sees just what the test reads."""
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
    client.settimeout(20)
    client.connect((server.host, server.port))
    with tls.wrap_socket(client, server_hostname=server.host) if tls else client as client:
        yield client


def get(path, headers=""):
    return f"GET {path} HTTP/1.1\r\nhost: x\r\n{headers}\r\n".encode()


async def dropped(server, client):
    """Polls, because reading would be progress. The test's own time limit bounds this."""
    member, address = psutil.Process(server.members[0]), client.getsockname()
    while any(each.raddr == address for each in member.net_connections("tcp")):
        await asyncio.sleep(0.1)


@asynccontextmanager
async def honest_clients(server, tls, door):
    """Clients that are quiet or slow throughout the block, and must all be served afterwards."""
    stream, poll, early, expecting, upload = [await server.connect(ssl=tls) for _ in range(5)]
    later = f"/read_later?door={door.path}"
    stream.send(f"/events?door={door.path}")
    poll.send(later)
    # The app is not reading these two bodies yet.
    early.writer.write(post(2).replace(b"/request", later.encode()) + b"a")
    expecting.writer.write(
        post(1, b"expect: 100-continue\r\n").replace(b"/request", later.encode())
    )
    visitors = [await door.arrival() for _ in range(4)]
    upload.writer.write(CHUNKED)
    over = asyncio.Event()

    async def send_slowly():
        size = 0
        while not over.is_set():
            upload.writer.write(chunk(200))
            size += 200
            await asyncio.sleep(0.1)
        upload.writer.write(chunk(0))
        return size

    async def read_slowly(client):
        client.sendall(get("/large?size=12000000", "connection: close\r\n"))
        data = bytearray()
        while part := await asyncio.to_thread(client.recv, 1 << 20 if over.is_set() else 16384):
            data += part
            await asyncio.sleep(0 if over.is_set() else 0.1)
        return len(data.partition(b"\r\n\r\n")[2])

    url = f"{'wss' if tls else 'ws'}://{server.host}:{server.port}/echo"
    async with connect(url, ssl=tls, ping_interval=None) as idle, narrow(server, tls) as download:
        transfers = asyncio.gather(send_slowly(), read_slowly(download))
        try:
            yield
        finally:
            over.set()
            sent, read = await transfers
            for visitor in visitors:  # last, since it starts the time limit for two bodies
                visitor.release()
        await idle.send("still here")
        assert await idle.recv() == "still here"
    assert read == 12_000_000
    assert (await upload.response()).json()["size"] == sent
    assert (await stream.response()).body == b"firstlast"
    assert (await poll.response()).status == 200
    assert b" 100 " in await expecting.reader.readuntil(b"\r\n\r\n")
    for client, size in ((early, 2), (expecting, 1)):
        client.writer.write(b"a")
        assert (await client.response()).json()["size"] == size


async def test_stalled_clients_time_out_and_honest_ones_do_not(serve, tls, door):
    server = await serve(*SHORT, *(TLS if tls else ()))
    async with honest_clients(server, tls, door), AsyncExitStack() as stack:
        stalled = []
        polled = b"POST /poll HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\n"
        half = post(100) + b"half"
        for data in (post(100), half, CHUNKED + chunk(1), get("/") + post(9), polled):
            stalled.append(await server.connect(ssl=tls))
            stalled[-1].writer.write(data)
        for client in stalled:
            await client.reader.readuntil(b"HTTP/1.1 408")

        deaf = []
        endless, large = get("/endless"), get("/large?size=12000000")
        for data in (endless, endless * 2, get("/") + endless * 2, large, get("/flood", WEBSOCKET)):
            deaf.append(await stack.enter_async_context(narrow(server, tls)))
            deaf[-1].sendall(data)
            assert deaf[-1].recv(8) == b"HTTP/1.1"
        for client in deaf:
            await dropped(server, client)
    assert await server.stop() == 0
    assert "The drain timed out" not in server.log  # every stream was told that its client had gone


async def test_a_blocked_loop_is_not_held_against_a_client(serve, door):
    server = await serve(*SHORT)
    upload, blocker = await server.connect(), await server.connect()
    upload.writer.write(post(1, b"expect: 100-continue\r\n"))
    await upload.reader.readuntil(b"\r\n\r\n")
    blocker.send(f"/block?door={door.path}")
    visitor = await door.arrival()
    await asyncio.sleep(1.2)  # longer than the timeout
    upload.writer.write(b"a")
    visitor.release()
    assert (await upload.response()).status == 200


@pytest.mark.parametrize("kind", ["uploads", "downloads"])
async def test_trickling_clients_make_room_and_honest_ones_do_not(serve, tls, door, kind):
    server = await serve(*(TLS if tls else ()), descriptors=(128, 128))

    begun = asyncio.Semaphore(0)

    async def trickle():
        with suppress(OSError):
            reader, writer = await asyncio.open_connection(server.host, server.port, ssl=tls)
            try:
                writer.write(post(10_000) if kind == "uploads" else get("/endless"))
                begun.release()
                if kind == "downloads":
                    await asyncio.Event().wait()
                while not reader.at_eof():
                    writer.write(b"a")
                    await writer.drain()
                    await asyncio.sleep(0.25)
            finally:
                writer.transport.abort()

    async with honest_clients(server, tls, door):
        crowd = []
        full = asyncio.create_task(server.logged("no room for more than"))
        try:
            # One at a time, so that none is silent for long enough to be closed for that instead.
            while not full.done():
                crowd.append(asyncio.create_task(trickle()))
                beginning = asyncio.create_task(begun.acquire())
                await asyncio.wait([beginning, full], return_when=asyncio.FIRST_COMPLETED)
                beginning.cancel()
            newcomer = await server.connect(ssl=tls)
            assert (await newcomer.request("/request")).status == 200
        finally:
            for each in crowd:
                each.cancel()
            await asyncio.wait(crowd)
