"""Gathers the members' reports into the status of the whole service."""

from __future__ import annotations

import asyncio
from collections.abc import Collection
from time import monotonic, time

from yatta._admin.ledger import Ledger
from yatta._admin.report import BOUNDS_MS, Data
from yatta._server.child import Child


class Status:
    def __init__(self, app: str, url: str, children: Collection[Child]) -> None:
        self.state = "starting"
        self.ledger = Ledger()
        self._names = {"app": app, "url": url}
        self._children = children  # a live view
        self._started_at = monotonic()

    async def gather(self) -> Data:
        await asyncio.gather(*(child.feed.refresh() for child in self._children))
        members = [_member(child) for child in sorted(self._children, key=lambda c: c.slot)]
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


def _member(child: Child) -> Data:
    report = child.feed.latest
    silent_s = child.feed.silent_s if child.serving else None  # an import blocks every loop
    return {
        "pid": child.pid,
        "slot": child.slot,
        "state": child.state,
        "uptime_ms": (asyncio.get_running_loop().time() - child.started_at) * 1000,
        "stale": silent_s is not None,
        "silent_ms": silent_s and silent_s * 1000,
        "stack": silent_s and report.get("stack"),
        "unready": report.get("unready"),
        "active": report.get("active", 0),
        "queued": report.get("queued", 0),
        "workers": report.get("workers", []),
    }
