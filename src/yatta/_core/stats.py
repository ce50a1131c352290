"""How each handler's calls ended, and how long they took."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from math import inf
from typing import Literal, NamedTuple, get_args

from yatta._errors import QueueFullError, RemoteError

# Two are for calls that were shed: "full" found no room in a queue, and "expired" timed out there.
Outcome = Literal["ok", "error", "timeout", "crash", "cancelled", "refused", "full", "expired"]

# The geometric middle of a bucket is within 14% of all that is in it.
_STEPS = 100, 125, 160, 200, 250, 300, 350, 400, 500, 600, 700, 800
BOUNDS_S = (*(float(f"{step}e{power}") for power in range(-8, 3) for step in _STEPS), inf)
MAX_SAMPLES = 512
# Of one subsystem. There must be a limit, because a program can make up names as it runs.
MAX_HANDLERS = 256
MAX_ERROR_TYPES = 32  # of one handler
OTHER = "(other)"


class Distribution(NamedTuple):
    """A histogram. A task only appends to `samples`, which are counted into buckets in bulk."""

    counts: dict[int, int]  # by the index of the bucket's upper bound in `BOUNDS_S`
    total_s: float
    samples: list[float]

    def folded(self) -> Distribution:
        """A copy with the samples counted in. Another thread thus never sees this half done."""
        samples, counts, start = sorted(self.samples), self.counts.copy(), 0
        while start < len(samples):
            bucket = bisect_left(BOUNDS_S, samples[start])
            end = bisect_right(samples, BOUNDS_S[bucket], start)
            counts[bucket] = counts.get(bucket, 0) + end - start
            start = end
        return Distribution(counts, self.total_s + sum(samples), [])


class HandlerStats:
    __slots__ = (
        "batch_sizes", "error_types", "last_timeout", "outcomes", "queued", "ran", "workers_lost",
    )  # fmt: skip

    def __init__(self) -> None:
        self.outcomes: dict[Outcome, int] = dict.fromkeys(get_args(Outcome), 0)
        self.batch_sizes = Counter[int]()  # how many batches there have been of each size
        self.error_types = Counter[str]()
        self.workers_lost = 0  # that it crashed, or that had to be killed on its account
        self.last_timeout: tuple[float, str] | None = None  # when, and the handler's stack
        self.queued, self.ran = (Distribution({}, 0.0, []) for _ in range(2))

    def note_refusal(self, error: BaseException) -> None:
        self.outcomes["full" if isinstance(error, QueueFullError) else "refused"] += 1

    def note_error(self, error: BaseException) -> None:
        name = error.type_name if isinstance(error, RemoteError) else type(error).__qualname__
        name = name.rpartition(".")[2]
        is_counted = name in self.error_types or len(self.error_types) < MAX_ERROR_TYPES
        self.error_types[name if is_counted else OTHER] += 1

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
