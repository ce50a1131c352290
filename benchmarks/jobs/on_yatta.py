"""Two worker processes, with every default."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import uvloop

import yatta
from benchmarks.jobs.handlers import NAPS_AT_ONCE
from benchmarks.jobs.host import DATABASE, Enqueue, enqueue_now_and_then

HANDLER = yatta.ref("work", os.environ.get("BENCHMARK_HANDLER", "trivial"))

is_napping = HANDLER.handler == "nap"
runtime = yatta.create_runtime(
    cpu_workers=0 if is_napping else 2,
    io_workers=1 if is_napping else 0,
    io_concurrency=NAPS_AT_ONCE,
    subsystems=[
        yatta.define_subsystem(
            "work", "benchmarks.jobs.handlers", workload="io" if is_napping else "cpu"
        )
    ],
)
max_running = int(os.environ.get("BENCHMARK_MAX_RUNNING", "0")) or None
jobs = yatta.jobs.JobQueue(DATABASE, runtime=runtime, max_running=max_running)


async def fill(count: int) -> None:
    await jobs.enqueue_many(HANDLER, range(count))


@asynccontextmanager
async def client() -> AsyncIterator[Enqueue]:
    yield lambda number: jobs.enqueue(HANDLER, number)


def work() -> None:
    async def serve() -> None:
        async with runtime, jobs:
            if count := int(os.environ.get("BENCHMARK_OWN_JOBS", "0")):
                await enqueue_now_and_then(sys.modules[__name__], count)
            await asyncio.Event().wait()

    uvloop.run(serve())
