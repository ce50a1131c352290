"""A process of the release that wrote format 1. It answers each order with a line.

It is run with that release's source on its path, so it uses nothing newer, and no other test code.
"""

import asyncio
import sqlite3
import sys
from contextlib import AsyncExitStack, closing

import yatta
from yatta.jobs import JobQueue

ECHO = yatta.ref("work", "echo")


def echo(*args, **kwargs):
    return [args, kwargs]


def connect(database):
    if database.startswith("postgresql://"):
        import psycopg

        return psycopg.connect(database)
    return sqlite3.connect(database)


async def main(database):
    work = yatta.define_subsystem("work", "old_process")
    runtime = yatta.create_runtime(subsystems=[work], cpu_workers=1, io_workers=0)
    jobs = JobQueue(database, runtime=runtime)

    async def obey(order):
        if order == "host":
            await stack.enter_async_context(runtime)
            await stack.enter_async_context(jobs)
        elif order == "run":
            await jobs.wait((await jobs.enqueue(ECHO)).id)
        elif order == "enqueue":
            await jobs.enqueue(ECHO)
        elif order == "enqueue through a connection":
            with closing(connect(database)) as db:
                await jobs.options(connection=db).enqueue(ECHO)
                db.commit()
        else:
            raise ValueError(order)

    async with AsyncExitStack() as stack:
        while order := (await asyncio.to_thread(sys.stdin.readline)).strip():
            try:
                await obey(order)
                print("ok", flush=True)
            except yatta.db.DatabaseError as error:
                print(error, flush=True)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
