"""How much room a limit has. Like the rules, this reads no clock."""

from __future__ import annotations

from collections import Counter
from math import ceil, inf

from yatta._wire.job_policy import Limit
from yatta.jobs._rows import MILLISECOND, NEVER, parsed

_SLICES = 128  # of a span. Starts are recorded at the end of theirs, so the record stays small


class LimitUse:
    """The attempts that have not stopped, by group, and those that began in the last span."""

    def __init__(
        self, limit: Limit, running: Counter[str | None], starts: str | None, now: int
    ) -> None:
        self.limit = limit
        self.running, self._now = running, now
        self._span = ceil((limit.per_ms or 0) * MILLISECOND)
        self.starts: list[list[int]] = []  # each a time and a count, oldest first
        for each in found if type(found := parsed(starts)) is list else ():
            match each:
                case [int(time), int(count)] if time + self._span > now:
                    self.starts.append([time, count])

    def room(self) -> float:
        return min((self.limit.running or inf) - self.running.total(), self._room_in_rate())

    def room_in(self, group: str | None) -> float:
        return (1 if self.limit.ordered else self.limit.per_group or inf) - self.running[group]

    def opens_at(self) -> int:
        """When time alone will make room."""
        return self.starts[0][0] + self._span if self._room_in_rate() <= 0 else NEVER

    def begin(self, group: str | None) -> None:
        self.running[group] += 1
        if self.limit.rate:
            step = ceil(self._span / _SLICES)
            time = -(-self._now // step) * step
            if not self.starts or self.starts[-1][0] < time:
                self.starts.append([time, 0])
            self.starts[-1][1] += 1

    def _room_in_rate(self) -> float:
        return (self.limit.rate or inf) - sum(count for _, count in self.starts)
