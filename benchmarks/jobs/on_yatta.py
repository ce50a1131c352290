"""Two worker processes, with every default."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import uvloop

import yatta
from benchmarks.jobs import dashboard
from benchmarks.jobs.handlers import NAPS_AT_ONCE
from benchmarks.jobs.host import DATABASE, Enqueue, RunWorkflow, enqueue_now_and_then

HANDLER = yatta.ref(*os.environ.get("BENCHMARK_HANDLER", "work.trivial").split("."))
GROUPS = int(os.environ.get("BENCHMARK_GROUPS", "0"))
GROUP = os.environ.get("BENCHMARK_GROUP")
MODULES = {
    "work": "benchmarks.jobs.handlers",
    "limited": "benchmarks.jobs.limited",
    "flows": "benchmarks.jobs.flows",
}

is_napping = HANDLER.handler == "nap"
runtime = yatta.create_runtime(
    cpu_workers=0 if is_napping else 2,
    io_workers=1 if is_napping else 0,
    io_concurrency=NAPS_AT_ONCE,
    subsystems=[
        yatta.define_subsystem(name, module, workload="io" if is_napping else "cpu")
        for name, module in MODULES.items()
    ],
)
max_running = int(os.environ.get("BENCHMARK_MAX_RUNNING", "0")) or None
jobs = yatta.jobs.JobQueue(DATABASE, runtime=runtime, max_running=max_running)


async def fill(count: int) -> None:
    if not GROUPS:
        await jobs.enqueue_many(HANDLER, range(count))
    for start in range(0, GROUPS, 1000):
        await asyncio.gather(
            *(
                jobs.options(group=group).enqueue_many(HANDLER, range(group, count, GROUPS))
                for group in range(start, min(start + 1000, GROUPS))
            )
        )


@asynccontextmanager
async def client() -> AsyncIterator[Enqueue]:
    view = jobs.options(group=GROUP)
    yield lambda number: view.enqueue(HANDLER, number)


@asynccontextmanager
async def workflows() -> AsyncIterator[RunWorkflow]:
    async def run(name: str, steps: int) -> int:
        return int(await jobs.wait((await jobs.enqueue(yatta.ref("flows", name), steps)).id))

    async with runtime, jobs:
        yield run


async def look() -> None:
    await dashboard.time_views(jobs)


def work() -> None:
    async def serve() -> None:
        async with runtime, jobs:
            if count := int(os.environ.get("BENCHMARK_OWN_JOBS", "0")):
                await enqueue_now_and_then(sys.modules[__name__], count)
            if "BENCHMARK_PAGE_IS_OPEN" in os.environ:
                await dashboard.keep_open(jobs)
            await asyncio.Event().wait()

    uvloop.run(serve())
