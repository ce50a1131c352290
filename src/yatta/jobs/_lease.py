"""Keeps a host's lease, on threads of its own, so that a blocked loop costs it nothing.

One lease covers all of a host's claims. It is renewed every quarter of `lease_ms`. From the first
renewal that fails it is *at risk*. If that goes on for too long it has *lapsed*, for good: its work
is cancelled, then killed, before any other host can take it over. The host then goes on under a new
lease, with a new id.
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
from yatta.jobs._stores.leases import Handlers, Leases

_log = logging.getLogger("yatta")

# As parts of `lease_ms`, from when the last renewal that succeeded was sent.
_RENEW_AT, _UNANSWERED_AT, _CANCEL_AT, _KILL_AT = 0.25, 0.45, 0.7, 0.85
_MAX_RETRY_S = 0.25


@dataclass(eq=False, slots=True)
class Lease:
    host: str
    length_s: float
    renewed_at: float
    has_failed: bool = False  # whether the last renewal did
    has_lapsed: bool = False

    def time_at(self, part: float) -> float:
        return self.renewed_at + part * self.length_s

    def is_valid(self, now: float) -> bool:
        # The time matters too, because after a freeze this may run before the watchdog does.
        return not self.has_lapsed and now < self.time_at(_CANCEL_AT)

    def is_at_risk(self, now: float) -> bool:
        return self.has_failed or self.has_lapsed or now >= self.time_at(_UNANSWERED_AT)


class LeaseKeeper:
    def __init__(
        self,
        leases: Leases,
        lease_ms: float,
        handlers: Handlers,
        on_change: Callable[[], None],
        kill_work: Callable[[Lease], None],
    ) -> None:
        """This takes the first lease, or raises. The callbacks are called on its threads."""
        self._leases = leases
        self._lease_ms = lease_ms
        self._handlers = handlers
        self._on_change, self._kill_work = on_change, kill_work
        self._stopping, self._ended, self._lost, self._renew_now = Flag(), Flag(), Flag(), Flag()
        try:
            self.lease = self._take()
        except BaseException:
            leases.close()
            raise
        start_thread("yatta-jobs-lease", self._keep)

    def publish(self, handlers: Handlers) -> None:
        """Tell the other processes what this host can run."""
        if handlers != self._handlers:
            self._handlers = handlers
            self._renew_now.set()

    def stop(self, timeout_s: float) -> None:
        """Give the lease up. Whatever the host still holds is then lost."""
        for flag in self._stopping, self._lost, self._renew_now:
            flag.set()
        self._ended.wait(timeout_s)

    def _take(self) -> Lease:
        lease = Lease(secrets.token_hex(8), self._lease_ms / 1000, monotonic())
        self._leases.register(lease.host, self._lease_ms, self._handlers)
        # A renewal can hang, so another thread watches the time.
        start_thread("yatta-jobs-watchdog", lambda: self._watch(lease))
        return lease

    def _keep(self) -> None:
        while True:
            retry_s = min(self.lease.length_s / 20, _MAX_RETRY_S)
            due_s = 0 if self.lease.has_failed else self.lease.time_at(_RENEW_AT) - monotonic()
            self._renew_now.wait(max(due_s, retry_s))
            self._renew_now.clear()
            if self._stopping.is_set():
                break
            with suppress(DatabaseError):  # the watchdog reports it, if it lasts
                self._renew_or_replace(self.lease)
        with suppress(DatabaseError):
            self._leases.unregister(self.lease.host)
        self._leases.close()
        self._ended.set()

    def _renew_or_replace(self, lease: Lease) -> None:
        sent_at = monotonic()
        if lease.is_valid(sent_at):
            self._renew(lease, sent_at)
        elif sent_at > lease.time_at(1):  # by now its work has been killed
            self.lease = self._take()
            self._on_change()
            self._leases.unregister(lease.host)

    def _renew(self, lease: Lease, sent_at: float) -> None:
        try:
            is_known = self._leases.renew(lease.host, self._lease_ms, self._handlers)
        except DatabaseError:
            lease.has_failed = True
            self._on_change()
            return
        if not is_known:
            lease.renewed_at = sent_at - lease.length_s  # others may have its jobs already
            self._lost.set()
        elif lease.is_valid(monotonic()):
            was_at_risk = lease.is_at_risk(monotonic())
            lease.renewed_at, lease.has_failed = sent_at, False
            if was_at_risk:
                self._on_change()

    def _watch(self, lease: Lease) -> None:
        while lease.is_valid(monotonic()) and not self._stopping.is_set():
            self._lost.wait(lease.time_at(_CANCEL_AT) - monotonic())
            self._lost.clear()
        kill_at, lease.has_lapsed = lease.time_at(_KILL_AT), True
        if not self._stopping.is_set():
            self._on_change()
            self._stopping.wait(kill_at - monotonic())
            self._kill_work(lease)
            _log.warning("This host could not renew its lease in time, and has stopped its jobs.")
