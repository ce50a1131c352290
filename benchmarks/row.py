"""What a row is, and what rows have in common."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial

from benchmarks import tasks
from benchmarks.pools import POOLS, OpenPool, Submit

WORKERS = 2

Sample = dict[str, float]  # by unit; the first is the one that the row is judged by
Measure = Callable[[int], Awaitable[Sample]]  # (size)


@dataclass(frozen=True)
class Row:
    """A contender whose name starts with "yatta" is ours, and one in brackets is no peer."""

    title: str  # with a place for {size}
    size: int
    contenders: Mapping[str, Measure]
    higher_is_better: bool = True
    baseline: str | None = None  # what to compare with, if not the best peer
    needs: str | None = None  # a program

    def size_at(self, scale: float) -> int:
        return max(2, round(self.size * scale))


def on_pools(
    measure: Callable[[OpenPool, int], Awaitable[Sample]], pools: Mapping[str, OpenPool] = POOLS
) -> dict[str, Measure]:
    return {name: partial(measure, open_pool) for name, open_pool in pools.items()}


async def meet_every_worker(submit: Submit, workers: int = WORKERS) -> set[int]:
    """Some pools start workers, or import tasks, lazily. Neither may happen on the clock."""
    pids: set[int] = set()
    while len(pids) < workers:
        pids.update(await asyncio.gather(*(submit(tasks.pid) for _ in range(4 * workers))))
    return pids


def percentile(values: list[float], percent: int) -> float:
    return sorted(values)[len(values) * percent // 100]


def verify(correct: bool) -> None:
    if not correct:
        raise AssertionError("the pool returned wrong results")
