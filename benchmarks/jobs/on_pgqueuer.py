"""PostgreSQL through asyncpg, and one process that runs batches of ten on its own loop."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import asyncpg
import uvloop
from pgqueuer import Job, PgQueuer, Queries

from benchmarks.jobs import handlers
from benchmarks.jobs.host import DATABASE, Enqueue


async def fill(count: int) -> None:
    async with asyncpg.create_pool(DATABASE, min_size=1) as pool:
        queries = Queries.from_asyncpg_pool(pool)
        await queries.install()
        payloads = [b"%d" % number for number in range(count)]
        await queries.enqueue(["trivial"] * count, payloads, [0] * count)


@asynccontextmanager
async def client() -> AsyncIterator[Enqueue]:
    async with asyncpg.create_pool(DATABASE) as pool:
        queries = Queries.from_asyncpg_pool(pool)
        yield lambda number: queries.enqueue("trivial", b"%d" % number)


def work() -> None:
    async def serve() -> None:
        queue = PgQueuer.from_asyncpg_connection(await asyncpg.connect(DATABASE))

        @queue.entrypoint("trivial")
        async def trivial(job: Job) -> None:
            handlers.trivial(int(job.payload))

        await queue.run(batch_size=10)

    uvloop.run(serve())
