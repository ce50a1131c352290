"""Real work, a mixture, and none."""

import asyncio
import os
from functools import partial
from importlib import import_module
from time import perf_counter, process_time

import psutil

from benchmarks import tasks
from benchmarks.pools import OpenPool, open_yatta
from benchmarks.row import WORKERS, Row, Sample, meet_every_worker, on_pools, percentile

TASK_S = 0.01
ARRIVALS_PER_S = 300  # a third of what two workers can do


async def cpu_bound(open_pool: OpenPool, calls: int) -> Sample:
    async with open_pool(WORKERS) as submit:
        await meet_every_worker(submit)
        began = perf_counter()
        await asyncio.gather(*(submit(tasks.burn, TASK_S) for _ in range(calls)))
        return {"tasks/s": calls / (perf_counter() - began)}


async def bare_processes(calls: int) -> Sample:
    gate, opener = os.pipe()
    finish, finished = os.pipe()
    for _ in range(WORKERS):
        if not os.fork():
            os.read(gate, 1)
            for _ in range(calls // WORKERS):
                tasks.burn(TASK_S)
            os.write(finished, b"x")
            os._exit(0)
    await asyncio.sleep(0.05)
    began = perf_counter()
    os.write(opener, bytes(WORKERS))
    for _ in range(WORKERS):
        os.read(finish, 1)
    return {"tasks/s": calls // WORKERS * WORKERS / (perf_counter() - began)}


async def mixture(open_pool: OpenPool, calls: int) -> Sample:
    times: list[float] = []

    async def call(seconds: float) -> None:
        began = perf_counter()
        await submit(tasks.burn, seconds)
        if seconds < TASK_S:
            times.append(perf_counter() - began)

    async with open_pool(WORKERS) as submit, asyncio.TaskGroup() as group:
        await meet_every_worker(submit)
        first_at = perf_counter()
        for number in range(calls):
            await asyncio.sleep(first_at + number / ARRIVALS_PER_S - perf_counter())
            group.create_task(call(0.2 if number % 100 == 50 else 100e-6))
    return {"p99 ms": percentile(times, 99) * 1000, "median ms": percentile(times, 50) * 1000}


async def idle(open_pool: OpenPool, milliseconds: int) -> Sample:
    def wake_ups() -> int:
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        threads = [psutil.Process(thread.id) for each in family for thread in each.threads()]
        return sum(thread.num_ctx_switches().voluntary for thread in threads)

    async with open_pool(WORKERS) as submit:
        workers = await meet_every_worker(submit)
        await asyncio.sleep(0.3)
        before = wake_ups()
        await asyncio.sleep(milliseconds / 1000)
        woken = max(wake_ups() - before - 1, 0)  # less the end of that sleep
        private_bytes = max(psutil.Process(pid).memory_full_info().uss for pid in workers)
    return {"private MB a worker": private_bytes / 1e6, "wake-ups/s": woken * 1000 / milliseconds}


async def light_load(open_pool: OpenPool, calls: int) -> Sample:
    """What the host and the workers spend in all."""

    def cpu_s() -> float:
        children = (each.cpu_times() for each in psutil.Process().children(recursive=True))
        return process_time() + sum(each.user + each.system for each in children)

    async with open_pool(WORKERS) as submit:
        await meet_every_worker(submit)
        before, first_at = cpu_s(), perf_counter()
        for number in range(calls):
            await asyncio.sleep(first_at + number / 100 - perf_counter())
            await submit(tasks.increment, 1)
        return {"% of a core": 100 * (cpu_s() - before) / (perf_counter() - first_at)}


async def light_load_without_polling(calls: int) -> Sample:
    switch = import_module("benchmarks.no_polling").__name__
    return await light_load(partial(open_yatta, preload=[switch]), calls)


ROWS = {
    "cpu": Row(
        "10 ms CPU tasks",
        120,
        {**on_pools(cpu_bound), "(two bare processes)": bare_processes},
        baseline="(two bare processes)",
    ),
    "mixture": Row(
        "100 µs tasks, when 1 in 100 takes 200 ms", 2_000, on_pools(mixture), higher_is_better=False
    ),
    "light": Row(
        "100 trivial calls a second",
        300,
        {**on_pools(light_load), "(never polling)": light_load_without_polling},
        higher_is_better=False,
    ),
    "idle": Row("an idle pool's memory", 1_000, on_pools(idle), higher_is_better=False),
}
