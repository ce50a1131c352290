"""The limits on what clients may send, how slowly, and on how many connections."""

import asyncio
import os
import re
import signal
import socket
from contextlib import ExitStack

from yatta._server.descriptors import raise_descriptor_limit

GET = b"GET /request HTTP/1.1\r\nhost: localhost\r\n\r\n"
CHUNKED = b"POST /request HTTP/1.1\r\nhost: localhost\r\ntransfer-encoding: chunked\r\n\r\n"


def head_of(size, path=b"/request"):
    head = b"GET %b HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\npadding: " % path
    return head.ljust(size - 4, b"a") + b"\r\n\r\n"


def post(size, headers=b""):
    return b"POST /request HTTP/1.1\r\nhost: x\r\n%bcontent-length: %d\r\n\r\n" % (headers, size)


def chunk(size):
    return b"%x\r\n%b\r\n" % (size, bytes(size))


async def statuses(server, data):
    """Send raw bytes, and return the status of each response until the server hangs up."""
    client = await server.connect()
    client.writer.write(data)
    return [int(each) for each in re.findall(rb"HTTP/1.1 (\d+)", await client.reader.read())]


async def use_admin_port(server):
    server.port = int(await server.logged(r"status page is at http://[\d.]+:(\d+)"))


async def test_a_request_past_a_size_limit_is_refused_in_its_turn(serve):
    server = await serve("--max-body-bytes", 200_000, "--admin-port", 0)
    end, last = b"0\r\n\r\n", head_of(100)
    cases = {
        "the longest head": (head_of(65_536), [200]),
        "a byte more": (head_of(65_537), [431]),
        "megabytes": (head_of(4_000_000), [431]),
        "an endless line": (b"GET /" + b"a" * 70_000, [431]),
        "many headers": (GET[:-2] + b"a: b\r\n" * 20_000, [431]),
        "a pipelined head": (GET + head_of(70_000), [200, 431]),
        "many small requests": (GET * 2000 + last, [200] * 2001),
        "trailers": (CHUNKED + chunk(1) + b"0\r\na: " + b"a" * 140_000, [431]),
        "the longest bodies": ((post(200_000) + bytes(200_000)) * 2 + last, [200] * 3),
        "the longest chunks": (CHUNKED + chunk(100_000) * 2 + end + last, [200, 200]),
        "declared": (post(200_001, b"expect: 100-continue\r\n"), [413]),
        "declared and sent": (post(4_000_000) + bytes(4_000_000), [413]),
        "chunked": (CHUNKED + chunk(100_000) * 2 + chunk(1) + end + GET, [413]),
        "pipelined": (GET + post(200_001), [200, 413]),
        "pipelined chunks": (GET * 3 + CHUNKED + chunk(200_001) + end, [200, 200, 200, 413]),
    }
    for name, (data, expected) in cases.items():
        assert await statuses(server, data) == expected, name
    await use_admin_port(server)
    assert await statuses(server, head_of(65_537, b"/status")) == [431]


async def drip(client, byte):
    """Keep sending, until the server hangs up. Returns what it said."""
    reading = asyncio.create_task(client.reader.read())
    while not reading.done():
        client.writer.write(byte)
        await asyncio.wait([reading], timeout=0.05)
    return b"" if reading.exception() else reading.result()


async def test_a_slow_head_is_cut_off_and_nothing_else_is(serve, door):
    server = await serve(
        *("--header-timeout-ms", 400, "--timeout-keep-alive-ms", 600_000, "--admin-port", 0)
    )
    used = []
    for _ in range(3):
        used.append(await server.connect())
        await used[-1].request("/request")
    idle, again, blank = used
    working, uploading = await server.connect(), await server.connect()
    working.send(f"/hold?door={door.path}")
    uploading.writer.write(post(1))
    visitor = await door.arrival()

    silent, slow = await server.connect(), await server.connect()
    for client in (slow, again):
        client.writer.write(b"GET /")
    await use_admin_port(server)
    admin = await server.connect()
    answers = await asyncio.gather(drip(slow, b"a"), drip(again, b"a"), drip(blank, b"\r\n"))
    assert [each[:12] for each in answers] == [b"HTTP/1.1 408", b"HTTP/1.1 408", b""]
    assert await silent.reader.read() == await admin.reader.read() == b""

    visitor.release()
    uploading.writer.write(b"a")
    idle.send("/")
    assert [(await each.response()).status for each in (working, uploading, idle)] == [200] * 3


async def test_silent_connections_cannot_use_up_the_descriptors(serve, door):
    raise_descriptor_limit()
    server = await serve("--admin-port", 0, descriptors=(1024, 1024), WORKERS="2")
    working = await server.connect()
    working.send(f"/hold?door={door.path}")
    visitor = await door.arrival()
    port = server.port
    await use_admin_port(server)
    with ExitStack() as silent:
        for each in (port, server.port) * 1100:
            silent.enter_context(socket.create_connection((server.host, each)))
        (member,) = (await server.request("/status")).json()["members"]
        server.port = port
        assert (await server.request("/")).status == 200

        visitor.release()
        assert (await working.response()).status == 200
        workers = {each["pid"] for each in member["workers"]}
        for pid in workers:
            os.kill(pid, signal.SIGKILL)
        while (response := await server.request("/")).status == 503:
            pass  # the call went to a worker whose death was not known yet
        assert response.status == 200
        assert await server.restart() == "complete"
    assert "raise `ulimit -n`" in server.log
    assert "Too many open files" not in server.log
