"""The hosts of a SQLite queue: one locked file for each, in a folder beside the database.

The lock ends with its holder, so a death shows at once. The file holds the time, by the machine's
monotonic clock, at which the lease runs out, so a freeze shows too. Neither needs the database's
write lock, which an application's transaction may keep for as long as it likes.
"""

from __future__ import annotations

import fcntl
import os
import re
import struct
from contextlib import ExitStack, suppress
from time import monotonic

from yatta.db import DatabaseError

_EXPIRY = struct.Struct("<d")
_HOST_ID = re.compile("[0-9a-f]{16}")
_held: dict[str, int] = {}  # the descriptors of the files that this process has locked, by path


class LockFiles:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def register(self, host: str, lease_ms: float) -> None:
        path = self._path(host)
        try:
            os.makedirs(self._folder, exist_ok=True)
            # Another host may find the file before it is locked, and remove it as a dead host's.
            while path not in _held or not self._extend(path, lease_ms):
                self.unregister(host)
                _held[path] = os.open(path, os.O_RDWR | os.O_CREAT, 0o644)
                self._extend(path, lease_ms)
                fcntl.flock(_held[path], fcntl.LOCK_EX)
        except OSError as error:
            self.unregister(host)
            raise self._explain(error) from error

    def renew(self, host: str, lease_ms: float) -> bool:
        try:
            return self._extend(self._path(host), lease_ms)
        except OSError as error:
            raise self._explain(error) from error

    def unregister(self, host: str) -> None:
        if (descriptor := _held.pop(self._path(host), None)) is not None:
            self.remove(host)
            os.close(descriptor)

    def close(self) -> None:
        pass

    def live_hosts(self) -> tuple[set[str], set[str]]:
        try:
            hosts = set(filter(_HOST_ID.fullmatch, os.listdir(self._folder)))
        except FileNotFoundError:
            hosts = set()
        now = monotonic()
        leases = {host: until for host in hosts if (until := self._expiry(host)) is not None}
        live = {host for host, until in leases.items() if until > now}
        return live, leases.keys() - live

    def remove(self, host: str) -> None:
        if _HOST_ID.fullmatch(host):  # it may come from a corrupt row, and name any file
            with suppress(OSError):
                os.unlink(self._path(host))

    def _expiry(self, host: str) -> float | None:
        """When its lease runs out; or None if it has died, and then its file is removed."""
        with suppress(FileNotFoundError), ExitStack() as stack:
            descriptor = os.open(self._path(host), os.O_RDONLY | os.O_NONBLOCK)
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return float(_EXPIRY.unpack(os.pread(descriptor, _EXPIRY.size, 0))[0])
            self.remove(host)  # under the lock, so that a host that is just starting will notice
        return None

    def _extend(self, path: str, lease_ms: float) -> bool:
        """Say whether the file is still in the folder, where the other hosts look for it."""
        os.pwrite(_held[path], _EXPIRY.pack(monotonic() + lease_ms / 1000), 0)
        return os.fstat(_held[path]).st_nlink > 0

    def _path(self, host: str) -> str:
        return os.path.join(self._folder, host)

    def _explain(self, error: OSError) -> DatabaseError:
        return DatabaseError(
            f"Cannot keep this host's lease in {self._folder!r}: {error.strerror}."
        )


def _close_inherited() -> None:
    """A forked child shares its parent's locks, and would make a dead parent look alive."""
    while _held:
        os.close(_held.popitem()[1])


os.register_at_fork(after_in_child=_close_inherited)
