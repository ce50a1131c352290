"""Makes the status of a service from samples of its members. It is told the time of each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict

from yatta._admin import events, verdict
from yatta._admin.counts import Counts
from yatta._admin.history import LastHour
from yatta._admin.jobs import Queues
from yatta._admin.ledger import Ledger
from yatta._admin.onsets import Onsets
from yatta._admin.report import Data, combine_pools, name_of
from yatta._admin.timeline import Scope, TimelineEvent
from yatta._admin.verdict import Finding
from yatta.runtime._control import BOUNDS_MS

# These findings leave no other trace when they clear, so they go in the timeline too.
_CONDITIONS = {
    *("down", "not_answering", "not_ready", "outage", "stalled", "behind", "slow_task"),
    *("at_limit", "database_away", "jobs_behind", "jobs_paused"),
}


class Monitor:
    """Reports go to `ledger` as they arrive, and `sample` does the rest."""

    def __init__(self, app: str, url: str, clock: Callable[[], float]) -> None:
        now = clock()
        self.ledger = Ledger(clock)
        self._names = {"app": app, "url": url}
        self._timeline = self.ledger.timeline
        self._history, self._onsets = LastHour(), Onsets()
        self._queues = Queues(self._timeline, now)
        self._findings: list[Finding] = []
        self._restart: Data | None = None
        self._restarts = 0
        self._timeline.note(
            now, TimelineEvent("start", "service", events.SERVICE, f"{app} began.", "info")
        )

    def note_restart(self, state: str, now: float) -> None:
        """A rolling restart has "begun", or is "complete" or "abandoned"."""
        self._restarts += state == "begun"
        self._restart = {"state": state, "time": now}
        self._timeline.note(now, events.of_restart(state, self._restarts))

    def sample(self, state: str, members: Sequence[Data], now: float, uptime_s: float) -> Data:
        """Bring the history and the verdict up to date, and return what `/status` shows."""
        totals = self.ledger.totals()
        queued = sum(member["queued"] for member in members)
        running = sum(worker["running"] for member in members for worker in member["workers"])
        queues = self._queues.combine(members)
        jobs_due = sum(each["due"] for each in queues) if queues else None
        changes = self._history.record(
            uptime_s, totals["handlers"], queued=queued, running=running, jobs_due=jobs_due
        )
        self._note_failures(totals["handlers"], changes, now)
        status = {
            **self._names,
            "state": state,
            "time": now,
            "uptime_ms": uptime_s * 1000,
            "restart": self._restart,
            "active": sum(member["active"] for member in members),
            "queued": queued,
            "members": [{k: v for k, v in each.items() if k != "jobs"} for each in members],
            "pools": combine_pools(members, self.ledger.restarts),
            "jobs": queues,
            "bounds_ms": BOUNDS_MS[:-1],  # JSON has no infinity: `count` stands for it
            **totals,
            "handlers": [
                self._history.entry(name) | {"onsets": self._onsets.of(name)}
                for name in map(name_of, totals["handlers"])
            ],
            "memory_kills": self.ledger.memory_kills,
            "history": self._history.points(now - uptime_s),
            "timeline": self._timeline.entries(),
        }
        self._findings = verdict.judge(status, self._findings)
        self._note_conditions(now)
        return status | self._verdicts(status) | {"timeline": self._timeline.entries()}

    def _note_failures(
        self, handlers: Iterable[Data], changes: dict[str, Counts], now: float
    ) -> None:
        for handler in handlers:
            name, timeout = name_of(handler), handler["last_timeout"]
            if name in changes:
                self._onsets.note(name, changes[name], now)
                for event, times in events.of_calls(name, changes[name]):
                    self._timeline.note(now, event, times)
            if timeout:  # its stack can come in a later report than its count
                self._timeline.add_stack(timeout["time"], events.of_timeout(name), timeout["stack"])

    def _note_conditions(self, now: float) -> None:
        for each in self._findings:
            if each.code in _CONDITIONS:
                about = each.code, each.scope, each.subject
                event = TimelineEvent(*about, each.text, each.level, each.stack, each.variant)
                self._timeline.note_condition(each.since, now, event)

    def _verdicts(self, status: Data) -> Data:
        """The service's verdict, and the lists of its parts with a `level` for each."""
        about = defaultdict[tuple[Scope, str], list[Finding]](list)
        for finding in self._findings:
            about[finding.scope, finding.subject].append(finding)

        def levelled(scope: Scope, parts: Iterable[Data]) -> list[Data]:
            return [p | {"level": verdict.level_of(about[scope, p["name"]])} for p in parts]

        return {
            "verdict": {
                "level": verdict.level_of(self._findings),
                "summary": verdict.summary_of(self._findings),
                "findings": [asdict(each) for each in self._findings],
            },
            "pools": levelled("pool", status["pools"]),
            "handlers": levelled("handler", status["handlers"]),
            "jobs": levelled("jobs", status["jobs"]),
        }
