"""One process of a sample: `python -m benchmarks.jobs.host QUEUE ACTION [COUNT]`."""

import asyncio
import os
import sys
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from importlib import import_module
from random import Random
from typing import Protocol, cast

import uvloop

from benchmarks.jobs.handlers import LOGGED_EVERY, log

CALLERS = 100
DATABASE = os.environ.get("BENCHMARK_DATABASE", "")

Enqueue = Callable[[int], Awaitable[object]]
RunWorkflow = Callable[[str, int], Awaitable[int]]  # by its name, with so many steps


class Queue(Protocol):
    """Each of the `on_*` modules has what its rows need."""

    async def fill(self, count: int) -> None: ...
    def client(self) -> AbstractAsyncContextManager[Enqueue]: ...
    def work(self) -> None: ...
    async def look(self) -> None: ...
    def workflows(self) -> AbstractAsyncContextManager[RunWorkflow]: ...


async def enqueue_concurrently(queue: Queue, count: int) -> None:
    async def caller() -> None:
        for number in numbers:
            await enqueue(number)

    numbers = iter(range(count))
    async with queue.client() as enqueue:
        await enqueue(1)
        log("start", 0)
        await asyncio.gather(*(caller() for _ in range(CALLERS)))
        log("end", count)


async def enqueue_now_and_then(queue: Queue, count: int) -> None:
    random = Random(0)
    async with queue.client() as enqueue:
        for index in range(1, count + 1):
            await asyncio.sleep(random.uniform(0.2, 0.4))  # out of step with any poll
            log("sent", index * LOGGED_EVERY)
            await enqueue(index * LOGGED_EVERY)


async def run_workflows(queue: Queue, rounds: int) -> None:
    name, steps, at_once = os.environ["BENCHMARK_WORKFLOW"].split()
    async with queue.workflows() as run:
        await asyncio.gather(*(run(name, 4) for _ in range(4)))
        log("start", 0)
        for _ in range(rounds):
            totals = await asyncio.gather(*(run(name, int(steps)) for _ in range(int(at_once))))
            if set(totals) != {sum(range(int(steps)))}:
                raise AssertionError("a workflow returned a wrong result")
        log("end", 0)


def main(name: str, action: str, count: str = "0") -> None:
    queue = cast(Queue, import_module(f"benchmarks.jobs.on_{name}"))
    if action == "work":
        queue.work()
    elif action == "look":
        uvloop.run(queue.look())
    elif action == "fill":
        uvloop.run(queue.fill(int(count)))
    else:
        actions = {
            "flood": enqueue_concurrently,
            "trickle": enqueue_now_and_then,
            "flows": run_workflows,
        }
        uvloop.run(actions[action](queue, int(count)))


if __name__ == "__main__":
    main(*sys.argv[1:])
