"""When each handler's present trouble began. A stray failure before that is no part of it."""

from __future__ import annotations

from dataclasses import dataclass

from yatta._admin.counts import Counts
from yatta._admin.history import RECENT_S

WARNING_SHARE = 0.05  # of a handler's calls, at which failing or shedding is trouble
# Trouble is over once so many calls, over so long, have had less than that.
_CALM_CALLS, _CALM_S = 3, 10.0
_ENDINGS = {"failing": ("raised", "timed_out", "refused"), "shedding": ("shed",)}


@dataclass
class _Trouble:
    since: float
    last: float
    calls_after: int = 0


class Onsets:
    def __init__(self) -> None:
        self._troubles: dict[tuple[str, str], _Trouble] = {}

    def note(self, name: str, change: Counts, now: float) -> None:
        """`change` is what has happened to its calls since the last sample."""
        calls = change.calls.total() - change.calls["cancelled"] - change.calls["workers_killed"]
        for code, endings in _ENDINGS.items():
            trouble, bad = self._troubles.get((name, code)), sum(change.calls[e] for e in endings)
            if bad and bad >= WARNING_SHARE * calls:
                calm_s = _CALM_S if trouble and trouble.calls_after >= _CALM_CALLS else RECENT_S
                since = trouble.since if trouble and now - trouble.last < calm_s else now
                self._troubles[name, code] = _Trouble(since, now)
            elif trouble:
                trouble.calls_after += calls

    def of(self, name: str) -> dict[str, float]:
        """By the code of the finding."""
        return {c: self._troubles[name, c].since for c in _ENDINGS if (name, c) in self._troubles}
