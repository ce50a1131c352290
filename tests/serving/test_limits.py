"""The limits on what clients may send, how slowly, and on how many connections."""

import asyncio
import json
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


async def test_a_body_is_limited_to_a_gibibyte_unless_the_limit_is_lifted(serve):
    default, lifted = await asyncio.gather(serve(), serve("--max-body-bytes", 0))
    for server, size, status in (
        (default, 2**30, 100),
        (default, 2**30 + 1, 413),
        (lifted, 2**40, 100),
    ):
        client = await server.connect()
        client.writer.write(post(size, b"expect: 100-continue\r\n"))
        assert await client.reader.readexactly(12) == b"HTTP/1.1 %d" % status


async def test_an_upgrade_that_is_not_taken_leaves_the_request_whole(serve):
    server = await serve("--max-body-bytes", 200_000)

    def offer(rest, protocol=b"h2c", method=b"POST", connection=b"Upgrade, HTTP2-Settings"):
        head = b"%b /mirror HTTP/1.1\r\nhost: x\r\nconnection: %b\r\nupgrade: %b\r\n"
        return head % (method, connection, protocol) + rest

    def sized(body):
        return b"content-length: %d\r\n\r\n%b" % (len(body), body)

    async def answers(parts):
        client = await server.connect()
        for part in parts:
            client.writer.write(part)
            await server.request("/healthz")  # by its answer, the part has been read
        return [json.loads(each) for each in re.findall(rb'\[".*?"\]', await client.reader.read())]

    chunked = b"transfer-encoding: chunked\r\n\r\n"
    chunks = chunked + b"2\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n"
    last = offer(sized(b"last"), connection=b"upgrade, close")
    cases = [
        (offer(sized(b"hello")), ["h2c", "hello"]),
        (offer(chunks), ["h2c", "hello"]),
        (offer(b"\r\n", method=b"GET"), ["h2c", ""]),
        (offer(sized(GET)), ["h2c", GET.decode()]),
        (offer(sized(b"hello"), b"websocket"), ["websocket", "hello"]),
        (offer(chunks, b"websocket", b"GET"), ["websocket", "hello"]),
        (offer(sized(b"a" * 150_000)), ["h2c", "a" * 150_000]),
    ]
    requests, expected = zip(*cases, (last, ["h2c", "last"]), strict=True)
    assert await answers(requests) == await answers([b"".join(requests)]) == list(expected)
    data = b"".join([*requests[:2], last])
    bytewise = [data[at : at + 1] for at in range(len(data))]
    assert await answers(bytewise) == [*expected[:2], expected[-1]]

    assert await statuses(server, offer(b"\r\n") * 1200 + last) == [200] * 1201
    assert await statuses(server, offer(b"expect: 100-continue\r\n" + sized(bytes(200_001)))) == [
        413
    ]
    assert await statuses(server, offer(chunked + chunk(200_001))) == [413]
    assert await statuses(server, offer(b"transfer-encoding: gzip\r\n\r\n")) == [400]
    assert "Unsupported upgrade" not in server.log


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
