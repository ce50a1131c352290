"""What happened to some calls, in a form that can be added, subtracted and summed up."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import accumulate
from operator import sub
from typing import NamedTuple

from yatta._admin.report import Data

# A call ends in one of these ways. They sort a report's `outcomes` by who is at fault: `shed` is
# for lack of room or time in a queue, and `lost` is with a worker, whichever handler killed it.
_ENDINGS = {
    "ok": ["ok"],
    "raised": ["error"],
    "timed_out": ["timeout"],
    "lost": ["crash"],
    "shed": ["full", "expired"],
    "refused": ["refused"],
    "cancelled": ["cancelled"],
}


class Counts(NamedTuple):
    calls: Counter[str]  # by ending, and also "workers_killed"
    exceptions: Counter[str]
    batch_sizes: Counter[str]
    queue_ms: Counter[str]  # by the middle of each bucket
    run_ms: Counter[str]

    @classmethod
    def of(cls, handler: Data) -> Counts:
        """From a handler's entry in a report."""
        calls = Counter(workers_killed=handler["workers_killed"])
        for ending, outcomes in _ENDINGS.items():
            calls[ending] = sum(handler["outcomes"][each] for each in outcomes)
        return cls(calls, *(Counter(handler[name]) for name in cls._fields[1:]))

    @classmethod
    def total(cls, parts: Iterable[Counts] = ()) -> Counts:
        result = cls(*(Counter() for _ in cls._fields))
        for part in parts:
            for counter, more in zip(result, part, strict=True):
                counter.update(more)
        return result

    def beyond(self, earlier: Counts) -> Counts:
        return Counts(*map(sub, self, earlier))

    def figures(self) -> Data:
        """The summary that is judged and shown."""
        batches = self.batch_sizes.total()
        batched = sum(int(size) * count for size, count in self.batch_sizes.items())
        return {
            **{name: self.calls[name] for name in (*_ENDINGS, "workers_killed")},
            "exceptions": dict(self.exceptions.most_common()),
            "queue_p95_ms": quantile(self.queue_ms, 0.95),
            "run_p50_ms": quantile(self.run_ms, 0.5),
            "run_p95_ms": quantile(self.run_ms, 0.95),
            "mean_batch": batched / batches if batches else None,
        }


def quantile(buckets: Mapping[str, int], share: float) -> float | None:
    values = sorted(buckets, key=float)
    rank = share * sum(buckets.values())
    counted = zip(values, accumulate(buckets[each] for each in values), strict=True)
    return next((float(value) for value, count in counted if count >= rank), None)
