"""Keeps a host's lease, on threads of its own, so that a blocked loop costs it nothing.

One lease covers all of a host's claims. It is renewed every quarter of `lease_ms`. If that fails
for too long it has *lapsed*, for good: its work is cancelled, then killed, before any other host
can take it over. The host then goes on under a new lease, with a new id.
"""

from __future__ import annotations

import logging
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

from yatta._threads import Flag, start_thread
from yatta.db import DatabaseError
from yatta.jobs._stores.base import HostRegistry

_log = logging.getLogger("yatta")

# As parts of `lease_ms`, from when the last renewal that succeeded was sent.
_RENEW_AT, _CANCEL_AT, _KILL_AT = 0.25, 0.7, 0.85
_MAX_RETRY_S = 0.25


@dataclass(eq=False, slots=True)
class Lease:
    host: str
    length_s: float
    renewed_at: float
    has_lapsed: bool = False

    def time_at(self, part: float) -> float:
        return self.renewed_at + part * self.length_s

    def is_valid(self) -> bool:
        # The clock is read too, because after a freeze this may run before the watchdog does.
        return not self.has_lapsed and monotonic() < self.time_at(_CANCEL_AT)


class LeaseKeeper:
    def __init__(
        self,
        registry: HostRegistry,
        lease_ms: float,
        on_new: Callable[[], None],
        cancel_work: Callable[[Lease], None],
        kill_work: Callable[[Lease], None],
    ) -> None:
        """This takes the first lease, or raises. The callbacks are called on its threads."""
        self._registry = registry
        self._lease_ms = lease_ms
        self._on_new, self._cancel_work, self._kill_work = on_new, cancel_work, kill_work
        self._stopping, self._ended, self._changed = Flag(), Flag(), Flag()
        try:
            self.lease = self._take()
        except BaseException:
            registry.close()
            raise
        start_thread("yatta-jobs-lease", self._keep)

    def stop(self, timeout_s: float) -> None:
        """Give the lease up. Whatever the host still holds is then lost."""
        self._stopping.set()
        self._changed.set()
        self._ended.wait(timeout_s)

    def _take(self) -> Lease:
        lease = Lease(secrets.token_hex(8), self._lease_ms / 1000, monotonic())
        self._registry.register(lease.host, self._lease_ms)
        # A renewal can hang, so another thread watches the time.
        start_thread("yatta-jobs-watchdog", lambda: self._watch(lease))
        return lease

    def _keep(self) -> None:
        while not self._stopping.wait(self._wait_s()):
            with suppress(DatabaseError):  # the watchdog reports it, if it lasts
                self._renew_or_replace(self.lease)
        with suppress(DatabaseError):
            self._registry.unregister(self.lease.host)
        self._registry.close()
        self._ended.set()

    def _wait_s(self) -> float:
        retry_s = min(self.lease.length_s / 20, _MAX_RETRY_S)
        return max(self.lease.time_at(_RENEW_AT) - monotonic(), retry_s)

    def _renew_or_replace(self, lease: Lease) -> None:
        sent_at = monotonic()
        if lease.is_valid():
            if not self._registry.renew(lease.host, self._lease_ms):
                lease.renewed_at = sent_at - lease.length_s  # others may have its jobs already
                self._changed.set()
            elif lease.is_valid():
                lease.renewed_at = sent_at
        elif sent_at > lease.time_at(1):  # by now its work has been killed
            self.lease = self._take()
            self._on_new()
            self._registry.unregister(lease.host)

    def _watch(self, lease: Lease) -> None:
        while lease.is_valid() and not self._stopping.is_set():
            self._changed.wait(lease.time_at(_CANCEL_AT) - monotonic())
            self._changed.clear()
        kill_at, lease.has_lapsed = lease.time_at(_KILL_AT), True
        if not self._stopping.is_set():
            self._cancel_work(lease)
            self._stopping.wait(kill_at - monotonic())
            self._kill_work(lease)
            _log.warning("This host could not renew its lease in time, and has stopped its jobs.")
