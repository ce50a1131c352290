"""How each handler's calls ended, and how long they took."""

from __future__ import annotations

from collections import Counter
from math import inf
from typing import Literal, get_args

from yatta._errors import QueueFullError, RemoteError

# Two are for calls that were shed: "full" found no room in a queue, and "expired" timed out there.
Outcome = Literal["ok", "error", "timeout", "crash", "cancelled", "refused", "full", "expired"]

# The geometric middle of a bucket is within 14% of all that is in it.
_STEPS = 100, 125, 160, 200, 250, 300, 350, 400, 500, 600, 700, 800
BOUNDS_S = (*(float(f"{step}e{power}") for power in range(-8, 3) for step in _STEPS), inf)
_FIRST_STEP = 128
_PADDED_BOUNDS_S = [*BOUNDS_S, *[inf] * (2 * _FIRST_STEP - len(BOUNDS_S))]
# Of one subsystem. There must be a limit, because a program can make up names as it runs.
MAX_HANDLERS = 256
MAX_ERROR_TYPES = 32  # of one handler
OTHER = "(other)"


class Distribution:
    """A histogram of durations. Its methods run no Python code, so any thread may read it."""

    def __init__(self) -> None:
        zeros = [0] * len(BOUNDS_S)
        self._counts = zeros
        self._total_s = 0.0

    def add(self, seconds: float) -> None:
        # A binary search with no branches, as the processor could not predict them.
        bucket, step = 0, _FIRST_STEP
        while step:
            bucket += step * (_PADDED_BOUNDS_S[bucket + step - 1] < seconds)
            step >>= 1
        self._counts[bucket] += 1
        self._total_s += seconds

    def read(self) -> tuple[dict[int, int], float]:
        """The counts, by the index of each bucket's upper bound in `BOUNDS_S`, and the total."""
        counts = {}
        for bucket in range(len(BOUNDS_S)):
            if count := self._counts[bucket]:
                counts[bucket] = count
        return counts, self._total_s


class HandlerStats:
    def __init__(self) -> None:
        self._succeeded = 0  # kept apart from the other outcomes, as it is by far the most common
        self._outcomes: dict[Outcome, int] = dict.fromkeys(get_args(Outcome), 0)
        self.batch_sizes = Counter[int]()  # how many batches there have been of each size
        self.error_types = Counter[str]()
        self.workers_lost = 0  # that it crashed, or that had to be killed on its account
        self.last_timeout: tuple[float, str] | None = None  # when, and the handler's stack
        self.queued, self.ran = Distribution(), Distribution()

    def count(self, outcome: Outcome) -> None:
        if outcome == "ok":
            self._succeeded += 1
        else:
            self._outcomes[outcome] += 1

    def outcomes(self) -> dict[Outcome, int]:
        return {**self._outcomes, "ok": self._succeeded}

    def note_refusal(self, error: BaseException) -> None:
        self.count("full" if isinstance(error, QueueFullError) else "refused")

    def note_error(self, error: BaseException) -> None:
        name = error.type_name if isinstance(error, RemoteError) else type(error).__qualname__
        name = name.rpartition(".")[2]
        is_counted = name in self.error_types or len(self.error_types) < MAX_ERROR_TYPES
        self.error_types[name if is_counted else OTHER] += 1

    def time(self, queued_s: float, ran_s: float) -> None:
        """Record how long a task waited, and how long it ran."""
        self.queued.add(queued_s)
        self.ran.add(ran_s)


class StatsTable(dict[str, dict[str, HandlerStats]]):
    """By subsystem, then by handler."""

    def of(self, subsystem: str, handler: str) -> HandlerStats:
        handlers = self.setdefault(subsystem, {})
        if handler not in handlers and len(handlers) >= MAX_HANDLERS:
            handler = OTHER
        if handler not in handlers:
            handlers[handler] = HandlerStats()
        return handlers[handler]
