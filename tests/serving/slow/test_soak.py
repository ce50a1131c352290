"""Restarts, kills and boots under load. YATTA_SOAK=1 gives the full sizes."""

import asyncio
import itertools
import os
import signal
import sqlite3
from contextlib import asynccontextmanager, closing

import psutil
import pytest

from support.door import is_running, until
from support.server import SOAK, serving

pytestmark = pytest.mark.timeout(900)

RESTARTS, KILLS, CLIENTS, BOOTS = (20, 10, 16, 50) if SOAK else (2, 1, 4, 1)
MAX_REQUESTS = 2_000_000


class Load:
    """Clients that write without pause, half of them with keep-alive. None ever retries."""

    def __init__(self, server):
        self.server = server
        self.acknowledged = {}  # key: the member that answered
        self.failures = []  # key, local port, whether the connection had been used, and why
        self.stopping = False  # a refused connection is expected, and ends its client
        self.over = False
        self._keys = map(str, itertools.count())

    async def client(self, keep_alive):
        headers = "" if keep_alive else "connection: close\r\n"
        while not self.over and len(self.acknowledged) + len(self.failures) < MAX_REQUESTS:
            try:
                connection = await self.server.connect()
            except ConnectionError:
                if self.stopping:
                    return
                raise
            for used in itertools.count():
                key = next(self._keys)
                try:
                    response = await connection.request(f"/write/{key}", b"", headers)
                except ConnectionError as error:
                    self.failures.append((key, connection.local_port, bool(used), error))
                    break
                assert response.status == 201, response.body
                self.acknowledged[key] = response.json()
                if self.over or response.headers.get("connection") == "close":
                    break
            await self.server.hang_up(connection)

    async def reaches(self, member):
        await until(lambda: member in self.acknowledged.values())

    def check_the_database(self, folder):
        with closing(sqlite3.connect(folder / "app.db")) as db:
            assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
            stored = {key for (key,) in db.execute("SELECT id FROM writes")}
        assert self.acknowledged.keys() <= stored


@asynccontextmanager
async def loaded(server):
    load = Load(server)
    async with asyncio.TaskGroup() as group:
        for number in range(CLIENTS):
            group.create_task(load.client(keep_alive=number % 2))
        yield load
        load.over = True


async def test_soak_restarts_and_a_stop_lose_no_request_and_no_write(serve, tmp_path):
    server = await serve("--processes", 2)
    async with loaded(server) as load:
        for _ in range(RESTARTS):
            assert await server.restart() == "complete"
            await load.reaches(server.members[-1])
        await until(lambda: not any(map(is_running, server.members[:-2])))
        assert load.failures == []
        load.stopping = True
        server.signal()
        assert await server.exit_code() == 0

    # The kernel resets a connection that it completes just as the port closes. Nobody read those.
    begun = set((tmp_path / "begun.txt").read_text().split())
    assert begun == load.acknowledged.keys()
    assert not any(used for _, _, used, _ in load.failures)
    assert len(server.members) == 2 * (RESTARTS + 1)
    load.check_the_database(tmp_path)
    print(
        f"\n{RESTARTS} restarts and a SIGTERM, {CLIENTS} clients: {len(begun)} requests begun, all "
        f"answered and stored; {len(load.failures)} reset unread as the port closed."
    )


async def test_soak_a_killed_member_fails_only_what_it_had_accepted(serve, tmp_path):
    server = await serve("--processes", 2)
    accepted = set()
    async with loaded(server) as load:
        for kill in range(KILLS):
            victim = psutil.Process(server.members[kill])
            await load.reaches(victim.pid)
            # Frozen first, so that its connections can be listed, and others queue behind it.
            victim.suspend()
            await until(lambda: victim.status() == psutil.STATUS_STOPPED)  # noqa: B023
            accepted |= {each.raddr.port for each in victim.net_connections("tcp") if each.raddr}
            latecomers = [await server.connect() for _ in range(16)]
            for each in latecomers:
                each.send("/")
            os.kill(victim.pid, signal.SIGKILL)
            for each in latecomers:
                assert (await each.response()).status == 200
                await server.hang_up(each)
            await load.reaches(int(await server.logged(r"Member (\d+) is serving", kill + 3)))

    assert await server.stop() == 0
    assert {port for _, port, _, _ in load.failures} <= accepted
    load.check_the_database(tmp_path)
    print(
        f"\n{KILLS} SIGKILLs, {CLIENTS} clients: {len(load.acknowledged)} writes answered and "
        f"stored; {len(load.failures)} failed, all on connections that the victim had accepted."
    )


async def test_soak_sixteen_workers_of_a_server_boot_on_a_fresh_database(tmp_path, door):
    for boot in range(BOOTS):
        folder = tmp_path / str(boot)
        folder.mkdir()
        (folder / "release.py").write_text("NAME = 'one'\n")
        releasing = asyncio.create_task(release_together(door, 16))
        async with serving(folder, "serving.app:app", WORKERS="16", HOLD_SETUP=door.path) as server:
            await releasing
            assert (await server.request("/write/1", b"")).status == 201
        assert "WARNING" not in server.log
        with closing(sqlite3.connect(folder / "app.db")) as db:
            assert db.execute("SELECT * FROM boots, writes").fetchall() == [(1, "1")]
    print(f"\n{BOOTS} boots of a server with 16 workers on a fresh database: none failed.")


async def release_together(door, count):
    for visitor in [await door.arrival() for _ in range(count)]:
        visitor.release()
