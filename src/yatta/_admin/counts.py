"""What happened to some calls, in a form that can be added, subtracted and summed up."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import accumulate
from operator import sub
from typing import NamedTuple

from yatta._admin.report import Data

# A call ends in one of these ways. They split a report's `outcomes` by who is at fault: `shed` is
# for lack of room or time in a queue, and `lost` is with a worker, whichever handler killed it.
ENDINGS = ("ok", "raised", "timed_out", "lost", "shed", "refused", "cancelled")


class Counts(NamedTuple):
    calls: Counter[str]  # by ending, and also "workers_killed"
    exceptions: Counter[str]
    batch_sizes: Counter[str]
    queue_ms: Counter[str]  # by the middle of each bucket
    run_ms: Counter[str]

    @classmethod
    def of(cls, handler: Data) -> Counts:
        """From a handler's entry in a report. Its `calls` are by outcome, until `by_ending`."""
        calls = handler["outcomes"] | {name: handler[name] for name in ("shed", "workers_killed")}
        return cls(Counter(calls), *(Counter(handler[name]) for name in cls._fields[1:]))

    @classmethod
    def total(cls, parts: Iterable[Counts] = ()) -> Counts:
        result = cls(*(Counter() for _ in cls._fields))
        for part in parts:
            for counter, more in zip(result, part, strict=True):
                counter.update(more)
        return result

    def beyond(self, earlier: Counts) -> Counts:
        return Counts(*map(sub, self, earlier))

    def by_ending(self) -> Counts:
        """Take what was shed out of the outcomes "refused" and "timeout", which include it.

        A report does not say how much is in which. That is plain unless one period has both calls
        that expired in a queue and refusals for another reason, so use this on short periods.
        """
        outcomes, shed = self.calls, self.calls["shed"]
        calls = {
            "ok": outcomes["ok"],
            "raised": outcomes["error"],
            "timed_out": outcomes["timeout"] - max(shed - outcomes["refused"], 0),
            "refused": outcomes["refused"] - shed,
            "shed": shed,
            "lost": outcomes["crash"],
            "cancelled": outcomes["cancelled"],
            "workers_killed": outcomes["workers_killed"],
        }
        return self._replace(calls=+Counter(calls))

    def figures(self) -> Data:
        """The summary that is judged and shown."""
        batches = self.batch_sizes.total()
        batched = sum(int(size) * count for size, count in self.batch_sizes.items())
        return {
            **{name: self.calls[name] for name in (*ENDINGS, "workers_killed")},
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
