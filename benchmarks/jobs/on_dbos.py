"""Steps run in its own process. It has no exporter or console, and each commit is synced."""

import asyncio
import sqlite3
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing

from dbos import DBOS

from benchmarks.jobs.host import CALLERS, DATABASE, RunWorkflow

QUEUE = "fan"


@DBOS.step()
def same(number: int) -> int:
    return number


@DBOS.workflow()
def chain(steps: int) -> int:
    return sum(same(number) for number in range(steps))


@DBOS.workflow()
def fan(steps: int) -> int:
    handles = [DBOS.enqueue_workflow(QUEUE, same, number) for number in range(steps)]
    return sum(each.get_result(polling_interval_sec=0.01) for each in handles)


@asynccontextmanager
async def workflows() -> AsyncIterator[RunWorkflow]:
    def launch() -> None:
        url = DATABASE
        if "://" not in url:
            with closing(sqlite3.connect(url)) as database:
                database.execute("PRAGMA journal_mode = WAL")
            url = f"sqlite:///{url}"
        DBOS(
            config={
                "name": "bench",
                "system_database_url": url,
                "enable_otlp": False,
                "log_level": "ERROR",
            }
        )
        DBOS.launch()
        DBOS.register_queue(QUEUE, polling_interval_sec=0.01)

    async def run(name: str, steps: int) -> int:
        return int(await loop.run_in_executor(threads, {"chain": chain, "fan": fan}[name], steps))

    loop = asyncio.get_running_loop()
    with ThreadPoolExecutor(CALLERS) as threads:
        await loop.run_in_executor(threads, launch)
        try:
            yield run
        finally:
            await loop.run_in_executor(threads, DBOS.destroy)
