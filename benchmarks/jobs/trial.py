"""One sample's database, log and processes, all of which are gone afterwards."""

import os
import secrets
import sqlite3
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self
from urllib.parse import urlsplit

import psutil
import psycopg

SERVER_VARIABLE = "YATTA_TEST_POSTGRES"
ROOT = Path(__file__).parents[2]
_GIVE_UP_S = 300
_UNSETTLED = """SELECT 1 FROM yatta_job_hints UNION ALL SELECT 1 FROM yatta_jobs
WHERE state = 'running' OR (handler = 'sleeper' AND waits_for IS NULL) LIMIT 1"""


class Trial:
    def __init__(self, queue: str, store: str) -> None:
        self.queue, self.store = queue, store
        self._stack = ExitStack()
        self._hosts: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> Self:
        (ROOT / "build").mkdir(exist_ok=True)  # /tmp may be in memory, where a sync is free
        folder = Path(self._stack.enter_context(TemporaryDirectory(dir=ROOT / "build")))
        self._log = folder / "log"
        self._log.touch()
        self._database = str(folder / "jobs.db")
        if self.store == "PostgreSQL":
            server, name = os.environ[SERVER_VARIABLE], f"bench_{secrets.token_hex(4)}"
            _execute(server, f"CREATE DATABASE {name}")
            self._stack.callback(_execute, server, f"DROP DATABASE {name} WITH (FORCE)")
            self._database = urlsplit(server)._replace(path=name).geturl()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_hosts()
        self._stack.close()

    def run(self, action: str, count: int, **settings: object) -> None:
        if self._spawn(action, count, settings).wait():
            raise RuntimeError(f"{self.queue} could not {action}")

    def start_host(self, **settings: object) -> None:
        self._hosts.append(self._spawn("work", 0, settings))

    def execute(self, statement: str) -> bool:
        """Says whether it found a row."""
        if self.store == "PostgreSQL":
            return _execute(self._database, statement)
        with closing(sqlite3.connect(self._database, isolation_level=None)) as database:
            return bool(database.execute(statement).fetchall())

    def settle(self) -> None:
        """Run a host until it has taken note of every job, and has begun all that it may."""
        self.start_host()
        while self.execute(_UNSETTLED):
            time.sleep(0.5)
        self._stop_hosts()

    def times(self, event: str, at_least: int = 0) -> dict[float, float]:
        """When the event was logged for each number, once it has been for this many."""
        give_up_at = time.monotonic() + _GIVE_UP_S
        while True:
            lines = map(str.split, self._log.read_text().splitlines())
            found = {float(number): float(at) for name, number, at in lines if name == event}
            if len(found) >= at_least:
                return found
            if time.monotonic() > give_up_at or any(each.poll() for each in self._hosts):
                raise RuntimeError(f"{self.queue} logged {event} {len(found)} times of {at_least}")
            time.sleep(0.1)

    def host_processes(self) -> list[psutil.Process]:
        hosts = [psutil.Process(each.pid) for each in self._hosts if each.poll() is None]
        return [each for host in hosts for each in (host, *host.children(recursive=True))]

    def server_processes(self) -> list[psutil.Process]:
        """Those of PostgreSQL that serve this sample's connections."""
        if self.store != "PostgreSQL":
            return []
        with psycopg.connect(self._database) as connection:
            rows = connection.execute(
                "SELECT pid FROM pg_stat_activity WHERE datname = current_database() "
                "AND backend_type = 'client backend' AND pid <> pg_backend_pid()"
            )
            return [psutil.Process(pid) for (pid,) in rows]

    def _stop_hosts(self) -> None:
        for process in self.host_processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        while self._hosts:
            self._hosts.pop().wait()

    def _spawn(
        self, action: str, count: int, settings: dict[str, object]
    ) -> subprocess.Popen[bytes]:
        settings = {"database": self._database, "log": self._log, **settings}
        variables = {f"BENCHMARK_{name.upper()}": str(value) for name, value in settings.items()}
        command = [sys.executable, "-m", "benchmarks.jobs.host", self.queue.lower(), action]
        return subprocess.Popen([*command, str(count)], cwd=ROOT, env=os.environ | variables)


def _execute(url: str, statement: str) -> bool:
    with psycopg.connect(url, autocommit=True) as connection:
        return connection.execute(statement.encode()).rowcount > 0
