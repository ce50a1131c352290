"""Streams and `map`."""

from collections.abc import AsyncIterator
from functools import partial
from multiprocessing import Pool
from time import perf_counter
from typing import Literal

from benchmarks import tasks
from benchmarks.pools import SUBJECT
from benchmarks.row import WORKERS, Row, Sample, verify


async def stream(items: int) -> Sample:
    import yatta

    async with yatta.create_runtime(cpu_workers=WORKERS, io_workers=0) as runtime:
        await runtime.broadcast(tasks.increment, 1)
        began = perf_counter()
        async with runtime.stream(tasks.count, items) as numbers:
            verify([number async for number in numbers] == list(range(items)))
        return {"items/s": items / (perf_counter() - began)}


async def runtime_map(chunksize: int | Literal["auto"], items: int) -> Sample:
    import yatta

    async with yatta.create_runtime(cpu_workers=WORKERS, io_workers=0) as runtime:
        began, total = perf_counter(), 0
        async with runtime.map(tasks.increment, range(items), chunksize=chunksize) as results:
            async for result in results:
                total += result
        return _items_per_second(items, total, began)


async def executor_map(chunksize: int, items: int) -> Sample:
    import yatta

    with yatta.Executor(WORKERS) as pool:
        pool.submit(tasks.increment, 1).result()
        began = perf_counter()
        total = sum(pool.map(tasks.increment, range(items), chunksize=chunksize))
        return _items_per_second(items, total, began)


async def imap(chunksize: int, items: int) -> Sample:
    items = min(items, 20_000 * chunksize)  # or one by one it would take minutes
    with Pool(WORKERS) as pool:
        began = perf_counter()
        return _items_per_second(
            items, sum(pool.imap(tasks.increment, range(items), chunksize)), began
        )


async def bare_loop(items: int) -> Sample:
    """What `async for` costs over results that are already there."""

    async def results() -> AsyncIterator[int]:
        for result in range(1, items + 1):
            yield result

    began, total = perf_counter(), 0
    async for result in results():
        total += result
    return _items_per_second(items, total, began)


def _items_per_second(items: int, total: int, began: float) -> Sample:
    verify(total == items * (items + 1) // 2)
    return {"items/s": items / (perf_counter() - began)}


ROWS = {
    "stream": Row("a stream of small items", 100_000, {SUBJECT: stream}),
    "map": Row(
        "a map over {size:,} trivial items",
        1_000_000,
        {
            SUBJECT: partial(runtime_map, "auto"),
            "yatta, one by one": partial(runtime_map, 1),
            "yatta.Executor, chunks of 10000": partial(executor_map, 10_000),
            **{f"imap, chunks of {size}": partial(imap, size) for size in (1, 1_000, 10_000)},
            "(`async for` alone)": bare_loop,
        },
    ),
}
