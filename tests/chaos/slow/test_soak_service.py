"""Calls, blocking callers, batches, jobs, limited jobs and workflows, under overload and kills.

With YATTA_SOAK=1 it takes an hour. Members are restarted and killed only in the first and last
quarters. In the middle the same two serve throughout, so that a leak would have time to show.
"""

import asyncio
import itertools
import json
import random
import sqlite3
import time
from collections import Counter
from contextlib import closing, suppress
from statistics import median

import httpx
import psutil
import pytest

from support.door import until
from support.server import SOAK, serving

SECONDS = 3600 if SOAK else 24
JOBS = "job", "limited", "flow"
CLIENTS = ["call", "blocking", "batch"] * 3 + list(JOBS)  # by the kind of work
PAUSE_S = 0.05
CROWD, CROWD_S = 300, 2  # of clients in a burst of overload

pytestmark = pytest.mark.timeout(SECONDS + 300)


class Clients:
    """They never retry. `outcomes` has each key's kind, and its status or "lost"."""

    def __init__(self, server):
        self.server, self.outcomes, self._keys = server, {}, itertools.count()
        self.lost_ports, self.ports_of_killed = set(), set()

    async def run(self, kind, until_at, query="", pause_s=PAUSE_S):
        while time.monotonic() < until_at:
            connection = await self.server.connect()
            while time.monotonic() < until_at and await self._ask(connection, kind, query):
                await asyncio.sleep(pause_s)
            await self.server.hang_up(connection)

    async def _ask(self, connection, kind, query):
        """Says whether the connection can be used again."""
        key = next(self._keys)
        try:
            async with asyncio.timeout(60):
                response = await connection.request(f"/{kind}/{key}{query}")
        except ConnectionError:
            self.outcomes[key] = kind, "lost"
            self.lost_ports.add(connection.local_port)
            return False
        assert response.status in (200, 503, 504), response.body
        assert response.status != 200 or response.json() == key, "nobody gets another's result"
        self.outcomes[key] = kind, response.status
        return response.headers.get("connection") != "close"


class Faults:
    def __init__(self, server, admin, clients):
        self.server, self.admin, self.clients = server, admin, clients
        self.random, self.counts = random.Random(0), Counter()

    async def run(self, seconds, faults):
        until_at = time.monotonic() + seconds
        for fault in itertools.cycle(faults):
            await fault()
            self.counts[fault.__name__] += 1
            await asyncio.sleep(self.random.uniform(1, 5) if SOAK else 0.2)
            if time.monotonic() > until_at and fault == faults[-1]:
                return

    async def members(self):
        return (await self.admin.get("/status")).json()["members"]

    async def overload(self):
        until_at = time.monotonic() + CROWD_S
        await asyncio.gather(
            *(self.clients.run("call", until_at, "?seconds=0.03", 0.2) for _ in range(CROWD))
        )

    async def kill_worker(self):
        pids = [each["pid"] for member in await self.members() for each in member["workers"]]
        ours = set(pids) & set(self.server.descendants())
        with suppress(psutil.NoSuchProcess, IndexError):
            psutil.Process(self.random.choice(sorted(ours))).kill()

    async def kill_member(self):
        served = len(self.server.members)
        victim = psutil.Process(self.server.members[-1])
        victim.suspend()  # so that its connections can be listed
        await until(lambda: victim.status() == psutil.STATUS_STOPPED)
        connections = victim.net_connections("tcp")
        self.clients.ports_of_killed |= {each.raddr.port for each in connections if each.raddr}
        victim.kill()
        await self.server.logged("is serving", served + 1)

    async def restart(self):
        assert await self.server.restart() == "complete"


async def sample(pids, samples):
    while True:
        for pid in pids:
            process = psutil.Process(pid)
            samples.setdefault(pid, []).append((process.memory_info().rss / 1e6, process.num_fds()))
        await asyncio.sleep(SECONDS / 1000)


def growth(samples):
    """The median MB and descriptors in the second fifth of the samples, and in the last."""
    fifth = len(samples) // 5
    early, late = samples[fifth : 2 * fifth], samples[-fifth:]
    return [(median(a), median(b)) for a, b in zip(zip(*early), zip(*late), strict=True)]  # noqa: B905


async def test_soak_everything_together(tmp_path):
    arguments = "chaos.service:app", "--processes", 2, "--admin-port", 0
    of_supervisor, of_members = {}, {}
    async with serving(tmp_path, *arguments) as server:
        url = await server.logged(r"status page is at (\S+)")
        async with httpx.AsyncClient(
            base_url=url, headers={"connection": "close"}, trust_env=False, timeout=60
        ) as admin:
            clients = Clients(server)
            faults = Faults(server, admin, clients)
            gentle = [faults.kill_worker, faults.overload, faults.kill_worker]
            every = [*gentle, faults.kill_member, faults.restart]
            async with asyncio.TaskGroup() as group:
                for kind in CLIENTS:
                    group.create_task(clients.run(kind, time.monotonic() + SECONDS))
                watching = group.create_task(sample([server.pid], of_supervisor))
                await faults.run(SECONDS / 4, every)
                steady = group.create_task(sample(server.members[-2:], of_members))
                await faults.run(SECONDS / 2, gentle)
                steady.cancel()
                await faults.run(SECONDS / 4, every)
                watching.cancel()
            with closing(sqlite3.connect(tmp_path / "jobs.db")) as db:
                count = "SELECT state, count(*) FROM yatta_jobs GROUP BY state"
                await until(lambda: not {"waiting", "running"} & dict(db.execute(count)).keys())
                states = dict(db.execute(count))
                flows = db.execute(
                    "SELECT arguments, result FROM yatta_jobs WHERE handler = 'flow'"
                )
                flows = [(json.loads(args)[0][0], json.loads(result)) for args, result in flows]
            while (await admin.get("/status")).json()["active"]:
                await asyncio.sleep(0.1)
        assert await server.stop() == 0

    ledger = {"began": Counter(), "finished": Counter(), "overlapped": Counter()}
    for event, key in map(str.split, (tmp_path / "ledger.txt").read_text().splitlines()):
        ledger[event][int(key)] += 1
    figures = {pid: growth(each) for pid, each in (of_supervisor | of_members).items()}
    print(f"\n{SECONDS} s: {dict(faults.counts)}")
    print(*sorted(Counter(clients.outcomes.values()).items(), key=str), sep="\n")
    print(f"Jobs: {states}, of which {sum(n > 1 for n in ledger['finished'].values())} ran again.")
    print(f"MB and descriptors, early and late, the supervisor first: {list(figures.values())}")

    assert max(ledger["began"].values()) == 1, "no call begins twice"
    assert not ledger["overlapped"]
    for key, (kind, status) in clients.outcomes.items():
        assert status != 200 or ledger["finished" if kind in JOBS else "began"][key]
    assert states == {"done": len(ledger["finished"]) + 4 * len(flows)}  # itself, and 3 more steps
    assert flows
    assert all(key == result for key, result in flows)
    assert clients.lost_ports <= clients.ports_of_killed
    assert "Traceback" not in server.log
    if SOAK:  # a short run is over before anything has warmed up
        for (early_mb, late_mb), (early_fds, late_fds) in figures.values():
            assert late_mb < 1.15 * early_mb
            assert late_fds <= early_fds + 8  # clients move between members
