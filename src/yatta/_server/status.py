"""Gathers the members' reports into the status of the whole service."""

from __future__ import annotations

import asyncio
from collections.abc import Collection
from time import monotonic, time

from yatta._admin.ledger import Ledger
from yatta._admin.report import BOUNDS_MS, Data
from yatta._server.member_process import MemberProcess


class Status:
    """Builds what `/status` returns. The supervisor updates `state` and `ledger`."""

    def __init__(self, app: str, url: str, members: Collection[MemberProcess]) -> None:
        self.state = "starting"
        self.ledger = Ledger()
        self._names = {"app": app, "url": url}
        # This is a live view of the supervisor's members, so it is never out of date.
        self._members = members
        self._started_at = monotonic()

    async def gather(self) -> Data:
        """Ask every member for a new report, and combine them."""
        await asyncio.gather(*(member.reports.refresh() for member in self._members))
        members = [
            _describe_member(member) for member in sorted(self._members, key=lambda m: m.slot)
        ]
        return {
            **self._names,
            "state": self.state,
            "time": time(),
            "uptime_ms": (monotonic() - self._started_at) * 1000,
            "active": sum(each["active"] for each in members),
            "queued": sum(each["queued"] for each in members),
            "members": members,
            "bounds_ms": BOUNDS_MS,
            **self.ledger.totals(),
        }


def _describe_member(member: MemberProcess) -> Data:
    report = member.reports.latest
    # A member that is still booting is never shown as stale, because importing the app always
    # blocks its event loop.
    silent_s = member.reports.silent_s if member.serving else None
    return {
        "pid": member.pid,
        "slot": member.slot,
        "state": member.state,
        "uptime_ms": (asyncio.get_running_loop().time() - member.started_at) * 1000,
        "stale": silent_s is not None,
        "silent_ms": silent_s and silent_s * 1000,
        "stack": silent_s and report.get("stack"),
        "unready": report.get("unready"),
        "active": report.get("active", 0),
        "queued": report.get("queued", 0),
        "workers": report.get("workers", []),
    }
