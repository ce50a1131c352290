"""A store in memory, for an application's tests."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable

from yatta.jobs._rows import Row
from yatta.jobs._stores.leases import Handlers
from yatta.jobs._stores.lock_files import LockFiles
from yatta.jobs._stores.sqlite import SqliteStore


class ScratchStore(SqliteStore):
    """Jobs in this process's memory, so that even a test that is killed leaves no file."""

    def __init__(self, clock: Callable[[], int] | None = None) -> None:
        self._hosts = _HostsInMemory()
        super().__init__(":memory:", clock)
        # The database thread ends when it is idle, and the next one carries on with this.
        self._memory = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        self._migrate(self._memory)

    def __del__(self) -> None:
        self._memory.close()

    def ended_since(self, time: int) -> list[Row]:
        return self._rows("ended_at >= :time ORDER BY ended_at, id", Row._fields, time=time)

    def open_leases(self) -> LockFiles:
        return self._hosts

    def _connection(self) -> sqlite3.Connection:
        return self._memory  # `close` does not know of it, and so does not lose the jobs


class _HostsInMemory(LockFiles):
    """The hosts of a scratch store. They are all in this process, so none can die unnoticed."""

    def __init__(self) -> None:
        self._live: dict[str, Handlers | None] = {}

    def register(self, host: str, lease_ms: float, handlers: Handlers) -> None:
        self._live[host] = handlers

    def renew(self, host: str, lease_ms: float, handlers: Handlers) -> bool:
        self._live[host] = handlers
        return True

    def unregister(self, host: str) -> None:
        self.remove(host)

    def hosts(self) -> tuple[dict[str, Handlers | None], set[str]]:
        return self._live.copy(), set()

    def remove(self, host: str) -> None:
        self._live.pop(host, None)
