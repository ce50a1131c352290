"""PostgreSQL, and one process that runs ten jobs at a time on its own loop."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import uvloop
from procrastinate import App, PsycopgConnector

from benchmarks.jobs import handlers
from benchmarks.jobs.host import DATABASE, Enqueue

app = App(connector=PsycopgConnector(conninfo=DATABASE))


@app.task(name="trivial")
async def trivial(number: int) -> None:
    handlers.trivial(number)


async def fill(count: int) -> None:
    async with app.open_async():
        await app.schema_manager.apply_schema_async()
        await trivial.batch_defer_async(*({"number": number} for number in range(count)))


@asynccontextmanager
async def client() -> AsyncIterator[Enqueue]:
    async with app.open_async():
        yield lambda number: trivial.defer_async(number=number)


def work() -> None:
    async def serve() -> None:
        async with app.open_async():
            await app.run_worker_async(concurrency=10)

    uvloop.run(serve())
