import asyncio
import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE

import psutil
import pytest

from jobs.postgres import VARIABLE, Server, find_program
from jobs.tools import until

TESTS = Path(__file__).parents[2]


class Host:
    def __init__(self, process, log, expects_failures=False):
        self.expects_failures = expects_failures  # of jobs, which are logged with their tracebacks
        self.process, self._log = process, log

    async def order(self, line):
        self.process.stdin.write(f"{line}\n".encode())
        return await self.answer()

    async def answer(self):
        return (await self.process.stdout.readline()).decode().strip()

    def signal(self, number):
        with suppress(ProcessLookupError):
            if self.process.returncode is None:
                os.kill(self.process.pid, number)

    async def kill(self):
        self.signal(signal.SIGKILL)
        await self.process.communicate(b"")

    async def stop(self):
        await self.process.communicate(b"\n")
        assert self.process.returncode == 0, self.log()

    def descendants(self):
        return {each.pid: each for each in psutil.Process(self.process.pid).children(True)}

    def log(self):
        return self._log.read_text()

    async def logs(self, text):
        await until(lambda: text in self.log())


@pytest.fixture
async def spawn(tmp_path):
    """Starts a host in a process of its own. In the end, none may have logged a traceback."""
    hosts = []

    async def spawn(database, *, may_die=False, expects_failures=False, **options):
        log = tmp_path / f"host-{len(hosts)}.log"
        with log.open("w") as stderr:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "jobs.slow.host"),
                json.dumps({"database": database, **options}),
                stdin=PIPE,
                stdout=PIPE,
                stderr=stderr,
                cwd=TESTS,
            )
        hosts.append(host := Host(process, log, expects_failures))
        assert await host.answer() == "ready" or may_die, host.log()
        return host

    yield spawn
    for host in hosts:
        if host.process.returncode is None:
            await host.kill()
    for host in hosts:
        assert "Traceback" not in host.log() or host.expects_failures


@pytest.fixture
def server():
    """A PostgreSQL server that the test may break."""
    if VARIABLE not in os.environ or not find_program("initdb"):
        pytest.skip("this needs PostgreSQL's programs; run it through tests/jobs/postgres.py")
    with Server() as server:
        yield server
