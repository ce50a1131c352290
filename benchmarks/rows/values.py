"""The cost of carrying a value there and back."""

import asyncio
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from statistics import median
from time import perf_counter
from typing import Any

from benchmarks import tasks
from benchmarks.pools import OpenPool
from benchmarks.row import WORKERS, Row, Sample, meet_every_worker, on_pools, verify

REPEATS = 9  # of a large value
DOCUMENT = {  # 2 KB as JSON
    "order": 1,
    "lines": [
        {"sku": f"sku-{n:05}", "count": n, "price": n * 1.25, "tags": [f"tag-{n}", f"lot-{n}"]}
        for n in range(26)
    ],
}


async def documents(open_pool: OpenPool, calls: int) -> Sample:
    async def call(times: int) -> None:
        for _ in range(times):
            echoed = await submit(tasks.echo, DOCUMENT)
        verify(echoed == DOCUMENT)

    each = calls // 100 + 1
    async with open_pool(WORKERS) as submit:
        await meet_every_worker(submit)
        await call(20)
        began = perf_counter()
        await asyncio.gather(*(call(each) for _ in range(100)))
        return {"calls/s": 100 * each / (perf_counter() - began)}


def an_array(size: int) -> Any:
    import numpy

    return numpy.arange(size // 8, dtype=float)


def a_tensor(size: int) -> Any:
    return import_module("torch").from_numpy(an_array(size))


def memory_of(value: Any) -> memoryview:
    return memoryview(value.numpy() if hasattr(value, "numpy") else value).cast("B")


def some_bytes(size: int) -> bytes:
    return b"\1" * size


async def large(make: Callable[[int], Any], open_pool: OpenPool, megabytes: int) -> Sample:
    stall_s = 0.0

    async def watch_the_loop() -> None:
        nonlocal stall_s
        while True:
            began = perf_counter()
            await asyncio.sleep(0.002)
            stall_s = max(stall_s, perf_counter() - began - 0.002)

    async with open_pool(WORKERS) as submit:
        await meet_every_worker(submit)
        await asyncio.gather(*(submit(tasks.echo, make(2**20)) for _ in range(2 * WORKERS)))
        watcher = asyncio.create_task(watch_the_loop())
        times, stalls = [], []
        for _ in range(REPEATS):
            value = make(megabytes * 2**20)  # PyTorch would leave an old one in shared memory
            await asyncio.sleep(0.01)
            began, stall_s = perf_counter(), 0.0
            echoed = await submit(tasks.echo, value)
            memory_of(echoed)[::4096].tobytes()  # a page that is mapped lazily costs now
            times.append((perf_counter() - began) * 1000)
            await asyncio.sleep(0.01)
            stalls.append(stall_s * 1000)
        watcher.cancel()
    verify(bytes(memory_of(echoed)) == bytes(memory_of(value)))
    return {
        "ms": median(times[-3:]),
        "the first, ms": times[0],
        "longest stall, ms": median(stalls[-3:]),
    }


ROWS = {
    "document": Row("a 2 KB nested document, there and back", 3_000, on_pools(documents)),
    "array": Row(
        "a {size} MB NumPy array, there and back, repeated",
        64,
        on_pools(partial(large, an_array)),
        higher_is_better=False,
    ),
    "tensor": Row(
        "a {size} MB PyTorch tensor, there and back, repeated",
        64,
        on_pools(partial(large, a_tensor)) if find_spec("torch") else {},  # none skips the row
        higher_is_better=False,
    ),
    "bytes": Row(
        "{size} MB of bytes, there and back, repeated",
        64,
        on_pools(partial(large, some_bytes)),
        higher_is_better=False,
    ),
}
