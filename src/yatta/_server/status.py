"""Gathers the members' reports: for each request to the admin port, and every second besides."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Collection, Mapping
from copy import deepcopy
from time import monotonic, process_time, time

from yatta._admin.history import STEP_S
from yatta._admin.monitor import Monitor
from yatta._admin.report import Data
from yatta._server.member_process import MemberProcess

_log = logging.getLogger("yatta.serve")

SAMPLE_S = 1.0
# With thousands of busy handlers a sample is costly, so the gap grows to this many times its cost.
_GAP_FACTOR = 20
_REPORTED = ("unready", "active", "queued", "workers", "pools", "jobs")


class Status:
    """Builds what `/status` returns. The supervisor updates `state` and `ledger`."""

    def __init__(self, app: str, url: str, members: Collection[MemberProcess]) -> None:
        self.state = "starting"
        self._monitor = Monitor(app, url, time)
        self.ledger = self._monitor.ledger
        # This is a live view of the supervisor's members, so it is never out of date.
        self._members = members
        self._started_at = monotonic()

    def note_restart(self, state: str) -> None:
        self._monitor.note_restart(state, time())

    async def gather(self, *, stacks: bool = False) -> Data:
        """Ask every member for a new report, and combine them."""
        found = await self._live_stacks() if stacks else None
        await asyncio.gather(*(member.reports.refresh() for member in self._members))
        members = [
            _describe_member(member, None if found is None else found.get(member.pid, {}))
            for member in sorted(self._members, key=lambda member: member.slot)
        ]
        return self._monitor.sample(self.state, members, time(), monotonic() - self._started_at)

    async def keep_sampling(self) -> None:
        """Fill the history, whether or not anyone is looking."""
        cpu_s = 0.0
        while True:
            await asyncio.sleep(max(SAMPLE_S, min(_GAP_FACTOR * cpu_s, STEP_S)))
            began = process_time()
            try:
                await self.gather()
            except Exception:
                _log.exception("The service's status could not be sampled.")
            cpu_s = process_time() - began

    async def _live_stacks(self) -> dict[int, Mapping[str, str]]:
        requests = {member.pid: member.reports.live_stacks() for member in self._members}
        return dict(zip(requests, await asyncio.gather(*requests.values()), strict=True))


def _describe_member(member: MemberProcess, stacks: Mapping[str, str] | None) -> Data:
    report = member.reports.latest
    if stacks is not None:
        report = deepcopy(report)  # or a later status could show stacks that it did not ask for
        for worker in report["workers"]:
            for task in worker["tasks"]:
                task["stack"] = stacks.get(task["id"])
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
        "stack": silent_s and report["stack"],
        **{name: report[name] for name in _REPORTED},
    }
