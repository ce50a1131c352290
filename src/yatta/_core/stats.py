"""How each handler's calls ended, and how long they took."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from math import inf
from typing import Literal, NamedTuple, get_args

Outcome = Literal["ok", "error", "timeout", "crash", "cancelled", "refused"]

BOUNDS_S = (
    0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5,
    1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, inf,
)  # fmt: skip
MAX_SAMPLES = 512
# Of one subsystem. There must be a limit, because a program can make up names as it runs.
MAX_HANDLERS = 256
OTHER = "(other)"


class Distribution(NamedTuple):
    """A histogram. A task only appends to `samples`, which are counted into buckets in bulk."""

    at_most: tuple[int, ...]  # how many samples were at or under each of `BOUNDS_S`
    total_s: float
    samples: list[float]

    def folded(self) -> Distribution:
        """A copy with the samples counted in. Another thread thus never sees this half done."""
        samples = sorted(self.samples)
        counts = zip(BOUNDS_S, self.at_most, strict=True)
        at_most = tuple(count + bisect_right(samples, bound) for bound, count in counts)
        return Distribution(at_most, self.total_s + sum(samples), [])


class HandlerStats:
    __slots__ = ("batch_sizes", "outcomes", "queued", "ran")

    def __init__(self) -> None:
        self.outcomes: dict[Outcome, int] = dict.fromkeys(get_args(Outcome), 0)
        self.batch_sizes = Counter[int]()  # how many batches there have been of each size
        self.queued, self.ran = (Distribution((0,) * len(BOUNDS_S), 0.0, []) for _ in range(2))

    def time(self, queued_s: float, ran_s: float | None = None) -> None:
        """Record how long a task waited and, if it began, how long it ran."""
        waits = self.queued.samples
        waits.append(queued_s)
        if ran_s is not None:
            self.ran.samples.append(ran_s)
        if len(waits) >= MAX_SAMPLES:
            self.queued, self.ran = self.queued.folded(), self.ran.folded()

    def time_all(self, queued_s: Sequence[float], ran_s: Sequence[float]) -> None:
        self.queued.samples.extend(queued_s)
        self.ran.samples.extend(ran_s)
        if len(self.queued.samples) >= MAX_SAMPLES:
            self.queued, self.ran = self.queued.folded(), self.ran.folded()


class StatsTable(dict[str, dict[str, HandlerStats]]):
    """By subsystem, then by handler."""

    def of(self, subsystem: str, handler: str) -> HandlerStats:
        handlers = self.setdefault(subsystem, {})
        if handler not in handlers and len(handlers) >= MAX_HANDLERS:
            handler = OTHER
        if handler not in handlers:
            handlers[handler] = HandlerStats()
        return handlers[handler]
