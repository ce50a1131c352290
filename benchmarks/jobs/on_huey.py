"""SQLite, and a consumer with two worker processes."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from huey import SqliteHuey

from benchmarks.jobs import handlers
from benchmarks.jobs.host import CALLERS, DATABASE, Enqueue

huey = SqliteHuey(filename=DATABASE, fsync=True, timeout=60)
trivial = huey.task()(handlers.trivial)


async def fill(count: int) -> None:
    huey.storage.conn.execute("PRAGMA synchronous = OFF")  # filling is not timed
    for number in range(count):
        trivial(number)


@asynccontextmanager
async def client() -> AsyncIterator[Enqueue]:
    with ThreadPoolExecutor(CALLERS) as threads:
        yield lambda number: asyncio.wrap_future(threads.submit(trivial, number))


def work() -> None:
    huey.create_consumer(workers=2, worker_type="process", periodic=False).run()
