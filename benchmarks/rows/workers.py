"""The cost of a new worker."""

import asyncio
import os
import resource
from contextlib import suppress
from functools import partial
from statistics import median
from time import perf_counter

import psutil

from benchmarks import pools, tasks
from benchmarks.pools import SUBJECT, OpenPool
from benchmarks.row import WORKERS, Row, Sample, on_pools, verify


async def crash(open_pool: OpenPool, crashes: int) -> Sample:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # some peers print each crash
    times = []
    async with open_pool(1) as submit:
        for _ in range(crashes):
            await submit(tasks.increment, 1)
            await asyncio.sleep(0.05)
            began = perf_counter()
            with suppress(Exception):
                await submit(tasks.segfault)
            verify(await submit(tasks.increment, 1) == 2)
            times.append(perf_counter() - began)
    return {"ms": median(times) * 1000}


async def disposable(open_pool: OpenPool, milliseconds: int) -> Sample:
    async def call_until(moment: float) -> list[int]:
        pids = [await submit(os.getpid)]
        while perf_counter() < moment:
            pids.append(await submit(os.getpid))
        return pids

    async with open_pool(WORKERS) as submit:
        await asyncio.gather(*(call_until(0) for _ in range(WORKERS)))
        began = perf_counter()
        each = await asyncio.gather(*(call_until(began + milliseconds / 1000) for _ in range(4)))
        elapsed = perf_counter() - began
    pids = [pid for some in each for pid in some]
    verify(len(set(pids)) == len(pids))
    return {"calls/s": len(pids) / elapsed}


async def preloading(preload: list[str], workers: int) -> Sample:
    times = []
    async with pools.open_yatta(1, preload=preload, max_tasks_per_worker=2) as submit:
        for _ in range(workers):
            began = perf_counter()
            pid = await submit(tasks.use_numpy)
            times.append(perf_counter() - began)
            private_bytes = psutil.Process(pid).memory_full_info().uss
            await submit(os.getpid)
    return {"ms": median(times[1:]) * 1000, "private MB": private_bytes / 1e6}


ROWS = {
    "crash": Row(
        "from a segfault to the next result, one worker",
        5,
        on_pools(
            crash,
            {
                SUBJECT: pools.open_yatta,
                "pebble, fork": partial(pools.open_pebble, method="fork"),
                "pebble, spawn": partial(pools.open_pebble, method="spawn"),
                "loky": pools.open_reusable_loky,
                "anyio": pools.open_anyio,
            },
        ),
        higher_is_better=False,
    ),
    "disposable": Row(
        "a new worker for every task",
        1_000,
        on_pools(
            disposable,
            {
                SUBJECT: partial(pools.open_yatta, max_tasks_per_worker=1),
                "ProcessPoolExecutor, spawn": partial(pools.open_executor, max_tasks_per_child=1),
                "multiprocessing.Pool, spawn": partial(
                    pools.open_multiprocessing, method="spawn", maxtasksperchild=1
                ),
                "pebble, spawn": partial(pools.open_pebble, method="spawn", max_tasks=1),
                "(multiprocessing.Pool, fork)": partial(
                    pools.open_multiprocessing, method="fork", maxtasksperchild=1
                ),
            },
        ),
    ),
    "preload": Row(
        "a new worker's first NumPy result",
        6,
        {"yatta, preload": partial(preloading, ["numpy"]), "(no preload)": partial(preloading, [])},
        higher_is_better=False,
        baseline="(no preload)",
    ),
}
