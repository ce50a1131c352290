"""What priorities and the bounds on memory achieve. No peer has them."""

import asyncio
from contextlib import suppress
from random import Random
from time import perf_counter

import psutil

import yatta
from benchmarks.overload import tasks

LIMIT_MB = 200


async def urgent_wait_ms() -> float:
    """The longest of 50 waits of a high-priority call, behind a flood of 20 ms tasks."""
    random, longest = Random(0), 0.0
    async with yatta.create_runtime(cpu_workers=1, io_workers=0, drain_timeout_ms=0) as runtime:
        flood = [runtime.submit(tasks.work, 0.02) for _ in range(1000)]
        for _ in range(50):
            await asyncio.sleep(random.uniform(0.02, 0.04))
            began = perf_counter()
            await runtime.options(priority=1).run(abs, 1)
            longest = max(longest, perf_counter() - began)
        for call in flood:
            call.cancel()
    return longest * 1000


async def overshoot_mb() -> float:
    """The most, in ten tries, by which a task that allocates without end passed the limit."""
    worst = 0
    runtime = yatta.create_runtime(cpu_workers=1, io_workers=0, hard_memory_limit_mb=LIMIT_MB)
    async with runtime:
        for _ in range(10):
            greedy, behind = runtime.submit(tasks.allocate), runtime.submit(abs, 1)
            error, _ = await asyncio.gather(greedy, return_exceptions=True), await behind
            assert isinstance(error[0], yatta.MemoryLimitError)
            worst = max(worst, error[0].used_mb - LIMIT_MB)
    return worst


async def queue_memory_ratio() -> float:
    """The host's peak growth under a flood of 5 MB calls, shared buffers included, to the bound."""
    host, data, calls, peak = psutil.Process(), b"x" * 5 * 2**20, [], 0

    def held_bytes() -> int:
        return host.memory_info().rss + psutil.virtual_memory().shared

    async with yatta.create_runtime(cpu_workers=1, io_workers=0, max_queue_mb=LIMIT_MB) as runtime:
        idle = held_bytes()
        for _ in range(1000):
            with suppress(yatta.QueueFullError):
                calls.append(runtime.submit(tasks.take, data))
            peak = max(peak, held_bytes() - idle)
            await asyncio.sleep(0.001)
        await asyncio.gather(*calls)
    return peak / (LIMIT_MB * 2**20)
