"""The hosts of a PostgreSQL queue: one row for each, renewed by the database's clock."""

from __future__ import annotations

import os
import socket
from contextlib import suppress
from functools import cache

import psutil
import psycopg

from yatta._platform import proc
from yatta.jobs._stores.leases import Handlers, handlers_to_json
from yatta.jobs._stores.postgres_connection import (
    NOW,
    PostgresServer,
    WatchedConnection,
    translated,
)


class HostRows:
    """It has a connection of its own, so that no renewal waits behind other work."""

    def __init__(self, server: PostgresServer) -> None:
        self._server = server
        self._connection: WatchedConnection | None = None
        self._max_silence_s: float | None = None

    def register(self, host: str, lease_ms: float, handlers: Handlers) -> None:
        # Short enough to leave time for a renewal on a new connection.
        self._max_silence_s = max(lease_ms / 5000, 1)
        self._execute(
            "INSERT INTO yatta_job_hosts (id, machine, pid, handlers, expires_at) "
            f"VALUES (:host, :machine, :pid, :handlers, {NOW} + :lease)",
            host=host,
            machine=this_machine(),
            pid=os.getpid(),
            handlers=handlers_to_json(handlers),
            lease=int(lease_ms * 1000),
        )

    def renew(self, host: str, lease_ms: float, handlers: Handlers) -> bool:
        changes = f"expires_at = {NOW} + :lease, handlers = :handlers"
        sql = f"UPDATE yatta_job_hosts SET {changes} WHERE id = :host"
        lease = int(lease_ms * 1000)
        return self._execute(sql, host=host, lease=lease, handlers=handlers_to_json(handlers)) > 0

    def unregister(self, host: str) -> None:
        self._execute("DELETE FROM yatta_job_hosts WHERE id = :host", host=host)

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
        self._connection = None

    def _execute(self, sql: str, **parameters: object) -> int:
        try:
            self._connection = self._connection or self._server.connect()
            self._connection.max_silence_s = self._max_silence_s
            return self._connection.execute(translated(sql), parameters).rowcount
        except psycopg.Error as error:
            self.close()
            failure = self._server.explain(error)
        raise failure  # out here, so that it has no context that could show the password


@cache
def this_machine() -> str | None:
    """A name shared by exactly the processes to which a pid means the same. Only Linux has one."""
    with suppress(OSError):
        boot = proc("sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink(proc('self/ns/pid'))}"
    return None


def is_known_dead(machine: str | None, pid: int) -> bool:
    """A pid that has been reused only makes the host's jobs wait for its lease to run out."""
    if machine is None or machine != this_machine() or pid <= 0:
        return False
    with suppress(psutil.Error):  # /proc may hide another user's process
        return bool(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    return not psutil.pid_exists(pid)
