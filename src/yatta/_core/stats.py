"""How each handler's calls ended, and how long they took."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from math import inf
from typing import Literal, NamedTuple, get_args

from yatta._errors import QueueFullError, RemoteError

Outcome = Literal["ok", "error", "timeout", "crash", "cancelled", "refused"]

BOUNDS_S = (
    0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5,
    1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0, inf,
)  # fmt: skip
# These include those. The geometric middle of a bucket is within 14% of all that is in it.
_STEPS = 100, 125, 160, 200, 250, 300, 350, 400, 500, 600, 700, 800
FINE_BOUNDS_S = (*(float(f"{step}e{power}") for power in range(-8, 3) for step in _STEPS), inf)
MAX_SAMPLES = 512
# Of one subsystem. There must be a limit, because a program can make up names as it runs.
MAX_HANDLERS = 256
MAX_ERROR_TYPES = 32  # of one handler
OTHER = "(other)"


class Distribution(NamedTuple):
    """A histogram. A task only appends to `samples`, which are counted into buckets in bulk."""

    counts: dict[int, int]  # by the index of the bucket's upper bound in `FINE_BOUNDS_S`
    total_s: float
    samples: list[float]

    def folded(self) -> Distribution:
        """A copy with the samples counted in. Another thread thus never sees this half done."""
        samples, counts, start = sorted(self.samples), self.counts.copy(), 0
        while start < len(samples):
            bucket = bisect_left(FINE_BOUNDS_S, samples[start])
            end = bisect_right(samples, FINE_BOUNDS_S[bucket], start)
            counts[bucket] = counts.get(bucket, 0) + end - start
            start = end
        return Distribution(counts, self.total_s + sum(samples), [])

    def at_most(self, bound_s: float) -> int:
        return sum(count for at, count in self.counts.items() if FINE_BOUNDS_S[at] <= bound_s)


class HandlerStats:
    __slots__ = (
        "batch_sizes", "error_types", "last_timeout", "outcomes", "queued", "ran", "shed",
        "workers_lost",
    )  # fmt: skip

    def __init__(self) -> None:
        self.outcomes: dict[Outcome, int] = dict.fromkeys(get_args(Outcome), 0)
        self.batch_sizes = Counter[int]()  # how many batches there have been of each size
        self.error_types = Counter[str]()
        self.shed = 0  # calls that found no room in a queue, or waited there until they expired
        self.workers_lost = 0  # that it crashed, or that had to be killed on its account
        self.last_timeout: tuple[float, str] | None = None  # when, and the handler's stack
        self.queued, self.ran = (Distribution({}, 0.0, []) for _ in range(2))

    def note_refusal(self, error: BaseException) -> None:
        self.outcomes["refused"] += 1
        self.shed += isinstance(error, QueueFullError)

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
