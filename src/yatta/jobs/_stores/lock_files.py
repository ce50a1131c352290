"""The hosts of a SQLite queue: one locked file for each, in a folder beside the database.

The lock ends with its holder, so a death shows at once. The file holds the time, by the machine's
monotonic clock, at which the lease runs out, so a freeze shows too. Then come the host's
handlers. None of this needs the database's write lock, which an application may keep for long.
"""

from __future__ import annotations

import fcntl
import os
import re
import struct
from contextlib import ExitStack, suppress
from time import monotonic

from yatta.db import DatabaseError
from yatta.jobs._stores.leases import Handlers, handlers_from_json, handlers_to_json

_EXPIRY = struct.Struct("<d")
_HOST_ID = re.compile("[0-9a-f]{16}")
_held: dict[str, int] = {}  # the descriptors of the files that this process has locked, by path


class LockFiles:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def register(self, host: str, lease_ms: float, handlers: Handlers) -> None:
        path = self._path(host)
        try:
            os.makedirs(self._folder, exist_ok=True)
            # Another host may find the file before it is locked, and remove it as a dead host's.
            while path not in _held or not self._extend(path, lease_ms, handlers):
                self.unregister(host)
                _held[path] = os.open(path, os.O_RDWR | os.O_CREAT, 0o644)
                self._extend(path, lease_ms, handlers)
                fcntl.flock(_held[path], fcntl.LOCK_EX)
        except OSError as error:
            self.unregister(host)
            raise self._explain(error) from error

    def renew(self, host: str, lease_ms: float, handlers: Handlers) -> bool:
        try:
            return self._extend(self._path(host), lease_ms, handlers)
        except OSError as error:
            raise self._explain(error) from error

    def unregister(self, host: str) -> None:
        if (descriptor := _held.pop(self._path(host), None)) is not None:
            self.remove(host)
            os.close(descriptor)

    def close(self) -> None:
        pass

    def hosts(self) -> tuple[dict[str, Handlers | None], set[str]]:
        try:
            hosts = filter(_HOST_ID.fullmatch, os.listdir(self._folder))
        except FileNotFoundError:
            return {}, set()
        now = monotonic()
        leases = {host: data for host in hosts if (data := self._read(host))}
        live = {
            host: handlers_from_json(data[_EXPIRY.size :].decode(errors="replace"))
            for host, data in leases.items()
            if _EXPIRY.unpack_from(data)[0] > now
        }
        return live, leases.keys() - live.keys()

    def describe_hosts(self) -> list[str]:
        """Each host whose process has not ended, in words by which an operator can find it."""
        import psutil  # imported late, because workers import this package

        live, lapsed = self.hosts()
        paths = {self._path(host): host for host in sorted({*live, *lapsed})}
        # A file does not say whose it is. Another user's or container's process cannot be seen.
        pids = {
            file.path: process.pid
            for process in (psutil.process_iter(["open_files"]) if paths else ())
            for file in process.info["open_files"] or ()
        }
        return [
            f"{host} (pid {pids[path]})" if path in pids else f"{host} (which has locked {path!r})"
            for path, host in paths.items()
        ]

    def remove(self, host: str) -> None:
        if _HOST_ID.fullmatch(host):  # it may come from a corrupt row, and name any file
            with suppress(OSError):
                os.unlink(self._path(host))

    def _read(self, host: str) -> bytes | None:
        """What its file holds; or None if it has died, and then its file is removed."""
        with suppress(FileNotFoundError), ExitStack() as stack:
            descriptor = os.open(self._path(host), os.O_RDONLY | os.O_NONBLOCK)
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return os.pread(descriptor, os.fstat(descriptor).st_size, 0)
            self.remove(host)  # under the lock, so that a host that is just starting will notice
        return None

    def _extend(self, path: str, lease_ms: float, handlers: Handlers) -> bool:
        """Say whether the file is still in the folder, where the other hosts look for it."""
        data = _EXPIRY.pack(monotonic() + lease_ms / 1000) + handlers_to_json(handlers).encode()
        os.pwrite(_held[path], data, 0)
        os.ftruncate(_held[path], len(data))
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
