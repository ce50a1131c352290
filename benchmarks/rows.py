"""What is measured. A row opens the pool, warms it up, takes one sample and checks the results."""

import asyncio
import gc
import os
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from benchmarks import tasks
from benchmarks.pools import OpenPool, Submit

WORKERS = 2


@dataclass(frozen=True)
class Row:
    title: str  # with a place for {size}
    size: int
    unit: str
    higher_is_better: bool
    measure: Callable[[OpenPool, int], Awaitable[float]]

    def size_at(self, scale: float) -> int:
        return max(1, round(self.size * scale))


async def meet_every_worker(submit: Submit, workers: int) -> None:
    """Some pools start workers lazily, and that must not happen on the clock."""
    pids: set[int] = set()
    while len(pids) < workers:
        pids.update(await asyncio.gather(*(submit(os.getpid) for _ in range(4 * workers))))


async def time_burst(submit: Submit, calls: int) -> float:
    gc.collect()
    began = time.perf_counter()
    results = await asyncio.gather(*[submit(tasks.increment, n) for n in range(calls)])
    elapsed = time.perf_counter() - began
    if results != list(range(1, calls + 1)):
        raise AssertionError("the pool returned wrong results")
    return elapsed


async def burst(open_pool: OpenPool, calls: int) -> float:
    async with open_pool(WORKERS) as submit:
        await meet_every_worker(submit, WORKERS)
        await time_burst(submit, calls // 5)
        return calls / await time_burst(submit, calls)


ROWS = {
    "burst": Row(
        title="a burst of {size:,} trivial calls",
        size=10_000,
        unit="calls/s",
        higher_is_better=True,
        measure=burst,
    ),
}
