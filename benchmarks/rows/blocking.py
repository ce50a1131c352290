"""Calls from code that has no event loop."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from time import perf_counter
from typing import Any

from benchmarks import tasks
from benchmarks.pools import SUBJECT
from benchmarks.row import WORKERS, Measure, Row, Sample, verify
from benchmarks.rows.calls import latencies

Submit = Callable[..., Future[Any]]
Open = Callable[[], AbstractContextManager[Submit]]


@contextmanager
def open_blocking() -> Iterator[Submit]:
    import yatta

    with yatta.create_runtime(cpu_workers=WORKERS, io_workers=0).blocking as blocking:
        yield blocking.submit


@contextmanager
def open_yatta_executor() -> Iterator[Submit]:
    import yatta

    with yatta.Executor(WORKERS) as pool:
        yield pool.submit


@contextmanager
def open_standard() -> Iterator[Submit]:
    with ProcessPoolExecutor(WORKERS) as pool:
        yield pool.submit


@contextmanager
def open_pebble() -> Iterator[Submit]:
    from pebble import ProcessPool

    with ProcessPool(WORKERS) as pool:
        yield lambda function, *args: pool.schedule(function, args)


@contextmanager
def open_loky() -> Iterator[Submit]:
    import loky

    loky.set_loky_pickler("pickle")
    with loky.ProcessPoolExecutor(WORKERS) as pool:
        yield pool.submit


def burst(open_pool: Open, calls: int) -> Sample:
    with open_pool() as submit:
        submit(tasks.increment, 1).result()
        for count in (calls // 5, calls):
            began = perf_counter()
            futures = [submit(tasks.increment, n) for n in range(count)]
            verify([each.result() for each in futures] == list(range(1, count + 1)))
        return {"calls/s": calls / (perf_counter() - began)}


def one_at_a_time(open_pool: Open, calls: int) -> Sample:
    times = []
    with open_pool() as submit:
        for _ in range(calls):
            began = perf_counter()
            verify(submit(tasks.increment, 1).result() == 2)
            times.append(perf_counter() - began)
    return latencies(times)


def contenders(measure: Callable[[Open, int], Sample]) -> dict[str, Measure]:
    pools = {
        SUBJECT: open_blocking,
        "yatta.Executor": open_yatta_executor,
        "ProcessPoolExecutor": open_standard,
        "pebble": open_pebble,
        "loky": open_loky,
    }

    async def away_from_the_loop(open_pool: Open, size: int) -> Sample:
        return await asyncio.to_thread(measure, open_pool, size)

    return {name: partial(away_from_the_loop, each) for name, each in pools.items()}


ROWS = {
    "blocking-burst": Row("a burst of {size:,} blocking calls", 10_000, contenders(burst)),
    "blocking-latency": Row(
        "one blocking call at a time", 2_000, contenders(one_at_a_time), higher_is_better=False
    ),
}
