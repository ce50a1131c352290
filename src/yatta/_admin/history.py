"""The last hour, from samples of the totals. Its size does not depend on how often they come."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from yatta._admin.counts import Counts, quantile
from yatta._admin.report import Data, name_of
from yatta.runtime._control import documented

STEP_S = 5
RECENT_S = 60  # each handler's own counts are kept for this long
KEPT_S = 3600


@dataclass
class _Step:
    """What the samples showed during `STEP_S`. Times are seconds since the service began."""

    began_s: float
    ended_s: float
    handlers: dict[str, Counts] = field(default_factory=dict)
    most_queued: int = 0
    most_running: int = 0


class LastHour:
    def __init__(self) -> None:
        self._totals: dict[str, Data] = {}  # each handler's entry in the last sample
        self._entries: dict[str, Data] = {}  # only a handler that has been busy needs a new one
        self._steps = deque([_Step(0.0, 0.0)])  # the last one is still being filled
        self._points: deque[tuple[float, Data]] = deque()
        self._depth = {"queued": 0, "running": 0}

    def record(
        self,
        uptime_s: float,
        handlers: Iterable[Data],
        *,
        queued: int,
        running: int,
        jobs_due: int | None = None,
    ) -> dict[str, Counts]:
        """Take a sample of each handler's totals. Returns what is new since the last one."""
        changes = {}
        for handler in handlers:
            name = name_of(handler)
            if handler != (last := self._totals.get(name)):
                earlier = Counts.of(last) if last else Counts.total()
                changes[name] = Counts.of(handler).beyond(earlier)
                self._totals[name] = handler
                self._entries.pop(name, None)

        step = self._steps[-1]
        step.ended_s = uptime_s
        step.most_queued = max(step.most_queued, queued)
        step.most_running = max(step.most_running, running)
        for name, change in changes.items():
            step.handlers[name] = Counts.total([step.handlers.get(name, Counts.total()), change])
        jobs = {} if jobs_due is None else {"jobs_due": jobs_due}
        self._depth = {"queued": queued, "running": running} | jobs
        if uptime_s - step.began_s >= STEP_S:
            depth = {"queued": step.most_queued, "running": step.most_running}
            self._points.append((uptime_s, _rates([step]) | depth | jobs))
            self._steps.append(_Step(uptime_s, uptime_s))

        while self._steps[0].ended_s <= uptime_s - RECENT_S:
            for name in self._steps.popleft().handlers:
                self._entries.pop(name, None)
        while self._points and self._points[0][0] <= uptime_s - KEPT_S:
            self._points.popleft()
        return changes

    def entry(self, name: str) -> Data:
        """A handler's totals, and its figures: `recent`, for about `RECENT_S`, and `overall`."""
        if name not in self._entries:
            totals = self._totals[name]
            recent = Counts.total(s.handlers[name] for s in self._steps if name in s.handlers)
            figures = {"recent": recent.figures(), "overall": Counts.of(totals).figures()}
            self._entries[name] = {"name": name} | documented(totals) | figures
        return self._entries[name]

    def points(self, started_at: float) -> list[Data]:
        """One for each step, oldest first, and then one for the present."""
        # The step that is being filled can be too short to give a rate by itself.
        present = self._steps[-1].ended_s, _rates(list(self._steps)[-2:]) | self._depth
        points = (*self._points, present)
        return [{"time": round(started_at + at_s, 1), **point} for at_s, point in points]


def _rates(steps: Sequence[_Step]) -> Data:
    counts = Counts.total(each for step in steps for each in step.handlers.values())
    calls, seconds = counts.calls, max(steps[-1].ended_s - steps[0].began_s, 1.0)
    failed = sum(calls[name] for name in ("raised", "timed_out", "lost", "refused"))
    return {
        "ok": round(calls["ok"] / seconds, 2),
        "failed": round(failed / seconds, 2),
        "shed": round(calls["shed"] / seconds, 2),
        "queue_p95_ms": quantile(counts.queue_ms, 0.95),
        "run_p95_ms": quantile(counts.run_ms, 0.95),
    }
