"""The supervisor: members, their replacement, new code, and mistakes on the command line."""

import os
import shutil
import signal
import socket
import sys
from pathlib import Path

import psutil
import pytest
from websockets.asyncio.client import connect

import yatta
from support.door import is_running, until
from support.server import TESTS
from yatta._cores import usable_cores

BROKEN = "raise LookupError('no such setting')\n"


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, members share one queue")
async def test_members_share_the_port_and_the_cores(serve):
    server = await serve("--processes", 2, WORKERS="")
    answers = [(await server.request("/")).json() for _ in range(64)]
    assert {each["member"] for each in answers} == set(server.members)
    first, second = (
        {each["worker"] for each in answers if each["member"] == pid} for pid in server.members
    )
    assert not first & second
    assert {(each["cpu_workers"], each["loop"]) for each in answers} == {
        (max(1, usable_cores() // 2), "uvloop")
    }


@pytest.mark.skipif(usable_cores() > 8, reason="too many members for a quick test")
async def test_auto_is_a_member_for_each_core(serve):
    assert len((await serve("--processes", "auto")).members) == usable_cores()


async def test_a_dead_member_is_replaced_with_backoff(serve, tmp_path):
    server = await serve()
    (tmp_path / "release.py").write_text(BROKEN)
    family = server.descendants()
    os.kill(server.members[0], signal.SIGKILL)
    await until(lambda: not any(map(psutil.pid_exists, family)))  # not even as zombies
    await server.logged(rf"Member {server.members[0]} died: Killed")
    waits = [await server.logged(r"Trying again in (\S+) s", times) for times in (1, 2)]
    assert waits == ["0.1", "0.2"]
    (tmp_path / "release.py").write_text("NAME = 'mended'\n")
    await server.logged("is serving", 2)
    assert (await server.request("/")).json()["release"] == "mended"


async def test_a_member_that_is_told_to_end_gets_a_successor_first(serve):
    server = await serve()
    os.kill(server.members[0], signal.SIGTERM)
    await server.logged("Worker torn down")
    assert (await server.request("/")).json()["member"] == server.members[1]


async def test_a_member_retires_only_for_a_ready_successor(serve, tmp_path, door):
    server = await serve()
    (old,) = server.members
    (tmp_path / "release.py").write_text(BROKEN)
    assert await server.restart() == "abandoned"
    assert "LookupError: no such setting" in server.log

    (tmp_path / "release.py").write_text(
        f"NAME = 'second'\nfrom support.jobs import hold\nhold({door.path!r})\n"
    )
    server.signal(signal.SIGHUP)
    for _ in ("the member", "its worker"):
        booting = await door.arrival()
        assert (await server.request("/")).json()["member"] == old
        busy, prober = await server.connect(), await server.connect()
        await prober.request("/readyz")
        if door.visits == 2:
            busy.send(f"/hold?door={door.path}")
            visitor = await door.arrival()
        booting.release()

    await server.logged("Rolling restart complete")
    while "connection" not in (probe := await prober.request("/readyz")).headers:
        assert probe.status == 200
    assert probe.status == 200  # from a member that is retiring
    answer = (await server.request("/")).json()
    assert (answer["release"], answer["worker_release"]) == ("second", "second")
    visitor.release()
    assert (await busy.response()).status == 200
    await until(lambda: not is_running(old))


async def test_a_client_that_is_told_to_close_reconnects_to_the_successor(serve, door):
    server = await serve()
    client = await server.connect()
    client.send(f"/answer_then_block?door={door.path}")
    blocked = await door.arrival()
    assert await server.restart() == "complete"
    old, new = server.members
    os.kill(new, signal.SIGSTOP)  # so that the old member has the first chance to accept
    try:
        blocked.release()
        assert (await client.response()).headers["connection"] == "close"
        blocked = await door.arrival()
        client = await server.connect()
        client.send("/")
        blocked.release()
        await server.logged(f"Member {old} exited")
    finally:
        os.kill(new, signal.SIGCONT)
    assert (await client.response()).json()["member"] == new


async def test_a_restart_does_not_hang_up_on_an_idle_client(serve):
    server = await serve()
    (old,), client = server.members, await server.connect()
    async with connect(f"ws://{server.host}:{server.port}/echo", proxy=None) as websocket:
        server.signal(signal.SIGHUP)
        await websocket.wait_closed()  # the short window, which a stop would give, has passed
    response = await client.request("/")
    assert (response.json()["member"], response.headers["connection"]) == (old, "close")


async def test_a_restart_onto_another_version_of_yatta_is_abandoned(serve, tmp_path):
    installed = shutil.copytree(Path(yatta.__file__).parent, tmp_path / "site" / "yatta")
    server = await serve(PYTHONPATH=os.pathsep.join([str(installed.parent), str(TESTS)]))
    member = (await server.request("/")).json()["member"]
    (installed / "_new_feature.py").write_text("IS_NEW = True\n")
    server.process.send_signal(signal.SIGHUP)
    await server.logged("Rolling restart abandoned: the members that are serving stay")
    assert "Stop the service and start it again" in server.log
    assert (await server.request("/")).json()["member"] == member
    os.kill(member, signal.SIGKILL)
    assert await server.process.wait() == 1  # so that a service manager starts the new version


async def test_reload_sees_an_edit_that_bytecode_would_hide(serve, tmp_path):
    """Python trusts its cache if the size and the whole seconds of the source are unchanged."""
    server = await serve("--reload", PYTHONDONTWRITEBYTECODE="")
    source = tmp_path / "release.py"
    before = source.stat()
    source.write_text("NAME = 'two'\n")
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    await server.logged("Worker torn down")
    answer = (await server.request("/")).json()
    assert (answer["release"], answer["worker_release"]) == ("two", "two")


async def test_reload_survives_a_bad_edit_and_ignores_data(serve, tmp_path):
    server = await serve("--reload")
    assert (await server.request("/write/1", b"")).status == 201
    (tmp_path / "release.py").write_text("NAME = (\n")
    await server.logged("Rolling restart abandoned")
    assert (await server.request("/")).json()["release"] == "one"
    (tmp_path / "release.py").write_text("NAME = 'mended'\n")
    await server.logged("Worker torn down")
    assert (await server.request("/")).json()["worker_release"] == "mended"
    assert all("release.py" in line for line in server.log.splitlines() if "changed" in line)


@pytest.mark.parametrize("where", ["host", "worker"])
async def test_a_failed_first_boot_shows_the_real_traceback(launch, tmp_path, where):
    if where == "host":
        (tmp_path / "release.py").write_text(BROKEN)
    else:
        (tmp_path / "app.db").write_text("not a database")
    server = await launch("--processes", 2)
    assert await server.exit_code() == 1
    if where == "host":
        assert server.log.count('release.py", line 1') == 1
    else:
        assert ", in setup" in server.log
        assert "not a SQLite database" in server.log


async def test_host_and_port_come_from_the_environment_and_are_not_shared(serve, launch):
    first = await serve("--processes", 2)
    second = await launch(HOST="localhost", PORT=str(first.port))
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        port = stranger.getsockname()[1]
        third = await launch("--port", port)
        assert await third.exit_code() == 1
    assert third.log == f"Error: Cannot listen on '127.0.0.1', port {port}: the port is in use.\n"
    assert await second.exit_code() == 1
    assert second.log == (
        f"Error: Cannot listen on 'localhost', port {first.port}: the port is in use.\n"
    )


@pytest.mark.parametrize(
    "name", ["mian:app", "shop.main:app", "release:ap", "release:NAME", "main", "./main.py:app"]
)
async def test_a_wrong_app_name_gets_one_line(launch, name):
    server = await launch(name)
    assert await server.exit_code() == 1
    (line,) = server.log.splitlines()
    assert line.startswith("Error: ")
    assert repr(name) in line


async def test_a_wrong_count_of_processes_is_refused(launch):
    server = await launch("--processes", 0)
    assert await server.exit_code() == 2
    assert "'0' is not 'auto' or a number" in server.log


@pytest.mark.parametrize(
    "ending",
    [
        "app.add_middleware(RuntimeMiddleware, runtime=runtime, health_path='healthz')",
        "app.add_middleware(CORSMiddleware, typo=1); app = RuntimeMiddleware(app, runtime=runtime)",
        "def app(environ, start_response): ...",
    ],
    ids=["added", "wrapped", "wsgi"],
)
async def test_an_app_that_could_answer_no_request_fails_its_boot(launch, tmp_path, ending):
    (tmp_path / "main.py").write_text(
        "from starlette.applications import Starlette\n"
        "from starlette.middleware.cors import CORSMiddleware\n"
        "from yatta import create_runtime\n"
        "from yatta.asgi import RuntimeMiddleware\n"
        f"app, runtime = Starlette(), create_runtime(io_workers=0)\n{ending}\n"
    )
    server = await launch()
    assert await server.exit_code() == 1
    assert "Traceback" in server.log


async def test_a_successor_that_hangs_in_its_boot_is_killed(serve, tmp_path):
    (tmp_path / "short_boot_timeout.py").write_text(
        "from yatta import _cli\nfrom yatta._server import supervisor\n"
        "supervisor.HUNG_BOOT_S = supervisor.HUNG_BOOT_FACTOR = 0.1\n"
        "_cli.main()\n"
    )
    server = await serve(command=("short_boot_timeout", "serve"))
    (tmp_path / "release.py").write_text("import time; time.sleep(600)")
    assert await server.restart() == "abandoned"
    assert (await server.request("/")).json()["release"] == "one"
