"""The cost of handing off a trivial task."""

import asyncio
import gc
import os
import socket
from collections.abc import Callable
from functools import partial
from statistics import median
from time import perf_counter

from benchmarks import tasks
from benchmarks.pools import (
    POOLS,
    SUBJECT,
    OpenPool,
    Submit,
    open_by_name,
    open_for_run,
    open_io_pool,
    open_no_workers,
)
from benchmarks.row import WORKERS, Row, Sample, meet_every_worker, on_pools, percentile, verify

CALLERS = 100
QUIET_S = 0.002
LIMIT = {"(asyncio with no workers)": open_no_workers}


async def time_burst(submit: Submit, function: Callable[[int], object], calls: int) -> float:
    await (trial := submit(function, 0))
    gc.collect()
    began = perf_counter()
    futures = [submit(function, n) for n in range(calls)]
    if not asyncio.isfuture(trial):  # some pools do nothing until they are awaited
        futures = list(map(asyncio.ensure_future, futures))
    results = [await future for future in futures]
    elapsed = perf_counter() - began
    verify(results == list(range(1, calls + 1)))
    return elapsed


async def burst(open_pool: OpenPool, calls: int) -> Sample:
    function = tasks.increment_async if open_pool is open_io_pool else tasks.increment
    async with open_pool(WORKERS) as submit:
        if open_pool not in (open_io_pool, open_no_workers):
            await meet_every_worker(submit)
        await time_burst(submit, function, calls // 5)
        return {"calls/s": calls / await time_burst(submit, function, calls)}


async def gathered(open_pool: OpenPool, calls: int) -> Sample:
    async def rate(calls: int) -> float:
        gc.collect()
        began = perf_counter()
        results = await asyncio.gather(*(submit(tasks.increment, n) for n in range(calls)))
        elapsed = perf_counter() - began
        verify(results == list(range(1, calls + 1)))
        return calls / elapsed

    async with open_pool(WORKERS) as submit:
        if open_pool is not open_no_workers:
            await meet_every_worker(submit)
        await rate(calls // 5)
        return {"calls/s": await rate(calls)}


async def callers(open_pool: OpenPool, milliseconds: int) -> Sample:
    async def call_until(moment: float) -> int:
        done = 0
        while perf_counter() < moment:
            done = await submit(tasks.increment, done)
        return done

    async def rate(seconds: float) -> float:
        began = perf_counter()
        counts = await asyncio.gather(*(call_until(began + seconds) for _ in range(CALLERS)))
        return sum(counts) / (perf_counter() - began)

    async with open_pool(WORKERS) as submit:
        await rate(0.3)
        return {"calls/s": await rate(milliseconds / 1000)}


async def one_at_a_time(open_pool: OpenPool, calls: int, quiet_s: float = 0.0) -> Sample:
    async with open_pool(WORKERS) as submit:
        await meet_every_worker(submit)
        times: list[float] = []
        give_up_at = perf_counter() + 1.5  # some peers poll, and take milliseconds for each
        while len(times) < calls and perf_counter() < give_up_at:
            if quiet_s:
                await asyncio.sleep(quiet_s)
            began = perf_counter()
            verify(await submit(tasks.increment, 1) == 2)
            times.append(perf_counter() - began)
    return latencies(times)


async def ping_pong(calls: int) -> Sample:
    ours, theirs = socket.socketpair()
    if not (child := os.fork()):
        ours.close()
        while data := theirs.recv(1):
            theirs.send(data)
        os._exit(0)
    times = []
    with ours, theirs:
        for _ in range(calls):
            began = perf_counter()
            ours.send(b"x")
            ours.recv(1)
            times.append(perf_counter() - began)
    os.waitpid(child, 0)
    return latencies(times)


def latencies(times: list[float]) -> Sample:
    warm = times[len(times) // 5 :]
    return {"µs": median(warm) * 1e6, "p99 µs": percentile(warm, 99) * 1e6}


ROWS = {
    "burst": Row(
        "a burst of {size:,} trivial calls",
        10_000,
        on_pools(burst, {**POOLS, "yatta, io-pool": open_io_pool, **LIMIT}),
    ),
    "gather": Row(
        "`gather` over {size:,} calls of `run()`",
        10_000,
        on_pools(gathered, {**POOLS, SUBJECT: open_for_run, **LIMIT}),
    ),
    "callers": Row(
        f"{CALLERS} concurrent callers",
        800,
        on_pools(callers, {**POOLS, SUBJECT: open_by_name, **LIMIT}),
    ),
    "latency": Row(
        "one call at a time",
        3_000,
        {**on_pools(one_at_a_time), "(bare socket)": ping_pong},
        higher_is_better=False,
    ),
    "quiet": Row(
        f"a call after {QUIET_S * 1000:g} ms of quiet",
        300,
        on_pools(partial(one_at_a_time, quiet_s=QUIET_S)),
        higher_is_better=False,
    ),
}
