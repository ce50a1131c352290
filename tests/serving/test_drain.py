"""How `yatta serve` stops. A limit that a test must not reach is longer than the test may last."""

import os
import signal

import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed

from support.door import is_running

LONG_DRAIN = ("--drain-timeout-ms", 600_000)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
async def test_requests_then_tasks_finish_whatever_signals_follow(serve, door, number):
    server = await serve(*LONG_DRAIN, WORKERS="2")
    await server.request(f"/hold_later?door={door.path}")
    task = await door.arrival()
    client = await server.connect()
    client.send(f"/hold?door={door.path}")
    request = await door.arrival()
    family = server.descendants()

    server.signal(number)
    await server.stops_accepting()
    for again in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        server.signal(again)
        os.kill(server.members[0], again)
    request.release()
    response = await client.response()
    assert (response.status, response.headers["connection"]) == (200, "close")
    await server.logged("App shut down")
    server.signal(number)
    task.release()

    assert await server.exit_code() == 0
    assert server.log.index("Task ended: None") < server.log.index("Worker torn down")
    assert [server.log.count(each) for each in ("Stopping.", "App shut", "is serving")] == [1, 1, 1]
    assert not any(map(is_running, family))


async def test_readiness_fails_first_while_requests_are_still_served(serve):
    server = await serve("--pre-stop-ms", 600_000)
    server.signal()
    while (probe := await server.request("/readyz")).status == 200:
        pass  # the stop command is on its way to the member
    assert (probe.status, probe.json()["reason"]) == (503, "the service is draining")
    for path in ("/", "/healthz"):
        response = await server.request(path)
        assert (response.status, response.headers["connection"]) == (200, "close")
    os.kill(server.members[0], signal.SIGKILL)
    await server.exit_code()


async def test_connections_that_were_open_get_one_more_answer(serve):
    server = await serve(*LONG_DRAIN, "--pre-stop-ms", 50)
    silent, fresh, slow, used = [await server.connect() for _ in range(4)]
    slow.writer.write(b"GET / HTTP/1.1\r\nhost: loc")
    assert "connection" not in (await used.request("/")).headers

    server.signal()
    await server.stops_accepting()
    fresh.send("/readyz")
    used.send("/")
    for client, status in ((fresh, 503), (used, 200)):
        response = await client.response()
        assert (response.status, response.headers["connection"]) == (status, "close")
    assert await silent.reader.read() == b""  # the window has closed, but not on half a request
    slow.writer.write(b"alhost\r\n\r\n")
    assert (await slow.response()).status == 200
    assert await server.exit_code() == 0


async def test_a_request_that_a_blocked_loop_has_not_read_is_not_taken_for_silence(serve, door):
    server = await serve(*LONG_DRAIN)
    client, staller = await server.connect(), await server.connect()
    staller.send(f"/stall?door={door.path}")
    blocked = await door.arrival()
    server.signal()
    blocked.release()
    blocked = await door.arrival()
    client.send("/")
    blocked.release()
    assert (await client.response()).status == 200


async def test_a_stop_that_overtakes_a_retirement_answers_the_queue(serve, door):
    server = await serve(*LONG_DRAIN)
    (await server.connect()).send(f"/block?door={door.path}")
    blocked = await door.arrival()
    assert await server.restart() == "complete"
    server.signal()
    await server.logged(f"Member {server.members[1]} exited")
    clients = [await server.connect() for _ in range(8)]  # the old member keeps the port open
    for client in clients:
        client.send("/")
    blocked.release()
    assert [(await client.response()).status for client in clients] == [200] * 8


async def test_a_timeout_counts_the_tasks_and_answers_503(serve, door):
    server = await serve("--drain-timeout-ms", 100, WORKERS="2")
    clients = [await server.connect() for _ in range(2)]
    for client in clients:
        client.send(f"/hold?door={door.path}")
        await door.arrival()
    server.signal()
    for client in clients:
        response = await client.response()
        assert (response.status, response.headers["retry-after"]) == (503, "1")
    assert await server.exit_code() == 0
    assert "timed out with 2 task(s) still in flight" in server.log
    assert "Traceback" not in server.log


async def test_the_same_limit_covers_the_middlewares_drain(serve, door):
    server = await serve("--drain-timeout-ms", 100)
    await server.request(f"/hold_later?door={door.path}")
    await door.arrival()
    assert await server.stop() == 0
    assert "timed out with 1 task(s) still in flight" in server.log
    assert "Task ended: RuntimeClosedError" in server.log


async def test_nothing_that_stays_open_outlasts_the_limit(serve, door):
    server = await serve("--drain-timeout-ms", 100, HOLD_SHUTDOWN=door.path)
    _idle, half, unread = [await server.connect() for _ in range(3)]
    half.writer.write(b"GET / HT")
    unread.send("/endless")
    await unread.reader.readline()
    async with connect(f"ws://{server.host}:{server.port}/echo", proxy=None) as socket:
        server.signal()
        assert await server.exit_code() == 0
        with pytest.raises(ConnectionClosed) as caught:
            await socket.recv()
    assert caught.value.rcvd.code == 1012
    assert (await half.response()).status == 503
    assert "The app's own shutdown did not finish" in server.log
    assert "Worker torn down" in server.log


async def test_a_websocket_is_told_of_the_restart(serve):
    server = await serve(*LONG_DRAIN)
    async with connect(f"ws://{server.host}:{server.port}/echo", proxy=None) as socket:
        await socket.send("hello")
        assert await socket.recv() == "hello"
        server.signal()
        await socket.wait_closed()
    assert socket.close_code == 1012
    assert await server.exit_code() == 0


async def test_a_member_whose_loop_is_blocked_is_killed(serve, door):
    server = await serve("--drain-timeout-ms", 0)
    (await server.connect()).send(f"/block?door={door.path}")
    await door.arrival()
    assert await server.stop() == 0
    assert "did not stop in time" in server.log


@pytest.mark.parametrize(
    ("moment", "number", "code"),
    [
        ("IMPORT", signal.SIGINT, 0),
        ("SETUP", signal.SIGTERM, 0),
        ("STARTUP", signal.SIGTERM, 0),
        ("SETUP", signal.SIGKILL, -signal.SIGKILL),
    ],
)
async def test_a_signal_during_boot_leaves_nothing(launch, door, moment, number, code):
    server = await launch(**{f"HOLD_{moment}": door.path})
    visitor = await door.arrival()
    server.signal(number)
    assert await server.exit_code() == code
    await visitor.leaves()
    assert "Traceback" not in server.log


async def test_a_signal_to_every_process_is_one_drain(serve, door):
    server = await serve(*LONG_DRAIN)
    client = await server.connect()
    client.send(f"/hold?door={door.path}")
    visitor = await door.arrival()
    for pid in (*server.descendants(), server.pid):
        os.kill(pid, signal.SIGTERM)
    await server.stops_accepting()
    visitor.release()
    assert (await client.response()).status == 200
    assert await server.exit_code() == 0


async def test_members_drain_when_the_supervisor_is_killed(serve, door):
    server = await serve(*LONG_DRAIN)
    client = await server.connect()
    client.send(f"/hold?door={door.path}")
    visitor = await door.arrival()
    server.signal(signal.SIGKILL)
    await server.stops_accepting()
    visitor.release()
    assert (await client.response()).status == 200
    await server.exit_code()
    assert "Worker torn down" in server.log
